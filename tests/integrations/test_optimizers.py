"""Optimizer steps: few compilations, one kernel that works in place, and eager's training."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import thunderlab

OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adam": functools.partial(Adam, lr=0.01, weight_decay=0.01, amsgrad=True),
    "adamw": functools.partial(AdamW, lr=0.01, weight_decay=0.1),
}
cosine = functools.partial(lr_scheduler.CosineAnnealingLR, T_max=250)


class Training:
    def __init__(self, optimizer, *, schedule=cosine, dtype=torch.float32, **options):
        torch.manual_seed(0)
        layers = torch.nn.Linear(6, 19), torch.nn.Tanh(), torch.nn.Linear(19, 2)
        self.model = torch.nn.Sequential(*layers).to(dtype)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters(), **options)
        self.scheduler = schedule(self.optimizer)
        self.batches = torch.randn(200, 16, 6).to(dtype)

    def differentiate(self, x):
        self.optimizer.zero_grad()
        loss = (self.model(x) - x.sum(1, keepdim=True).sin()).square().mean()
        loss.backward()
        return loss.detach()

    def update(self, step=None):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        (step or self.optimizer.step)()
        self.scheduler.step()

    def whole_step(self, x):
        loss = self.differentiate(x)
        self.update()
        return loss

    def losses(self, update, steps=200):
        return torch.stack([(self.differentiate(x), update())[0] for x in self.batches[:steps]])


def natively(function, **options):
    """`eval` is not traced, so only the modules and optimizers that it reaches are compiled."""
    return thunderlab.jit(lambda *args: eval("f(*args)", {"f": function, "args": args}), **options)


def compiled_losses(training, form, steps=200):
    """Also the compiled function that holds the optimizer's arithmetic."""
    if form == "step":
        step = thunderlab.jit(training.optimizer.step, fallback=False)
        return training.losses(lambda: training.update(step), steps), step
    if form == "function":
        update = thunderlab.jit(training.update, fallback=False)
        return training.losses(update, steps), update
    whole = natively(training.whole_step)
    losses = torch.stack([whole(x) for x in training.batches[:steps]])
    (step,) = optimizer_steps(whole)
    return losses, step


def optimizer_steps(fast):
    return [child for child in fast._thunderlab.children if child.name.endswith("Step")]


def assert_one_pass_in_place(fast):
    names = [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]
    assert names.count("c_update") == 1
    assert all(name.startswith("c_") or name == "free" for name in names), names


def assert_same_state(ours, theirs, **tolerances):
    for part in ("model", "optimizer"):
        found, expected = (getattr(each, part).state_dict() for each in (ours, theirs))
        assert found.pop("param_groups", None) == expected.pop("param_groups", None)
        torch.testing.assert_close(found, expected, **tolerances)


@pytest.mark.parametrize("form", ["step", "function", "native"])
@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_200_steps_follow_eager_with_few_compilations(optimizer, foreach, form):
    ours, theirs = (Training(optimizer, foreach=foreach) for _ in range(2))
    losses, fast = compiled_losses(ours, form)
    torch.testing.assert_close(losses, theirs.losses(theirs.update), rtol=1e-4, atol=1e-5)
    assert_same_state(ours, theirs, rtol=1e-3, atol=1e-5)
    assert thunderlab.cache_misses(fast) <= 3
    assert thunderlab.cache_hits(fast) >= 197
    assert_one_pass_in_place(fast)


@pytest.mark.parametrize("form", ["step", "native"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_schedule_may_change_the_momentum_too(optimizer, form):
    schedule = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=30)
    ours, theirs = (Training(optimizer, schedule=schedule) for _ in range(2))
    losses, fast = compiled_losses(ours, form, 25)
    torch.testing.assert_close(losses, theirs.losses(theirs.update, 25))
    assert thunderlab.cache_misses(fast) <= 3
    assert_one_pass_in_place(fast)


def warm_up_and_decay(step):
    return float(step) / float(max(1, 8)) if step < 8 else max(0.0, float(40 - step) / 32.0)


@pytest.mark.parametrize(
    "schedule",
    [
        functools.partial(lr_scheduler.LambdaLR, lr_lambda=warm_up_and_decay),
        functools.partial(lr_scheduler.StepLR, step_size=4, gamma=0.8),
        functools.partial(lr_scheduler.LinearLR, total_iters=12),
    ],
)
def test_a_schedule_with_two_branches_costs_one_more_compilation(schedule):
    ours, theirs = (Training("adamw", schedule=schedule) for _ in range(2))
    losses, fast = compiled_losses(ours, "function", 25)
    torch.testing.assert_close(losses, theirs.losses(theirs.update, 25))
    assert thunderlab.cache_misses(fast) <= 3


def test_the_viewer_measures_a_step_without_taking_one():
    ours, theirs = (Training("adamw") for _ in range(2))
    _, fast = compiled_losses(ours, "step", 3)
    theirs.losses(theirs.update, 3)
    before = copy.deepcopy(ours.optimizer.state_dict()["state"])
    view = thunderlab.explore(fast)
    view.measure()
    assert "c_update" in str(view.report)
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(("optimizer", "options"), [("sgd", {"weight_decay": 0}), ("adamw", {})])
def test_half_precision_parameters(optimizer, options):
    ours, theirs = (Training(optimizer, dtype=torch.bfloat16, **options) for _ in range(2))
    step = thunderlab.jit(ours.optimizer.step, fallback=False)
    for x in ours.batches[:12]:
        # From one state each time, as a last bit that differs would grow.
        theirs.model.load_state_dict(ours.model.state_dict())
        theirs.optimizer.load_state_dict(copy.deepcopy(ours.optimizer.state_dict()))
        for training, chosen in ((ours, step), (theirs, None)):
            training.differentiate(x)
            training.update(chosen)
        assert_same_state(ours, theirs)
    assert thunderlab.cache_misses(step) <= 3
    assert_one_pass_in_place(step)


def test_a_native_step_keeps_its_closure_hooks_and_groups():
    def train(wrap):
        training, calls = Training("adamw"), []
        first, _, second = training.model
        groups = [{"params": first.parameters()}, {"params": second.parameters(), "lr": 0.1}]
        training.optimizer = AdamW(groups, lr=0.01)
        training.optimizer.register_step_post_hook(lambda *_: calls.append(first.bias.sum().item()))
        step = wrap(lambda x: training.optimizer.step(lambda: training.differentiate(x)))
        return [step(x) for x in training.batches[:5]], calls, step, training

    *ours, fast, _alive = train(natively)
    torch.testing.assert_close(ours, list(train(lambda step: step)[:2]), rtol=1e-5, atol=1e-5)
    assert [(step.misses, step.hits) for step in optimizer_steps(fast)] == [(1, 3), (1, 3)]


@pytest.mark.parametrize(
    ("jit_options", "options"),
    [({"executors": ["torch"]}, {}), ({"transforms": [lambda t: t]}, {}), ({}, {"fused": True})],
)
def test_a_native_step_is_left_alone_where_compiling_would_not_help(jit_options, options):
    ours, theirs = (Training("adamw", **options) for _ in range(2))
    fast = natively(ours.whole_step, **jit_options)
    for x in ours.batches[:3]:
        torch.testing.assert_close(fast(x), theirs.whole_step(x))
    assert fast._thunderlab.children and not optimizer_steps(fast)


def test_gradients_that_come_and_go_cost_few_compilations():
    def train(wrap):
        params = [torch.nn.Parameter(torch.ones(size)) for size in range(2, 7)]
        optimizer = SGD(params, lr=0.1)

        def step(chosen):
            optimizer.zero_grad()
            sum(params[at].square().sum() for at in chosen).backward()
            optimizer.step()

        step = wrap(step)
        for chosen in [(0, 1), (1, 2), (2, 3), (0, 4), (3,), (4, 2), (0, 1), (1, 3)]:
            step(chosen)
        return params, step

    params, fast = train(natively)
    torch.testing.assert_close(params, train(lambda step: step)[0])
    assert 1 <= sum(step.misses for step in optimizer_steps(fast)) <= 2


def test_the_viewer_of_a_native_training_step_shows_the_model():
    training = Training("adamw")
    fast = natively(training.whole_step)
    for x in training.batches[:3]:
        fast(x)
    assert optimizer_steps(fast)
    assert thunderlab.explore(fast).call.function.name == "Sequential"


def test_nothing_is_left_diverted_or_alive():
    original = sys.modules["torch.optim.adam"].adam
    training = Training("adamw")
    fast = natively(Training.whole_step)
    for x in training.batches[:3]:
        fast(training, x)
    assert optimizer_steps(fast)
    assert sys.modules["torch.optim.adam"].adam is original
    parameter = weakref.ref(training.model[0].weight)
    del training
    gc.collect()
    assert parameter() is None and not optimizer_steps(fast)
