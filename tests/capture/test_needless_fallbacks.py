"""Programs close to a graph break: those that can be captured exactly are, and the rest are not."""

import functools
import logging
import os
import pathlib
import types

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.support import assert_same
from thunderlab.runtime.compiled import FallbackError


def strict(function):
    return thunderlab.jit(function, fallback=False, executors=["torch"])


def lenient(function):
    return thunderlab.jit(function, executors=["torch"])


def eager(function):
    return function


def assert_captured(scenario):
    assert_same(scenario(strict), scenario(eager))


def assert_left_to_eager(scenario, reason):
    assert_same(scenario(lenient), scenario(eager))
    with pytest.raises(FallbackError, match=reason):
        scenario(strict)


def data(step):
    return (torch.arange(4.0) + step).requires_grad_()


# Checkpoints


class Remembering(torch.nn.Module):
    def __init__(self, saves_afterwards):
        super().__init__()
        self.saves_afterwards, self.last, self.calls = saves_afterwards, None, 0

    def forward(self, x):
        y = x.sin()
        self.last = y.detach()
        return y.cos() if self.saves_afterwards else y


def inside(body, compile):
    module, seen = Remembering(True), []
    run = compile(lambda x: body(module, x))
    for step in range(3):
        run(x := data(step)).sum().backward()
        seen.append((x.grad, module.last, module.calls))
    return seen


def once(module, x):
    return checkpoint(module, x, use_reentrant=False)


def twice(module, x):
    return once(module, once(module, x))


def overwritten(module, x):
    y, module.last = once(module, x), None
    return y


def counted(module, x):
    def count(x):
        module.calls += 1
        return x.sin()

    return checkpoint(count, x, use_reentrant=False)


def test_a_store_in_a_checkpoint_is_captured():
    assert_captured(functools.partial(inside, once))


@pytest.mark.parametrize("body", [twice, overwritten, counted])
def test_a_store_whose_repetition_shows_is_not(body):
    assert_left_to_eager(functools.partial(inside, body), "backward pass repeats")


@pytest.mark.parametrize("after", [torch.neg, torch.exp], ids=["stopped before", "reached"])
def test_a_last_store_is_repeated_only_if_the_recomputation_reaches_it(after):
    def scenario(compile):
        module, seen = Remembering(False), []
        run = compile(module)
        for step in range(3):
            y = checkpoint(lambda x: after(run(x)), x := data(step), use_reentrant=False)
            stored, module.last = module.last, None
            y.sum().backward()
            seen.append((x.grad, stored, module.last))
        return seen

    assert_captured(scenario)


# Logging


def logged(body, compile):
    seen, logger, handler = [], logging.Logger("extra"), logging.Handler()
    handler.emit = lambda record: seen.append(repr(record.state))
    logger.addHandler(handler)
    state = types.SimpleNamespace(step=0, total=torch.zeros(()), items=None)
    run = compile(lambda x: body(lambda: logger.warning("now", extra={"state": state}), state, x))
    return [run(torch.ones(2) * step) for step in range(3)], seen


def counts_around(log, state, x):
    state.step += 1
    log()
    state.step += 1
    return x * 2


def adds_afterwards(log, state, x):
    log()
    return x * state.total.add_(1)


def fills_afterwards(log, state, x):
    state.items = []
    log()
    state.items.append(1)
    return x * 2


def test_a_handler_sees_an_object_in_extra_as_it_was_when_logged():
    assert_captured(functools.partial(logged, counts_around))


@pytest.mark.parametrize("body", [adds_afterwards, fills_afterwards])
def test_an_object_in_extra_that_would_look_different_is_left_to_eager(body):
    assert_left_to_eager(functools.partial(logged, body), "extra")


# Cached functions


def cached(function, compile):
    numpy.random.seed(0)
    table = functools.cache(function)
    run = compile(lambda x: x * table(4))
    return [run(torch.ones(4) * step) for step in range(3)], table.cache_info().misses


def by_hand(n):
    table = numpy.zeros((n, 2), dtype=numpy.float32)
    table[:, 0] = numpy.sin(numpy.arange(n) / n) * 2
    return torch.tensor(table.T.sum(axis=0).astype("float32"))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: torch.from_numpy(numpy.hanning(n)).float(),
        by_hand,
        lambda n: n * os.path.exists(__file__),
        lambda n: n * pathlib.Path(__file__).is_file(),
    ],
)
def test_a_first_miss_may_use_numpy_and_ask_about_files(function):
    assert_captured(functools.partial(cached, function))


def test_a_first_miss_may_draw_with_numpy():
    draw = lambda n: torch.from_numpy(numpy.random.rand(n))  # noqa: E731
    assert_captured(functools.partial(cached, draw))


@pytest.mark.parametrize(
    "write",
    [
        lambda kept: numpy.add(kept, 1, out=kept),
        lambda kept: kept.__iadd__(1),
        lambda kept: kept.T.fill(kept.size),
    ],
)
def test_a_first_miss_that_writes_to_an_outside_array_does_so_once(write):
    def scenario(compile):
        kept = numpy.zeros(2)
        return cached(lambda n: (write(kept), n)[1], compile), kept.tolist()

    assert_captured(scenario)


@pytest.mark.parametrize("key", [lambda x: x.shape, lambda x: (x.shape, len(x))])
def test_a_cached_function_is_given_a_shape_that_varies(key):
    def scenario(compile):
        given = []
        describe = functools.cache(lambda shape: given.append(shape) or len(repr(shape)))
        run = compile(lambda x: x * describe(key(x)))
        return [run(torch.ones(rows, 2)) for rows in (3, 4, 12, 4)], list(map(repr, given))

    assert_captured(scenario)


# Precision


@pytest.mark.parametrize("cast_inputs", [torch.float32, None])
def test_autocast_leaves_a_function_that_casts_its_inputs_in_full_precision(cast_inputs):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, a):
            ctx.save_for_backward(a)
            return a @ a

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            (a,) = ctx.saved_tensors
            return grad @ a.T + a.T @ grad

    fast = thunderlab.jit(lambda a: Square.apply(a), executors=["torch"], transforms=["autocast"])
    for _ in range(2):
        a = torch.randn(32, 32, requires_grad=True)
        result, expected = fast(a), Square.apply(a)
        assert torch.allclose(result, expected, atol=1e-4) == (cast_inputs is not None)
        if cast_inputs:
            assert_same(*(torch.autograd.grad(each.sum(), a) for each in (result, expected)))
    assert thunderlab.cache_hits(fast) == 1
