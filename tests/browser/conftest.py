import pytest

from tests.browser.lab import Lab, chromium, jupyterlab
from thunderlab.report.export.html import render_page

SETUP = """
    %load_ext thunderlab
    import thunderlab, torch
    import torch.nn.functional as F
    from torch import nn
    torch.manual_seed(0);
"""


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as started:
        yield started


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def open_page(browser, tmp_path):
    """Shows a report as an offline page. The test fails if the viewer throws."""
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)

    def show(report):
        path = tmp_path / "report.html"
        path.write_text(render_page(report), encoding="utf-8")
        page.goto(path.as_uri())
        return page.locator("body")

    yield show
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def shared_lab(browser, server):
    lab = Lab(browser, server)
    lab.run(SETUP)
    yield lab
    lab.close()


@pytest.fixture
def lab(shared_lab):
    """The module's notebook, emptied. The test fails if the viewer throws."""
    shared_lab.open_notebook(shared_lab.name)
    shared_lab.command("notebook:clear-all-cell-outputs")
    shared_lab.errors.clear()
    yield shared_lab
    assert [e for e in shared_lab.errors if "blob:" in e or "thunderlab" in e] == []
