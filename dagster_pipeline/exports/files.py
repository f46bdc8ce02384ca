"""Tables as the Parquet files of an output."""

import pyarrow as pa

from dagster_pipeline.arrays import flat
from dagster_pipeline.exports.rows import TOKEN_LIST
from dagster_pipeline.storage.store import Blob, Store
from dagster_pipeline.storage.tables import to_parquet

_ROW_GROUP_TOKENS = 2 << 20


def put_rows(store: Store, table: pa.Table) -> Blob:
    names = [field.name for field in table.schema if field.type == TOKEN_LIST]
    tokens, count = [f"{name}.list.element" for name in names], sum(len(flat(table[name]).values) for name in names)
    data = to_parquet(
        table,
        compression="zstd",
        compression_level=-20,
        column_encoding=dict.fromkeys(tokens, "BYTE_STREAM_SPLIT"),  # the high bytes of ids compress to nothing
        row_group_size=max(1, table.num_rows * _ROW_GROUP_TOKENS // max(count, _ROW_GROUP_TOKENS)),
        write_batch_size=1 << 16,
        write_statistics=[path for path in tokens if "input_ids." in path],  # the checks read the ids' range there
    )
    return store.put(data, "parquet")
