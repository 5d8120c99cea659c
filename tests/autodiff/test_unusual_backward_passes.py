"""Backward passes that the kernels cannot serve: batched cotangents, and second derivatives."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.support import assert_same, kernels


def by_option(outputs, x, seeds):
    return torch.autograd.grad(outputs, x, seeds, is_grads_batched=True)


def by_vmap(outputs, x, seeds):
    return torch.vmap(lambda *row: torch.autograd.grad(outputs, x, row, retain_graph=True))(*seeds)


def test_batched_cotangents_through_a_checkpoint_that_ends_in_a_draw():
    def noisy(x):
        return x.sin() + torch.rand_like(x)

    fast = thunderlab.jit(noisy, fallback=False)
    for _ in range(3):
        x, seeds = torch.randn(4, requires_grad=True), torch.randn(3, 4)
        outputs = (checkpoint(each, x, use_reentrant=False) for each in (fast, noisy))
        assert_same(*(by_option(each, x, seeds) for each in outputs))
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("pull_back", [by_option, by_vmap])
def test_batched_cotangents(pull_back):
    def layers(x, w):
        hidden = nn.functional.dropout((x @ w).tanh() * 2)
        return hidden, (hidden @ w).softmax(-1)

    fast = thunderlab.jit(layers, fallback=False)
    for call in range(3):
        x, w, *seeds = (torch.randn(each) for each in [(4, 4)] * 2 + [(3, 4, 4)] * 2)
        found = []
        for function in (fast, layers):
            torch.manual_seed(call)
            outputs = function(x.requires_grad_(), w)
            found.append(pull_back(outputs[call % 2 :], x, seeds[call % 2 :]))
        assert_same(*found)
    assert kernels(fast, "c")


def test_a_vectorized_jacobian():
    model = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.LayerNorm(5), nn.Linear(5, 2))
    fast = thunderlab.jit(model, fallback=False)
    for x in torch.randn(3, 2, 3):
        found = (torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (fast, model))
        assert_same(*found)
    assert thunderlab.cache_hits(fast) == 2


def test_create_graph_repeats_no_assertion_or_profiler_range():
    def field(x):
        with torch.profiler.record_function("field"):
            torch._assert_async(x.abs().sum() > 0)
            y = x.sin()
        return (y * x).sum()

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    fast, inputs = thunderlab.jit(field, fallback=False), torch.randn(3, 4).requires_grad_()
    with torch.profiler.profile() as profile:
        found = [curvature(fast, x) for x in inputs]
    assert_same(found, [curvature(field, x) for x in inputs])
    assert sum(each.name == "field" for each in profile.events()) == 3
