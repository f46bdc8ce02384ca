"""Cutting a plan into the batches that tasks gather."""

from typing import Any

import polars as pl

from dagster_pipeline.hashing import digest_bytes
from dagster_pipeline.planning.plans import put_plan
from dagster_pipeline.shards.gathering import Batch
from dagster_pipeline.storage.store import Store


def store_batch(store: Store, references: pl.DataFrame, content: list[str], size: Any) -> Batch:
    """`content` names the columns that between them say what the rows hold."""
    shards = references["shard"].to_numpy()
    return Batch(
        put_plan(store, references, references.schema),
        digest_bytes(b"".join(references[name].to_numpy().tobytes() for name in content)),
        int(shards.min()),
        int(shards.max()),
        references["shard"].n_unique(),
        int(size),
    )
