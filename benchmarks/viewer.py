"""How quickly the viewer answers: on GPT-2 and on a 20,000-node trace in real JupyterLab, and on
the offline page of a GPU profile with a million events.

Times are taken in the page, from the event to the frame that shows its result.
Run `python benchmarks/viewer.py` from a checkout with the `test` extra installed. With
`profile` or `traces`, it runs only that part.
"""

import json
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import thunderlab
from tests.browser.lab import Lab, Viewer, chromium, jupyterlab
from tests.profiles.building import AUTOGRAD, MAIN, Built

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


# The lengths of 60 frames, each of which follows one turn of the wheel over the lanes.
WHEEL = """async (canvas, turn) => {
    const frame = () => new Promise(requestAnimationFrame), lengths = [];
    const { x, width } = canvas.getBoundingClientRect();
    await frame();
    for (let last = performance.now(); lengths.length < 60; last += lengths.at(-1)) {
        canvas.dispatchEvent(new WheelEvent("wheel", { clientX: x + width / 2, ...turn }));
        await frame();
        lengths.push(performance.now() - last);
    }
    return lengths;
}"""
# In turn, each from where the last one ended.
GESTURES = {
    "zoom in from the whole": {"ctrlKey": True, "deltaY": -6},
    "pan over a few steps": {"deltaX": 20},
    "zoom in to a few layers": {"ctrlKey": True, "deltaY": -6},
    "zoom in to single kernels": {"ctrlKey": True, "deltaY": -4},
    "pan with launch arrows": {"deltaX": 20},
    "zoom out to the whole": {"ctrlKey": True, "deltaY": 16},
}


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


def training_step(built, step, start, rng):
    """Adds about 10,000 events with the arguments and arrows that Kineto gives. Returns its end."""
    now = free = start
    for thread in (MAIN, AUTOGRAD):
        for layer in range(50):
            began = now
            for position in range(25):
                kind, length = rng.randrange(40), round(rng.lognormvariate(2.5, 1), 3)
                shapes = {"Input Dims": [[8, 512, 64 * kind]] * 2, "Input type": ["float"] * 2}
                outer = "autograd::engine::evaluate_function: Op" if thread != MAIN else "aten::op"
                built.op(f"{outer}{kind}", now, 14, thread, **shapes)
                begins = max(free + 1, now + 12)
                name = f"void at::native::kernel_{kind}<4, at::native::Functor<float>>(int, float*)"
                grid = {"grid": [kind + position, 1, 1], "block": [128, 1, 1]}
                inner = f"aten::inner{kind}"
                built.kernel(name, now + 4, begins, length, op=inner, thread=thread, **grid)
                for end, event in zip("sf", built.events[-2:], strict=True):
                    place = {key: event[key] for key in ("pid", "tid", "ts")}
                    link = {"id": event["args"]["correlation"], "cat": "ac2g", "name": "ac2g"}
                    built.events.append({"ph": end, **place, **link})
                now, free = now + round(rng.uniform(15, 30), 3), begins + length
            if thread == MAIN:
                built.python(f"nn.Module: Block_{layer}", began - 0.5, now - began)
            elif layer % 10 == 9:
                built.all_reduce(now + 2, free, 2000)
                now += 10
    end = max(now, free + 2000)
    built.call("cudaStreamSynchronize", now, end - now)
    built.range(f"ProfilerStep#{step}", start - 1, end - start + 2)
    return end + 100


def write_profile(path, steps=100):
    """A step at a time, so that the peak of memory is left for loading to set."""
    built, rng, now = Built(), random.Random(0), 0
    with path.open("w") as file:
        for step in range(steps):
            now = training_step(built, step, now, rng)
            file.write(("," if step else '{"traceEvents": [') + json.dumps(built.events)[1:-1])
            built.events.clear()
        file.write("]}")


def show(name, figure):
    print(f"  {name:<40}{figure}", flush=True)


def open_profile(source, page):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before, started = peak(), time.process_time()
    view = thunderlab.load(source)
    loaded, added = time.process_time(), peak() - before
    view.save(page)
    print(f"A profile of {view.report['profile']['ranks'][0]['totals']['events']:,} events")
    show("its file", f"{source.stat().st_size / 2**20:7.0f} MiB")
    show("load", f"{loaded - started:7.1f} s of CPU, {added:.0f} MiB more at the peak")
    size = page.stat().st_size / 2**20
    show("save as a page", f"{time.process_time() - loaded:7.1f} s of CPU, {size:.1f} MiB")


def measure_lanes(browser, path):
    """A frame takes at least 16.7 ms. The CPU time of the page's thread shows what is to spare."""
    page = browser.new_page(viewport={"width": 1600, "height": 900})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def metric(name):
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == name)

    page.goto(path.as_uri())
    tab = page.get_by_role("tab", name="Timeline")
    tab.wait_for()
    show("first screen", f"{page.evaluate('performance.now()'):7.0f} ms")
    show("open Timeline", f"{after_click(tab, '[data-arrows]'):7.0f} ms")
    canvas = page.get_by_role("application", name="Lanes")
    for name, turn in GESTURES.items():
        before = metric("TaskDuration")
        frames = sorted(canvas.evaluate(WHEEL, turn))
        busy = 1000 * (metric("TaskDuration") - before) / len(frames)
        median, worst = statistics.median(frames), frames[-1]
        show(name, f"{median:7.1f} ms a frame, at worst {worst:.0f}; {busy:.1f} ms of CPU")
    show("the page's heap", f"{metric('JSHeapUsedSize') / 2**20:7.0f} MiB")
    page.close()


def main():
    parts = sys.argv[1:] or ["profile", "traces"]
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        folder = Path(name)
        if "profile" in parts:
            write_profile(folder / "profile.json")
            open_profile(folder / "profile.json", folder / "profile.html")
            measure_lanes(browser, folder / "profile.html")
        if "traces" in parts:
            with jupyterlab(folder) as server:
                for title, code in WORKLOADS.items():
                    lab = Lab(browser, server)
                    lab.context.set_default_timeout(600_000)
                    print(title)
                    for name, milliseconds in measure(lab, code).items():
                        show(name, f"{milliseconds:7.0f} ms")
                    lab.close()


if __name__ == "__main__":
    main()
