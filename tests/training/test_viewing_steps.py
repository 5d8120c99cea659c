"""A whole step in the viewer and in a recorded run."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.support import assert_same
from tests.training.steps import mlp, snapshot
from thunderlab.util import phases


def training(model=None, loss_of=F.cross_entropy, updates=True, **options):
    model = model or mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def train(x, y):
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        if updates:
            optimizer.step()
        return loss

    fast = thunderlab.jit(train, fallback=False, **{"executors": ["torch"]} | options)
    return fast, model, optimizer


def batch():
    return torch.randn(6, 4), torch.randint(3, (6,))


@pytest.mark.slow
def test_measuring_tells_the_parts_apart_and_changes_nothing(tmp_path):
    wide = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 3))
    fast, model, optimizer = training(wide, executors=["c"])
    for _ in range(3):
        fast(*batch())
    before = copy.deepcopy(snapshot([model, optimizer]))
    view = thunderlab.explore(fast)
    report = view.report
    assert_same(snapshot([model, optimizer]), before, rtol=0, atol=0)
    assert report["numerics"] and all(each["matches"] for each in report["numerics"])
    ops = {node["id"]: node["op"] for node in report["nodes"]}
    flows = {each["phase"]: each for each in report["dataflow"]}
    drawn = {phase: {ops[n] for n in flow["graph"]["nodes"]} for phase, flow in flows.items()}
    assert {"linear", "tanh"} <= drawn["forward"] & drawn["backward"]
    assert "sqrt" in drawn["optimizer"] - drawn["forward"] and "linear" not in drawn["optimizer"]
    lines = report["timings"]["lines"]
    assert all(sum(each.get(phase, 0) for each in lines) > 0 for phase in flows)
    weights = sum(each.nbytes for each in model.parameters())
    assert max(report["memory"]["kinds"]["gradients"]) >= weights
    assert report["memory"]["saved_bytes"] >= 2 * 6 * 512 * 4
    thunderlab.save_script(fast, tmp_path / "step.py")
    assert runpy.run_path(str(tmp_path / "step.py"))["main"]()


class Ticking:
    """A clock that only the step's own operations move."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(phases, "perf_counter", lambda: self.now)

    def charge(self, monkeypatch, op, seconds):
        def run(*args, original=op.run):
            self.now += seconds
            return original(*args)

        monkeypatch.setattr(op, "run", run)


def test_a_run_times_each_phase_and_ends_a_step_at_each_update(monkeypatch):
    clock = Ticking(monkeypatch)
    for op, seconds in (("tanh", 1), ("matmul", 10), ("sqrt", 1000)):
        clock.charge(monkeypatch, getattr(thunderlab.ops, op), seconds)
    fast, _, _ = training()
    with thunderlab.record() as view:
        for _ in range(6):
            fast(*batch())
    run = view.current()["run"]
    assert (run["steps"], run["step_ends_at"]) == (6, "optimizer")
    parts = {name: each["median"] for name, each in run["step"]["parts"].items() if each["median"]}
    assert parts == {"forward": 1, "backward": 20, "optimizer": 4000}
    assert view.current()["calls"][0]["mode"] == "train"


def test_calls_that_only_accumulate_end_no_step():
    fast, _, optimizer = training(updates=False)
    with thunderlab.record() as view:
        for number in range(6):
            fast(*batch())
            if number % 2:
                optimizer.step()
    assert view.current()["run"]["steps"] == 3


@pytest.mark.parametrize(
    ("spoilt", "words"), [(-1.0, "loss is not finite"), (0.0, "in the backward pass")]
)
def test_the_first_nan_names_its_operation_although_the_step_updates(spoilt, words):
    fast, _, _ = training(loss_of=lambda logits, scale: (logits.abs() * scale).sqrt().mean())
    with thunderlab.record() as view:
        for step in range(6):
            fast(batch()[0], torch.tensor(spoilt if step == 4 else 1.0))
    run = view.current()["run"]
    assert run["first_nan_step"] == 4 and words in run["first_nan"]["message"]
    assert "already holds" not in run["first_nan"]["message"]


def test_a_nan_in_the_first_batch_is_not_blamed_on_the_weights():
    fast, _, _ = training()
    with thunderlab.record() as view:
        for _ in range(3):
            fast(torch.full((6, 4), torch.nan), batch()[1])
    run = view.current()["run"]
    assert run["first_nan_step"] == 0 and "input `x` already holds" in run["first_nan"]["message"]
