"""Guards on classes and modules are skipped only while those are unchanged."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.gpu.support import python_instructions
from tests.support import assert_same


class Layer(nn.Linear):
    def forward(self, x, scale=1.0):
        return F.relu(super().forward(x)) * scale


def doubling(self, x, scale=1.0):
    return x * 2


def with_other_globals(function):
    names = function.__globals__ | {"F": types.SimpleNamespace(relu=torch.sin)}
    return types.FunctionType(function.__code__, names, None, (1.0,), function.__closure__)


CHANGES = {
    "a method": lambda patch: patch.setattr(Layer, "forward", doubling),
    "a base's method": lambda patch: patch.setattr(nn.Linear, "forward", doubling),
    "a new attribute": lambda patch: patch.setattr(Layer, "bias", None, raising=False),
    "a module's function": lambda patch: patch.setattr(F, "linear", lambda x, *_: -x),
    "code": lambda patch: patch.setattr(nn.Linear.forward, "__code__", (lambda s, x: -x).__code__),
    "defaults": lambda patch: patch.setattr(Layer.forward, "__defaults__", (3.0,)),
    "globals": lambda patch: patch.setattr(Layer, "forward", with_other_globals(Layer.forward)),
}


@pytest.fixture
def compiled():
    model = nn.Sequential(Layer(4, 4), nn.Tanh()).requires_grad_(False)
    fast, x = thunderlab.jit(model, executors=["torch"], fallback=False), torch.randn(8, 4)
    for _ in range(3):
        fast(x)
    return fast, model, x


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_on_each_later_call(compiled, name):
    fast, model, x = compiled
    before = fast(x)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[name](patch)
        for _ in range(3):
            assert_same(fast(x), model(x))
        assert not torch.equal(model(x), before)
    assert_same(fast(x), before)
    assert thunderlab.cache_misses(fast) == 2


def test_explaining_a_miss_does_not_make_it_a_hit(compiled, monkeypatch):
    fast, model, x = compiled
    prologue = fast._thunderlab.last.prologue
    monkeypatch.setattr(Layer, "bias", None, raising=False)
    prologue.changed_numbers(model, (x,), {})
    assert_same(fast(x), model(x))


def test_an_unrelated_change_costs_one_full_check(compiled, monkeypatch):
    fast, _, x = compiled
    usual = python_instructions(lambda: fast(x))
    monkeypatch.setattr(Layer, "colour", "red", raising=False)
    assert python_instructions(lambda: fast(x)) > usual + 100
    assert python_instructions(lambda: fast(x)) == usual
    assert thunderlab.cache_misses(fast) == 1
