"""Columns of token lists, as flat arrays with offsets, and the files that hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dagster_pipeline.examples import Ragged
from dagster_pipeline.exports.rows import TOKEN_LIST, to_table
from dagster_pipeline.storage.store import Blob, Store
from dagster_pipeline.storage.tables import to_parquet


def flat(column: pa.Array | pa.ChunkedArray) -> Ragged:
    """A view of a column of int32 lists without nulls."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    offsets, values = _view(column.offsets), _view(column.values)
    return Ragged(values[offsets[0] : offsets[-1]], offsets.astype(np.int64) - offsets[0])


def lists(values: NDArray[Any], offsets: NDArray[Any]) -> pa.Array:
    """The inverse of `flat`, for any type of number."""
    items = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(values)])
    kind = pa.list_(pa.field("element", items.type, nullable=False))
    return pa.Array.from_buffers(
        kind, len(offsets) - 1, [None, pa.py_buffer(offsets.astype(np.int32))], children=[items]
    )


def all_attended(ids: Ragged) -> pa.Array:
    """The attention mask of unpadded rows."""
    return lists(np.ones(len(ids.values), np.int8), ids.offsets)


def put_rows(store: Store, columns: dict[str, Any]) -> Blob:
    """Store columns as a Parquet file of the output."""
    table = to_table(columns)
    tokens = [f"{field.name}.list.element" for field in table.schema if field.type == TOKEN_LIST]
    encodings = dict.fromkeys(tokens, "BYTE_STREAM_SPLIT")
    data = to_parquet(table, compression="lz4", column_encoding=encodings, write_batch_size=1 << 16)
    return store.put(data, "parquet")


def to_arrow_stream(batches: Sequence[pa.RecordBatch]) -> pa.Buffer:
    """The uncompressed IPC stream that `datasets` maps into memory. It is measured first, so that no buffer grows."""

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        return int(sink.tell())

    buffer = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(buffer))
    return buffer


def _view(numbers: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(numbers.buffers()[1], np.int32, len(numbers), 4 * numbers.offset)
