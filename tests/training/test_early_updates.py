"""A step frees each gradient once it is applied, and old gradients before it makes new ones."""

import copy
import runpy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.store.round_trips import run_pickled_copies
from tests.support import assert_same
from tests.training.steps import follows_eager, snapshot
from thunderlab import ops
from thunderlab.capture.training import optimizer_rules
from thunderlab.executors.command_buffers import warming
from thunderlab.executors.updates import early

WIDTH, DEPTH = 32, 6
WEIGHT = WIDTH * WIDTH * 4


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(early, "_MIN_BYTES", WEIGHT)
    monkeypatch.setattr(early, "_MIN_SAVED_BYTES", WEIGHT)
    monkeypatch.setattr(optimizer_rules, "_WORTH_FREEING", 2 * WEIGHT)


def names(fast):
    return [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]


def peak_bytes(call, *args):
    """Beyond what was allocated before the last of three calls."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call(*args), call(*args)
        with torch.profiler.record_function("measured"):
            call(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(at for at, each in enumerate(events) if each.name() == "measured")
    changes = [each.nbytes() for each in events[start:] if each.name() == "[memory]"]
    return torch.tensor([0, *changes]).cumsum(0).max().item()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def step_of(model, optimizer, loss_of=nn.Module.__call__, between=lambda model: None):
    def train(*batch):
        (loss := loss_of(model, *batch)).backward()
        between(model)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def trained(optimizer_for=lambda weights: torch.optim.AdamW(weights, 0.01), **options):
    def make(jit):
        model = Stack()
        optimizer = optimizer_for(model.parameters())
        train = jit(step_of(model, optimizer, **options))
        return lambda: (train(torch.randn(2, WIDTH)), model, optimizer)

    return follows_eager(make, calls=5, executors=["c"], rtol=1e-3)


def sgd(weights):
    return torch.optim.SGD(weights, 0.1, momentum=0.9)


def warmed_up(*rest, **options):
    model = Stack()
    optimizer = sgd(model.parameters())
    fast = thunderlab.jit(step_of(model, optimizer, **options), executors=["c"])
    for _ in range(3):
        fast(torch.randn(2, WIDTH), *rest)
    return fast, model, optimizer


def test_few_gradients_exist_at_once():
    fast, model, optimizer = warmed_up()
    x = torch.randn(2, WIDTH)
    assert peak_bytes(fast, x) < 2.5 * WEIGHT
    assert peak_bytes(step_of(model, optimizer), x) > DEPTH * WEIGHT


def test_adamw_with_command_buffers_and_biases_that_share_a_call(monkeypatch):
    monkeypatch.setattr(warming, "WARM_AT", 2)
    assert DEPTH - 1 <= names(trained()).count("c_update") <= DEPTH + 1


def reused(model, x):
    return model(F.linear(x, model.layers[-1].weight.T[:, :].T) + model.layers[-2].weight[0])


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def penalised(model, x):
    return model(x) + sum(each.square().sum() for each in model.parameters()) * 1e-3


@pytest.mark.parametrize("loss_of", [reused, checkpointed, penalised])
def test_a_weight_is_updated_after_its_last_reader(loss_of):
    fast = trained(sgd, loss_of=loss_of)
    assert loss_of is penalised or "begin_updates" in names(fast)


def test_an_update_that_reads_another_weight_sees_its_old_value():
    def between(model):
        model.layers[0].weight.grad.add_(model.layers[-1].weight.detach(), alpha=0.1)
        model.layers[-2].weight.grad.add_(model.layers[-3].weight.detach().T, alpha=0.1)

    assert "begin_updates" in names(trained(sgd, between=between))


def test_clipping_needs_all_gradients():
    fast = trained(sgd, between=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    assert names(fast).count("c_update") == 1 and "begin_updates" not in names(fast)


def test_a_check_after_the_backward_pass_finds_nothing_changed():
    def make(jit):
        model, signs = Stack(), iter([1, 1, 1, -1, 1, -1])
        optimizer = sgd(model.parameters())

        @jit
        def train(x, sign):
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
            return 1 if sign > 0 else 2

        return lambda: (train(torch.randn(2, WIDTH), torch.tensor(next(signs))), model)

    assert "begin_updates" in names(follows_eager(make, calls=6, executors=["c"]))


def test_a_bad_index_has_changed_nothing():
    fast, *state = warmed_up(torch.tensor([1]), loss_of=lambda model, x, at: model(x[at]))
    before = snapshot(state)
    assert "begin_updates" in names(fast)
    with pytest.raises(IndexError):
        fast(torch.randn(2, WIDTH), torch.tensor([2]))
    assert_same(snapshot(state), before, rtol=0, atol=0)


@pytest.fixture
def disturbances(monkeypatch):
    """The first of these is called at each matmul, which here makes a weight's gradient."""
    waiting, run = [], ops.matmul.run

    def disturbed(*args):
        if waiting:
            waiting.pop(0)()
        return run(*args)

    monkeypatch.setattr(ops.matmul, "run", disturbed)
    return waiting


def test_an_interrupt_waits_for_the_whole_step(disturbances):
    fast, model, optimizer = warmed_up()
    twins, x = copy.deepcopy((model, optimizer)), torch.randn(2, WIDTH)
    disturbances += [int, int, lambda: signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        fast(x)
    step_of(*twins)(x)
    assert_same(snapshot([model, optimizer]), snapshot(twins))


@pytest.mark.parametrize("is_stored", [False, True])
def test_no_update_is_made_twice_after_an_error(disturbances, monkeypatch, is_stored):
    if is_stored:
        run_pickled_copies(monkeypatch)

    def fail():
        raise torch.OutOfMemoryError("no memory")

    fast, model, optimizer = warmed_up()
    twins, x = copy.deepcopy((model, optimizer)), torch.randn(2, WIDTH)
    disturbances += [int, int, fail]
    with pytest.raises(torch.OutOfMemoryError, match="already updated some parameters"):
        fast(x)
    step_of(*twins)(x)
    assert_same(model.layers[-1].weight, twins[0].layers[-1].weight)


def test_a_failed_check_is_not_blamed_on_another_threads_update(disturbances):
    def loss_of(model, x, sign):
        loss = model(x @ torch.eye(WIDTH))
        return loss if loss * sign > 0 else -loss

    def update_elsewhere():
        for each in model.parameters():
            each.detach().add_(0)

    fast, model, optimizer = warmed_up(torch.tensor(1.0), loss_of=loss_of)
    twins, batch = copy.deepcopy((model, optimizer)), (torch.randn(2, WIDTH), torch.tensor(-1.0))
    assert "begin_updates" in names(fast)
    disturbances.append(update_elsewhere)
    assert_same(fast(*batch), step_of(*twins, loss_of)(*batch))
    assert not disturbances
    assert_same(snapshot([model, optimizer]), snapshot(twins))


def test_memory_for_a_later_peak_is_tried_before_the_first_write():
    table, model = nn.Embedding(3 * WIDTH, WIDTH), Stack()
    optimizer = sgd([*table.parameters(), *model.parameters()])
    fast = thunderlab.jit(step_of(model, optimizer, lambda m, at: m(table(at))), executors=["c"])
    for _ in range(3):
        fast(torch.tensor([1, 5]))
    (begin,) = (n for n in thunderlab.last_traces(fast)[-1].nodes if n.op.name == "begin_updates")
    assert begin.args[1] > WEIGHT


def test_a_run_finds_a_nan_in_the_last_gradient_of_its_own_step():
    def loss_of(model, x, scale):
        return model((model.layers[0](x).abs() * scale).sqrt())

    fast, _, _ = warmed_up(torch.tensor(1.0), loss_of=loss_of)
    with thunderlab.record() as view:
        for step in range(5):
            fast(torch.randn(2, WIDTH), torch.tensor(float(step != 3)))
    run = view.current()["run"]
    assert "begin_updates" in names(fast) and run["steps"] == 5
    assert run["first_nan_step"] == 3 and "in the backward pass" in run["first_nan"]["message"]


@pytest.mark.slow
def test_the_viewer_measures_it_and_changes_nothing(tmp_path):
    fast, *state = warmed_up()
    before = snapshot(state)
    report = thunderlab.explore(fast).report
    assert_same(snapshot(state), before, rtol=0, atol=0)
    assert report["numerics"] and all(each["matches"] for each in report["numerics"])
    assert 0 < max(report["memory"]["kinds"]["gradients"]) < DEPTH * WEIGHT / 2
    thunderlab.save_script(fast, tmp_path / "step.py")
    assert runpy.run_path(str(tmp_path / "step.py"))["main"]()


def one_by_one(model):
    for each in model.parameters():
        each.grad = None


@pytest.mark.parametrize("clear", [nn.Module.zero_grad, one_by_one])
def test_old_gradients_are_freed_before_new_ones_are_made(clear):
    model = Stack()
    optimizer = sgd(model.parameters())

    @thunderlab.jit(executors=["c"], fallback=False)
    def train(x):
        clear(model)
        model(x).backward()
        optimizer.step()

    for _ in range(3):
        train(x := torch.randn(2, WIDTH))
    assert peak_bytes(train, x) < 2 * WEIGHT
    assert "begin_updates" not in names(train)
