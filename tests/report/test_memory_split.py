"""Memory by kind and by module, on models whose every tensor has a known size."""

import pytest
import torch
from torch import nn

import thunderlab
from tests.report.programs import explored, randn
from thunderlab.report.run.comparison import compare_reports

KINDS = ("weights", "gradients", "optimizer", "activations")
FIRST, SECOND = 100 * 200 * 4, 200 * 50 * 4


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(100, 200, bias=False)
        self.second = nn.Linear(200, 50, bias=False)
        self.register_buffer("shift", torch.zeros(50))

    def forward(self, x):
        return (self.second(self.first(x)) + self.shift).sum()


def by_path(report):
    rows = report["memory"]["modules"]
    return {report["modules"][r["module"]]["path"]: r for r in rows if r["module"] is not None}


def at_peak(memory):
    return {kind: curve[memory["peak_step"]] for kind, curve in memory["kinds"].items()}


def assert_adds_up(memory):
    totals = [sum(each) for each in zip(*memory["kinds"].values(), strict=True)]
    assert totals == [step["bytes"] for step in memory["steps"]]
    assert {kind: sum(row[kind] for row in memory["modules"]) for kind in KINDS} == at_peak(memory)
    assert sum(at_peak(memory).values()) == memory["peak"] == max(totals)


def test_each_kind_goes_to_its_module():
    model = Two()
    optimizer = torch.optim.Adam(model.parameters())
    without = explored(model, randn(3, 100)).report
    model(randn(3, 100)).backward()
    optimizer.step()
    report = explored(model, randn(3, 100)).report
    memory, rows = report["memory"], by_path(report)
    assert_adds_up(memory)
    for path, size in (("first", FIRST), ("second", SECOND)):
        assert [rows[path][kind] for kind in KINDS[:3]] == [size, size, 2 * size + 4]
    assert rows[""]["weights"] == 50 * 4
    assert (rows["first"]["saved"], rows["second"]["saved"]) == (3 * 200 * 4, 0)
    assert memory["kinds"]["gradients"][0] == 0
    state = 2 * (FIRST + SECOND) + 8
    for figure in ("peak", "eager_peak"):
        assert memory[figure] == without["memory"][figure] + state

    older = without | {"memory": {k: v for k, v in without["memory"].items() if k != "resident"}}
    (group,) = (
        each for each in compare_reports(older, report)["groups"] if each["title"] == "Memory"
    )
    assert group["changes"][0]["difference"] == "the same"


def test_an_optimizers_own_call_counts_its_state_once():
    model = Two()
    optimizer = torch.optim.Adam(model.parameters())
    with thunderlab.record() as view:
        for _ in range(3):
            optimizer.zero_grad()
            model(randn(3, 100)).backward()
            optimizer.step()
    for call in view.calls:
        memory = call.report["memory"]
        assert_adds_up(memory)
        assert at_peak(memory)["optimizer"] == pytest.approx(2 * (FIRST + SECOND), abs=100)
        assert max(memory["kinds"]["gradients"]) == FIRST + SECOND


def test_saved_for_backward_has_one_value():
    view = explored(Two(), randn(3, 100))
    memory, side = view.report["memory"], view.weigh("autocast")["off"]
    assert memory["saved_bytes"] == side["saved"] == 3 * 200 * 4
    assert sum(each["bytes"] for each in memory["saved"]) == memory["saved_bytes"]
    assert memory["peak"] == side["peak"]


def test_int8_copies_count():
    model = nn.Sequential(nn.Linear(128, 256, bias=False)).requires_grad_(False)
    view = explored(model, randn(1, 128), executors=["gemm"])
    copy = 128 * 256 + 256 * 4  # a byte for each weight, and a scale for each row
    effect = view.weigh("int8")
    assert effect["on"]["peak"] - effect["off"]["peak"] == copy
    plain = view.report["memory"]["peak"]
    view.set_transforms(["int8"])
    report = view.report
    assert_adds_up(report["memory"])
    assert report["memory"]["peak"] == plain + copy
    assert by_path(report)["0"]["weights"] == 128 * 256 * 4 + copy
    assert "int8 copy of" in report["memory"]["at_peak"][1]["name"]
    change = next(c for c in report["comparison"]["changes"] if c["label"] == "Peak memory")
    assert change["difference"] == "33.8 kB more"
    assert view.weigh("int8")["off"]["peak"] == plain


def test_the_parts_of_a_tied_weights_gradient_are_no_activations():
    layer = nn.Linear(200, 200, bias=False)
    memory = explored(lambda x: layer(layer(x).tanh()).sum(), randn(1, 200)).report["memory"]
    assert_adds_up(memory)
    assert max(memory["kinds"]["gradients"]) >= 2 * 200 * 200 * 4
    assert max(memory["kinds"]["activations"]) < 10_000
