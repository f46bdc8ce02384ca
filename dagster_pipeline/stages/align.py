"""align: raw rows of any format to canonical records."""

from typing import Any

from msgspec import Struct

from dagster_pipeline.accounting import tolerance
from dagster_pipeline.errors import BadRow
from dagster_pipeline.execution.run import Run
from dagster_pipeline.execution.tasks import RowTask, Unkeyed
from dagster_pipeline.formats.named_fields import absent_fields, require_fields
from dagster_pipeline.formats.parsing import dump_row, parse_row
from dagster_pipeline.recipe.source import Source
from dagster_pipeline.recipe.tokenizing import Stage
from dagster_pipeline.rejects import Reject, excerpt
from dagster_pipeline.shards.handles import RecordShard, Rejected, with_rejects
from dagster_pipeline.stages.load import load
from dagster_pipeline.storage.store import Store, Unit


class Aligned(Struct, frozen=True):
    """A shard for each loaded one. `rejected` includes load's, and `rows` is how many rows they are out of."""

    shards: list[RecordShard]
    rejected: list[Rejected]
    rows: int


def row_layout(source: Source) -> Source:
    """The source with only the settings that aligning reads."""
    return Source(path="-", format=source.format, columns=source.columns, tags=source.tags, keep=source.keep)


class AlignShard(RowTask, frozen=True):
    layout: Source
    stage: Stage

    def run(self, store: Store) -> Unit:
        from dagster_pipeline.formats.aligner import Aligner
        from dagster_pipeline.shards.indexing import store_records
        from dagster_pipeline.shards.rows import get_rows

        rows = get_rows(store, self.rows)
        aligned = Aligner(self.layout, self.stage).align(rows)
        unit = store_records(store, aligned.records, aligned.rows, self.stage)
        unit.facts["absent"] = absent_fields((rows[row] for row in aligned.rows), self.layout)
        return with_rejects(store, unit, aligned.rejects)


class ParseShard(RowTask, frozen=True):
    """Rows that will be reduced need not suit the stage yet, so they only have to parse."""

    def run(self, store: Store) -> Unit:
        from dagster_pipeline.shards.indexing import index_raw_rows
        from dagster_pipeline.shards.rows import get_rows

        rows, rejects = {}, []
        for position, text in enumerate(get_rows(store, self.rows)):
            try:
                row: dict[str, Any] = parse_row(text)
                rows[position] = dump_row(dict(sorted(row.items())))
            except BadRow as error:
                rejects.append(Reject(position, error.kind, str(error), excerpt(text)))
        return with_rejects(store, index_raw_rows(store, self.rows, rows), rejects)


def align(run: Run, name: str) -> Aligned:
    recipe, loaded = run.recipe, run.step(load, name)
    layout = row_layout(recipe.sources[name])
    units = run.map(
        [
            ParseShard(shard.rows, Unkeyed(shard.size))
            if recipe.reduces
            else AlignShard(shard.rows, Unkeyed(shard.size), layout, recipe.stage)
            for shard in loaded.shards
        ]
    )
    rejected = list(loaded.rejected)
    for shard, unit in zip(loaded.shards, units, strict=True):
        rejected += Rejected.of(unit, shard.first, shard.origins)
    rows = max(loaded.places.rows, sum(shard.count for shard in loaded.shards))
    tolerance.enforce(
        run, name, loaded.places, [(rejected, rows)], lambda: [r for entry in rejected for r in entry.read(run.store)]
    )
    if not recipe.reduces and not recipe.sources[name].limit:  # a few first rows may well lack a field
        require_fields(name, layout, [unit.facts["absent"] for unit in units if unit.facts["count"]])
    return Aligned([RecordShard.of(unit) for unit in units], rejected, rows)
