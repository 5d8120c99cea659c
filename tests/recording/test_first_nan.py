"""A NaN is planted at one step of a loop that goes on. The run has to name it."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import thunderlab
from tests.recording.loops import Net, Rows, fact, line_text, train
from thunderlab.recording import finite, nan_watch


def first_nan(view):
    """Its step, message and line, on which every part of the report agrees."""
    report, diagnosis = view.report, view.diagnose()
    run = report["run"]
    assert diagnosis["problem"] == "nonfinite" and diagnosis["step"] == run["first_nan_step"]
    assert diagnosis["message"] == run["first_nan"]["message"] == report["findings"][0]["message"]
    assert fact(run["verdict"], "First NaN")["tone"] == "bad"
    assert fact(report["verdict"], "Results")["tone"] != "good"
    line = diagnosis["target"].get("line")
    return (
        diagnosis["step"],
        diagnosis["message"],
        None if line is None else line_text(report, line),
    )


def test_one_bad_batch():
    with thunderlab.record() as view:
        train(Net(), Rows(40, bad=29), epochs=2)
    step, message, line = first_nan(view)
    assert (step, line) == (7, "logarithm = x.log()")
    assert "The loss is not finite at step 7. The first NaN comes from log" in message


def test_a_bad_last_batch_of_another_size():
    with thunderlab.record() as view:
        train(Net(), Rows(30, bad=29), epochs=2)
    assert first_nan(view)[::2] == (7, "logarithm = x.log()")
    assert view.report["run"]["first_nan"]["call"] in [each["id"] for each in view.report["calls"]]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_batch_that_is_bad_already(poison):
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1))
    with thunderlab.record() as view:
        train(model, Rows(40, bad=13, poison=poison))
    step, message, _ = first_nan(view)
    assert step == 3 and "The input `input` already holds" in message and "linear" in message


def test_a_gradient_while_the_loss_is_finite():
    class Root(Net):
        def forward(self, x):
            root = (x[:, :1] * self.b.bias.abs()).sqrt()
            return self.b(self.a(x)) + root

    with thunderlab.record() as view:
        train(Root(), Rows(40, bad=21, poison=0.0))
    step, message, line = first_nan(view)
    assert (step, line) == (5, "root = (x[:, :1] * self.b.bias.abs()).sqrt()")
    assert message.startswith("A gradient is not finite") and "backward pass" in message


@pytest.mark.parametrize("leaving", ["raise", "break", "skip"])
def test_a_loop_that_never_runs_the_bad_backward_pass(leaving):
    model = Net()
    optimizer = torch.optim.RMSprop(model.parameters())
    with pytest.raises(AssertionError), thunderlab.record() as view:
        for x, y in DataLoader(Rows(40, bad=29), batch_size=4):
            loss = F.mse_loss(model(x), y)
            assert leaving != "raise" or not loss.isnan()
            if loss.isnan() and leaving == "break":
                break
            if loss.isnan():
                continue
            loss.backward()
            optimizer.step()
        raise AssertionError
    assert first_nan(view)[::2] == (7, "logarithm = x.log()")


def test_a_loss_that_is_not_compiled():
    model, rows = Net(), Rows(40)
    rows.y = rows.y.abs() + 50
    rows.y[9] = -50
    optimizer = torch.optim.RMSprop(model.parameters())
    with thunderlab.record() as view:
        for x, y in DataLoader(rows, batch_size=4):
            shifted = model(x) + y
            loss = shifted.log().mean()
            loss.backward()
            optimizer.step()
    step, message, line = first_nan(view)
    assert (step, line) == (2, "loss = shifted.log().mean()") and "comes from log" in message


def test_a_bad_target():
    rows = Rows(40)
    rows.y[17] = torch.nan
    with thunderlab.record() as view:
        train(Net(), rows)
    step, message, _ = first_nan(view)
    assert step == 4 and "The target of mse_loss already holds NaN" in message


def test_a_bad_initialiser():
    model = Net()
    model.b.weight.data[0, 0] = torch.nan
    with thunderlab.record() as view:
        train(model, Rows(12))
    step, message, _ = first_nan(view)
    assert step == 0 and "The weight" in message and "b.weight" in message.replace("_", ".")


def test_looking_for_it_changes_nothing():
    def run():
        torch.manual_seed(1)
        model = nn.Sequential(Net(), nn.BatchNorm1d(1), nn.Dropout(0.5))
        losses = train(model, Rows(24, bad=9))
        return torch.tensor(losses), model[1].num_batches_tracked, torch.get_rng_state()

    expected = run()
    with thunderlab.record() as view:
        actual = run()
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert first_nan(view)[0] == 2


def test_a_nan_that_the_loss_masks_is_none():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x), (-x).log()

    with thunderlab.record() as view:
        train(Masked(8, 1), Rows(16), loss_of=lambda pair, y: F.mse_loss(pair[0], y))
    run = view.current()["run"]
    assert run["first_nan"] is None and fact(run["verdict"], "First NaN")["tone"] == "warning"


@pytest.mark.parametrize("criterion", [F.mse_loss, nn.MSELoss()])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_target_whose_batch_is_skipped(criterion, poison):
    model, rows = Net(), Rows(24)
    rows.y[13] = poison
    optimizer = torch.optim.RMSprop(model.parameters())
    with thunderlab.record(executors=["torch"]) as view:
        for x, y in DataLoader(rows, batch_size=4):
            loss = criterion(model(x), y)
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert first_nan(view)[0] == 3


def test_a_forward_pass_whose_loss_was_never_seen_is_not_green():
    model = Net()
    with thunderlab.record(executors=["torch"]) as view:
        train(model, Rows(8))
        F.mse_loss(model(torch.ones(4, 8)), torch.full((4, 1), torch.nan))
    verdict = fact(view.current()["run"]["verdict"], "First NaN")
    assert verdict["tone"] == "neutral" and "1 call had no backward pass" in verdict["detail"]


def test_an_evaluations_loss_after_training():
    model = Net()
    with thunderlab.record(executors=["torch"]) as view:
        train(model, Rows(8))
        with torch.no_grad():
            model(-torch.ones(4, 8))
    assert "after step 1, the last" in first_nan(view)[1]


def test_a_sparse_gradient():
    table = nn.Embedding(8, 4, sparse=True)
    table.weight.data[3] = 0
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    with thunderlab.record(executors=["torch"]) as view:
        for row in range(6):
            optimizer.zero_grad()
            table(torch.tensor([row])).square().sum().sqrt().backward()
            optimizer.step()
    assert first_nan(view)[0] == 3


def test_a_generators_gradient_after_the_critics_backward_pass():
    class Generator(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu().mul(x).sqrt()

    generator, critic = Generator(8, 8), nn.Linear(8, 1)
    with thunderlab.record(executors=["torch"]) as view:
        fake = generator(torch.zeros(4, 8))
        critic(fake.detach()).mean().backward()
        critic(fake).mean().backward()
    assert first_nan(view)[2] == "return super().forward(x).relu().mul(x).sqrt()"


def test_a_call_that_overwrote_its_input_is_not_blamed():
    class Shifting(Net):
        def forward(self, x):
            return super().forward(x.sub_(0.4))

    rows = Rows(12)
    rows.y[5] = torch.nan
    with thunderlab.record(executors=["torch"]) as view:
        train(Shifting(), rows)
    assert "The target of mse_loss" in first_nan(view)[1]


def test_gradients_that_a_scaler_lets_overflow_are_none():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.RMSprop(model.parameters())
    with thunderlab.record(executors=["torch"]) as view:
        for x, y in DataLoader(Rows(48), batch_size=4):
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x).float(), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    run = view.current()["run"]
    assert run["steps"] == 12 and scaler.get_scale() < 2.0**20 and run["first_nan"] is None
    assert fact(run["verdict"], "First NaN")["tone"] == "neutral"


def test_an_unsampled_gradient_is_never_green(monkeypatch):
    monkeypatch.setattr(nan_watch, "CHECKED_ELEMENTS_PER_SECOND", 0)
    table = nn.Embedding(4096, 64)
    table.weight.register_hook(
        lambda grad: grad.index_put((torch.tensor(9), torch.tensor(3)), grad.new_tensor(torch.nan))
    )
    optimizer = torch.optim.RMSprop(table.parameters())
    with thunderlab.record(executors=["torch"]) as view:
        table(torch.tensor([1, 2])).sum().backward()
        optimizer.step()
    run = view.current()["run"]
    assert run["first_nan_step"] is None and "A weight holds NaN" in run["first_nan"]["message"]


@pytest.mark.parametrize("catch_nan", [False, True])
def test_on_a_device_that_must_not_be_waited_for(monkeypatch, catch_nan):
    reads = []
    monkeypatch.setattr(finite, "would_block", lambda tensor: True)
    counting = lambda check: lambda number: reads.append(number) or check(number)  # noqa: E731
    checks = SimpleNamespace(isfinite=counting(math.isfinite), isnan=counting(math.isnan))
    monkeypatch.setattr(finite, "math", SimpleNamespace(**vars(checks), inf=math.inf))
    with thunderlab.record(executors=["torch"], catch_nan=catch_nan) as view:
        train(nn.Sequential(Net()), Rows(40, bad=29))
        waits = len(reads)
    step, _, line = first_nan(view)
    assert step == 7 and view.report["run"]["first_nan"]["can_catch"] != catch_nan
    assert line == ("logarithm = x.log()" if catch_nan else None)
    assert bool(waits) == catch_nan
