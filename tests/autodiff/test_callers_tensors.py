"""The backward pass reads no input, parameter or output that eager's would not."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

import thunderlab
from tests.autodiff.helpers import matches_eager
from tests.passes.helpers import agree, leaf, operators

TORCH = {"executors": ["torch"]}
WRITES = {"data": lambda x: x.data.add_(0.5), "versioned": lambda x: x.detach().mul_(3)}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@each_write
@pytest.mark.parametrize(
    "function",
    [
        lambda x, bias: ((x + bias) * 2).exp().sum(),
        lambda x, bias: F.cross_entropy(x, torch.arange(8)) + bias.sum(),
    ],
    ids=["recomputed", "read by our formula"],
)
def test_leaves_are_written_before_backward(function, write):
    def scenario(function, round):
        inputs = leaf(8, 64), leaf(64)
        loss = function(*inputs)
        for each in inputs:
            write(each)
        return grad(loss, inputs)

    matches_eager(lambda: function, scenario)


@each_write
def test_an_output_is_written_before_backward(write):
    def function(x):
        logits = x @ x
        return logits, F.cross_entropy(logits, torch.arange(4))

    def scenario(function, round):
        logits, loss = function(x := leaf(4, 4))
        write(logits)
        return grad(loss, x)

    matches_eager(lambda: function, scenario, **TORCH)


def test_a_parameter_that_eager_saves_is_written_through_data():
    """Eager's formula for `x` reads the new weight, but what it computed from the old one stays."""

    def scenario(function, round):
        x, weight = leaf(8, 64), torch.nn.Parameter(torch.randn(64))
        loss = function(x, weight)
        weight.data.clamp_(-0.1, 0.1)
        return grad(loss, (x, weight))

    fast = matches_eager(lambda: lambda x, weight: (x * weight).tanh().sum(), scenario)
    assert "tanh" in operators(thunderlab.last_backward_traces(fast)[0])


def test_an_input_that_only_another_outputs_gradient_needs_is_written():
    def scenario(function, round):
        first, _ = function(x := leaf(64))
        x.detach().zero_()
        return grad(first, x)

    matches_eager(lambda: lambda x: ((x * 2).exp().sum(), x.sin().sum()), scenario)


def test_what_eager_saves_is_not_copied_and_is_recomputed_from():
    fast = agree(lambda gate, up: F.silu(gate) * up, lambda: (leaf(64), leaf(64)), executors=["c"])
    forward = thunderlab.last_traces(fast)[-1]
    assert set(forward.outputs[1:]) == set(forward.inputs)


@each_write
def test_an_input_is_written_before_a_backward_pass_that_makes_a_graph(write):
    def scenario(function, round):
        hidden = (x := leaf(4)) + 1
        loss = function(hidden)
        write(hidden)
        (slope,) = grad(loss, x, create_graph=True)
        return slope, grad(slope.square().sum(), x)

    matches_eager(lambda: lambda x: (x * 2).sin().sum(), scenario, rounds=6, **TORCH)


def after_a_plain_backward(function, **options):
    """Its calls no longer copy their inputs."""
    fast = thunderlab.jit(function, fallback=False, **options)
    for _ in range(2):
        fast(leaf(8, 64), leaf(64)).backward()
    return fast


def second_derivative(function, x, bias, write):
    torch.manual_seed(0)
    loss = function(x, bias := bias.detach().clone().requires_grad_())
    write(bias)
    (slope,) = grad(loss, x, create_graph=True)
    return slope, grad(slope.square().sum(), x)


@each_write
@pytest.mark.parametrize("executors", [["torch"], ["c"]], ids=str)
def test_create_graph_refuses_an_overwritten_input_that_has_no_copy(write, executors):
    def function(x, bias):
        return (x + bias).sin().sum()

    fast, inputs = after_a_plain_backward(function, executors=executors), (leaf(8, 64), leaf(64))
    with pytest.raises(RuntimeError, match="inputs as they were"):
        second_derivative(fast, *inputs, write)
    expected = second_derivative(function, *inputs, write)
    torch.testing.assert_close(second_derivative(fast, *inputs, write), expected)
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("write", [lambda x: None, WRITES["data"]], ids=["no write", "harmless"])
def test_create_graph_without_copies_goes_on_if_nothing_that_it_reads_has_changed(write):
    def function(x, bias):
        return (F.dropout(x * 2).relu().sin() + bias).sum()

    fast, inputs = after_a_plain_backward(function), (leaf(8, 64), leaf(64))
    expected = second_derivative(function, *inputs, write)
    torch.testing.assert_close(second_derivative(fast, *inputs, write), expected)
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("last", [torch.exp, torch.tanh, lambda x: x.softmax(0), torch.tan])
def test_higher_derivatives_by_an_output(last):
    def scenario(function, round):
        out, seen = function(x := leaf(4)), []
        out.register_hook(lambda each: seen.append(each.detach()))
        (slope,) = grad((out * torch.randn(4)).sum(), x, create_graph=True)
        second = grad(slope.square().sum(), (out, x), create_graph=True)
        return second, grad(second[1].sum(), (out, x)), seen

    matches_eager(lambda: lambda x: last(x.sin() * x), scenario, **TORCH)


def test_a_written_input_gets_the_gradients_of_its_uses_inside_the_call():
    def scenario(function, round):
        x, weight, seen = leaf(4), leaf(4), []
        hidden = x * 2 if round else x.detach().clone()
        out = function(hidden, weight)
        hidden.register_hook(lambda each: seen.append(each) or each * 3)
        return hidden, grad(out.sum() + hidden.sum(), (hidden, weight)), seen

    matches_eager(lambda: lambda h, weight: h.add_(weight).sin() * h, scenario, **TORCH)
