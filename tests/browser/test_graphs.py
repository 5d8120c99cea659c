"""The graphs of Overview, Stages and Fusion, on programs whose answers are known."""

import copy
import json
import re

import pytest
import torch
import torch.nn.functional as F
from playwright.sync_api import expect
from torch import nn

import thunderlab
from tests.browser.graphs import GraphViewer
from tests.report.programs import explored, randn
from tests.report.test_schema import OLD_REPORT
from thunderlab.executors.gemm import tuning
from thunderlab.jupyter.comm.snapshot import _cuts

WIDTH, LENGTH = 64, 32
HOT = "blocks.2.attention.k"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = [
            each(x).view(1, LENGTH, 2, -1).transpose(1, 2) for each in (self.q, self.k, self.v)
        ]
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.down(F.gelu(self.up(self.after(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "fastest", lambda *_: tuning.Provider.OWN)
        fast = thunderlab.jit(Model(), executors=["gemm", "c"], fallback=False)
        fast(torch.randint(50, (1, LENGTH))).backward()
        return thunderlab.explore(fast).report


@pytest.fixture
def view(measured, open_page):
    """`HOT` takes 5 ms forward, and all else next to nothing."""
    report = copy.deepcopy(measured)
    paths = dict(enumerate(module["path"] for module in report["modules"]))
    for kind, holds in (("modules", HOT.__eq__), ("inclusive_modules", HOT.startswith)):
        for share in report["timings"][kind]:
            share["forward"] = 5e-3 if holds(paths.get(share["index"], "")) else 1e-6
            share["estimated"] = {"forward": 0.0, "backward": 0.0}
    for row in report["timings"]["nodes"]:
        row["seconds"] = 1e-6
    viewer = GraphViewer(open_page(report))
    viewer.wait()
    return viewer


def strength(box):
    return float(box.evaluate("box => box.style.getPropertyValue('--tl-strength')"))


def test_it_opens_on_the_hot_path_where_merged_projections_keep_their_boxes(view):
    expect(view.main.locator(".tl-terminal").first).to_have_text(f"ids i64[1, {LENGTH}]")
    expect(view.main.locator(".tl-terminal")).to_have_count(2)
    expect(view.box("k")).to_be_in_viewport()
    expect(view.box("k")).to_contain_text("5 ms")
    assert (strength(view.box("q")), strength(view.box("k"))) == (0, 1)

    merged = view.regions.filter(has=view.root.page.locator("text:nth-of-type(3)"))
    merged = merged.filter(has_text="gemm_linear")
    expect(view.hint_of(merged)).to_contain_text("blocks.2.attention.{q, k, v}")
    view.box("k").locator(".tl-box-title").click()
    expect(view.inspector).to_contain_text(re.compile(r"blocks\.2\.attention\.k.*forward 5 ms"))
    merged.locator("text").first.click()
    expect(view.main.locator(".tl-box.tl-lit .tl-box-title")).to_have_text(["q", "k", "v"])


def test_colours_edges_and_the_minimap(view):
    view.search("blocks.2.up")
    view.root.press("Escape")
    view.choose("Memory")
    expect(view.box("up")).to_contain_text("writes 32.8 kB")
    assert strength(view.box("up")) > strength(view.box("down")) > 0
    view.choose("Executor")
    expect(view.main.locator(".tl-legend")).to_contain_text("cgemm")

    def leaving(title):
        key = view.box(title).get_attribute("data-key")
        return view.main.locator(f'.tl-edge[data-from="{key}"]')

    wide, narrow = (leaving(title).locator(".tl-wire") for title in ("up", "down"))
    assert float(wide.get_attribute("stroke-width")) > float(narrow.get_attribute("stroke-width"))
    expect(view.hint_of(leaving("up"))).to_contain_text("f32[1, 32, 256] · 32.8 kB")

    expect(view.box("table")).not_to_be_in_viewport()
    view.main.get_by_label("Minimap").click(position={"x": 36, "y": 2})
    expect(view.box("table")).to_be_in_viewport()
    view.button("Fit the whole graph").click()
    expect(view.main.get_by_label("Minimap")).to_be_hidden()


def test_fusion_gives_each_boundarys_bytes_and_reason_and_answers_in_the_models_words(view):
    view.tab("Fusion")
    answer = view.ask("blocks.0.before", "blocks.0.after")
    expect(answer).to_contain_text("Attention and four matmuls lie between them.")
    expect(answer).to_contain_text("attention in blocks.0.attention: gemm runs it whole")
    residual = view.main.locator(".tl-edge", has_text=re.compile(r"four\s*matmuls")).first
    expect(residual).to_contain_text("8.19 kB")

    expect(view.ask("softmax", "gelu")).to_contain_text("Two matmuls lie between them.")
    expect(view.ask("gelu", "blocks.0.down")).to_contain_text("Fusion stops at a matmul.")
    expect(view.ask("table", "blocks.0.before")).to_contain_text("run together, in c_fusion_0")
    view.wait()
    residual.locator("text").first.click()
    expect(answer).to_contain_text("Attention and four matmuls lie between them.")


@pytest.mark.slow
def test_stepping_through_stages_keeps_the_place_and_gradients_apart(view, measured):
    view.tab("Stages")
    view.stage("captured")
    view.choose("Graph")
    view.search("blocks.3.down")
    view.root.press("Escape")
    view.wait()
    gradients = {node["id"] for node in measured["nodes"] if "forward" in node}
    for stage in ("gradients", "decompose", "common subexpressions"):
        view.stage(stage)
        assert gradients.isdisjoint(n for nodes in view.drawn()["boxes"].values() for n in nodes)
        expect(view.box("down").last).to_be_in_viewport()
    view.stage("c")
    expect(view.main.locator(".tl-kernel-box", has_text="down").last).to_be_in_viewport()
    view.stage("gradients")
    view.choose("Gradients")
    assert gradients.issuperset(n for nodes in view.drawn()["boxes"].values() for n in nodes)

    view.choose("Forward half", "Code")
    view.stage("captured")
    view.search("gelu blocks.2")
    view.root.press("Escape")
    view.stage("decompose")
    removed = view.main.locator(".tl-removed", has_text="= gelu(")
    expect(removed.first).to_be_in_viewport()
    expect(view.main.locator(".tl-line", has_text="blocks_2_up_weight")).to_be_in_viewport()


def test_a_stage_is_a_diff_in_code_and_in_the_graph(open_page):
    def twice(x):
        return F.softplus(x.cos() + x.cos())

    view = GraphViewer(open_page(explored(twice, randn(8)).current()))

    def lines(kind):
        return view.main.locator(f".tl-line.tl-{kind} .tl-text")

    view.tab("Stages")
    view.stage("common subexpressions")
    expect(lines("removed")).to_have_text([re.compile(r"t1: .* = cos\(x"), re.compile("t0, t1")])
    expect(lines("added")).to_have_text(re.compile(r"add\(t0, t0\)"))
    expect(lines("reason")).to_have_text("computed already")
    view.stage("decompose")
    expect(lines("removed")).to_have_text(re.compile("= softplus"))
    expect(lines("added").filter(has_text="log1p")).to_have_count(1)
    view.stage("captured")
    expect(view.main.locator(".tl-added, .tl-removed")).to_have_count(0)

    view.stage("common subexpressions")
    view.choose("Graph")
    expect(view.box("cos")).to_have_text([re.compile(r"^cosf32"), re.compile("^cosremoved")])
    view.button("Next change").click()
    expect(view.hint_of(view.main.locator(".tl-pointed"))).to_contain_text("computed already")
    view.stage("decompose")
    expect(view.main.locator(".tl-frame-label")).to_have_text("▾ softplus replaced")


def test_a_saved_notebook_keeps_the_models_graph(measured, open_page):
    view = GraphViewer(open_page(next(_cuts(measured))))
    view.search("blocks.1.attention.v")
    expect(view.main.locator(".tl-box.tl-lit .tl-box-title")).to_have_text("v")
    expect(view.regions.filter(has_text="gemm_linear").first).to_be_visible()
    view.tab("Fusion")
    expect(view.ask("softmax", "gelu")).to_contain_text("Two matmuls lie between them.")


def test_a_report_without_a_dataflow_shows_what_runs(open_page):
    view = GraphViewer(open_page(json.loads(OLD_REPORT.read_text())))
    assert view.drawn()["edges"]
    expect(view.main.locator(".tl-viewport")).to_contain_text("c_fusion_0")
    view.tab("Stages")
    view.choose("Graph")
    for stage in ("captured", "c"):
        view.stage(stage)
        assert view.drawn()["boxes"]
