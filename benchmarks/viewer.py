"""How quickly the viewer answers, in real JupyterLab: on GPT-2 and on a 20,000-node trace.

Times are taken in the page, from the event to the frame that shows its result.
Run `python benchmarks/viewer.py` from a checkout with the `test` extra installed.
"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.browser.lab import Lab, Viewer, chromium, jupyterlab

SETUP = "%load_ext thunderlab\nimport thunderlab, torch"
WORKLOADS = {
    "GPT-2, 12 layers, forward and backward": """
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).eval()
        tokens = torch.randint(0, 50257, (1, 32))
        fast = thunderlab.jit(model, fallback=False)
        fast(tokens, labels=tokens).loss.backward()
    """,
    "20,000 operations, unfused": """
        def chain(x):
            for _ in range(5000):
                x = torch.tanh(x * 0.9 + 0.1).flip(0)
            return x
        fast = thunderlab.jit(chain, fallback=False, executors=["torch"])
        fast(torch.randn(64))
    """,
}

# Milliseconds from a click on the element to the first frame that shows `until`.
TIMER = """async (element, until) => {
    const frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    const start = performance.now();
    element.click();
    do await frame(); while (!document.querySelector(until));
    return performance.now() - start;
}"""
NOTE_ARRIVAL = """() => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    window.arrival = null;
    kernel.iopubMessage.connect((_, message) => {
        if (message.content.data?.type === "report") window.arrival ??= performance.now();
    });
    window.firstScreen = new Promise(done => {
        const look = () => document.querySelector(".tl-viewport svg")
            ? done(performance.now() - window.arrival) : requestAnimationFrame(look);
        look();
    });
}"""


def after_click(element, until=".tl-viewer"):
    return element.evaluate(TIMER, until)


def measure(lab, code):
    lab.run(SETUP)
    lab.run(code)
    lab.run("thunderlab.explore(fast).report;")
    times = {}
    for attempt in ("first screen, first time", "first screen, again"):
        lab.command("notebook:clear-all-cell-outputs")
        if "again" in attempt:
            lab.run("thunderlab.explore(fast).measure();")  # a report that the page has not seen
        lab.page.evaluate(NOTE_ARRIVAL)
        view = Viewer(lab.run("thunderlab.explore(fast)"))
        times[attempt] = lab.page.evaluate("firstScreen")

    rows = view.main.locator(".tl-cost-row").all()
    times["select a module or line"] = statistics.median(after_click(row) for row in rows * 3)
    for name, until in (("Time", ".tl-flame-frame"), ("Stages", ".tl-line")):
        times[f"open {name}"] = after_click(view.root.get_by_role("tab", name=name).first, until)
    lines = view.main.locator(".tl-line.tl-pickable")
    times["select a trace line"] = statistics.median(after_click(lines.nth(i)) for i in range(15))

    times["open Fusion"] = after_click(view.root.get_by_role("tab", name="Fusion"), ".tl-box")

    if view.switch("c").is_checked():
        after_click(view.switch("c"), ".tl-viewer:has(.tl-progress[hidden]) .tl-compared")
        switched_on = '.tl-header [data-executor="c"][aria-checked="true"][aria-busy="false"]'
        times["toggle c back on, to its new trace"] = after_click(view.switch("c"), switched_on)
    return times


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyterlab(Path(folder)) as server,
        chromium() as browser,
    ):
        for title, code in WORKLOADS.items():
            lab = Lab(browser, server)
            lab.context.set_default_timeout(600_000)
            print(title)
            for name, milliseconds in measure(lab, code).items():
                print(f"  {name:<40}{milliseconds:7.0f} ms", flush=True)
            lab.close()


if __name__ == "__main__":
    main()
