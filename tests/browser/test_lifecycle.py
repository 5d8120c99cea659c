"""The viewer through reloads, restarts, long cells, saved notebooks and other front ends."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.browser.conftest import SETUP
from tests.browser.lab import Lab, Viewer

pytestmark = pytest.mark.slow

CELL = """
    def wave(x):
        return x.sin() * 2 + 1

    fast = thunderlab.jit(wave, fallback=False)
    fast(torch.randn(256, 256))
    thunderlab.explore(fast)
"""


@pytest.fixture
def own_lab(browser, server):
    lab = Lab(browser, server)
    lab.run(SETUP)
    yield lab
    lab.close()


def switch_c_off(view):
    view.switch("c").click()
    expect(view.root.locator(".tl-operation-box", has_text="sin")).to_be_visible()
    expect(view.regions).to_have_count(0)
    view.settle()


def test_reload_restart_and_another_notebook(own_lab):
    lab = own_lab
    view = lab.view(CELL)
    card = lab.sidebar().locator(".tl-card", has_text="wave")
    expect(card).to_contain_text("match eager")

    lab.reload()
    expect(card).to_contain_text("match eager")
    switch_c_off(view)
    expect(card.get_by_role("switch", name="c", exact=True)).not_to_be_checked()

    lab.open_notebook(lab.write_notebook())
    expect(lab.sidebar()).to_contain_text("Nothing is compiled yet")
    lab.open_notebook(lab.name)
    lab.cell(-1).locator(".cm-content").click()
    lab.page.keyboard.type("#")
    expect(card).to_contain_text("edited since it ran")

    lab.restart_kernel()
    expect(card).to_contain_text("no kernel holds this function")
    expect(view.switch("c")).to_be_disabled()
    lab.run(SETUP)
    switch_c_off(lab.view(CELL))


def test_saved_notebook_needs_no_kernel(own_lab):
    lab = own_lab
    lab.view(CELL)
    lab.command("docmanager:save")
    notebook = nbformat.read(lab.server.root / lab.name, as_version=4)
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert "match eager" in page
    assert "c_fusion_0" in page

    # A changed notebook is no longer trusted.
    notebook.cells[0].source += "\n# sent by a colleague"
    nbformat.write(notebook, lab.server.root / "received.ipynb")
    lab.command("docmanager:open", path="received.ipynb", kernelPreference={"shouldStart": False})
    expect(lab.cell(0)).to_contain_text("sent by a colleague")
    view = Viewer(lab.cell(-1))
    expect(view.regions).to_contain_text("c_fusion_0")
    expect(view.fact("Results")).to_contain_text("match eager")
    expect(view.root.locator(".tl-stale")).to_contain_text("Saved result")


def test_widget_works_without_the_extension(browser, server):
    lab = Lab(browser, server, with_extension=False)
    lab.run(SETUP)
    view = lab.view(CELL)
    expect(lab.page.locator("#thunderlab-sidebar")).to_have_count(0)
    expect(view.regions).to_contain_text("c_fusion_0")
    switch_c_off(view)
    lab.close()


def test_toggle_waits_for_the_running_cell(lab, tmp_path):
    view = lab.view(CELL)
    cell = lab.start(f"""
        import os, time
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.05)
        print("still fused:", "c_fusion" in str(thunderlab.last_traces(fast)[-1]))
    """)
    try:
        view.switch("c").click()
        expect(view.root.locator(".tl-progress")).to_contain_text("Waiting")
        view.button("Cancel").click()
        view.settle()
        view.switch("c").click()
        lab.page.wait_for_timeout(1000)
    finally:
        (tmp_path / "go").touch()
    expect(lab.finish(cell)).to_contain_text("still fused: True")
    expect(view.switch("c")).not_to_be_checked()
    view.settle()


def test_measuring_can_be_cancelled_from_its_own_cell(lab):
    cell = lab.start("""
        fast = thunderlab.jit(lambda x: (x * 2 + 1).sort().values, fallback=False)
        fast(torch.randn(4_000_000))
        thunderlab.explore(fast)
    """)
    view = Viewer(cell)
    view.button("Cancel").click()
    lab.finish(cell)
    view.settle()
    expect(view.fact("Time")).to_contain_text("not measured")


def test_output_does_not_keep_the_model_alive(lab):
    view = lab.view("""
        import gc, weakref
        from IPython.display import display
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        weight, fast = weakref.ref(model[0].weight), thunderlab.jit(model)
        fast(torch.randn(4, 8))
        display(thunderlab.explore(fast))
    """)
    assert lab.printed("del model, fast; gc.collect(); print(weight() is None)") == "True"
    expect(view.root.locator(".tl-stale")).to_contain_text("no kernel holds this function")
