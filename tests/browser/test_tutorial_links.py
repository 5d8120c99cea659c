"""The tutorials link to the docs, which `.ci/lab` must therefore serve."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PATIENCE_MS, jupyterlab

CHECKOUT = Path(__file__).parent.parent.parent


@pytest.mark.slow
def test_a_tutorials_link_opens_the_docs(browser, tmp_path, monkeypatch):
    root = tmp_path / "root"
    for folder in (".ci", "docs", "notebooks"):
        shutil.copytree(CHECKOUT / folder, root / folder)
    (root / ".ci" / "setup").write_text(f"cd '{root}'\n")  # All is installed already.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with jupyterlab(tmp_path, launcher=root / ".ci" / "lab") as server:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{server.url}/lab/tree/notebooks/01-first-look.ipynb?token={server.token}")
        page.locator('.jp-MarkdownCell a[href*="docs/magic.md"]').first.click()
        title = (CHECKOUT / "docs" / "magic.md").read_text().splitlines()[0].lstrip("# ")
        expect(page.locator(".jp-MarkdownViewer h1")).to_contain_text(title.replace("`", ""))
        page.close()
