"""What people put around a training step: it stays right, and stops compiling."""

import contextlib
import io
import logging
import math
import random
import threading
import time

import numpy
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import thunderlab
from tests.support import assert_same


def jit(function, **options):
    return thunderlab.jit(function, executors=["torch"], **options)


def follow_eager(make, steps=8, **options):
    """`make()` gives a function of a batch and the step's number, and the state that it changes."""
    runs = []
    for wrap in (lambda f: f, lambda f: jit(f, **options)):
        torch.manual_seed(0)
        function, state = make()
        fast, results = wrap(function), []
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for number in range(steps):
                try:
                    results.append(fast(torch.randn(4, 3), number))
                except ValueError as error:
                    results.append(error.args)
        runs.append((results, state, output.getvalue()))
    assert_same(runs[1], runs[0])
    return fast


def training(between=lambda loss, number: None, schedule=None, rate=lambda: 0.1):
    def make():
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate())
        scheduler = schedule and schedule(optimizer)

        def step(x, number):
            loss = model(x).square().mean()
            seen = between(loss, number)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            return seen

        return step, list(model.parameters())

    return make


TEXTS = {
    "f-string": lambda loss, n: print(f"step {n}: {loss.item():.2f}", f"{loss:.1f}", flush=True),
    "format": lambda loss, n: print("{}: {:.2f}".format(n, loss)),  # noqa: UP032
    "percent": lambda loss, n: print("%d: %.2f" % (n, loss.item())),  # noqa: UP031
    "finite": lambda loss, n: math.isfinite(loss.item()) and not math.isnan(loss.item()),
    "accuracy": lambda loss, n: 100 * (loss * 10).long().item() / 4,
}


@pytest.mark.parametrize("name", TEXTS)
def test_reporting_the_loss_before_the_backward_pass_keeps_the_step_whole(name):
    fast = follow_eager(training(TEXTS[name]), fallback=False)
    assert thunderlab.cache_misses(fast) <= 2


def test_a_logger_gets_formatted_text_as_a_string(caplog):
    logger = logging.getLogger(__name__)
    fast = jit(lambda x: logger.warning(f"sum {x.sum().item():.1f}"), fallback=False)
    for fill in range(3):
        fast(torch.full((2,), fill / 1))
    assert [each.msg for each in caplog.records] == ["sum 0.0", "sum 2.0", "sum 4.0"]
    assert thunderlab.cache_misses(fast) == 1


def test_formatted_text_that_the_program_reads_or_that_meets_a_break_is_real():
    def step(x, number):
        print(f"{x.sum():.2f}".split(".")[0], len(f"{number}"))
        print(f"{x.max():.2f} {time.time() > 0} {number}")
        return f"{x.min():.2f}"

    follow_eager(lambda: (step, None), steps=12)


SCHEDULES = {
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5]),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2)], [6]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_with_milestones_does_not_compile_for_each_step(name):
    fast = follow_eager(training(schedule=SCHEDULES[name]), steps=14, fallback=False)
    assert thunderlab.cache_misses(fast) <= 5


def test_a_learning_rate_may_be_a_tensor():
    make = training(schedule=SCHEDULES["milestones"], rate=lambda: torch.tensor(0.1))
    assert thunderlab.cache_misses(follow_eager(make, steps=10, fallback=False)) <= 3


def test_weights_are_clipped_while_another_networks_graph_is_alive():
    def make():
        maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)
        weights = [*maker.parameters(), *critic.parameters()]

        def step(x, number):
            fake = maker(x)
            critic(fake.detach().sin().requires_grad_()).square().mean().backward()
            critic.weight.data.clamp_(-0.1, 0.1)
            critic(fake).square().mean().backward()
            return [each.grad.clone() for each in weights]

        return step, weights

    follow_eager(make, steps=4, fallback=False)


@pytest.mark.parametrize("is_shared", [False, True])
def test_native_code_leaves_a_profiler_range_that_traced_code_has_entered(is_shared):
    def make():
        shared = torch.profiler.record_function("block")

        def step(x, number):
            with shared if is_shared else torch.profiler.record_function("block"):
                y = x.sin()
                if time.time() and number % 3 == 2:
                    raise ValueError(number)
            return y.cos()

        return step, None

    follow_eager(make)


def test_a_profiler_range_goes_on_across_a_break():
    @jit
    def ranged(x):
        with torch.profiler.record_function("block"):
            y = x.sin() * (time.time() > 0)
        return y.cos()

    for _ in range(4):
        with torch.profiler.profile() as profile:
            ranged(torch.randn(3))
        assert [each.count for each in profile.key_averages() if each.key == "block"] == [1]
    assert thunderlab.cache_hits(ranged)


def test_numbers_read_from_tensors_are_plain_in_sets_and_keys():
    def step(x):
        at = x.argmax().item()
        x.neg_()
        return {at}, {(at, 0): 1}, dict.fromkeys([at])

    members, pairs, keys = jit(step)(torch.randn(4))
    assert {type(each) for each in (*members, *next(iter(pairs)), *keys)} == {int}


def test_tensor_work_waits_for_its_lock():
    lock, weight = threading.Lock(), torch.zeros(3)

    def read(x):
        with lock:
            return x + weight

    fast, results = jit(read, fallback=False), []
    for _ in range(3):
        fast(torch.zeros(3))
    with lock:
        worker = threading.Thread(target=lambda: results.append(fast(torch.zeros(3))))
        worker.start()
        worker.join(0.05)
        weight.fill_(1)
    worker.join()
    assert_same(results, [torch.ones(3)])


def test_a_counter_under_a_lock_does_not_compile_for_each_call():
    def make():
        lock, counts = threading.Lock(), {"calls": 0}

        def step(x, number):
            with lock:
                counts["calls"] += 1
            return x.sin()

        return step, counts

    assert thunderlab.cache_misses(follow_eager(make, fallback=False)) <= 2


def test_a_custom_operator_sees_the_calls_writes_and_the_call_sees_its():
    settings, log = {"scale": 1.0}, []

    @torch.library.custom_op("real_loops::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        log.append("inside")
        return x * settings["scale"]

    def writes(x, number):
        settings["scale"] = 2.0
        y = scaled(x)
        settings["scale"] = 1.0
        return y

    for step in (writes, lambda x, number: scaled(x) * len(log)):
        fast = follow_eager(lambda step=step: (step, log.clear()), fallback=False)
        assert thunderlab.cache_hits(fast) >= 4


def test_gradients_are_zeroed_in_place_after_a_step():
    def make():
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, number):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        return step, list(model.parameters())

    assert thunderlab.cache_misses(follow_eager(make, fallback=False)) <= 3


def a_numpy_metric(x, history):
    score = numpy.mean(x.double().numpy())
    return (x.sin() * score).cos()


def a_shuffled_list(x, history):
    order = list(range(12))
    random.shuffle(order)
    return x.sin().flatten()[order].cos()


def a_random_bound(x, history):
    return nn.functional.leaky_relu(x.sin(), random.uniform(0.1, 0.5)).cos()


def a_running_mean(x, history):
    history.append(x.sin().sum().item())
    return x.cos() * (sum(history) / len(history))


def a_file_name(x, history):
    return x.sin() * len(f"step_{len(history)}.pt"), history.append(0)


@pytest.mark.parametrize(
    "function", [a_numpy_metric, a_shuffled_list, a_random_bound, a_running_mean, a_file_name]
)
def test_a_value_that_is_new_on_every_call_costs_only_its_step(function):
    def make():
        random.seed(0)
        history = []
        return lambda x, number: function(x, history), history

    fast = follow_eager(make, steps=14)
    assert thunderlab.cache_hits(fast) >= 4


def test_an_interrupt_after_a_break_leaves_gradients_on():
    def interrupted(x):
        with torch.no_grad():
            y = x.sin() * time.time()
            if y.ndim:
                raise KeyboardInterrupt

    fast = jit(interrupted)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            fast(torch.randn(3))
        assert torch.is_grad_enabled()
