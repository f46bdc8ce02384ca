"""The files of each output format, by their names in the output folder."""

import itertools
from typing import Any, NamedTuple

from dagster_pipeline.execution.run import Run
from dagster_pipeline.exports.writing import DataFile
from dagster_pipeline.recipe.schema import Recipe
from dagster_pipeline.storage.store import Blob


class Converted(NamedTuple):
    files: dict[str, Blob]
    trainer_config: str = ""


def record_columns(recipe: Recipe) -> list[str]:
    """The columns of the canonical record that the format needs beside the tokens."""
    return []


def convert(run: Run, data: list[DataFile], manifest: dict[str, Any]) -> Converted:
    """`manifest` is complete but for its `files`."""
    return Converted(
        {
            f"{split}/part-{number:06}.parquet": file.blob
            for split, files in itertools.groupby(data, lambda file: file.split)
            for number, file in enumerate(files)
        }
    )
