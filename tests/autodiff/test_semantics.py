"""A compiled function is, to autograd, what the eager one is."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.passes.helpers import agree, leaf, operators


def alike(function, scenario):
    """Compare what `scenario` returns for the function and for its compiled form."""
    fast = thunderlab.jit(function, fallback=False)
    for seed in range(3):
        torch.manual_seed(seed)
        expected = scenario(function)
        torch.manual_seed(seed)
        torch.testing.assert_close(scenario(fast), expected)
    assert thunderlab.cache_hits(fast) >= 2
    return fast


def classifier(x, weight):
    hidden = (x @ weight).tanh()
    logits = hidden @ weight + x
    return hidden, logits, logits.logsumexp(-1).mean() + hidden.square().mean()


def test_an_output_is_differentiable_with_respect_to_another():
    def scenario(function):
        x, weight = leaf(2, 3), leaf(3, 3)
        hidden, logits, loss = function(x, weight)
        return torch.autograd.grad(loss, (hidden, logits, x, weight))

    alike(classifier, scenario)


def test_a_write_that_autograd_does_not_see_leaves_an_output_its_earlier_readers():
    def function(x):
        hidden = x * 2
        early = hidden + 1
        with torch.no_grad():
            hidden.clamp_(0, 1)
        hidden.register_hook(lambda grad: grad * 3)
        return hidden, (early.sin() * hidden).sum()

    def scenario(function):
        hidden, loss = function(x := leaf(4))
        (inner,) = torch.autograd.grad(loss, hidden, retain_graph=True)
        return hidden, inner, torch.autograd.grad(loss, x)

    alike(function, scenario)


def test_hooks_and_retain_grad_on_an_inner_output():
    def scenario(function):
        x, weight = leaf(2, 3), leaf(3, 3)
        hidden, logits, loss = function(x, weight)
        hidden.retain_grad()
        logits.register_hook(lambda grad: grad.clamp(max=0.1))
        (loss + logits.sum()).backward()
        return hidden.grad, x.grad, weight.grad

    alike(classifier, scenario)


def test_independent_outputs_take_turns():
    def scenario(function):
        a, b = leaf(3), leaf(3)
        first, second = function(a, b)
        first.backward()
        assert b.grad is None
        second.backward()
        return a.grad, b.grad

    alike(lambda a, b: ((a * a).sum(), (b * b).sum()), scenario)


def test_no_work_is_done_for_an_absent_cotangent():
    def function(x):
        shared = x.abs()
        return shared * 2, shared.sqrt(), shared.sin()

    def scenario(function):
        x = torch.zeros(3, requires_grad=True)
        function(x)[0].sum().backward()
        return x.grad

    pruned = thunderlab.last_backward_traces(alike(function, scenario))[1]
    assert not {"cos", "div", "add"} & set(operators(pruned))


def test_each_pattern_of_cotangents_gets_its_own_backward():
    def scenario(function):
        x, y = leaf(3), leaf(3)
        outputs = [out.sum() for out in function(x, y)]
        options = {"retain_graph": True, "allow_unused": True}
        subsets = ([0], [1], [2], [0, 2], [0, 1, 2])
        return [torch.autograd.grad([outputs[n] for n in s], (x, y), **options) for s in subsets]

    def function(x, y):
        a, b = torch.cat([x.exp(), y]).sin().chunk(2)
        return a * 2, a * b, y.cos()

    alike(function, scenario)


def test_backward_twice_needs_retain_graph_unless_nothing_was_saved():
    saving = thunderlab.jit(lambda x: x.sin().atan().sum(), fallback=False)
    linear = thunderlab.jit(lambda x: (x + 1).sum(), fallback=False)
    for _ in range(2):
        x = leaf(3)
        loss = saving(x)
        loss.backward(retain_graph=True)
        loss.backward()
        torch.testing.assert_close(x.grad, 2 * x.cos() / (1 + x.sin() ** 2))
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        loss = linear(x := leaf(3))
        loss.backward()
        loss.backward()
        assert x.grad.tolist() == [2, 2, 2]


def test_second_derivatives_replay_the_same_dropout():
    def function(x, weight):
        hidden = F.dropout((x @ weight).tanh(), 0.5)
        return hidden, (hidden.atan() * x).sum()

    def scenario(function):
        x, weight = leaf(4, 4), leaf(4, 4)
        _, loss = function(x * 2, weight)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, weight.grad, torch.rand(1)

    alike(function, scenario)


def test_second_derivatives_with_an_input_computed_from_another():
    fast = thunderlab.jit(lambda a, b: (a * b).sin(), fallback=False)
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: fast(x, x.exp()), [x])


@pytest.mark.parametrize("around", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_an_output_may_be_overwritten_if_eager_would_not_have_saved_it(around):
    def function(x, weight):
        logits = x @ weight
        return logits, F.cross_entropy(logits, torch.tensor([0, 2]))

    def scenario(function):
        x, weight = leaf(2, 3), leaf(3, 3)
        with around():
            logits, loss = function(x, weight)
        logits.detach().mul_(5)
        loss.backward()
        return x.grad, weight.grad

    alike(function, scenario)


def test_an_input_may_be_overwritten_if_eager_would_not_have_saved_it():
    def scenario(function):
        x, mask = leaf(8, 64), torch.randn(64)
        hidden = x * 2
        hidden += function(hidden, mask)
        mask.zero_()
        hidden.sum().backward()
        return x.grad

    alike(lambda x, mask: (x + mask).sin() * 3, scenario)


def test_overwriting_a_saved_input_is_eagers_error():
    fast = thunderlab.jit(lambda x, y: (x * y).sum(), fallback=False)
    for _ in range(2):
        loss = fast(leaf(3), y := torch.randn(3))
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_compiled_function(reentrant):
    def scenario(function):
        x, weight = leaf(3, 3), leaf(3, 3)
        out = checkpoint(lambda x: function(x, weight) * 2, x, use_reentrant=reentrant)
        out.sum().backward()
        return out, x.grad, weight.grad

    alike(lambda x, weight: F.dropout((x @ weight).atan(), 0.5).exp(), scenario)


def test_gradients_share_no_memory():
    fast = thunderlab.jit(lambda a, b, c: (a * c).sum() + (b * c).sum(), fallback=False)
    for _ in range(2):
        a, b, c = leaf(3), leaf(3), torch.randn(3)
        grads = torch.autograd.grad(fast(a, b, c), (a, b))
        torch.testing.assert_close(grads, (c, c))
        assert len({tensor.data_ptr() for tensor in (*grads, c)}) == 3


def test_none_from_a_users_backward_stays_none():
    class First(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, grad):
            return grad * 7, None

    agree(lambda a, b: First.apply(a.sin(), b.abs().sqrt()).cos(), lambda: (leaf(3), leaf(3)))


def test_a_hook_sees_the_whole_gradient():
    def function(x):
        hidden = x.sin()
        early = hidden * 3
        hidden.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        return early, hidden.exp() + x.sin()

    agree(function, lambda: (leaf(5),))


def test_a_random_tensor_like_another_passes_it_no_gradient():
    def function(x, y):
        return x * torch.rand_like((y * 0).sqrt())

    agree(function, lambda: (leaf(3), leaf(3)))


def test_the_backward_pass_ignores_autocast():
    def scenario(function):
        x, weight = leaf(4, 4), leaf(4, 4)
        loss = function(x, weight)
        with torch.autocast("cpu", enabled=function is not product):
            loss.backward()
        return x.grad, weight.grad

    def product(x, weight):
        return (x @ weight).sin().sum()

    alike(product, scenario)
