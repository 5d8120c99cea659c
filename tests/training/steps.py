"""Runs the same steps eagerly and compiled, and compares all that a caller can see."""

import copy

import torch
from torch import nn

import thunderlab
from tests.support import assert_same
from thunderlab.ops.differentiation import GRADIENTS


def mlp(inputs=4, outputs=3, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


def snapshot(tree):
    """Copies, which keep whether each tensor requires a gradient, and the gradient of each leaf."""
    if isinstance(tree, torch.Tensor):
        grad = tree.grad if tree.is_leaf or tree.retains_grad else None
        facts = tree.requires_grad, tree.is_leaf
        return tree.detach().clone(), facts, None if grad is None else snapshot(grad)[:2]
    if isinstance(tree, nn.Module):
        return snapshot([*tree.parameters(), *tree.buffers()])
    if isinstance(tree, torch.optim.Optimizer):
        return snapshot(tree.state_dict())
    if isinstance(tree, dict):
        return {key: snapshot(each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return [snapshot(each) for each in tree]
    return copy.copy(tree)


def holds_backward(fast):
    return any(node.op is GRADIENTS for node in thunderlab.last_traces(fast)[0].nodes)


def follows_eager(make, *, calls=4, whole=True, executors=("torch",), rtol=1e-4, **options):
    """`make(jit)` gives a function that takes a step and returns what to compare."""
    compiled = []

    def jit(function):
        compiled.append(
            thunderlab.jit(function, fallback=not whole, executors=executors, **options)
        )
        return compiled[-1]

    seen = []
    for each in (lambda function: function, jit):
        torch.manual_seed(0)
        step = make(each)
        seen.append([*(snapshot(step()) for _ in range(calls)), torch.get_rng_state()])
    assert_same(seen[1], seen[0], rtol=rtol, atol=rtol / 10)
    (fast,) = compiled
    if whole:
        assert thunderlab.cache_hits(fast) > 0 and holds_backward(fast)
    return fast


def follows_eager_on(function, *shapes, **options):
    """The function is given new leaves of these shapes, which are compared afterwards too."""

    def make(jit):
        fast = jit(function)

        def step():
            leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
            return fast(*leaves), leaves

        return step

    return follows_eager(make, **{"calls": 3} | options)
