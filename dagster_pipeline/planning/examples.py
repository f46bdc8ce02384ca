"""Joining the plan of records with what tokenizing made of them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from dagster_pipeline.planning.plans import EXAMPLE_INDEX, get_plan, stack_shards
from dagster_pipeline.planning.scrambling import scramble
from dagster_pipeline.storage.store import Blob, Store


def planned_examples(store: Store, grouped: Blob, shards: Sequence[tuple[Blob, str]]) -> pl.DataFrame:
    """The examples of the grouped plan's records, in its order. `shards` gives each one's index and method."""
    examples = stack_shards(store, [index for index, _ in shards], EXAMPLE_INDEX).rename({"position": "example"})
    items = get_plan(store, grouped).with_row_index("item")
    plan = items.join(examples, on=["shard", "record"], maintain_order="left_right")
    item = plan["item"].to_numpy()
    identity = scramble(plan["content"].to_numpy(), np.arange(len(item)) - np.searchsorted(item, item))
    methods = np.array([int(method[:16], 16) for _, method in shards], np.uint64)
    exact = scramble(identity, plan["kept"].to_numpy(), methods[plan["shard"].to_numpy()])
    return plan.with_columns(identity=identity, exact=exact)
