"""Jupyter Notebook 7 takes JupyterLab's extensions, but shows one document and no tabs."""

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import SETUP
from tests.browser.lab import Lab, Viewer

pytestmark = pytest.mark.slow


def test_open_covers_the_page_and_the_viewer_stays_live(browser, server):
    lab = Lab(browser, server, in_notebook_7=True)
    lab.run(SETUP + "    x = torch.randn(256, 256)")
    in_cell = lab.view("%%thunder\ny = x.sin() * 2 + 1")
    in_cell.button("Open in a tab").click()

    cover = lab.page.get_by_role("dialog")
    opened = Viewer(cover)
    assert opened.root.bounding_box()["width"] == lab.page.viewport_size["width"]
    opened.switch("c").click()
    expect(opened.switch("c")).not_to_be_checked()
    opened.settle()
    cover.get_by_role("button", name="Back to the notebook").click()
    expect(cover).to_have_count(0)
    expect(in_cell.switch("c")).not_to_be_checked()

    lab.sidebar().get_by_role("button", name="Open", exact=True).click()
    expect(Viewer(cover).fact("Results")).to_contain_text("match eager")
    assert [each for each in lab.errors if "blob:" in each or "thunderlab" in each] == []
    lab.close()
