"""merge: all sources' records in one plan, without duplicates if the recipe asks."""

from msgspec import Struct

from dagster_pipeline.execution.run import Run
from dagster_pipeline.execution.tasks import Task
from dagster_pipeline.shards.handles import RecordShard, RowShard
from dagster_pipeline.stages.align import align
from dagster_pipeline.stages.load import load
from dagster_pipeline.storage.store import Blob, Store, Unit


class Merged(Struct, frozen=True):
    """A plan's `shard` is a position in these lists, and its `source` one in the recipe's sources."""

    plan: Blob
    duplicates: Blob
    sources: list[int]
    loaded: list[RowShard]
    shards: list[RecordShard]


class MergeShards(Task, frozen=True):
    """With `dedupe_within`, each source's split, the first of equal records in a split stays.

    Copies in different splits are left for the split stage, which keeps the validation one.
    """

    sources: list[int]
    loaded: list[RowShard]
    indexes: list[Blob]
    dedupe_within: list[int] | None

    def run(self, store: Store) -> Unit:
        import numpy as np
        import polars as pl

        from dagster_pipeline.planning.plans import MERGED, get_plan, put_plan, stack

        frames = []
        for number, (source, loaded, blob) in enumerate(zip(self.sources, self.loaded, self.indexes, strict=True)):
            index = get_plan(store, blob)
            origins = pl.Series(loaded.origins_of(store, index["row"].to_list()), dtype=pl.Int64)
            frames.append(index.with_columns(source=source, shard=number, origin=origins))
        plan = stack(frames, MERGED)
        is_first = np.ones(plan.height, bool)
        if self.dedupe_within is not None:
            from dagster_pipeline.grouping.firsts import first_of_each

            split = np.array(self.dedupe_within)[plan["source"].to_numpy()]
            keys = plan.select("content", "content_low", split=pl.Series(split))
            is_first = first_of_each(keys.to_arrow()) == np.arange(plan.height)
        parts = {"plan": plan.filter(is_first), "duplicates": plan.filter(~is_first)}
        files = {name: put_plan(store, part, MERGED) for name, part in parts.items()}
        return Unit(files, {"rows": int(is_first.sum())})


def merge(run: Run) -> Merged:
    sources, loaded, shards = [], [], []
    for number, name in enumerate(run.recipe.sources):
        aligned = run.step(align, name)
        sources += [number] * len(aligned.shards)
        loaded += run.step(load, name).shards
        shards += aligned.shards
    dedupe_within = run.recipe.source_splits if run.recipe.dedupe else None
    unit = run.one(MergeShards(sources, loaded, [shard.index for shard in shards], dedupe_within))
    return Merged(unit.files["plan"], unit.files["duplicates"], sources, loaded, shards)
