"""split: give each example its split, so that nothing is in both train and validation."""

from dagster_pipeline.errors import DataError
from dagster_pipeline.execution.run import Run
from dagster_pipeline.execution.tasks import Task
from dagster_pipeline.stages.group import group
from dagster_pipeline.stages.tokenize import tokenize
from dagster_pipeline.storage.store import Blob, Store, Unit

TRAIN, HELD_OUT = 0, 1  # positions in `Recipe.splits`
_TIES = ("tie", "content", "ids")  # different records may give the same ids, once trimmed or divided into turns


class SplitExamples(Task, frozen=True):
    grouped: Blob
    shards: list[tuple[Blob, str]]  # index, method
    source_splits: list[int]
    validation: float
    seed: int

    def run(self, store: Store) -> Unit:
        import polars as pl

        from dagster_pipeline.planning.examples import planned_examples
        from dagster_pipeline.planning.plans import EXAMPLES, put_plan
        from dagster_pipeline.planning.splitting import hold_out

        plan = planned_examples(store, self.grouped, self.shards)
        plan = plan.with_columns(split=pl.Series(self.source_splits).gather(plan["source"]))
        is_train = pl.col("split") == TRAIN
        if any(self.source_splits):
            given = plan.filter(~is_train)
            copied = pl.any_horizontal(pl.col(key).is_in(given[key].implode()) for key in _TIES)
            plan = plan.filter(~(is_train & copied))
        train = plan.select(is_train).to_series().arg_true()
        if self.validation and len(train):
            held = hold_out([plan[key].gather(train).to_numpy() for key in _TIES], self.validation, self.seed)
            if held.all():
                raise DataError(
                    f"`split.validation: {self.validation:g}` leaves none of the {len(train):,} examples for training. "
                    "Lower it. Copies, and the rows of a group or a prompt, always stay together."
                )
            plan = plan.with_columns(plan["split"].scatter(train.filter(held), HELD_OUT))
        return Unit({"plan": put_plan(store, plan, EXAMPLES)}, {"rows": plan.height})


def split(run: Run) -> Blob:
    recipe = run.recipe
    shards = [(shard.index, shard.method) for shard in run.step(tokenize)]
    task = SplitExamples(run.step(group).plan, shards, recipe.source_splits, recipe.split.validation, recipe.seed)
    return run.one(task).files["plan"]
