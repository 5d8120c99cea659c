"""`thunderlab.record`: phases, steps and calls. A sleep plants a least time, never a most."""

import copy
import gc
import json
import threading
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader

import thunderlab
from tests.recording.loops import Net, Rows, fact, line_text, train
from tests.support import assert_same, kernels
from thunderlab.recording import timeline
from thunderlab.util import phases

PARTS = ["data", "compile", "forward", "backward", "optimizer", "waiting", "other"]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when the test says so."""

    class Clock:
        now = 0.0

        def spend(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr(phases, "perf_counter", lambda: clock.now)
    return clock


def test_a_block_is_compiled_and_gives_eagers_results():
    model, rows = Net(), Rows(22)
    twin = copy.deepcopy(model)
    with thunderlab.record() as view:
        losses = train(model, rows, optimizer=torch.optim.AdamW(model.parameters()))
    assert_same(losses, train(twin, rows, optimizer=torch.optim.AdamW(twin.parameters())))
    report = view.report
    run = report["run"]
    assert (run["steps"], run["first_nan_step"], run["outcome"]) == (6, None, "finished")
    assert list(run["seconds"]) == PARTS
    assert sum(run["seconds"].values()) == pytest.approx(run["wall"])
    assert [(each["mode"], each["calls"]) for each in report["calls"]] == [
        ("train", 5),
        ("train", 1),
        ("optimizer", 5),
    ]
    assert [(each["step"], each["kind"]) for each in run["events"]] == [
        (0, "compile"),
        (1, "compile"),
        (5, "recompile"),
    ]
    assert kernels(view) and fact(run["verdict"], "First NaN")["tone"] == "good"
    assert 0 < run["compiled_seconds"] < run["wall"] - run["seconds"]["compile"]


@pytest.mark.parametrize("with_closure", [False, True])
def test_each_phase_gets_its_own_time(clock, with_closure):
    class Items(Rows):
        def __getitem__(self, at):
            clock.spend(1)
            return super().__getitem__(at)

    spend_natively = torch.compiler.disable(clock.spend)

    class Native(Net):
        def forward(self, x):
            spend_natively(10)
            return super().forward(x)

    class Slow(torch.optim.Optimizer):
        def step(self, closure=None):
            if closure is not None:
                closure()
            clock.spend(1000)

    model = Native()
    model.a.weight.register_hook(lambda _: clock.spend(100))
    optimizer = Slow(model.parameters(), {})
    with thunderlab.record(executors=["torch"]) as view:
        for x, y in DataLoader(Items(12), batch_size=4):

            def closure(x=x, y=y):
                clock.spend(10_000)
                F.mse_loss(model(x), y).backward()

            optimizer.step(closure) if with_closure else (closure(), optimizer.step())
        clock.spend(0.5)
    run = view.current()["run"]
    assert run["seconds"] == dict(zip(PARTS, (12, 0, 30, 300, 3000, 0, 30_000.5), strict=True))
    assert run["step"]["whole"]["median"] == 11_114 and run["step"]["count"] == 2
    assert [(bar["first"], bar["count"]) for bar in run["timeline"]] == [
        (0, 1),
        (1, 1),
        (2, 1),
        (3, 0),
    ]
    assert run["timeline"][-1]["seconds"]["other"] == 0.5


def test_a_slow_loader_is_named_first_and_a_fallback_is_no_full_capture():
    model = Net()
    optimizer = torch.optim.RMSprop(model.parameters())
    next(model.parameters()).register_hook(torch.clone)  # Only torch's engine can run it.

    @thunderlab.jit
    def train_step(x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    with thunderlab.record() as view:
        for x, y in DataLoader(Rows(24, delay=0.05), batch_size=4):
            train_step(x, y)
    report = view.report
    run, first = report["run"], report["findings"][0]
    assert run["seconds"]["data"] >= 1.2 and run["steps"] == 6
    assert first["message"].startswith("Data loading takes") and "num_workers" in first["next_step"]
    assert line_text(report, first["target"]["line"]) == "time.sleep(self.delay)"
    assert not any("larger batches" in each["next_step"] for each in report["findings"])
    assert fact(report["verdict"], "Captured")["value"] == "in part"
    assert "train_step has a graph break" in fact(run["verdict"], "Ran compiled")["detail"]


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("recorded", [False, True])
def test_it_opens_on_the_usual_batch_and_not_the_last(epochs, recorded):
    model = Net()
    if recorded:
        with thunderlab.record() as view:
            train(model, Rows(98), batch=32, epochs=epochs)
    else:
        train(fast := thunderlab.jit(model), Rows(98), batch=32, epochs=epochs)
        view = thunderlab.explore(fast)
    report = view.report
    call = report["calls"][0]
    assert call["id"] == report["call"] and call["sizes"] == "x f32[32, 8]"
    assert (call["calls"], call["calls_at_sizes"]) == ((3, 3) if epochs == 1 else (9, 6))
    assert [each["value"] for each in report.get("symbols", [{"value": 32}])] == [32]
    assert report["stages"][1]["graph"]["inputs"][0]["bytes"] == 32 * 8 * 4
    assert all(each["matches"] for each in report["numerics"])


def test_evaluation_is_listed_beside_training_and_explained():
    model = nn.Sequential(Net(), nn.Dropout(0.1))
    with thunderlab.record() as view:
        train(model, Rows(40))
        model.eval()
        with torch.no_grad():
            model(torch.rand(4, 8) + 1)
    report = view.report
    assert [(each["name"], each["calls"]) for each in report["calls"]] == [
        ("Sequential, train", 10),
        ("Sequential, eval", 1),
    ]
    assert any(stage["phase"] == "backward" for stage in report["stages"])
    assert not any(stage["phase"] == "backward" for stage in view.calls[1].report["stages"])
    assert "from training to evaluation" in report["run"]["events"][-1]["message"]
    assert report["run"]["timeline"][-1]["calls"][0]["call"] == report["calls"][1]["id"]


@pytest.mark.parametrize("read_inside", [False, True])
def test_a_model_under_inference_mode(read_inside):
    model, batches = nn.Linear(8, 2), [torch.rand(4, 8) + 1 for _ in range(3)]
    with thunderlab.record() as view, torch.inference_mode():
        for batch in batches:
            result = model(latest := batch * 1)
    with torch.inference_mode(read_inside):
        report = view.report
    assert_same(result, model(latest.clone()).detach())
    assert (report["run"]["steps"], report["run"]["step_ends_at"]) == (3, "call")
    assert fact(report["verdict"], "Results")["value"] == "match eager"
    assert fact(report["run"]["verdict"], "First NaN")["tone"] == "neutral"
    assert view.diagnose()["problem"] == "none"


def test_gradient_accumulation_and_a_jitted_optimizer_count_real_steps():
    model = Net()
    step = thunderlab.jit(torch.optim.SGD(model.parameters(), lr=0.01).step, fallback=False)
    with thunderlab.record() as view:
        for at, (x, y) in enumerate(DataLoader(Rows(24), batch_size=4)):
            F.mse_loss(model(x), y).backward()
            if at % 2:
                step()
    report = view.current()
    assert (report["run"]["steps"], report["run"]["step_ends_at"]) == (3, "optimizer")
    assert [each["mode"] for each in report["calls"]] == ["train", "optimizer"]


@pytest.mark.parametrize("update", ["none", "two optimizers", "by hand"])
def test_an_iteration_is_one_step(update):
    model, criterion = Net(), nn.MSELoss()
    optimizers = [torch.optim.RMSprop(part.parameters()) for part in (model.a, model.b)]
    descend = thunderlab.jit(lambda weight: weight.sub_(weight.grad, alpha=0.01))
    with thunderlab.record(executors=["torch"]) as view:
        for x, y in zip(torch.rand(5, 4, 8) + 1, torch.rand(5, 4, 1), strict=True):
            criterion(model(x), y).backward()
            for optimizer in optimizers * (update == "two optimizers"):
                optimizer.step()
            with torch.no_grad():
                for weight in [*model.parameters()] * (update == "by hand"):
                    descend(weight)
    assert view.current()["run"]["steps"] == 5


def test_inference_is_replayed_without_a_graph():
    model, peaks = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), []
    for requires_grad in (True, False):
        model.requires_grad_(requires_grad)
        with thunderlab.record(executors=["torch"]) as view, torch.no_grad():
            model(torch.ones(256, 64))
        peaks.append(view.report["memory"]["eager_peak"])
    assert peaks[0] == peaks[1]


def test_no_batch_outlives_autograd_grad():
    model, batches, losses = Net(), [], []
    with thunderlab.record(executors=["torch"]):
        for _ in range(3):
            batches.append(weakref.ref(batch := torch.rand(4, 8) + 1))
            losses.append(model(batch).sum())
            torch.autograd.grad(losses[-1], model.parameters())
        assert batches[0]() is None


def test_a_large_buffer_is_not_copied():
    class Store(nn.Module):
        def forward(self, x):
            self.rows[:4] = x.tanh()

    store = Store()
    store.rows = torch.zeros(2**20, 8)
    with thunderlab.record(executors=["torch"]) as view:
        store(torch.ones(4, 8))
    assert view.current()["replay_bytes"] == 4 * 8 * 4


def test_a_step_that_raises_leaves_its_phase(clock):
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyError

    model = Net()
    optimizer = Failing(model.parameters())
    with thunderlab.record(executors=["torch"]) as view:
        with pytest.raises(KeyError):
            optimizer.step()
        model(torch.ones(2, 8))
        clock.spend(5)
    assert view.current()["run"]["seconds"]["other"] == 5


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyError, "raised"), (KeyboardInterrupt, "stopped")]
)
def test_a_block_that_raises_keeps_its_run_and_leaves_torch_as_it_was(error, outcome):
    engine, threads = torch.autograd._engine_run_backward, threading.active_count()
    with pytest.raises(error), thunderlab.record(executors=["torch"]) as view:
        train(Net(), Rows(12))
        with pytest.raises(ValueError, match="still being recorded"):
            view.current()
        raise error("my secret")
    run = view.current()["run"]
    assert (run["steps"], run["outcome"], run["error"]) == (3, outcome, error.__name__)
    assert torch.autograd._engine_run_backward is engine and threading.active_count() <= threads
    assert not optimizers._global_optimizer_pre_hooks and nn.Module._compiled_call_impl is None


def test_another_threads_work_is_no_part_of_the_run():
    with thunderlab.record(executors=["torch"]) as view:
        thread = threading.Thread(target=train, args=(Net(), Rows(12)))
        thread.start()
        thread.join()
    report = view.current()
    assert (report["run"]["steps"], report["calls"], report["run"]["seconds"]["data"]) == (0, [], 0)
    assert fact(report["run"]["verdict"], "First NaN")["value"] == "not checked"


def test_a_view_keeps_its_model_and_no_batch():
    def run():
        with thunderlab.record(executors=["torch"]) as view:
            loss = Net()(batch := torch.rand(4, 8) + 1).sum()
            loss.backward()
        return view, weakref.ref(batch), loss

    view, batch, _ = run()
    gc.collect()
    assert batch() is None and view.report["timings"] is not None


def test_the_estimate_for_eager_is_marked_and_follows_from_the_replay(monkeypatch):
    with thunderlab.record(executors=["torch"]) as view:
        train(Net(), Rows(40))
    assert view.current()["run"]["estimate"] is None
    view.measure()
    spread = lambda time: {"median": time, "low": time, "high": time, "runs": 5}  # noqa: E731
    view.subject._replays[view.report["call"]] = spread(3.0), spread(1.0)
    run = view.report["run"]
    saved = run["estimate"]["eager_step"] - run["step"]["whole"]["median"]
    in_the_call = sum(bar["calls"][0]["seconds"] for bar in run["timeline"][1:-1]) / 9
    assert saved == pytest.approx(2 * min(in_the_call, run["step"]["whole"]["median"]))
    assert run["estimate"]["payback_steps"] == pytest.approx(
        run["seconds"]["compile"] / saved, abs=1
    )
    assert "estimated" in fact(run["verdict"], "Step")["detail"]


def test_an_executor_that_was_asked_for_and_is_unavailable_is_a_finding():
    for executors, expected in ((["nvfuser", "c"], 1), (None, 0)):
        with thunderlab.record(executors=executors) as view:
            Net()(torch.ones(2, 8))
        messages = [each["message"] for each in view.current()["findings"]]
        assert sum(each.startswith("You asked for nvfuser") for each in messages) == expected


def test_a_saved_run_opens_with_its_other_calls(tmp_path):
    with thunderlab.record() as view:
        train(Net(), Rows(10))
    view.save(tmp_path / "run.json")
    saved = thunderlab.load(tmp_path / "run.json")
    assert saved.report["run"] == json.loads(json.dumps(view.report["run"]))
    assert [each.report["call"] for each in saved.calls] == [c["id"] for c in view.report["calls"]]
    assert "x f32[4, 8]" in str(saved) and "3 steps" in str(saved)


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="speed"):
        thunderlab.record(speed=2)
    with pytest.raises(ValueError, match="gemm"):
        thunderlab.record(executors=["cc"])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 3000))
def test_the_timeline_is_bounded_and_adds_up(steps):
    line = timeline.Timeline()
    for step in range(steps):
        line.add_step({"data": 1.0, "other": step % 3}, {step % 100: (1, 0.5)}, True)
    assert (
        len(line.bars) <= timeline.MAX_BARS + 1 and len(line.steady) <= timeline.MAX_SAMPLED_STEPS
    )
    assert [bar.first for bar in line.bars] == [
        sum(bar.count for bar in line.bars[:at]) for at in range(len(line.bars))
    ]
    assert line.total().seconds["data"] == line.total().count == steps
    assert not steps or line.bars[0].count == 1


@pytest.mark.slow
def test_many_steps_keep_a_small_report():
    model, x = nn.Tanh(), torch.ones(4)
    with thunderlab.record(executors=["torch"]) as view:
        for _ in range(100_000):
            model(x)
    assert view.current()["run"]["steps"] == 100_000
    assert len(json.dumps(view.current())) < 200_000


def test_sleeping_in_plain_python_is_found_by_its_line():
    with thunderlab.record(executors=["torch"]) as view:
        for _ in range(3):
            nn.Tanh()(torch.ones(4))
            time.sleep(0.2)
    report = view.current()
    first = report["findings"][0]
    assert first["message"].startswith("Other Python takes")
    assert line_text(report, first["target"]["line"]) == "time.sleep(0.2)"
