"""Examples decoded to text, with the trained parts marked."""

import itertools
from typing import Any, NamedTuple

import polars as pl

from dagster_pipeline.examples import IGNORED
from dagster_pipeline.execution.run import Run
from dagster_pipeline.inspection.scanning import planned_rows
from dagster_pipeline.planning.plans import get_plan
from dagster_pipeline.stages.split import split
from dagster_pipeline.stages.tokenize import tokenize
from dagster_pipeline.tokenizer.loaded import Tokenizer


class Sequence(NamedTuple):
    """`side` is "chosen" or "rejected" in a pair, else empty. `parts` are runs of text, and whether each is trained."""

    side: str
    tokens: int
    trained: int
    parts: list[tuple[str, bool]]


class Preview(NamedTuple):
    """`details` are the example's other values, such as a kto label."""

    source: str
    split: str
    sequences: list[Sequence]
    details: dict[str, Any]


def previews(run: Run, count: int, source: str | None = None, of_split: str | None = None) -> list[Preview]:
    """The first `count` examples of each source, or of one, before they are mixed and packed."""
    recipe = run.recipe
    plan = get_plan(run.store, run.step(split))
    if source is not None:
        plan = plan.filter(pl.col("source") == list(recipe.sources).index(source))
    if of_split is not None:
        plan = plan.filter(pl.col("split") == recipe.splits.index(of_split))
    plan = plan.filter(pl.int_range(pl.len()).over("source") < count)
    if plan.is_empty():
        return []
    tokenizer = run.tokenizer.stored.load(run.store)
    found = []
    for row in planned_rows(run, plan, [shard.examples for shard in run.step(tokenize)]).to_dicts():
        sequences = []
        for side in ("chosen", "rejected") if recipe.stage == "dpo" else ("",):
            prefix = f"{side}_" if side else ""
            ids, labels = row[f"{prefix}input_ids"], row.get(f"{prefix}labels")
            mask = [label != IGNORED for label in labels] if labels else [recipe.stage == "pt"] * len(ids)
            sequences.append(Sequence(side, len(ids), sum(mask), marked_text(tokenizer, ids, mask)))
        details = {key: row[key] for key in ("label", "reference") if row.get(key) is not None}
        found.append(Preview(row["source"], row["split"], sequences, details))
    return found


def marked_text(tokenizer: Tokenizer, ids: list[int], mask: list[bool]) -> list[tuple[str, bool]]:
    """Each run is decoded after those before it, as a decoder treats the start of a text specially."""
    parts, end, shown = [], 0, 0
    for trained, tokens in itertools.groupby(mask):
        end += len(list(tokens))
        text = tokenizer.decode(ids[:end])
        parts.append((text[shown:], trained))
        shown = len(text)
    return parts
