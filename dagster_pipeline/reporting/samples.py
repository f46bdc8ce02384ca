"""A few examples of each source, decoded, as a cached task."""

from typing import TYPE_CHECKING, Any

from dagster_pipeline.execution.shared_tokenizer import StoredTokenizer
from dagster_pipeline.execution.tasks import Task
from dagster_pipeline.recipe.tokenizing import Stage
from dagster_pipeline.storage.store import Blob, Store, Unit

if TYPE_CHECKING:
    from dagster_pipeline.tokenizer.loaded import Tokenizer

_OF_EACH_SOURCE, _IN_ALL = 2, 12
_TOKENS_SHOWN = 2048


def decoded(tokenizer: "Tokenizer", row: dict[str, Any], stage: Stage) -> list[dict[str, Any]]:
    """Each sequence of a row: its `side`, how many `tokens` are `trained`, and its start as `parts` of marked text."""
    from dagster_pipeline.examples import IGNORED
    from dagster_pipeline.inspection.previews import marked_text

    sequences = []
    for prefix in ("chosen_", "rejected_") if stage == "dpo" else ("",):
        ids, labels = row[f"{prefix}input_ids"], row.get(f"{prefix}labels")
        mask = [label != IGNORED for label in labels] if labels else [stage == "pt"] * len(ids)
        parts = marked_text(tokenizer, ids, mask[:_TOKENS_SHOWN]) + [(" …", False)] * (len(ids) > _TOKENS_SHOWN)
        sequences.append({"side": prefix[:-1], "tokens": len(ids), "trained": sum(mask), "parts": parts})
    return sequences


class SampleExamples(Task, frozen=True):
    """The first examples of each source in `plan`. With many sources, each gets one before any gets two."""

    plan: Blob
    shards: list[Blob]
    tokenizer: StoredTokenizer
    stage: Stage

    def run(self, store: Store) -> Unit:
        import polars as pl

        from dagster_pipeline.examples import id_dtype
        from dagster_pipeline.exports.rows import to_table, token_columns
        from dagster_pipeline.planning.plans import get_plan
        from dagster_pipeline.shards.moving import take_rows

        plan = get_plan(store, self.plan, ["source", "split", "shard", "example"])
        plan = plan.group_by("source", maintain_order=True).head(_OF_EACH_SOURCE)
        plan = plan.sort(pl.int_range(pl.len()).over("source"), "source").head(_IN_ALL).sort("source", "example")
        tokenizer = self.tokenizer.load(store)
        table = take_rows(
            store, dict(enumerate(self.shards)), plan["shard"].to_numpy(), plan["example"].to_numpy(), None
        )
        rows = to_table(token_columns(table, None, id_dtype(tokenizer.facts.vocabulary_size), self.stage)).to_pylist()
        samples = [
            place
            | {"sequences": decoded(tokenizer, row, self.stage)}
            | {"details": {key: row[key] for key in ("label", "reference") if row.get(key) is not None}}
            for place, row in zip(plan.select("source", "split").to_dicts(), rows, strict=True)
        ]
        return Unit({}, {"samples": samples})
