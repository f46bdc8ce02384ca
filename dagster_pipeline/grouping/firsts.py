"""Finding equal rows on DuckDB: the one query behind grouping and de-duplication."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dagster_pipeline.database import MEMORY_LIMIT, connect

_BATCH_ROWS = 1 << 17


def first_of_each(keys: pa.Table, memory_limit: str = MEMORY_LIMIT) -> NDArray[np.int64]:
    """For every row, the position of the first row that equals it in all columns. Null equals null.

    The input and the result are in memory; the work between them spills to disk past `memory_limit`.
    """
    firsts = np.arange(keys.num_rows, dtype=np.int64)
    if keys.num_rows < 2:
        return firsts
    names = [f"key{index}" for index in range(keys.num_columns)]
    numbered = keys.rename_columns(names).append_column("place", _wrap(firsts.copy()))
    query = f"""
        SELECT place, min(place) OVER (PARTITION BY {", ".join(names)}) AS earliest
        FROM numbered QUALIFY earliest < place
    """
    with connect(memory_limit) as connection:
        # Given a table and not a bare stream, DuckDB imports pyarrow.dataset and pandas.
        connection.register("numbered", numbered.to_reader(_BATCH_ROWS).__arrow_c_stream__())
        for repeats in connection.sql(query).to_arrow_reader(_BATCH_ROWS):
            firsts[np.from_dlpack(repeats["place"])] = np.from_dlpack(repeats["earliest"])
    return firsts


def key_table(columns: Mapping[str, NDArray[Any]]) -> pa.Table:
    """Numeric arrays as a table for `first_of_each`, without the import of pandas that `pa.table` costs."""
    return pa.Table.from_arrays([_wrap(column) for column in columns.values()], list(columns))


def _wrap(values: NDArray[Any]) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])
