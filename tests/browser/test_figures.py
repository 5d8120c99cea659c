"""Time, Source and Memory: one figure for one thing in every view, and planted answers."""

import copy
import random
import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from transformers.activations import NewGELUActivation

import thunderlab
from tests.browser.lab import Viewer
from tests.models.families import NAMES, training_report
from thunderlab.report.document.costs import cost_of, total
from thunderlab.report.profile import timing

TIME = r"≈?[\d.]+ [mµ]?s"
BOX_TEXTS = """boxes => boxes.map(box => [
    +box.dataset.module,
    [...box.querySelectorAll("tspan, text:not(:has(tspan))")].map(t => t.textContent).join(" "),
])"""


def assert_shows(text, cost):
    """The first time in `text` is `cost` to three digits, and is marked if it is an estimate."""
    number, unit = re.search(TIME, text)[0].split()
    seconds = float(number.lstrip("≈")) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit]
    assert seconds == pytest.approx(cost.seconds, rel=0.006, abs=6e-9), text
    assert number.startswith("≈") == bool(cost.estimated), text


def fact(view, label):
    return view.inspector.locator(f".tl-facts > :text-is('{label}') + *")


def frame(view, text):
    return view.main.locator(".tl-flame-frame", has_text=re.compile(text)).first


def shares_of(report, table):
    return {each["index"]: each for each in report["timings"][table]}


@pytest.mark.parametrize("name", NAMES)
def test_a_modules_time_is_the_same_in_every_view(name, open_page):
    report = training_report(name)
    whole, own = shares_of(report, "inclusive_modules"), shares_of(report, "modules")
    paths = [module["path"] for module in report["modules"]]
    view = Viewer(open_page(report))

    for phase in ("forward", "backward"):
        view.tab(phase.capitalize())
        boxes = view.main.locator(":is(.tl-box, .tl-frame-label)[data-module]")
        expect(boxes.first).to_be_attached()
        drawn = boxes.evaluate_all(BOX_TEXTS)
        indexes = [index for index, _ in drawn]
        timed = [
            (at, text) for at, text in drawn if indexes.count(at) == 1 and re.search(TIME, text)
        ]
        assert timed
        for index, text in timed:
            assert_shows(re.search(f"{TIME} ·", text)[0], cost_of(whole[index], [phase]))

    for row in view.main.locator(".tl-cost-row").all():
        label, figure, _, *remark = row.locator("> *").all_text_contents()
        pattern, _, kind = re.match(r"(\S+)( \((\w+)\))?", label).groups()
        copies = [
            index
            for index, module in enumerate(report["modules"])
            if re.fullmatch(
                re.escape(pattern).replace(r"\*", r"\d+"), paths[index] or module["type"]
            )
            and kind in (None, module["type"])
            and index in whole
        ]
        if len({report["modules"][index]["type"] for index in copies}) > 1:
            continue
        assert_shows((remark or [figure])[0], total(cost_of(whole[at]) for at in copies))
        assert_shows(figure, total(cost_of(own[at]) for at in copies if at in own))

    view.tab("Time", "Each layer")
    frames = view.main.locator(".tl-flame-module")
    expect(frames.first).to_be_visible()
    drawn = frames.evaluate_all("all => all.map(f => [+f.dataset.module, f.textContent])")
    labelled = [(index, text) for index, text in drawn if text]
    assert len(labelled) > 2
    for index, text in labelled:
        assert_shows(re.search(f"{TIME}$", text)[0], cost_of(whole[index]))

    view.tab("Source")
    named = [at for at in whole if paths.count(paths[at]) == 1 and cost_of(whole[at]).seconds]
    for index in random.Random(0).sample([at for at in named if paths[at]], 3):
        view.search(paths[index])
        expect(view.inspector.locator(".tl-title").first).to_have_text(paths[index])
        assert_shows(fact(view, "Time").inner_text(), cost_of(whole[index]))
        assert_shows(view.main.locator(".tl-source-bar").inner_text(), cost_of(whole[index]))
        view.main.locator(".tl-source .tl-code").evaluate("code => code.scrollTo(0, 0)")
        outermost = view.main.locator(".tl-source .tl-line[style='top: 18px;'] .tl-cost")
        assert_shows(outermost.inner_text(), cost_of(whole[index]))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(64, 64, bias=False), NewGELUActivation()

    def forward(self, x):
        hidden = self.activation(self.linear(x))
        return (hidden.abs() ** 1.37).erf() + x


@pytest.fixture(scope="module")
def planted():
    """Each of three layers' forward kernels takes 1 ms, and every other node 10 µs."""
    model = nn.Sequential(Layer(), Layer(), Layer())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step(x):
        return model(x).sum()

    def planted_parts(clock):
        for node, samples in clock.samples.items():
            is_slow = clock.phases[node] == "forward" and node.op.name.startswith("c_fusion")
            samples[:] = [1e-3 if is_slow else 1e-5]
        return host_parts(clock)

    host_parts = timing._host_parts
    fast = thunderlab.jit(step, executors=["c"], fallback=False)
    fast(torch.randn(8, 64)).backward()
    optimizer.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_BUDGET", 0.0)
        patch.setattr(timing, "_host_parts", planted_parts)
        patch.setattr(timing, "_remainder", lambda *_: [{"label": "guards", "seconds": 1e-4}])
        return thunderlab.explore(fast).report


def test_overview_says_what_its_list_leaves_out(planted, open_page):
    view = Viewer(open_page(planted))
    first = view.main.locator(".tl-cost-row").first
    expect(first).to_contain_text(re.compile(rf"^\* \(Layer\)\s.\s3≈.*without submodules; {TIME}"))
    expect(view.main.locator(".tl-summary")).to_contain_text("100 µs of overhead")


def test_the_flame_chart_ranks_a_kernels_operations_and_zooms(planted, open_page):
    view = Viewer(open_page(planted))
    view.tab("Time")
    operations = frame(view, "^pow ≈")
    expect(operations).to_have_class(re.compile("tl-estimated"))
    operations.hover()
    expect(view.main.locator(".tl-flame-readout")).to_contain_text("estimated part")

    view.tab("Each layer")
    sheet, second = view.main.locator(".tl-flame-sheet"), frame(view, "^1 ")

    def share_of_width():
        return second.bounding_box()["width"] / sheet.bounding_box()["width"]

    assert share_of_width() == pytest.approx(1 / 3, abs=0.03)
    second.click()
    expect(view.inspector.locator(".tl-title").first).to_have_text("model.1")
    assert share_of_width() == pytest.approx(1)
    sheet.press("d")
    assert share_of_width() == pytest.approx(0.8, abs=0.01)
    view.button("Fit").click()
    sheet.press("w")
    assert share_of_width() == pytest.approx(1 / 3 / 0.7, abs=0.04)

    view.tab("As it ran")
    frame(view, "^c_fusion_1 ").click()
    parts = view.inspector.locator(".tl-section", has_text="by operation, estimated")
    expect(parts.locator("td").first).to_have_text("pow")
    expect(fact(view, "Time")).to_have_text(re.compile("^1 ms"))
    expect(fact(view, "Modules")).to_contain_text("model.1.activation")


def test_source_starts_with_the_users_code_and_folds_libraries(planted, open_page):
    view = Viewer(open_page(planted))
    lines = view.tab("Source").locator(".tl-source .tl-line")
    titles = view.main.locator(".tl-source .tl-title .tl-text")
    expect(titles).to_have_text(
        [re.compile(each) for each in ("▾ step", "▾ Layer.forward", "▸ NewGELUActivation.forward")]
    )
    nodes = sum(each["seconds"] for each in planted["timings"]["nodes"])
    calling = lines.filter(has_text="return model(x)").locator(".tl-cost")
    assert_shows(calling.inner_text(), total([])._replace(seconds=nodes))
    expect(lines.filter(has_text="torch.tanh")).to_have_count(0)
    titles.last.click()
    expect(lines.filter(has_text="torch.tanh")).to_contain_text("≈")
    view.main.get_by_role("button", name="Hottest line").click()
    expect(view.main.locator(".tl-source .tl-lit")).to_contain_text("** 1.37")


def test_memory_is_split_by_kind_and_module(planted, open_page):
    view = Viewer(open_page(planted))
    kinds = view.tab("Memory").locator(".tl-memory-kinds")
    for label in ("Weights", "Optimizer state"):
        expect(kinds).to_contain_text(f"{label}49.2 kB")
    row = view.main.locator(".tl-memory-modules tr", has_text="linear")
    expect(row.locator("td").nth(3)).to_have_text("49.2 kB")
    saved = kinds.locator("b").last.inner_text()
    expect(view.main).to_contain_text(f"Saved for backward, beyond inputs and weights: {saved}")
    view.button("Submodules of model").click()
    expect(row).to_have_count(0)


def test_an_older_reports_figures_keep_their_meaning(planted, open_page):
    report = copy.deepcopy(planted)
    timings = report["timings"]
    del timings["inclusive_modules"], timings["inclusive_lines"]
    for entry in (*timings["nodes"], *timings["modules"], *timings["lines"]):
        del entry["parts" if "node" in entry else "estimated"]
    for field in ("saved_bytes", "kinds", "modules", "resident"):
        del report["memory"][field]
    view = Viewer(open_page(report))
    view.tab("Time")
    expect(frame(view, "^model ")).to_contain_text("≈")
    expect(view.tab("Source")).to_contain_text("without what it calls")
    expect(view.tab("Memory")).to_contain_text("Saved for backward, with inputs and weights")
