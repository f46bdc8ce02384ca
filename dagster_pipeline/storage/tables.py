"""Arrow tables as Parquet blobs."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dagster_pipeline.storage.store import Blob, Store


def to_parquet(table: pa.Table, **options: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **({"use_dictionary": False, "write_statistics": False} | options))
    return sink.getvalue()


def from_parquet(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def add_table(store: Store, table: pa.Table) -> tuple[Blob, bool]:
    """Compression costs more time than it saves on a local disk, and less than it saves on a network."""
    return store.add(to_parquet(table, compression="none" if store.is_local else "zstd"), "parquet")


def put_table(store: Store, table: pa.Table) -> Blob:
    return add_table(store, table)[0]


def get_table(store: Store, blob: Blob, columns: Sequence[str] | None = None) -> pa.Table:
    return from_parquet(store.get(blob), columns)
