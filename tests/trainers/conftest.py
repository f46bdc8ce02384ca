import json

import datasets
import pytest

from dagster_pipeline import build
from samples import MODEL, write_jsonl
from trainers.material import ROWS


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One for all these tests, so that the tokenizer is resolved once."""
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def small_tokenizer(reference, tmp_path_factory):
    """The reference's template and special tokens with a few hundred others, as logits are what training costs."""
    folder = tmp_path_factory.mktemp("small")
    texts = [reference.chat_template, *(json.dumps(rows(20), ensure_ascii=False) for rows in ROWS.values())]
    reference.train_new_from_iterator(texts, 512, show_progress=False).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tokenizer():
    """The tokenizer of `recipe`."""
    return MODEL


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def recipe(tmp_path, cache, tokenizer):
    """Makes a recipe for some rows. Each format has an output folder of its own name."""

    def make(rows, form="parquet", output=None, **settings):
        sources = {"main": str(write_jsonl(tmp_path / "main.jsonl", rows))}
        output = {"path": form, "format": form, **(output or {})}
        return {"tokenizer": tokenizer, "sources": sources, "output": output, "cache": cache, **settings}

    return make


@pytest.fixture
def built(recipe, tmp_path):
    """Builds such a recipe, and opens the output as its trainer does."""

    def make(rows, form="parquet", **settings):
        build(recipe(rows, form, **settings), workers=1)
        return (datasets.load_from_disk if form == "llamafactory" else datasets.load_dataset)(str(tmp_path / form))

    return make
