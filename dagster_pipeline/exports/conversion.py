"""The files of each output format, by their names in the output folder."""

from collections.abc import Callable
from typing import Any

from dagster_pipeline.errors import OutputError
from dagster_pipeline.execution.run import Run
from dagster_pipeline.exports import axolotl, jsonl, llamafactory, megatron, trl
from dagster_pipeline.exports.card import WriteCard
from dagster_pipeline.exports.converted import Converted, named
from dagster_pipeline.exports.writing import DataFile
from dagster_pipeline.locations import is_url
from dagster_pipeline.recipe.schema import OutputFormat
from dagster_pipeline.stages.group import group

_CARRY_MEDIA = ("parquet", "jsonl", "llamafactory")


def _parquet(run: Run, data: list[DataFile], manifest: dict[str, Any]) -> Converted:
    files = named(data, [file.blob for file in data])
    if run.recipe.stage not in ("pt", "sft"):
        return Converted(files, "")
    packed = run.recipe.pack_strategy != "none"
    return Converted(
        files,
        "from dagster_pipeline import Collator, get_dataset\n"
        f"args = TrainingArguments(...{', remove_unused_columns=False' * packed})\n"
        f"trainer = Trainer(model, args, Collator(model, packed={packed}), **get_dataset(RECIPE))",
    )


_CONVERTERS: dict[OutputFormat, Callable[[Run, list[DataFile], dict[str, Any]], Converted]] = {
    "parquet": _parquet,
    "llamafactory": llamafactory.convert,
    "trl": trl.convert,
    "axolotl": axolotl.convert,
    "megatron": megatron.convert,
    "jsonl": jsonl.convert,
}


def convert(run: Run, data: list[DataFile], manifest: dict[str, Any]) -> Converted:
    """`manifest` is complete but for its `files`. Raises OutputError for rows that the trainer would misread."""
    output = run.recipe.output
    if output.format not in _CARRY_MEDIA and any(shard.media for shard in run.step(group).shards):
        raise OutputError(
            f"The rows have images, videos or audio, which `output.format: {output.format}` cannot carry. "
            f"Choose from: {', '.join(_CARRY_MEDIA)}."
        )
    files, config = _CONVERTERS[output.format](run, data, manifest)
    if is_url(output.path) and "LOCAL_COPY" in config:
        config = f"# LOCAL_COPY is a copy, on the trainer's disk, of the folder named below.\n{config}"
    card = run.one(WriteCard.of(manifest, files), counted=False)
    return Converted(files | {"README.md": card.files["card"]}, config)
