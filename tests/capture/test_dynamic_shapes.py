"""Sizes become symbols, and the program stays eager's at every size."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunderlab
from tests.support import assert_matches_eager, assert_same, kernels
from thunderlab.ir import symbols_in


def at(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def shape_env(fast):
    trace = thunderlab.last_traces(fast)[0]
    return {str(each): each for each in symbols_in(trace.inputs, trace.nodes)[0].owner}


def chain(x):
    return (x.sin() * 2).softmax(-1).reshape(-1, x.shape[-1]).mean(0)


SHAPES = (2, 5, 8), (3, 4, 8), (7, 7, 8), (1, 9, 8), (4, 1, 8), (1, 1, 8)


@pytest.mark.parametrize(("dynamic", "misses"), [(None, 2), (True, 1), (False, 6)])
def test_how_often_it_compiles(dynamic, misses):
    fast = assert_matches_eager(chain, *at(*SHAPES), dynamic=dynamic)
    assert thunderlab.cache_misses(fast) == misses and kernels(fast)


def test_only_what_changed_is_a_symbol_and_it_prints_by_name():
    fast = assert_matches_eager(chain, *at(*SHAPES[:3]))
    assert 'x: "f32[batch, seq, 8]"' in str(thunderlab.last_traces(fast)[-1])


def test_dynamic_must_be_a_bool():
    with pytest.raises(TypeError, match="`dynamic` must be"):
        thunderlab.jit(chain, dynamic="yes")


def test_a_branch_on_a_size_guards_only_its_outcome():
    def function(x):
        return x.cos() if len(x) > 4 else x.sin()

    fast = assert_matches_eager(function, *at(2, 3, 4, 5, 9, 1, 100), dynamic=True)
    assert thunderlab.cache_misses(fast) == 2
    assert "len(x) > 4" in shape_env(fast)["size >= 5"].line.text


def test_a_pin_names_its_line():
    def function(x):
        return sum(x[row] for row in range(x.shape[0]))

    fast = assert_matches_eager(function, *at((3, 4), (3, 5), (2, 5)), dynamic=True)
    assert thunderlab.cache_misses(fast) == 2
    assert "range(x.shape[0])" in shape_env(fast)["batch == 2"].line.text
    assert "against `batch == 3`" in fast._thunderlab.events[-1].message


def test_broadcasting_and_empty_tensors():
    pairs = [
        ((3, 4), (3, 4)),
        ((5, 2), (5, 2)),
        ((5, 2), (1, 2)),
        ((1, 1), (4, 6)),
        ((0, 4), (0, 4)),
    ]
    calls = [(torch.randn(a), torch.randn(b)) for a, b in pairs]
    assert_matches_eager(lambda a, b: (a * b).sum(0).squeeze(), *calls, dynamic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: a @ b.T,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: F.linear(a, b),
        lambda a, b: F.layer_norm(a, b.shape[1:]),
        lambda a, b: a.clone().copy_(b),
        lambda a, b: a[:, 3],
        lambda a, b: a.narrow(1, 1, b.shape[1] - 1),
        lambda a, b: a.view(-1, 4),
        lambda a, b: torch.cat(a.split([1, b.shape[1] - 1], 1), 1),
    ],
)
def test_sizes_that_eager_refuses_are_refused(function):
    fast = assert_matches_eager(function, (torch.randn(5, 4), torch.randn(5, 4)), dynamic=True)
    a, b = torch.randn(5, 3), torch.randn(5, 4)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(a, b)
    with pytest.raises(eager.type) as ours:
        fast(a, b)
    assert str(ours.value) == str(eager.value)


def test_a_slice_that_reaches_past_the_end():
    fast = assert_matches_eager(lambda x: x[:6] + 1, *at(3, 5, 9, 7, 2), dynamic=True)
    assert thunderlab.cache_misses(fast) == 2


def test_shapes_behave_as_shapes():
    def function(x):
        shape = x.size()[:-1] + (2,)  # noqa: RUF005
        facts = type(x.shape) is torch.Size, isinstance(shape, torch.Size), x.shape == x.cos().shape
        return x.new_ones(shape), shape, shape.numel(), math.prod(x.shape), len(x) ** -0.5, facts

    fast = assert_matches_eager(function, *at((2, 3, 4), (5, 2, 3), (1, 6, 6)), dynamic=True)
    assert thunderlab.cache_misses(fast) == 1


def test_a_python_int_can_be_a_size():
    def function(x, start):
        return x[start : start + 2] * torch.arange(start, start + 2)

    calls = [(torch.randn(10), start) for start in (1, 2, 3, 7, 0, 8)]
    assert thunderlab.cache_misses(assert_matches_eager(function, *calls)) == 2


def test_whether_a_copy_is_made_can_depend_on_a_size_of_one():
    def function(x):
        x.T.contiguous().add_(1)
        return x * 2

    assert_matches_eager(function, *at((3, 4), (1, 4), (5, 1), (2, 2)), dynamic=True)


@pytest.mark.parametrize(
    ("copied", "shapes"),
    [
        (lambda x: x.T.reshape(4, -1), [(3, 8), (3, 12), (3, 4), (3, 16)]),
        (lambda x: x[:, :3].contiguous(), [(4, 5), (6, 7), (5, 3), (2, 4)]),
        (lambda x: x[:, ::2].flatten(), [(4, 5), (6, 7), (5, 4), (2, 9)]),
    ],
    ids=["boundaries", "gaps", "steps"],
)
def test_whether_a_copy_is_made_can_depend_on_sizes_that_meet(copied, shapes):
    def function(x):
        copied(x).add_(1)
        return x * 2

    assert_matches_eager(function, *at(*shapes), dynamic=True)


def test_a_sliced_input():
    buffer, fast = torch.randn(4, 20), thunderlab.jit(chain, fallback=False)
    for length in (3, 4, 9, 20, 5):
        assert_same(fast(buffer[:, :length]), chain(buffer[:, :length]))
    assert thunderlab.cache_misses(fast) == 2


def routed(x, gate, experts):
    out, choice = torch.zeros_like(x), (x @ gate).argmax(-1)
    for number, weight in enumerate(experts):
        (rows,) = torch.where(choice == number)
        out.index_add_(0, rows, F.gelu(x[rows] @ weight))
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x, *_: x[x > 0].exp().sum(),
        lambda x, *_: x[x[:, 0] > 0].tanh().sum(0) / (1 + len((x > 1).nonzero())),
        lambda x, *_: x[: (x[:, 0] > 0).sum().item()].sin().sum(0),
        routed,
    ],
)
def test_sizes_from_data_flow_on_as_symbols(function):
    gate, experts = torch.randn(8, 3), [torch.randn(8, 8) / 3 for _ in range(3)]
    fast = thunderlab.jit(function, fallback=False)
    for call in range(12):
        x = torch.randn(40, 8)
        x = (-x.abs() if call == 10 else x).requires_grad_()
        results = [f(x, gate, experts) for f in (fast, function)]
        assert_same(*results)
        assert_same(*(torch.autograd.grad(each.sum(), x) for each in results))
    assert thunderlab.cache_misses(fast) <= 3
    assert "count" in str(thunderlab.last_traces(fast)[-1]) and kernels(fast)


def test_backward_passes_of_several_sizes_may_wait_together():
    fast = thunderlab.jit(chain, fallback=False, dynamic=True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in SHAPES]

    def gradients(function):
        total = sum(function(x).square().sum() for x in inputs)
        first = torch.autograd.grad(total, inputs, retain_graph=True)
        again = torch.autograd.grad(total, inputs, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in again), inputs)

    assert_same(gradients(fast), gradients(chain))
    assert thunderlab.cache_misses(fast) == 1 and kernels(fast, backward=True)


def test_a_custom_function_with_symbolic_sizes():
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape = x.shape
            return x.mean(0)

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(ctx.shape) / ctx.shape[0]

    def function(x):
        return Mean.apply(x.sin()).square().sum()

    fast = thunderlab.jit(function, fallback=False, dynamic=True)
    for shape in (3, 4), (5, 2), (2, 9):
        x = torch.randn(shape, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x), x) for f in (fast, function)))
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("extreme", [torch.amax, torch.amin, torch.max, lambda x: x.min(0)])
def test_an_unused_extreme_of_nothing_raises(extreme):
    def function(x):
        extreme(x[x > 0])
        return x * 2

    calls = [(torch.tensor(each),) for each in ([1.0, 2, -1], [1.0, 2, 3])]
    fast = assert_matches_eager(function, *calls, dynamic=True)
    with pytest.raises((IndexError, RuntimeError), match="reduction dim"):
        fast(-torch.ones(3))


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize(
    ("operation", "too_few"),
    [
        (lambda t: t.reshape(t.shape[0], -1), 0),
        (lambda t: t.view(-1, t.shape[0]), 0),
        (lambda t: F.conv1d(t[None, None], torch.ones(2, 1, 1), padding=1), 0),
        (lambda t: F.conv1d(t[None, None], torch.ones(2, 1, 3)), 2),
        (lambda t: F.interpolate(t[None, None], scale_factor=2), 0),
        (lambda t: F.interpolate(t[None, :, None], scale_factor=2), 0),
        (lambda t: F.max_pool2d(t[None, None], (1, 3), 1), 2),
        (lambda t: F.avg_pool2d(t[None, None], (1, 2), 1, (0, 1)), 0),
    ],
)
def test_too_few_elements_from_data_raise_as_in_eager(operation, too_few, is_used):
    def function(x):
        result = operation(x[x > 0])
        return result * 2 if is_used else x * 2

    def with_positive(count):
        return (torch.rand(8) + 0.1) * torch.where(torch.arange(8) < count, 1, -1)

    calls = [(with_positive(count),) for count in (5, 6, 7)]
    fast = assert_matches_eager(function, *calls, dynamic=True)
    assert thunderlab.cache_misses(fast) == 1
    for run in (function, fast):
        with pytest.raises(RuntimeError, match=r"ambiguous|size|dimension|input"):
            run(with_positive(too_few))


def test_a_size_from_data_that_only_a_returned_view_reads():
    def function(x):
        head = x.flatten()[: (x > 0).sum().item()]
        head.expand(3)[2].mul_(2)
        return head

    calls = [(torch.tensor([row]),) for row in ([1], [6, -2, -4], [5], [1, 2, 3, -1])]
    assert_matches_eager(function, *calls, dynamic=True)


def test_global_pooling_of_a_channels_last_tensor_keeps_the_batch_a_symbol():
    def function(x):
        return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1) * 2

    fast = assert_matches_eager(
        function, *at((2, 5, 5, 4), (3, 5, 5, 4), (7, 6, 6, 4)), dynamic=True
    )
    assert thunderlab.cache_misses(fast) == 1 and kernels(fast)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_a_second_derivative_wherever_eagers_has(causal):
    def function(x):
        heads = x.permute(3, 0, 1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=causal)

    def second_derivative(function, x):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sin().sum(), x)

    fast = thunderlab.jit(function, fallback=False)
    for shape in (2, 7, 1, 5), (3, 4, 1, 1), (3, 9, 1, 6), (4, 5, 2, 3):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        with sdpa_kernel(SDPBackend.MATH):
            expected = second_derivative(function, x)
        assert_same(second_derivative(fast, x), expected)
