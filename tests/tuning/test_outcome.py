"""The chart of transforms, the findings' buttons, and what is saved of both."""

import pytest
import torch
from torch import nn

import thunderlab
from tests.tuning.planted import kernels, outcomes, tune, viewed, wave
from thunderlab import extend
from thunderlab.report.document.findings import findings
from thunderlab.transforms.registry import TRANSFORMS


def rough_sine():
    return extend.transform(torch.sin, lambda x: x.tanh(), name="rough")


def test_a_transform_is_priced_and_applied_only_when_picked(clock):
    clock.executor("fast", tanh=-0.5)
    rough_sine()
    extend.rule(lambda node: 1 / 0, name="broken")
    x = torch.linspace(-1, 1, 8)
    fast, view = viewed(torch.sin, x, executors=["fast"])
    tuned = tune(view, transforms=None)

    found = outcomes(tuned, "tradeoffs")
    assert list(found) == ["as tuned", *(f"{name} on" for name in TRANSFORMS.names())]
    assert (found["rough on"], found["int8 on"], found["broken on"]) == ("faster", "idle", "failed")
    base, rough = (t for t in tuned.report["tradeoffs"] if t["time"])
    assert base["in_use"] and base["matches"] and base["error"] == 0
    assert rough["error"] == pytest.approx(float(1 - x[-1].tanh() / x[-1].sin()), rel=1e-3)
    assert rough["difference"].startswith("2.0") and not rough["matches"]
    assert torch.equal(fast(x), x.sin()) and "--transforms" not in tuned.magic_line

    view.set_up(rough["executors"], rough["transforms"])
    assert torch.equal(fast(x), x.tanh())
    tuning = view.current()["tuning"]
    assert [each["label"] for each in tuning["tradeoffs"] if each["in_use"]] == ["rough on"]
    assert not tuning["in_use"]


def test_recompute_shows_its_saving(clock):
    def chain(x, weight):
        for _ in range(8):
            x = (x @ weight).tanh()
        return x.sum()

    _, view = viewed(chain, torch.randn(512, 8), torch.randn(8, 8, requires_grad=True))
    base, recomputing = tune(view, transforms=["recompute"]).report["tradeoffs"]
    assert recomputing["peak"] < base["peak"] and recomputing["gradient_error"] < 1e-4


def test_a_chosen_transforms_error_is_not_held_against_an_executor(clock):
    clock.executor("wrong", lambda result: result * 1.01, tanh=-0.9)
    clock.executor("fast", tanh=-0.5)
    rough_sine()
    fast, view = viewed(wave, torch.randn(8), transforms=["rough"])
    tuned = tune(view, "wrong", "fast", transforms=["rough"])
    assert (outcomes(tuned)["wrong on"], kernels(fast)) == ("wrong", ["fast_tanh"])
    assert outcomes(tuned, "tradeoffs")["rough off"] == "slower"
    assert tuned.magic_line == "%%thunder --executors fast,torch --transforms rough"


def test_a_new_definition_ends_what_was_found_about_the_old_one(clock):
    clock.executor("slow", sin=1.0)
    _, view = viewed(wave, torch.randn(8))
    tune(view, "slow")
    assert "tuning" in view.current()
    clock.executor("slow", sin=-0.5)
    assert "tuning" not in view.current()


def test_the_outcome_is_saved_without_an_errors_text(clock, tmp_path):
    def leaks(result):
        raise KeyError("hunter2")

    clock.executor("leaky", leaks, sin=0.0)
    clock.executor("fast", sin=-0.5)
    _, view = viewed(wave, torch.randn(8))
    tuned = tune(view, "leaky", "fast", transforms=["int8"])
    view.save(tmp_path / "report.json")
    loaded = thunderlab.load(tmp_path / "report.json")
    saved = loaded.report["tuning"]
    assert saved["gain"] == tuned.report["gain"] and len(saved["tradeoffs"]) == 2
    assert saved["jit_arguments"] == 'executors=["fast", "torch"]'
    assert "faster with fast on" in str(loaded) and tuned.magic_line in str(tuned)
    assert "hunter2" in tuned.report["trials"][0]["fault"]
    assert "hunter2" not in str(tuned) + (tmp_path / "report.json").read_text()


def remedies(report):
    found = (each for finding in report["findings"] for each in finding.get("remedies", ()))
    return {(each["kind"], each["name"], each["on"]): each["changes"] for each in found}


def test_a_function_that_is_slower_than_eager_offers_tuning(clock, monkeypatch):
    monkeypatch.setattr("thunderlab.report.document.findings._SMALL_NODE", 0.0)
    clock.executor("slow", sin=1.0)
    _, view = viewed(wave, torch.randn(8), executors=["slow"])
    assert ("tune", "", True) in remedies(view.report)
    tune(view, "slow")
    assert ("tune", "", True) not in remedies(view.report)


def test_an_executor_at_fault_is_tried_off_and_stays_on(clock):
    clock.executor("wrong", lambda result: result * 1.01, sin=-0.5)
    fast, view = viewed(wave, torch.randn(8), executors=["wrong"])
    view.diagnose()
    assert remedies(view.current()) == {("executor", "wrong", False): None}
    view.try_switch("executor", "wrong", False)
    changes = {each["label"]: each for each in remedies(view.current())["executor", "wrong", False]}
    assert changes["Time"]["difference"].endswith("slower")
    assert changes["Error of results"]["after"] == "none" and kernels(fast) == ["wrong_sin"]


def test_a_transform_that_spoils_the_results_is_offered_off(clock):
    rough_sine()
    _, view = viewed(wave, torch.randn(8), transforms=["rough"])
    assert ("transform", "rough", False) in remedies(view.report)


def test_fp32_products_offer_autocast(clock):
    _, view = viewed(nn.Linear(32, 32).requires_grad_(False), torch.randn(8, 32))
    report = view.report
    nodes = [each | {"seconds": float(each["flops"])} for each in report["timings"]["nodes"]]
    report = report | {"timings": report["timings"] | {"nodes": nodes, "remainder": []}}
    assert ("transform", "autocast", True) in remedies({"findings": findings(report, ())})
