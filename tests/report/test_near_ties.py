"""A kernel that rounds one bit differently is not at fault, however far a tie takes that."""

import pytest
import torch
from torch import nn

import thunderlab
from tests.report.programs import explored, facts, node_of, randn, text_of
from thunderlab import ir, ops


def sorting(x):
    ranked = x.neg().sort().values
    return (ranked * torch.arange(len(x))).sum()


def top(x):
    return x.neg().topk(len(x) // 2).indices


def rectifying(x):
    return x.neg().relu().sum()


def flooring(x):
    return x.neg().floor() * 3


def crowded(grad=True):
    """All but the first are nearly zero, and so nearly equal."""
    return torch.cat([torch.ones(1), randn(255) * 1e-7]).requires_grad_(grad)


def rounding_otherwise(trace):
    """Stands for a kernel whose last bits are not torch's."""

    def nudged(node):
        (x,) = node.args
        return ops.sin(ops.detach(x) * 3e7) * 5e-7 - x

    return ir.rewrite(trace, {ops.neg: nudged}, name="nudge")


@pytest.mark.parametrize(
    ("program", "operation"),
    [(sorting, "sort"), (top, "topk"), (rectifying, "relu"), (flooring, "floor")],
)
def test_a_near_tie_is_named_and_blames_nothing(program, operation):
    view = explored(program, crowded(program is not flooring), transforms=[rounding_otherwise])
    report = view.report
    ties = [each for each in report["numerics"] if each["near_tie"]]
    assert ties and all(each["matches"] for each in report["numerics"])
    assert all(each["relative"] is None or each["relative"] > 1e-4 for each in ties)
    result = facts(report)["Results"]
    assert (result["value"], result["tone"]) == ("match but for near ties", "neutral")
    diagnosis = view.diagnose()
    assert diagnosis["problem"] == "none" and "stage" not in diagnosis
    assert operation in node_of(report, diagnosis["target"]["node"])["op"]
    assert f".{operation}(" in text_of(view.current(), diagnosis["target"]["line"])


def test_a_real_fault_behind_a_near_tie_is_still_found():
    def program(x):
        return sorting(x) * x.tanh().sum()

    def tanh_as_sigmoid(trace):
        return ir.rewrite(trace, {ops.tanh: lambda node: ops.sigmoid(*node.args)}, name="shortcut")

    view = explored(program, crowded(), transforms=[rounding_otherwise, tanh_as_sigmoid])
    assert not any(each["matches"] or each["near_tie"] for each in view.report["numerics"])
    assert view.report["stages"][view.diagnose()["stage"]]["name"] == "shortcut"


def test_a_kernel_that_breaks_a_tie_inside_itself_is_not_at_fault():
    x = torch.linspace(0.6, 0.9, 4096)
    view = explored(lambda x: (x.exp().log() > x).float(), x)
    assert view.report["numerics"][0]["relative"] == 1
    assert view.diagnose()["problem"] == "none"


def test_a_relu_at_zero_under_autocast_changes_a_row_of_a_gradient_and_is_a_near_tie():
    layer = nn.Linear(16, 16, bias=False)
    with torch.no_grad():
        layer.weight[1:] *= 1e-7
    fast = thunderlab.jit(
        lambda x: layer(x).float().neg().relu().sum(),
        transforms=[rounding_otherwise],
        fallback=False,
    )
    with torch.autocast("cpu"):
        fast(randn(4, 16))
    output, gradient = thunderlab.explore(fast).report["numerics"]
    assert output["matches"] and not output["near_tie"]
    assert gradient["near_tie"] and gradient["relative"] > 0.1


def test_wrong_keys_are_no_near_tie():
    def reversed_keys(trace):
        return ir.rewrite(trace, {ops.neg: lambda node: ops.sin(*node.args)}, name="shortcut")

    view = explored(top, randn(64), transforms=[reversed_keys])
    assert facts(view.report)["Results"]["value"] == "differ from eager"
    assert view.diagnose()["problem"] == "drift"
