"""The main job, then each question that the viewer answers, with a planted answer."""

import json
import re
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Viewer

slow = pytest.mark.slow

BLOCK = """
    def block(x, w):
        squashed = torch.tanh(x * 2 + 1)
        mixed = squashed @ w
        return torch.sigmoid(mixed) * 3 + 1

    x, w = torch.randn(256, 256), torch.randn(256, 256)
    fast = thunderlab.jit(block, fallback=False, executors=["c"])
    fast(x, w)
    thunderlab.explore(fast)
"""

STACK = """
    class Layer(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.linear = nn.Linear(64, 64)
            self.gain = gain

        def forward(self, x):
            grown = torch.exp(self.linear(x).tanh() * self.gain)
            return grown - grown.mean(-1, keepdim=True)

    class Stack(nn.Module):
        def __init__(self, gains):
            super().__init__()
            self.layers = nn.ModuleList(map(Layer, gains))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    fast = thunderlab.jit(Stack({gains}), fallback=False)
    fast(torch.randn(128, 64)).sum().backward()
    thunderlab.explore(fast)
"""


def tick_labels(view):
    labels = view.main.locator(".tl-chart .ytick text")
    expect(labels.first).to_be_visible()
    return [text.strip() for text in labels.all_text_contents()]


def test_cell_shows_a_region_that_a_switch_removes_and_the_sidebar_lists(lab):
    view = lab.view("""
        %%thunder
        def activate(x):
            return torch.tanh(x * 2 + 1) * torch.sigmoid(x)
        y = activate(torch.randn(512, 512))
    """)
    view.call("eval").get_by_role("button").click()
    region = view.regions
    expect(region).to_contain_text("c_fusion_0")
    expect(view.fact("Results")).to_contain_text("match eager")
    region.locator("text").first.click()
    expect(view.inspector.locator(".tl-generated .tl-line").first).to_be_visible()
    view.tab("Time", "Kernels")
    assert "c_fusion_0" in tick_labels(view)
    time_before = view.fact("Time").inner_text()

    view.switch("c").click()
    expect(view.switch("c")).not_to_be_checked()
    expect(view.main.locator(".ytick", has_text="tanh")).to_be_visible()
    assert "c_fusion_0" not in tick_labels(view)
    assert view.fact("Time").inner_text() != time_before
    view.tab("Overview")
    expect(view.root.locator(".tl-operation-box", has_text="tanh")).to_be_visible()
    expect(view.regions).to_have_count(0)

    card = lab.sidebar().locator(".tl-card", has_text="activate")
    expect(card).to_have_attribute("aria-current", "true")
    card.get_by_role("switch", name="c", exact=True).click()
    expect(region).to_be_visible()
    view.settle()
    card.get_by_role("button", name="Open").click()
    opened = Viewer(lab.main_area())
    opened.tab("Overview")
    expect(opened.regions).to_contain_text("c_fusion_0")


def test_text_that_looks_like_markup_shows_as_typed(lab):
    name = "<script>window.hit=1</script>\"'&amp;ü$x$"
    view = lab.view(f"""
        class Inner(nn.Module):
            def forward(self, x):
                return x.sin() * 2  # <img src=x onerror="hit=1"> 日本語
        Inner.__name__ = "<b>é</b>"
        model = nn.Sequential()
        model.add_module({name.replace(".", "")!r}, Inner())
        model.add_module("last", nn.Linear(64, 64))
        fast = thunderlab.jit(model, fallback=False)
        fast(torch.randn(64, 64))
        thunderlab.explore(fast)
    """)
    name = name.replace(".", "")
    expect(view.main.locator(".tl-cost-row", has_text=name)).to_be_visible()
    expect(view.main.locator(".tl-viewport text", has_text=name)).to_be_visible()
    view.search("<script>")
    expect(view.inspector).to_contain_text(name)
    expect(view.inspector).to_contain_text("<b>é</b>")
    view.tab("Time", "Modules")
    assert name in tick_labels(view)
    for tab in ("Source", "Stages"):
        view.tab(tab)
        expect(view.line('<img src=x onerror="hit=1"> 日本語')).to_be_visible()
    assert view.root.locator("script, img").count() == 0
    assert lab.page.evaluate("[window.hit, window.windowhit]") == [None, None]


@slow
def test_time_finds_a_slow_line(lab):
    view = lab.view("""
        def sluggish(x, big):
            small = x.tanh() + 1
            slow = torch.sort(big * 2).values
            return small, slow

        fast = thunderlab.jit(sluggish, fallback=False)
        fast(torch.randn(8), torch.randn(64, 4096))
        thunderlab.explore(fast)
    """)
    expect(view.main.locator(".tl-cost-row").first).to_contain_text("slow = torch.sort")
    view.tab("Time", "Kernels")
    assert "sort" in tick_labels(view)[0]
    captions = view.main.locator(".textpoint text").all_text_contents()
    shares = [float(re.search(r"([\d.]+)%", caption)[1]) for caption in captions]
    assert sum(shares) == pytest.approx(100, abs=2)

    view.tab("Lines")
    expect(view.main.locator(".ytick").first).to_contain_text("slow = torch.sort")
    view.main.locator(".barlayer .point").first.click(force=True)
    expect(view.inspector.locator(".tl-line.tl-lit")).to_contain_text("slow = torch.sort")
    view.tab("Timeline")
    expect(view.main.locator(".ytick")).to_have_text("host")
    view.tab("Roofline")
    expect(view.main).to_contain_text("GFLOP/s")


@slow
def test_stages_show_what_a_pass_changed(lab):
    view = lab.view("""
        def twice(x):
            return x.cos() + x.cos()

        fast = thunderlab.jit(twice, fallback=False)
        fast(torch.randn(64))
        thunderlab.explore(fast)
    """)
    stages = view.tab("Stages").locator(".tl-stage")
    cosines = view.main.locator(".tl-line.tl-pickable:not(.tl-removed)", has_text="= cos(")
    stages.filter(has_text="capture").click()
    expect(cosines).to_have_count(2)
    merging = stages.filter(has_text="common subexpressions").first
    expect(merging.locator(".tl-badge")).to_have_text("1")
    merging.click()
    expect(cosines).to_have_count(1)
    view.tab("Edits")
    expect(view.main.locator(".tl-removed")).to_contain_text("cos")
    view.tab("Graph")
    expect(view.main.locator(".tl-operation-box.tl-gone", has_text="cos")).to_have_count(1)
    view.main.locator(".tl-idle").first.click()
    expect(view.main).to_contain_text("changed nothing")
    view.tab("Code")
    stages.first.click()
    expect(view.line("def ")).to_contain_text("prologue")


@slow
def test_one_selection_crosses_views_stages_and_directions(lab):
    view = lab.view(STACK.format(gains=[1.0] * 6))
    expect(view.main.locator(".tl-stack-box").first).to_be_visible()
    view.search("layers.4")
    expect(view.main.locator(".tl-frame-label.tl-lit")).to_contain_text("layers.4")

    stages = view.tab("Stages").locator(".tl-stage")
    stages.filter(has_text="capture").click()
    view.search("tanh layers.4")
    expect(view.main.locator(".tl-line.tl-lit", has_text="= tanh(")).to_have_count(1)
    stages.last.click()
    view.main.locator(".tl-section", has_text="backward").locator(".tl-stage").last.click()
    expect(view.main.locator(".tl-line.tl-lit", has_text="c_fusion").first).to_be_visible()
    expect(view.inspector.locator(".tl-table")).to_contain_text(
        re.compile("forward.*backward|backward.*forward")
    )
    view.tab("Source")
    expect(view.main.locator(".tl-line.tl-lit").first).to_contain_text("grown = torch.exp")


@slow
def test_fusion_names_the_blocker(lab):
    view = lab.view(BLOCK)
    view.main.locator(".tl-box-title", has_text="tanh").click()
    expect(view.inspector).to_contain_text("c took it")
    view.main.locator(".tl-box-title", has_text="sigmoid").click(modifiers=["Shift"])
    expect(view.inspector.locator(".tl-answer")).to_contain_text("A matmul lies between them")
    expect(view.inspector.locator(".tl-answer")).to_contain_text("a tuned library runs it")

    view.tab("Fusion")
    second = view.main.get_by_role("searchbox", name="Second operation")
    second.fill("mul")
    second.press("Enter")
    expect(view.inspector).to_contain_text("They run together, in c_fusion_0")
    view.inspector.get_by_role("button", name="c_fusion_0").click()
    expect(view.inspector).to_contain_text("Reads and writes 524 kB")


@slow
def test_toggles_change_the_live_function_and_keep_the_earlier_run(lab):
    view = lab.view(BLOCK)
    kernels = "print(str(thunderlab.last_traces(fast)[-1]).count('= c_fusion'))"
    view.search("c_fusion_0")
    view.button("Unfuse this region").click()
    changes = view.tab("Executors").locator(".tl-comparison")
    expect(changes).to_contain_text("1 fewer")
    view.settle()
    expect(changes.locator("tr", has_text="Time")).to_contain_text(
        re.compile("faster|slower|no detectable difference")
    )
    expect(changes.locator(".tl-code").first).to_contain_text("c_fusion_1")
    assert lab.printed(kernels) == "1"
    view.button("Fuse again").click()
    expect(changes).to_contain_text("1 more")
    assert lab.printed(kernels) == "2"

    view.switch("gemm").click()
    expect(view.main.locator(".tl-magic")).to_contain_text("gemm,c")
    view.button("Move c earlier").click()
    expect(view.main.locator(".tl-magic")).to_contain_text("c,gemm")
    view.settle()
    view.button("Copy").click()
    assert lab.page.evaluate("navigator.clipboard.readText()").startswith("%%thunder --executors")
    if lab.printed("print(torch.cuda.is_available())") == "False":
        expect(view.main.locator("tr", has_text="cudagraphs")).to_contain_text("Unavailable: ")


@slow
def test_recompile_names_the_guard_and_marks_the_old_result(lab):
    view = lab.view("""
        mode = "narrow"
        def scaled(x):
            return x.exp() * (2 if mode == "narrow" else 3)

        fast = thunderlab.jit(scaled, fallback=False)
        fast(torch.randn(64))
        thunderlab.explore(fast)
    """)
    lab.run("mode = 'wide'; fast(torch.randn(64));")
    expect(view.root.locator(".tl-stale")).to_contain_text("has changed")
    view.button("Show the latest").click()
    event = view.tab("Recompiles (1)").locator(".tl-event")
    expect(event).to_contain_text(re.compile("mode.* was 'narrow', now 'wide'"))
    expect(event).to_contain_text("return x.exp()")
    expect(view.root.locator(".tl-stale")).to_have_count(0)


@slow
def test_numerics_finds_an_overflow_in_layer_3(lab):
    view = lab.view(STACK.format(gains=[1.0, 1.0, 1.0, 1000.0, 1.0]))
    view.fact("Results").click()
    view.button("Find the first NaN or drift").click()
    facts = view.main.locator(".tl-diagnosis .tl-facts")
    expect(facts).to_contain_text("layers.3")
    expect(facts).to_contain_text("exp")
    expect(facts).to_contain_text("forward")


@slow
def test_numerics_does_not_pass_over_a_nan_that_eager_has_too(lab):
    view = lab.view("""
    import torch, thunderlab
    fast = thunderlab.jit(lambda x: (x * 2, (x - 5).sqrt()))
    fast(torch.ones(8))
    thunderlab.explore(fast)
    """)
    view.fact("Results").click()
    first = view.main.locator("tr", has_text="output").first
    expect(first).to_contain_text("holds NaN or infinity")
    expect(first).not_to_contain_text("matches")


@slow
def test_numerics_blames_a_wrong_kernel(lab):
    view = lab.view(
        BLOCK.replace(
            "thunderlab.explore(fast)",
            """nodes = thunderlab.last_traces(fast)[-1].nodes
    kernel = next(node.op for node in nodes if node.op.name == "c_fusion_1")
    right = kernel.run
    kernel.run = lambda *inputs: [result + 0.5 for result in right(*inputs)]
    thunderlab.explore(fast)""",
        )
    )
    view.fact("Results").click()
    view.button("Find the first NaN or drift").click()
    diagnosis = view.main.locator(".tl-diagnosis")
    expect(diagnosis).to_contain_text("c_fusion_1")
    expect(diagnosis.locator(".tl-facts > :last-child")).to_have_text("c")


@slow
def test_memory_finds_the_large_tensor_and_frees_the_replay_inputs(lab):
    view = lab.view("""
        def hungry(x):
            huge = torch.outer(x, x).cumsum(0)
            return (huge @ x).sum()

        fast = thunderlab.jit(hungry, fallback=False)
        fast(torch.randn(1000, requires_grad=True))
        thunderlab.explore(fast)
    """)
    view.tab("Memory")
    expect(view.main.locator(".tl-chart")).to_contain_text("peak")
    for title in ("Live at the peak", "Saved for backward"):
        largest = view.main.locator(".tl-section", has_text=title).locator("tr").nth(1)
        expect(largest).to_contain_text("4.00 MB")
        expect(largest).to_contain_text("huge")
    expect(view.main).to_contain_text("hold 4.00 kB")
    view.button("Free them").click()
    expect(view.main).to_contain_text("The replay inputs are gone")


@slow
def test_exports_open_without_the_notebook(lab, tmp_path):
    view = lab.view(BLOCK)
    view.tab("Stages")
    view.search("c_fusion_1")
    offline = lab.context.browser.new_context(offline=True)
    page = offline.new_page()
    page.goto(view.export("Offline page", tmp_path / "sent.html").as_uri())
    sent = Viewer(page.locator("body"))
    expect(sent.main.locator(".tl-line.tl-lit", has_text="c_fusion_1")).to_be_visible()
    expect(sent.switch("c")).to_be_disabled()
    sent.tab("Overview")
    expect(sent.regions).to_have_count(2)

    lab.run(f"thunderlab.explore(fast).save({str(tmp_path / 'saved.html')!r});")
    page.goto((tmp_path / "saved.html").as_uri())
    expect(sent.regions).to_have_count(2)
    sent.tab("Time", "Kernels")
    assert "c_fusion_1" in tick_labels(sent)
    offline.close()

    assert "cluster_" in view.export("Graph (DOT)", tmp_path / "graph.dot").read_text()
    drawing = ElementTree.parse(view.export("Graph (SVG)", tmp_path / "graph.svg"))
    assert "sigmoid" in "".join(drawing.getroot().itertext())
    trace = json.loads(view.export("Chrome trace", tmp_path / "trace.json").read_text())
    assert {"c_fusion_0", "c_fusion_1"} <= {
        e["name"] for e in trace["traceEvents"] if e["ph"] == "X"
    }

    report = view.export("Report (JSON)", lab.server.root / "sent.thunderlab.json")
    assert "ipykernel_" not in report.read_text()
    expect(lab.view("thunderlab.load('sent.thunderlab.json')").regions).to_have_count(2)
    lab.command("docmanager:open", path=report.name)
    expect(Viewer(lab.main_area()).regions).to_have_count(2)
