"""Decorators made with wrapt are captured like any other."""

import inspect

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_matches_eager, assert_same

wrapt = pytest.importorskip("wrapt")


def scaled(factor, enabled=None):
    @wrapt.decorator(enabled=enabled)
    def wrapper(wrapped, instance, args, kwargs):
        return wrapped(*args, **kwargs) * factor + (instance is None) + len(wrapped.__name__)

    return wrapper


class Block(nn.Module):
    @scaled(2)
    @scaled(3)
    def forward(self, x):
        return self.shift(x) + self.twice(x) + len(inspect.signature(self.shift).parameters)

    @scaled(5)
    @staticmethod
    def shift(x):
        return x + 1

    @scaled(7)
    @classmethod
    def twice(cls, x):
        return x * 2


class Wider(Block):
    def forward(self, x):
        return super().forward(x) + Block.forward(self, x)


def test_functions_and_methods_of_each_kind():
    for function in (scaled(2)(lambda x: x.sin()), Block(), Wider()):
        fast = assert_matches_eager(function, *[(torch.randn(3),) for _ in range(3)])
        assert thunderlab.cache_misses(fast) == 1


def test_the_wrapper_and_its_switch_are_guarded(monkeypatch):
    switch = [True]
    model, x = Block(), torch.randn(3)
    fast = thunderlab.jit(model, fallback=False)
    for factor, is_on in [(2, True), (3, True), (3, False), (4, True)]:
        switch[0] = is_on
        monkeypatch.setattr(Block, "forward", scaled(factor, lambda: switch[0])(lambda _, x: -x))
        assert_same(fast(x), model(x))
