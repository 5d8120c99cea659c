"""The time of a line or a module. Shares of a kernel do not depend on the clock, so none flakes."""

import pytest
from torch import nn

from tests.report.programs import Stack, explored, node_of, randn, text_of
from thunderlab.executors.gemm import tuning
from thunderlab.report.document.costs import cost_of
from thunderlab.report.export.summary import costliest


def by_text(report, table):
    return {text_of(report, s["index"]): cost_of(s) for s in report["timings"][table]}


def by_path(report, table):
    shares = (each for each in report["timings"][table] if each["index"] is not None)
    return {report["modules"][each["index"]]["path"]: cost_of(each) for each in shares}


def test_planted_costs_in_one_kernel_are_ranked_rightly_and_marked():
    def program(x):
        cheap = x + 1 + x + 2 + x + 3 + x + 4
        middling = cheap.exp().log()
        return (middling**1.37).erf().sin()

    view = explored(program, randn(4096).abs())
    report = view.report
    (timed,) = report["timings"]["nodes"]
    costs = by_text(report, "lines")
    assert [text.split()[0] for text in costs] == ["return", "middling", "cheap"]
    shares = [cost.seconds / timed["seconds"] for cost in costs.values()]
    assert shares[0] > 0.7 and shares[2] < 0.1 and sum(shares) == pytest.approx(1)
    assert all(cost.estimated == cost.seconds for cost in costs.values())
    dearest = max(timed["parts"], key=lambda part: part["share"])
    assert node_of(report, dearest["operation"])["op"] == "pow"

    listed = str(view).split("Costliest\n")[1].split("\n")
    assert all("≈" in line for line in listed[:4]) and "marks an estimate" in listed[3]
    assert all("(estimate)" in label for label in view.timings("line").data[0].y[:3])
    assert all("takes ≈" in f["message"] for f in report["findings"] if "line" in f["target"])


def test_a_calling_line_that_holds_a_whole_kernel_is_measured():
    def inner(x):
        y = x.exp()
        return y + 1

    def program(x):
        return inner(x)

    report = explored(program, randn(64)).report
    (timed,) = report["timings"]["nodes"]
    costs = by_text(report, "inclusive_lines")
    assert costs["return inner(x)"] == pytest.approx((timed["seconds"], 0))
    assert costs["y = x.exp()"].estimated > 0
    assert "return inner(x)" not in by_text(report, "lines")


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, width, bias=False) for width in (256, 64, 64))

    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


@pytest.fixture
def own_matmuls(monkeypatch):
    monkeypatch.setattr(tuning, "fastest", lambda *_: tuning.Provider.OWN)


def test_a_merged_kernel_is_charged_to_all_its_modules(own_matmuls):
    model = Projections().requires_grad_(False)
    report = explored(model, randn(64, 64), executors=["gemm"]).report
    (timed,) = report["timings"]["nodes"]
    costs = by_path(report, "inclusive_modules")
    assert costs[""] == pytest.approx((timed["seconds"], 0))
    assert costs["k"] == costs["v"] and costs["k"].estimated == costs["k"].seconds
    assert costs["q"].seconds == pytest.approx(4 * costs["k"].seconds, rel=0.1)


def test_forward_and_backward_kernels_have_names_of_their_own(own_matmuls):
    def program(x, weight):
        return ((x @ weight).tanh() @ weight).sum()

    tensors = randn(64, 64, grad=True), randn(64, 64, grad=True)
    report = explored(program, *tensors, executors=["gemm", "c"]).report
    names = [kernel["name"] for kernel in report["kernels"]]
    assert len(names) == len(set(names))
    assert {name.endswith("_backward") for name in names if "gemm" in name} == {False, True}


def test_a_module_is_its_own_time_and_its_submodules():
    report = explored(Stack(), randn(8, 16)).report
    own, whole = by_path(report, "modules"), by_path(report, "inclusive_modules")
    for path, cost in whole.items():
        inside = (c.seconds for p, c in own.items() if f"{p}.".startswith(path and f"{path}."))
        assert cost.seconds == pytest.approx(sum(inside))
    names = dict(costliest(report))
    assert any(
        name.startswith("layers.* (Block)") and "without submodules" in name for name in names
    )
    assert not any("Linear" in name and "without" in name for name in names)


def test_an_older_reports_shares_all_count_as_estimates():
    assert cost_of({"index": 0, "forward": 0.001, "backward": 0.002}).text == "≈3 ms"
