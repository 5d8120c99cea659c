import math

import pytest
import torch
from torch import nn

from tests.report.programs import Stack, explored, facts, node_of, randn, text_of
from thunderlab import ir, ops
from thunderlab.executors.c import EXECUTOR as C


def diagnosed(view):
    diagnosis = view.diagnose()
    report = view.current()
    assert report["diagnosis"] is diagnosis
    return report, diagnosis


def test_a_healthy_model_has_no_problem():
    report, diagnosis = diagnosed(explored(Stack(), randn(8, 16)))
    assert diagnosis["problem"] == "none"
    assert f"{len(report['kernels'])} kernels" in diagnosis["message"]


def test_an_overflow_in_layer_three():
    model = Stack(depth=5)
    nn.init.constant_(model.layers[3].gain, 1e4)
    view = explored(model, randn(8, 16))
    assert facts(view.report)["Results"]["value"] == "NaN or infinity"
    report, diagnosis = diagnosed(view)
    target = diagnosis["target"]
    assert (diagnosis["problem"], diagnosis["phase"]) == ("nonfinite", "forward")
    assert report["modules"][target["module"]]["path"] == "layers.3"
    assert node_of(report, target["node"])["op"] == "exp"
    assert "executor" not in diagnosis
    assert report["findings"][0]["target"] == target


def test_a_nan_that_only_the_backward_pass_makes():
    def program(x):
        kept = x * (x > 0)
        root = kept.sqrt()
        return root.sum()

    report, diagnosis = diagnosed(explored(program, randn(32, grad=True)))
    assert (diagnosis["problem"], diagnosis["phase"]) == ("nonfinite", "backward")
    assert text_of(report, diagnosis["target"]["line"]) == "root = kept.sqrt()"


@pytest.mark.parametrize("masked_row", [False, True])
def test_a_mask_of_infinities_is_no_flaw_until_it_becomes_nan(masked_row):
    def program(scores, mask):
        scores = scores.masked_fill(mask, -math.inf) + 1
        return scores.softmax(-1)

    mask = torch.ones(4, 4, dtype=torch.bool).triu(0 if masked_row else 1)
    report, diagnosis = diagnosed(explored(program, randn(4, 4), mask))
    if masked_row:
        assert node_of(report, diagnosis["target"]["node"])["op"] == "softmax"
    else:
        assert diagnosis["problem"] == "none"


def test_a_harmless_infinity_is_not_blamed_for_a_later_one():
    def program(x):
        harmless = (x * 1e4).exp().tanh()
        return (harmless - harmless).log()

    report, diagnosis = diagnosed(explored(program, randn(16)))
    assert node_of(report, diagnosis["target"]["node"])["op"] == "log"


def test_an_input_that_already_holds_nan():
    _, diagnosis = diagnosed(explored(lambda x: x.sin() * 2, torch.tensor([1.0, math.nan])))
    assert "The input x already holds NaN" in diagnosis["message"]


def spoil(monkeypatch, phase, module):
    """Make one result of the c executor 5% wrong: its first in that module and phase."""
    claim = C.claim

    def wrong_claim(trace, context):
        claimed = claim(trace, context)
        if (trace.name == "backward") == (phase == "backward"):
            kernel, wrong = next(
                (node.op, position)
                for node in claimed.nodes
                if isinstance(node.op, ir.Kernel)
                for position, value in enumerate(node.op.region.outputs)
                if value.producer.origins[0].module == module
            )
            run = kernel.run
            kernel.run = lambda *args: [
                result * 1.05 if at == wrong else result for at, result in enumerate(run(*args))
            ]
        return claimed

    monkeypatch.setattr(C, "claim", wrong_claim)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_kernel(monkeypatch, phase, dtype):
    spoil(monkeypatch, phase, "layers.1")
    view = explored(Stack().to(dtype), randn(8, 16).to(dtype))
    if dtype is torch.float32:
        assert facts(view.report)["Results"]["value"] == "differ from eager"
    report, diagnosis = diagnosed(view)
    assert (diagnosis["problem"], diagnosis["phase"], diagnosis["executor"]) == (
        "drift",
        phase,
        "c",
    )
    assert report["modules"][diagnosis["target"]["module"]]["path"] == "layers.1"
    stage = report["stages"][diagnosis["stage"]]
    assert (stage["phase"], stage["name"]) == (phase, "c")
    view.set_executors(["torch"])
    assert facts(view.report)["Results"]["value"] == "match eager"


def test_a_wrong_pass():
    def tanh_as_sigmoid(trace):
        return ir.rewrite(trace, {ops.tanh: lambda node: ops.sigmoid(*node.args)}, name="shortcut")

    view = explored(Stack(depth=2), randn(8, 16), transforms=[tanh_as_sigmoid])
    report, diagnosis = diagnosed(view)
    assert diagnosis["problem"] == "drift" and "executor" not in diagnosis
    assert report["stages"][diagnosis["stage"]]["name"] == "shortcut"
    assert text_of(report, diagnosis["target"]["line"]).startswith("hidden = torch.tanh")
    assert report["modules"][diagnosis["target"]["module"]]["path"] == "layers.0"


def test_a_wrong_gradient_rule(monkeypatch):
    gradients = ops.gradients

    def doubled(node, grads, wanted):
        found = gradients(node, grads, wanted)
        return [(x, grad * 2) for x, grad in found] if node.op is ops.tanh else found

    monkeypatch.setattr(ops, "gradients", doubled)
    report, diagnosis = diagnosed(explored(Stack(depth=2), randn(8, 16)))
    assert (diagnosis["problem"], diagnosis["phase"]) == ("drift", "backward")
    assert report["stages"][diagnosis["stage"]]["name"] == "gradients"


def test_a_gradient_that_cancels_to_noise_is_no_drift():
    def program(scores, shift):
        return (scores + shift).softmax(-1)

    view = explored(program, randn(16, 33), randn(16, 1, grad=True))
    assert facts(view.report)["Results"]["value"] == "match eager"
    assert view.report["numerics"][-1]["relative"] > 0.1
    assert view.diagnose()["problem"] == "none"


def test_in_place_operations_that_save_their_target_can_be_replayed():
    def program(x):
        weights = x.sigmoid() * 2
        weights /= weights.sum(-1, keepdim=True)
        weights[0].mul_(x[1])
        return weights * 3 if weights.sum() > -100 else weights

    view = explored(program, randn(4, 5, grad=True))
    assert [each["matches"] for each in view.report["numerics"]] == [True, True]
    assert view.diagnose()["problem"] == "none"


def test_a_kernel_that_skips_an_overflow_is_not_called_wrong(monkeypatch):
    claim = C.claim

    def unrounded_claim(trace, context):
        claimed = claim(trace, context)
        claimed.nodes[0].op.run = lambda x: [(x.float() * x / x).half()]
        return claimed

    monkeypatch.setattr(C, "claim", unrounded_claim)
    view = explored(lambda x: x * x / x, torch.full((64,), 1000.0, dtype=torch.float16))
    diagnosis = view.diagnose()
    assert diagnosis["executor"] == "c" and "rounds less than eager" in diagnosis["message"]
