"""A checkpoint inside a compiled call."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.autodiff.helpers import matches_eager
from tests.passes.helpers import agree, leaf

TORCH = {"executors": ["torch"]}


class Normalising(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.norm, self.options, self.calls = nn.BatchNorm1d(3), options, []

    def block(self, x):
        out = self.norm(x).tanh()
        self.calls.append(1)
        return out

    def forward(self, x):
        return checkpoint(self.block, x, **self.options).square().sum()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "early_stop": 0}],
    ids=str,
)
def test_side_effects_that_eager_repeats_are_left_to_it(options, training):
    def make():
        return Normalising(options).train(training)

    def scenario(module, round):
        module(x := leaf(5, 3)).backward()
        return x.grad, len(module.calls), module.state_dict()

    is_repeated = training or options != {"use_reentrant": False}
    matches_eager(make, scenario, fallback=is_repeated, **TORCH)
    if is_repeated:
        with pytest.raises(RuntimeError, match="side effects, which the backward pass repeats"):
            thunderlab.jit(make(), fallback=False)(leaf(5, 3))


def test_numbers_that_are_drawn_anew_are_left_to_eager():
    def function(x):
        return checkpoint(F.dropout, x, use_reentrant=False, preserve_rng_state=False).sum()

    def scenario(function, round):
        return torch.autograd.grad(function(x := leaf(16)), x)

    matches_eager(lambda: function, scenario, fallback=True)


def test_its_result_may_be_overwritten():
    def scenario(function, round):
        out = function(x := leaf(4))
        return torch.autograd.grad(out.mul_(3).sum(), x)

    matches_eager(lambda: lambda x: checkpoint(torch.exp, x, use_reentrant=False), scenario)


def test_wrong_options_are_eagers_error():
    fast = thunderlab.jit(lambda x: checkpoint(torch.sum, x, dim=0, use_reentrant=True))
    with pytest.raises(ValueError, match="Unexpected keyword arguments: dim"):
        fast(leaf(3))


@pytest.mark.skipif(
    inspect.signature(checkpoint).parameters["function"].default is not None,
    reason="torch 2.14 added these forms",
)
def test_the_decorator_and_curried_forms():
    class Block(nn.Module):
        @checkpoint(use_reentrant=False)
        def forward(self, x, debug=False):
            return x.sin() * (3 if debug else 2)

    block = Block()

    def function(x):
        x = checkpoint(use_reentrant=True)(torch.tanh)(block(x, debug=True))
        return checkpoint(torch.cos, x, use_reentrant=False, respect_saved_tensors_hooks=True)

    fast = agree(function, lambda: (leaf(4),), **TORCH)
    nodes = thunderlab.last_traces(fast)[0].nodes
    assert {node.origins[0].checkpoint for node in nodes} == {1, 2, 3}
