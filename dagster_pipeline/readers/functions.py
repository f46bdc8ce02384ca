"""Rows that a user's Python function yields."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from dagster_pipeline.errors import TokenloomError
from dagster_pipeline.readers.batches import Broken, FileFault
from dagster_pipeline.usercode import load_object


def function_rows(function: Any, base: str) -> Iterator[tuple[int, bytes | Broken]]:
    """The rows of `function()`, numbered from 1. A string stands for `{"text": ...}`."""
    if isinstance(function, str):
        function = load_object(function, base)
    number = 0
    try:
        for number, row in enumerate(function(), 1):
            yield number, _encoded({"text": row} if isinstance(row, str) else row)
    except TokenloomError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f" at {frame.filename}, line {frame.lineno}" if frame.filename != __file__ else ""
        raise FileFault(f"after {number} rows it raised {type(error).__name__}{where}: {error}") from error


def _encoded(row: Any) -> bytes | Broken:
    if not isinstance(row, Mapping):
        return Broken(repr(row), f"the function yielded a {type(row).__name__}, not a dict")
    try:
        return _ENCODER.encode(row)
    except (TypeError, ValueError, RecursionError) as error:
        return Broken(repr(list(row)), f"the row cannot be written as JSON: {error}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number")
