"""The backward of a user's function is traced where that is sure to be right, and only there."""

import types

import pytest
import torch

import thunderlab
from tests.support import assert_same, kernels
from thunderlab.runtime.compiled import compiled_function

settings = types.SimpleNamespace(scale=1.0, calls=0)


def function_with(backward):
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(x, y)
        ctx.factor, ctx.shape, ctx.settings = 3, x.shape, settings
        return y * 2

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    applied = type("Custom", (torch.autograd.Function,), members).apply
    return lambda x: applied(x.sin()).tanh()


def outcome(function, x, scale):
    vars(settings).update(scale=0.0, calls=0)
    torch.manual_seed(1)
    y = function(x)
    settings.scale = scale
    return y, torch.autograd.grad(y.sum(), x), settings.calls, torch.rand(1)


def runs_as_python(fast):
    return any(
        n.op.name == "custom_backward" for n in thunderlab.last_backward_traces(fast)[0].nodes
    )


def compared_with_eager(backward, shapes=((4, 3),) * 3):
    function = function_with(backward)
    fast = thunderlab.jit(function, fallback=False)
    for step, shape in enumerate(shapes):
        x = torch.randn(shape, requires_grad=True)
        assert_same(outcome(fast, x, step + 1.0), outcome(function, x, step + 1.0))
    return fast


def plain(ctx, grad):
    return (grad * ctx.saved_tensors[1] * ctx.factor).reshape(ctx.shape)


def in_place(ctx, grad):
    return ctx.saved_tensors[1].mul_(grad.add_(1))


def to_be_fitted(ctx, grad):
    return torch.stack([grad, grad * grad]).double()


@pytest.mark.parametrize("backward", [plain, in_place, to_be_fitted])
def test_a_pure_backward_is_fused(backward):
    fast = compared_with_eager(backward)
    assert not runs_as_python(fast) and kernels(fast, backward=True)
    assert thunderlab.cache_misses(fast) == 1


def test_a_traced_backward_follows_varying_sizes():
    fast = compared_with_eager(plain, [(4, 3), (5, 3), (7, 3), (2, 3)])
    assert not runs_as_python(fast) and thunderlab.cache_misses(fast) == 2


def reads_a_global(ctx, grad):
    return grad * settings.scale


def reads_through_its_context(ctx, grad):
    return grad * ctx.settings.scale


history = [1, 2]


def counts_a_list(ctx, grad):
    return grad * len(history)


def writes(ctx, grad):
    ctx.settings.calls = 1
    return grad


def draws(ctx, grad):
    return grad * torch.rand_like(grad)


def branches(ctx, grad):
    return grad if ctx.saved_tensors[0][0, 0] > 0 else -grad


def ends_under_autocast(ctx, grad):
    with torch.autocast("cpu"):
        return torch.from_numpy(grad.numpy()) * 2


REASONS = {
    reads_a_global: "reads `settings`",
    reads_through_its_context: "reads `scale`",
    counts_a_list: "reads `history`",
    writes: "has an effect",
    draws: "random numbers",
    branches: "reads the contents of a tensor",
    ends_under_autocast: "numpy",
}


@pytest.mark.parametrize("backward", REASONS)
def test_any_other_runs_as_python_and_examine_says_why(backward):
    fast = compared_with_eager(backward)
    assert runs_as_python(fast) and thunderlab.cache_misses(fast) == 1
    (note,) = thunderlab.examine(fast, torch.randn(4, 3, requires_grad=True)).notes
    assert REASONS[backward] in note


def test_a_function_in_one_of_dynamos_graphs_is_traced():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return x.sin() * factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * ctx.factor, None

    def function(x):
        return Scaled.apply(x * 2, 3).tanh()

    fast = torch.compile(function, backend="thunderlab", fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 3, requires_grad=True)
        assert_same(outcome(fast, x, 1.0), outcome(function, x, 1.0))
    assert not compiled_function(fast).events
    assert not runs_as_python(fast) and kernels(fast, backward=True)
