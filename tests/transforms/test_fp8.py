import pytest
import torch
from torch import nn

import thunderlab
from thunderlab.ops.float8 import fp8_linear

# The bits of the fraction, the least normal exponent and the largest value.
E4M3, E5M2 = (3, -6, 448.0), (2, -14, 57344.0)


def rounded(x, form):
    """Scaled, rounded to the nearest 8-bit float and scaled back, with no float8 dtype."""
    bits, least, largest = form
    scale = x.detach().abs().max().float().clamp(min=1e-12) / largest
    scaled = (x.detach().float() / scale).double()
    step = 2 ** (scaled.abs().log2().floor().clamp(min=least) - bits)
    return (scaled / step).round() * step * scale


def fp8(function, **options):
    return thunderlab.jit(function, transforms=["fp8"], fallback=False, **options)


def products(traces):
    return sum(node.op is fp8_linear for node in traces[-1].nodes)


def assert_is_emulation(fast, layer, x):
    y = fast(x)
    grad = torch.randn_like(y) * 1e-3
    found = y - layer.bias, *torch.autograd.grad(y, (x, layer.weight), grad)
    rows, weight = rounded(x, E4M3).flatten(0, -2), rounded(layer.weight, E4M3)
    grads = rounded(grad, E5M2).flatten(0, -2)
    expected = rows @ weight.T, grads @ weight, grads.T @ rows
    for ours, emulated in zip(found, expected, strict=True):
        error = (ours.reshape(emulated.shape) - emulated).norm() / emulated.norm()
        assert ours.dtype is x.dtype and error < max(1e-5, torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [(32,), (3, 7)], ids=str)
def test_all_three_products_are_those_of_the_rounded_operands(rows, dtype):
    layer = nn.Linear(64, 80, dtype=dtype)
    fast = fp8(layer)
    for magnitude in (1, 300):
        x = (torch.randn(*rows, 64, dtype=dtype) * magnitude).requires_grad_()
        assert_is_emulation(fast, layer, x)
        layer.weight.data.mul_(3)
    assert products(thunderlab.last_traces(fast)) == 1
    assert products(thunderlab.last_backward_traces(fast)) == 2


def test_symbolic_rows_need_one_compilation():
    layer = nn.Linear(64, 64)
    fast = fp8(layer, dynamic=True, executors=["torch"])
    for rows in (5, 16, 33):
        assert_is_emulation(fast, layer, torch.randn(rows, 64, requires_grad=True))
    assert thunderlab.cache_misses(fast) == 1


@torch.no_grad()
def test_zeros_stay_zero_and_an_infinity_is_not_hidden():
    fast, x = fp8(nn.Linear(64, 64, bias=False), executors=["torch"]), torch.zeros(4, 64)
    assert not fast(x).any()
    x[1, 2] = torch.inf
    assert not fast(x)[1].isfinite().any()


@torch.no_grad()
def test_what_cublas_cannot_take_is_left_exact():
    odd, small, layer = nn.Linear(64, 70), nn.Linear(64, 16), nn.Linear(64, 64)

    def function(x):
        return odd(x), small(x), x @ x.T, layer(x[x[:, 0] > 0])

    fast, x = fp8(function, executors=["torch"], dynamic=True), torch.randn(64, 64)
    for each in (x, -x.abs()):
        torch.testing.assert_close(fast(each), function(each))


def test_a_second_derivative_passes_through_the_rounding():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64, requires_grad=True)

    def penalty(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)[0]

    ours, exact = penalty(fp8(layer, executors=["torch"])), penalty(layer)
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()


def test_check_accepts_it_and_the_viewer_weighs_its_error():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    x = torch.randn(16, 64, requires_grad=True)
    fp8(model, check=True)(x)
    fast = thunderlab.jit(model, executors=["torch"])
    fast(x).sum().backward()
    effect = thunderlab.explore(fast).weigh("fp8")
    assert effect["off"]["error"] < 1e-5 < 1e-2 < effect["on"]["error"] < 0.3
    assert effect["on"]["time"]["runs"] > 0
