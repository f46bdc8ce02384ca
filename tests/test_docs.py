"""Every recipe in the docs builds, on the files that its page shows before it."""

import re
from pathlib import Path

import pytest

from dagster_pipeline import build

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
FILE_BLOCK = re.compile(r'^```\w+ title="([^"]+)"\n(.*?)^```$', re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if '.yaml"' in page.read_text()], ids=lambda page: page.stem)
def test_recipes_build(page, tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    for name, content in FILE_BLOCK.findall(page.read_text()):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        if path.suffix == ".yaml":
            assert build(path)["splits"]["train"]["rows"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for target in re.findall(r"\]\((?!https?://|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
