from itertools import pairwise

import pytest
import torch

import thunderlab
from tests.report.programs import Stack, explored, facts, node_of, randn, text_of


@pytest.fixture(scope="module")
def report():
    return explored(Stack(), randn(8, 16)).current()


def test_every_phase_is_listed_and_each_node_points_at_its_line_of_text(report):
    phases = list(dict.fromkeys(stage["phase"] for stage in report["stages"]))
    assert phases == ["prologue", "forward", "backward", "epilogue"]
    stages = [stage for stage in report["stages"] if "graph" in stage]
    for stage in stages:
        text = stage["text"].split("\n")
        for node, line in zip(stage["graph"]["nodes"], stage["node_lines"], strict=True):
            assert node_of(report, node)["op"] in text[line]
    assert any("text" not in stage and not stage["edits"] for stage in report["stages"])


def test_edits_account_for_what_a_stage_changed(report):
    stages = [s for s in report["stages"] if s["phase"] == "forward" and "graph" in s]
    for before, after in pairwise(stages):
        old, new = set(before["graph"]["nodes"]), set(after["graph"]["nodes"])
        assert new - old <= {node for edit in after["edits"] for node in edit["added"]}
        assert old - new <= {node for edit in after["edits"] for node in edit["removed"]}


def test_every_backward_operation_has_a_line_and_a_forward_node(report):
    first = next(stage for stage in report["stages"] if stage["phase"] == "backward")
    for node in (node_of(report, each) for each in first["graph"]["nodes"]):
        assert report["origins"][node["origins"][0]]["stack"]
        assert node_of(report, node["forward"][0])


def test_a_kernel_has_its_region_bytes_and_source():
    def scaled(x, y):
        return (x * y).relu()

    (kernel,) = explored(scaled, randn(8, 16), randn(16)).current()["kernels"]
    assert kernel["executor"] == "c"
    assert [tensor["bytes"] for tensor in kernel["region"]["inputs"]] == [512, 64]
    assert kernel["bytes"] == 512 + 64 + 512
    assert "for (" in kernel["sources"]["c"]


def test_the_operation_that_blocks_a_fusion_has_a_reason():
    def blocked(x):
        return (x.sin() * 2).cumsum(0).cos() + 1

    report = explored(blocked, randn(8, 16)).current()
    assert len(report["kernels"]) == 2
    reasons = {
        (each["executor"], each["verdict"])
        for each in report["decisions"]
        if "cumsum" in node_of(report, each["node"])["op"] and each["reason"]
    }
    assert {("c", "declined"), ("torch", "claimed")} <= reasons


def test_the_report_is_the_same_object_until_something_changes():
    fast = thunderlab.jit(lambda x: x.sin() + 1)
    view = thunderlab.explore(fast)
    assert facts(view.report)["Captured"]["value"] == "nothing"
    fast(randn(4))
    first = view.current()
    assert first["timings"] is None
    assert view.current() is first and thunderlab.explore(fast) is view
    assert view.report is not first and view.report is view.current()


def test_a_recompile_shows_the_guard_with_both_values():
    def choose(x, mode):
        return x.sin() if mode == "sin" else x.cos()

    fast = thunderlab.jit(choose, fallback=False)
    fast(randn(4), "sin")
    fast(randn(4), "cos")
    (event,) = thunderlab.explore(fast).current()["events"]
    assert event["kind"] == "recompile" and "mode" in event["guard"]
    assert "sin" in event["old"] and "cos" in event["new"]


def test_a_step_whose_backward_pass_needs_the_engine_is_shown_in_part():
    model = Stack(depth=1)
    next(model.parameters()).register_hook(torch.neg)

    def step(x):
        _, loss = model(x)
        loss.backward()

    report = explored(step, randn(8, 16), fallback=True).report
    assert facts(report)["Captured"]["value"] == "in part"
    assert report["kernels"] and report["timings"]
    assert text_of(report, report["findings"][0]["target"]["line"]) == "loss.backward()"


def test_a_toggle_changes_the_live_function_and_keeps_the_earlier_run():
    fast = thunderlab.jit(Stack(depth=1), executors=["c"], fallback=False)
    fast(randn(8, 16))
    view = thunderlab.explore(fast)
    before = view.report
    view.set_executors(["torch"])
    assert "c_fusion" not in str(thunderlab.last_traces(fast)[-1])
    comparison = view.current()["comparison"]
    assert (comparison["action"], comparison["executors"]) == ("switched c off", ["c", "torch"])
    assert "c_fusion" in comparison["text"]
    assert comparison["changes"][0]["difference"] == "not measured"
    changes = {change["label"]: change for change in view.report["comparison"]["changes"]}
    assert "not measured" not in str(changes)
    assert changes["Kernels"]["difference"] == f"{len(before['kernels'])} fewer"
    assert view.report["magic_line"] == "%%thunder --executors torch"


@pytest.mark.parametrize("which", [0, -1], ids=["forward", "backward"])
def test_one_region_can_be_unfused_and_fused_again(which):
    view = explored(Stack(depth=2), randn(8, 16))
    kernels = view.current()["kernels"]
    view.unfuse(kernels[which]["node"])
    report = view.report
    assert report["comparison"]["action"] == "unfused a region"
    fused = {node for kernel in report["kernels"] for node in kernel["region"]["nodes"]}
    assert fused and fused.isdisjoint(kernels[which]["region"]["nodes"])
    assert facts(report)["Results"]["value"] == "match eager"
    view.fuse_again()
    assert len(view.current()["kernels"]) == len(kernels)
    with pytest.raises(ValueError, match="not a kernel"):
        view.unfuse(-5)


def test_examine_counts_each_fate(capsys):
    def mixed(x, weight):
        return (x.reshape(4, 8) @ weight).sin().cumsum(0).softmax(-1).lgamma()

    found = thunderlab.examine(
        thunderlab.jit(mixed, executors=["c"]), randn(32), weight=randn(8, 8)
    )
    assert found.operations == {
        "reshape": {"free": 1},
        "matmul": {"torch": 1},
        "sin": {"fused": 1},
        "aten_cumsum": {"opaque": 1},
        "softmax": {"fused": 1},
        "aten_lgamma": {"opaque": 1},
    }
    assert found.fused_share == pytest.approx(2 / 3)
    assert sum(found.shares.values()) == pytest.approx(1)
    assert "67% of the pointwise, norm and reduction operations" in capsys.readouterr().out


def test_examine_says_where_capture_ended(capsys):
    def step(x):
        x.sin().sum().backward()

    x = randn(4, grad=True)
    x.register_hook(torch.clone)
    (stop,) = thunderlab.examine(step, x).stops
    assert stop.source == "x.sin().sum().backward()" and stop.advice
    assert f"test_document.py:{stop.line}" in capsys.readouterr().out
    torch.testing.assert_close(x.grad, x.cos())
