"""Reads one file of a source, of any type and from any place, into batches of JSON rows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dagster_pipeline.errors import DataError
from dagster_pipeline.readers.batches import Broken, FileFault, RowBatch, in_batches
from dagster_pipeline.readers.columnar import arrow_rows, parquet_rows
from dagster_pipeline.readers.json_files import json_rows
from dagster_pipeline.readers.lines import text_file, text_lines
from dagster_pipeline.readers.listing import InputFile
from dagster_pipeline.readers.streams import DAMAGED, decompressed, text_blocks, utf8_fault, with_lf
from dagster_pipeline.recipe.reading import Reading

__all__ = ["RowBatch", "read_rows"]


def read_rows(file: InputFile, reading: Reading, base: str) -> Iterator[RowBatch]:
    """The file's rows, read only as far as they are asked for. A fault of the whole file is a DataError."""
    try:
        yield from in_batches(_file_rows(file, reading))
    except FileFault as fault:
        where = file.name if fault.line is None else f"{file.name}, line {fault.line}"
        raise DataError(f"Cannot read {where}: {fault}") from None


def _file_rows(file: InputFile, reading: Reading) -> Iterator[tuple[int, bytes | Broken]]:
    file_type = file.kind.partition("+")[0]
    try:
        with _opened(file, reading) as stream:
            if stream.peek(1):
                yield from _parsed(stream, file_type, reading)
    except UnicodeDecodeError:
        with _opened(file, reading) as stream:
            raise utf8_fault(stream) from None
    except EOFError:
        raise FileFault("its compressed data ends early, so it is cut short.") from None
    except DAMAGED as error:
        raise FileFault(f"its compressed data is damaged ({error}).") from None
    except pa.ArrowException as error:
        raise FileFault(f"it is cut short, damaged or not {file_type.title()} ({error}).") from None
    except OSError as error:
        raise FileFault(f"{error.strerror or error}.") from None


def _parsed(stream: "io.BufferedReader[Any]", file_type: str, reading: Reading) -> Iterator[tuple[int, bytes | Broken]]:
    if file_type == "parquet":
        return parquet_rows(stream)
    if file_type == "arrow":
        return arrow_rows(stream, is_stream=not stream.peek(6).startswith(b"ARROW1"))
    blocks = map(with_lf, text_blocks(stream))
    if file_type == "text":
        return text_lines(blocks) if reading.text_by == "line" else text_file(blocks)
    return json_rows(blocks, file_type == "jsonl", reading.rows_key)


@contextmanager
def _opened(file: InputFile, reading: Reading) -> Iterator["io.BufferedReader[Any]"]:
    with open(file.location, "rb") as stream:
        yield decompressed(stream)
