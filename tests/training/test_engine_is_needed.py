"""Where only torch's engine will do, `backward()` is a graph break, also if that starts later."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

import thunderlab
from tests.training.steps import follows_eager, follows_eager_on
from thunderlab.runtime.compiled import FallbackError

HOOKS = {
    "tensor": lambda w, kept: w.register_hook(lambda grad: grad * 2),
    "after accumulating": lambda w, kept: w.register_post_accumulate_grad_hook(
        lambda tensor: tensor.grad.mul_(2) and None
    ),
    "node": lambda w, kept: kept.register_hook(lambda *_: w.grad.mul_(2) and None),
    "before the node": lambda w, kept: kept.register_prehook(lambda grads: (grads[0] * 2,)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_comes_and_goes(name):
    def make(jit):
        weight, calls, handles = torch.ones(1, requires_grad=True), iter(range(9)), []
        node = get_gradient_edge(weight).node
        fast = jit(lambda x: (x * weight).sin().sum().backward())

        def step():
            if (call := next(calls)) == 3:
                handles.append(HOOKS[name](weight, node))
            elif call == 6:
                handles.pop().remove()
            weight.grad = None
            return fast(torch.randn(3)), weight

        return step

    follows_eager(make, calls=9, whole=False)


def test_an_argument_that_turns_out_to_have_a_graph():
    def make(jit):
        fast, calls = jit(lambda x: x.sin().sum().backward()), iter(range(6))

        def step():
            leaf = torch.randn(3, requires_grad=True)
            return fast(leaf.exp() if next(calls) in (2, 3, 4) else leaf), leaf

        return step

    follows_eager(make, calls=6, whole=False)


class Noted(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, seed):
        Noted.calls += 1
        return seed * 2


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, seed):
        with torch.no_grad():
            doubled = ctx.saved_tensors[0] * 2
        return seed * doubled


def hooked_inside(x):
    hidden = x.sin()
    hidden.register_hook(lambda grad: grad * 3)
    hidden.exp().sum().backward()


def backward_with_effects(x):
    Noted.calls = 0
    Noted.apply(x).sin().sum().backward()
    return Noted.calls


def differentiable_only_once(x):
    (slope,) = torch.autograd.grad(Once.apply(x).sin().sum(), x, create_graph=True)
    slope.sum().backward()


def sparse(x):
    nn.functional.embedding(torch.tensor([0, 2]), x, sparse=True).sum().backward()
    x.grad = x.grad.to_dense()


@pytest.mark.parametrize(
    "function", [hooked_inside, backward_with_effects, differentiable_only_once, sparse]
)
def test_what_needs_the_engine(function):
    follows_eager_on(function, (3, 2), whole=False)
    with pytest.raises(FallbackError, match="torch's engine runs this backward pass"):
        thunderlab.jit(function, fallback=False)(torch.randn(3, 2, requires_grad=True))


def test_anomaly_detection_that_is_switched_on_later():
    fast = thunderlab.jit(lambda x: (x.sqrt() * 0).sum().backward(), executors=["torch"])
    for _ in range(2):
        fast(torch.zeros(2, requires_grad=True))
    raises = pytest.raises(RuntimeError, match="nan values")
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), raises:
        fast(torch.zeros(2, requires_grad=True))


@pytest.mark.parametrize("leaf", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_a_result_in_place_of_a_leaf_brings_no_warning(leaf, recwarn):
    fast = thunderlab.jit(lambda w: w.square().sum().backward(), executors=["torch"])
    for _ in range(2):
        fast(leaf(torch.ones(3)))
    assert thunderlab.cache_hits(fast) == 1
    fast((base := torch.ones(3, requires_grad=True)) * 3)
    assert not recwarn.list and base.grad.tolist() == [18] * 3
