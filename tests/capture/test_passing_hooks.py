"""A module hook that is added for one call has a new id each time, and costs no compilation."""

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same


def jit(function):
    return thunderlab.jit(function, executors=["torch"], fallback=False)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_hooks_that_are_added_around_each_call(model, with_kwargs):
    def hooked(function, x):
        seen = []
        with (
            model[0].register_forward_pre_hook(lambda _, args: (args[0] * 2,)),
            model[1].register_forward_hook(
                lambda *all: seen.append((len(all), all[-1])), with_kwargs=with_kwargs
            ),
        ):
            return function(x), seen

    fast = jit(model)
    for _ in range(4):
        x = torch.randn(3, 4)
        assert_same(hooked(fast, x), hooked(model, x))
    assert thunderlab.cache_misses(fast) == 1


def test_other_hooks_or_another_order_are_noticed(model):
    def double(module, args, *rest):
        return rest[-1] * 2 * len(rest)

    def shift(module, args, out):
        return out + 1

    fast = jit(model)
    plans = [(double, shift), (shift, double), (shift,), (double,), (double, double), ()]
    for hooks, with_kwargs in [*((plan, False) for plan in plans), ((double,), True)]:
        handles = [model[1].register_forward_hook(each, with_kwargs=with_kwargs) for each in hooks]
        assert_same(fast(x := torch.randn(3, 4)), model(x))
        for handle in handles:
            handle.remove()
    assert thunderlab.cache_misses(fast) == 7


def test_a_hook_that_removes_itself(model):
    def hooked(function, x):
        handle = model[1].register_forward_hook(lambda _, args, out: handle.remove() or out * 3)
        return function(x), function(x), len(model[1]._forward_hooks)

    fast = jit(model)
    for _ in range(4):
        x = torch.randn(3, 4)
        assert_same(hooked(fast, x), hooked(model, x))
    assert thunderlab.cache_hits(fast) >= 3


def test_a_hook_that_the_call_adds_and_removes(model):
    def features(x):
        seen = []
        handle = model[1].register_forward_hook(lambda _, args, out: seen.append(out))
        result = model(x)
        handle.remove()
        return result, seen[0] * 2

    fast = jit(features)
    for _ in range(8):
        assert_same(fast(x := torch.randn(3, 4)), features(x))
        assert not model[1]._forward_hooks
    assert thunderlab.cache_hits(fast) == 5
