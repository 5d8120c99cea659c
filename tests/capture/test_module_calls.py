"""A module without hooks is called without interpreting torch's tests for them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules

import thunderlab
from tests.support import assert_same
from thunderlab.capture.rules import module_hooks


def doubling(module, args, result):
    return result * 2


def test_this_torch_has_the_tests_that_are_skipped():
    assert module_hooks._plain_call_in(nn.Module._call_impl.__code__) is not None


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.register_forward_hook(doubling),
        lambda m: m.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
        lambda m: m.register_full_backward_hook(lambda module, given, _: (given[0] * 3,)),
        lambda m: m.register_full_backward_pre_hook(lambda module, given: (given[0] * 5,)),
        lambda m: modules.register_module_forward_hook(doubling),
    ],
)
def test_a_hook_that_comes_later_runs(register):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def function(x):
        return net(net(x))

    def check():
        x = torch.randn(2, 3, requires_grad=True)
        assert_same(*((y, torch.autograd.grad(y.sum(), x)) for y in (fast(x), function(x))))

    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    check()
    with register(net[0]):
        check()
    check()
    assert thunderlab.cache_misses(fast) == 2


def test_a_hook_that_the_call_adds_reaches_a_module_with_the_same_table():
    def function(first, second, x):
        before = second(x)
        with first.register_forward_hook(doubling):
            return before, second(x)

    fast, first, x = thunderlab.jit(function, executors=["torch"]), nn.Tanh(), torch.randn(3)
    for second in (nn.Tanh(), nn.Tanh(), copy.copy(first), first):
        assert_same(fast(first, second, x), function(first, second, x))


def test_a_class_may_answer_for_its_hooks():
    class Hooked(nn.Tanh):
        def __getattribute__(self, name):
            return {0: doubling} if name == "_forward_hooks" else super().__getattribute__(name)

    net = Hooked()
    fast = thunderlab.jit(lambda x: net(x), executors=["torch"], fallback=False)
    for x in torch.randn(2, 3):
        assert_same(fast(x), x.tanh() * 2)
