"""Tables as the files of an output."""

from collections.abc import Sequence

import pyarrow as pa

from dagster_pipeline.arrays import flat
from dagster_pipeline.exports.rows import TOKEN_LIST
from dagster_pipeline.storage.store import Blob, Store
from dagster_pipeline.storage.tables import to_parquet

_ROW_GROUP_TOKENS = 2 << 20


def put_rows(store: Store, table: pa.Table) -> Blob:
    """Store a Parquet file of the output."""
    names = [field.name for field in table.schema if field.type == TOKEN_LIST]
    tokens, count = [f"{name}.list.element" for name in names], sum(len(flat(table[name]).values) for name in names)
    data = to_parquet(
        table,
        compression="lz4",
        column_encoding=dict.fromkeys(tokens, "BYTE_STREAM_SPLIT"),  # the high bytes of ids compress to nothing
        row_group_size=max(1, table.num_rows * _ROW_GROUP_TOKENS // max(count, _ROW_GROUP_TOKENS)),
        write_batch_size=1 << 16,
        write_statistics=[path for path in tokens if "input_ids." in path],  # the checks read the ids' range there
    )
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
