"""What the report says of the user's executors and of transforms."""

import json

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.extend.support import agreeing, gated, swiglu, swiglu_backward
from thunderlab import extend


def entry(view, name):
    return next(each for each in view.current()["extensions"] if each["name"] == name)


def test_an_executor_shows_its_matches_before_it_is_on_and_its_errors_after():
    def program(x, w):
        return gated(x, w) + F.gelu(x) * w

    view = thunderlab.explore(agreeing(program, "torch", (8, 8), (8, 8)))
    view.current()
    extend.executor(swiglu, swiglu, backward=swiglu_backward, name="mine")
    off = entry(view, "mine")
    assert (off["enabled"], len(off["matches"])) == (False, 1)
    assert "it has gelu where the pattern has silu" in [p["reason"] for p in off["near_misses"]]
    assert [check["error"] for check in off["checks"]] == [None, None]

    view.set_executors(["mine", "default"])
    assert view.report["magic_line"] == "%%thunder --executors mine,default"
    on = entry(view, "mine")
    assert (on["matches"], on["near_misses"]) == (off["matches"], off["near_misses"])
    assert all(check["error"] < 1e-5 and not check["fault"] for check in on["checks"])
    assert view.diagnose()["problem"] == "none"


def test_a_dropped_kernel_is_the_first_finding():
    extend.executor(swiglu, lambda a, b: swiglu(a, b) * 1.05, name="mine")
    with pytest.warns(RuntimeWarning, match="dropped mine"):
        fast = agreeing(gated, "mine", (8, 8), (8, 8))
    message = thunderlab.explore(fast).current()["findings"][0]["message"]
    assert "forward kernel of mine was dropped" in message and "0.05" in message


def test_weighing_a_transform_switches_nothing(tmp_path):
    extend.transform(torch.tanh, lambda x: x.tanh() * 1.25, name="louder")
    fast = agreeing(gated, "torch", (8, 8), (8, 8))
    view, final = thunderlab.explore(fast), thunderlab.last_traces(fast)[-1]
    effect = view.weigh("louder")
    assert effect["off"]["error"] < 1e-5 and effect["on"]["error"] == pytest.approx(0.25, rel=0.01)
    assert effect["off"]["saved"] > 0 and effect["on"]["time"]["runs"] >= 5
    assert thunderlab.last_traces(fast)[-1] is final

    view.set_transforms(["louder"])
    assert entry(view, "louder")["effect"] == effect
    assert view.current()["comparison"]["action"] == "switched louder on"
    view.save(tmp_path / "run.json")
    assert entry(thunderlab.load(tmp_path / "run.json"), "louder")["effect"] == effect
    extend.transform(torch.tanh, lambda x: x.tanh(), name="louder")
    assert entry(view, "louder")["effect"] is None
    with pytest.raises(ValueError, match="valid names are"):
        view.weigh("quieter")


def test_an_unregistered_transform_can_be_switched_back_on():
    def unchanged(trace):
        return trace

    fast = agreeing(gated, "torch", (8, 8), (8, 8), transforms=[unchanged])
    view = thunderlab.explore(fast)
    view.set_transforms([])
    assert not entry(view, "unchanged")["enabled"]
    view.set_transforms(["unchanged"])
    assert "unchanged" in [stage.stage for stage in thunderlab.last_traces(fast)]


def test_a_report_without_extensions_still_loads(tmp_path):
    report = dict(thunderlab.explore(agreeing(gated, "torch", (8, 8), (8, 8))).current())
    del report["extensions"]
    (tmp_path / "old.json").write_text(json.dumps(report))
    assert "gated" in str(thunderlab.load(tmp_path / "old.json"))
