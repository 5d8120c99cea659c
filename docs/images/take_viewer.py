"""Takes viewer.png in real JupyterLab: the second tutorial's slow loop, beside its model's graph.

Run `python docs/images/take_viewer.py` on a quiet machine, with the `test` extra installed and the
extension built. The times in the picture are those of that run.
"""

import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tests.browser.lab import Lab, Viewer, chromium, jupyterlab  # noqa: E402

TUTORIAL = ROOT / "notebooks" / "02-why-is-my-training-slow.ipynb"
NAME = "training.ipynb"
SPLIT = """() => {
    const { shell } = jupyterapp;
    const tab = shell.currentWidget;
    const notebook = [...shell.widgets("main")].find(each => each.context);
    shell.add(tab, "main", { mode: "split-right", ref: notebook.id });
    shell.collapseLeft();
}"""


def take(lab, picture):
    cells = nbformat.read(TUTORIAL, as_version=4).cells
    set_up, loop, *_ = (cell.source for cell in cells if cell.cell_type == "code")
    lab.page.set_viewport_size({"width": 1600, "height": 900})
    rename = "name => jupyterapp.shell.currentWidget.context.rename(name)"
    lab.page.evaluate(rename, NAME)
    lab.name = NAME
    lab.command("statusbar:toggle")
    lab.run(set_up)
    cell = lab.run(loop)
    run = Viewer(cell)
    run.settle()

    run.button("Open in a tab").click()
    tab = lab.page.locator(
        ".jp-MainAreaWidget:not(.jp-NotebookPanel)", has=lab.page.locator(".tl-viewer")
    )
    model = Viewer(tab)
    lab.page.evaluate(SPLIT)
    model.tab("Overview").locator(".tl-box").first.wait_for()
    cell.evaluate("node => node.scrollIntoView({ block: 'start' })")
    lab.page.mouse.move(800, 5)
    lab.page.wait_for_timeout(1500)  # The graph glides into place.
    lab.page.screenshot(path=picture)


def main():
    picture = Path(__file__).with_name("viewer.png")
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyterlab(Path(folder)) as server,
        chromium() as browser,
    ):
        lab = Lab(browser, server)
        take(lab, picture)
        lab.close()
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main()
