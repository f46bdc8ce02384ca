"""`format: trl`: ids for the SFT and reward trainers, and messages for DPO, KTO and GRPO, which take no ids."""

from typing import Any

from dagster_pipeline.errors import OutputError
from dagster_pipeline.execution.run import Run
from dagster_pipeline.execution.shared_tokenizer import StoredTokenizer
from dagster_pipeline.exports.converted import (
    Conversion,
    Converted,
    RowSources,
    converted_files,
    named,
    row_sources,
    trainer_path,
)
from dagster_pipeline.exports.trl_contents import AS_TEXT, Contents, Survey
from dagster_pipeline.exports.writing import DataFile
from dagster_pipeline.recipe.schema import Recipe
from dagster_pipeline.recipe.tokenizing import Stage, Tokenize, effective_settings
from dagster_pipeline.storage.store import Store, Unit

_UNREAD = ("input_ids", "labels", "kl_input_ids", "kl_labels", "chosen_labels", "rejected_labels")
_TRAINERS = {"pt": "SFT", "sft": "SFT", "dpo": "DPO", "kto": "KTO", "ppo": "GRPO"}


class ForTrl(Conversion, frozen=True):
    """`settings` has one entry for each source if `sources` is given, and else one for all rows."""

    stage: Stage
    contents: Contents
    tokenizer: StoredTokenizer
    settings: list[Tokenize]
    sources: RowSources | None

    def run(self, store: Store) -> Unit:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from dagster_pipeline.exports.lists import put_rows
        from dagster_pipeline.exports.trl_rows import trl_columns

        file = pq.ParquetFile(pa.BufferReader(store.get(self.data.blob)))
        wanted = [name for name in file.schema_arrow.names if name not in _UNREAD]
        table = file.read(wanted, use_threads=False).combine_chunks()
        sources = self.sources.read(store) if self.sources else [0] * table.num_rows
        settings = [self.settings[source] for source in sources]
        columns = trl_columns(table, self.stage, self.contents, settings, self.tokenizer.load(store))
        return Unit({"data": put_rows(store, columns)})


def record_columns(stage: Stage) -> list[str]:
    if stage in ("pt", "sft"):
        return []
    return ["messages", "tools", "template_args"] + ["rejected"] * (stage != "ppo")


def convert(run: Run, data: list[DataFile], manifest: dict[str, Any]) -> Converted:
    recipe = run.recipe
    if not record_columns(recipe.stage):
        return Converted(named(data, [file.blob for file in data]), _config(recipe, manifest, {}))
    settings = [effective_settings(recipe.tokenizer, recipe.tokenize, s.tokenize) for s in recipe.sources.values()]
    surveys = [unit.facts for unit in run.map([Survey(file, recipe.stage) for file in data], counted=False)]
    found = {name: any(survey[name] for survey in surveys) for name in surveys[0]}
    literals = bool(manifest["counts"].get("control_tokens")) and any(s.control_tokens == "text" for s in settings)
    has_tools = found["tools"] and any("tools" not in each.drop for each in settings)
    has_args = found["template_args"] or literals or any(each.template_args for each in settings)
    if recipe.stage == "ppo" and found["template_args"]:
        raise OutputError(
            "TRL's GRPO trainer renders every prompt with the same template arguments, but rows have their own. "
            "Remove `chat_template_kwargs` with a `drop_fields` transform, and set `tokenize.template_args`."
        )
    if recipe.stage == "ppo" and has_tools:
        raise OutputError(
            "TRL's GRPO trainer offers every prompt the tools that it is given, and would ignore those of the rows. "
            "Add `tools` to `tokenize.drop`."
        )
    contents = Contents(found["extras"], has_tools, has_args and recipe.stage != "ppo", literals)
    are_alike = all(each == settings[0] for each in settings)
    sources = [None] * len(data) if are_alike else row_sources(run)
    tasks = [
        ForTrl(file, recipe.stage, contents, run.tokenizer.stored, settings[:1] if are_alike else settings, of_rows)
        for file, of_rows in zip(data, sources, strict=True)
    ]
    arguments = settings[0].template_args | (AS_TEXT if literals else {})
    return Converted(converted_files(run, tasks), _config(recipe, manifest, arguments))


def _config(recipe: Recipe, manifest: dict[str, Any], template_args: dict[str, Any]) -> str:
    """`max_length=None` everywhere: rows already fit, and TRL's default would cut or drop those above 1,024 tokens."""
    path, trainer = trainer_path(recipe), _TRAINERS[recipe.stage]
    options = ["..."]
    if recipe.stage != "ppo":
        options.append("max_length=None")
    elif template_args:
        options.append(f"chat_template_kwargs={template_args!r}")
    if trainer == "SFT":
        options += ['dataset_kwargs={"skip_prepare_dataset": True}']
        options += ["padding_free=True"] * (recipe.pack_strategy != "none")
    splits = {name: f"data[{name!r}]" for name in manifest["splits"]}
    given = [f"train_dataset={splits.pop('train')}"] if "train" in splits else []
    if splits:
        by_name = "{" + ", ".join(f"{name!r}: {value}" for name, value in splits.items()) + "}"
        given.append(f"eval_dataset={splits['validation'] if list(splits) == ['validation'] else by_name}")
    return (
        f"data = load_dataset({path!r})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({path + '/tokenizer'!r})\n"
        f"args = {trainer}Config({', '.join(options)})\n"
        f"trainer = {trainer}Trainer(model, {'reward_funcs, ' * (trainer == 'GRPO')}args=args, "
        f"processing_class=tokenizer, {', '.join(given)})"
        + "\n# RewardTrainer with RewardConfig takes the same data and settings."
        * (trainer == "DPO")
    )
