"""Small projects to build, and a browser that reaches nothing but loopback."""

import contextlib
import json
import shutil

from playwright.sync_api import sync_playwright
from projects import Project
from samples import MODEL

HOSTILE = "<script>document.title='run'</script> <img src=x> ``` **bold** [link](x) \x1b[31m \u202e"
HOSTILE_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Demo(Project):
    """A project that is saved at once. A source is its rows, or its settings with `rows`."""

    def __init__(self, folder, sources, **settings):
        super().__init__(folder, MODEL)
        for name, source in sources.items():
            self.add(name, **(source if isinstance(source, dict) else {"rows": source}))
        self.recipe = self.save(**settings)

    @property
    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())


@contextlib.contextmanager
def browser_page(width=1200):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        with contextlib.closing(browser):
            yield browser.new_page(viewport={"width": width, "height": 1000})
