import shutil

import pytest

from dagster_pipeline import build
from dagster_ui.harness import Demo
from samples import chats


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    """A cache that holds the resolved tokenizer."""
    folder = tmp_path_factory.mktemp("warm")
    build(Demo(folder, {"warm": chats(1, seed=99)}).recipe)
    return folder / ".tokenloom"


@pytest.fixture
def project(tmp_path, warm_cache):
    def make(sources, name="demo", **settings):
        shutil.copytree(warm_cache, tmp_path / name / ".tokenloom")
        return Demo(tmp_path / name, sources, **settings)

    return make
