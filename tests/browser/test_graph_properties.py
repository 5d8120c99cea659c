"""However it is folded, the graph shows the report's dataflow: no more, no less and no cycle.

`tests/report/test_dataflow.py` holds that dataflow against eager.
"""

import random
import re

import pytest
import torch
from torch import nn

import thunderlab
from tests.browser.graphs import GraphViewer, assert_acyclic
from tests.models.families import NAMES, training_report
from tests.report.programs import Stack, explored, randn

UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def assert_true_to(flow, drawn):
    graph = flow["graph"]
    homes = {node: key for key, nodes in drawn["boxes"].items() for node in nodes}
    assert sorted(n for nodes in drawn["boxes"].values() for n in nodes) == sorted(graph["nodes"])
    pairs = zip(graph["nodes"], graph["reads"], strict=True)
    real = {(homes[read], homes[node]) for node, reads in pairs for read in reads if read >= 0}
    if flow["phase"] == "backward":
        real = {(reader, source) for source, reader in real}
    between_boxes = {(a, b) for a, b in drawn["edges"] if {a, b} <= drawn["boxes"].keys()}
    assert between_boxes == {(a, b) for a, b in real if a != b}
    assert_acyclic(drawn["edges"])


def assert_times_are_the_reports(report, phase, drawn):
    shares = {share["index"]: share[phase] for share in report["timings"]["inclusive_modules"]}
    for module, words in drawn["modules"]:
        if not re.search(r"\(\d+ of \d+\)", words):
            figure = re.search(r"([\d.]+) (s|ms|µs) ·", words)
            seconds = float(figure[1]) * UNITS[figure[2]] if figure else 0.0
            assert seconds == pytest.approx(shares.get(module, 0.0), rel=0.006, abs=1e-8), words


def modules_around(report, nodes):
    origins = {node["id"]: node["origins"][0] for node in report["nodes"] if node["origins"]}
    return {report["origins"][origins[node]]["module"] for node in nodes} - {None}


@pytest.mark.parametrize("name", NAMES)
def test_a_models_graph_is_true_however_it_is_folded(name, open_page):
    report = training_report(name)
    view = GraphViewer(open_page(report))
    assert [flow["phase"] for flow in report["dataflow"]] == ["forward", "backward"]
    for flow in report["dataflow"]:
        view.choose(flow["phase"].title())
        computing = modules_around(report, flow["graph"]["nodes"])
        computing = {module for module in computing if report["modules"][module]["path"]}
        for drawn in view.unfolding(levels=9):
            assert_true_to(flow, drawn)
            assert_times_are_the_reports(report, flow["phase"], drawn)
            computing -= {module for module, _ in drawn["modules"]}
            if not computing:
                break
        assert computing == set()


@pytest.mark.slow
def test_a_whole_step_is_drawn_a_phase_at_a_time(open_page):
    model = Stack(depth=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x):
        model(x)[1].backward()
        optimizer.step()
        optimizer.zero_grad()

    fast = thunderlab.jit(step, executors=["c"], fallback=False)
    for _ in range(3):
        fast(randn(8, 16))
    report = thunderlab.explore(fast).current()
    assert [flow["phase"] for flow in report["dataflow"]] == ["forward", "backward", "optimizer"]
    view, running = GraphViewer(open_page(report)), {}
    for flow in report["dataflow"]:
        view.tab("Overview")
        view.choose(flow["phase"].title())
        assert_true_to(flow, view.drawn())
        view.tab("Fusion")
        running[flow["phase"]] = {n for nodes in view.drawn()["boxes"].values() for n in nodes}
    writes = {node["id"] for node in report["nodes"] if node["kind"] == "write"}
    assert writes & running["optimizer"] and not writes & running["forward"]
    assert running["backward"] - running["forward"]


class Tangle(nn.Module):
    """Calls its parts in a random order, some of them many times, on any earlier results."""

    def __init__(self, choices, depth):
        super().__init__()
        make = (lambda: Tangle(choices, depth - 1)) if depth else (lambda: nn.Linear(4, 4))
        self.parts = nn.ModuleList(make() for _ in range(3))
        self.plan = [(choices.randrange(3), choices.randrange(at + 1)) for at in range(4)]

    def forward(self, x):
        results = [x]
        for part, operand in self.plan:
            results.append(self.parts[part](results[operand]).tanh() * results[-1])
        return results[-1]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_shared_modules_and_kernels_across_them_make_no_cycle(seed, open_page):
    torch.manual_seed(0)
    report = explored(Tangle(random.Random(seed), depth=1), randn(2, 4)).current()
    view = GraphViewer(open_page(report))
    for flow in report["dataflow"]:
        view.tab("Overview")
        view.choose(flow["phase"].title())
        for drawn in view.unfolding(levels=1 + seed):
            assert_true_to(flow, drawn)
        view.tab("Fusion")
        for drawn in view.unfolding(levels=1 + seed):
            assert len(drawn["edges"]) > 2
            assert_acyclic(drawn["edges"])
