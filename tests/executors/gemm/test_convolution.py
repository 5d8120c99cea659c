import random

import pytest
import torch

from tests.executors.gemm.support import (
    check,
    claimed,
    force,
    kernels_of,
    laid_out,
    with_one_thread_and_three,
)
from thunderlab import ops
from thunderlab.ops.pooling import max_pool2d_forward


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


def random_problem(choose):
    dims, groups = choose([1, 2, 2]), choose([1, 1, 3])
    taps, stride, padding, dilation = (
        tuple(choose(options) for _ in range(dims))
        for options in ([1, 2, 3, 3, 5], [1, 1, 1, 2, 3], [0, 1, 4], [1, 1, 2])
    )
    size = [choose([0, 1, 6, 15, 37]) + dilation[i] * (taps[i] - 1) + 1 for i in range(dims)]
    channels, filters = choose([1, 3, 20, 70]), choose([min(groups, 2), 7, 50])
    layout = choose(["contiguous", "contiguous", "padded", "strided"])
    x = laid_out((choose([1, 3]), groups * channels, *size), layout)
    weight = laid_out((groups * filters, channels, *taps), layout)
    return x, weight, (stride, padding, dilation, False, (0,) * dims, groups)


def check_with_gradients(x, weight, settings, needed=(True, True)):
    bias = torch.randn(weight.shape[0])
    check(lambda *tensors: ops.convolution(*tensors, *settings), x, weight, bias)
    grad = torch.randn_like(torch.convolution(x, weight, None, *settings))
    check(lambda *tensors: ops.convolution_backward(*tensors, settings, needed), grad, x, weight)


@with_one_thread_and_three
def test_random_convolutions():
    choose = random.Random(4).choice
    for _ in range(60):
        x_needed, weight_needed = choose([(True, True), (True, False), (False, True)])
        x, weight, settings = random_problem(choose)
        is_strided = max(settings[0]) > 1  # then the input's gradient alone is left to torch
        check_with_gradients(x, weight, settings, (x_needed, weight_needed or is_strided))


@pytest.mark.parametrize(
    "x_shape, weight_shape, stride, padding",
    [
        ((2, 8, 16, 16), (12, 8, 3, 3), 1, 1),
        ((2, 3, 42, 28), (20, 3, 14, 14), 14, 0),
        ((70, 5, 1, 1), (6, 5, 3, 3), 1, 1),
        ((3, 50, 24, 16), (70, 50, 3, 3), 1, 1),
        ((5, 400, 9, 9), (100, 400, 1, 1), 1, 0),
        ((1, 130, 7, 7), (530, 130, 3, 3), 1, 1),
    ],
)
@with_one_thread_and_three
def test_common_shapes(x_shape, weight_shape, stride, padding):
    settings = ((stride,) * 2, (padding,) * 2, (1, 1), False, (0, 0), 1)
    check_with_gradients(torch.randn(x_shape), torch.randn(weight_shape), settings)


@with_one_thread_and_three
def test_random_depthwise_convolutions():
    choose = random.Random(6).choice
    for _ in range(40):
        x, weight, (*settings, _) = random_problem(choose)
        channels = choose([2, 16, 37, 70])
        x = torch.randn(x.shape[0], channels, *(size + choose([0, 0, 70]) for size in x.shape[2:]))
        if x.ndim == 4 and choose([False, True]):
            x = x.contiguous(memory_format=torch.channels_last)
        weight, settings = torch.randn(channels, 1, *weight.shape[2:]), (*settings, channels)
        check_with_gradients(x, weight, settings)


@with_one_thread_and_three
def test_random_large_three_by_three_convolutions():
    choose = random.Random(5).choice
    for _ in range(15):
        x = torch.randn(
            choose([2, 3]), choose([24, 65, 150]), choose([10, 13]), choose([9, 20, 37])
        )
        weight = torch.randn(choose([25, 49, 200]), x.shape[1], 3, 3)
        settings = ((1, 1), (choose([0, 1, 3]), choose([0, 1])), (1, 1), False, (0, 0), 1)
        check_with_gradients(x, weight, settings)


def test_integers_are_exact_and_an_outlier_stays_in_its_windows():
    x, weight = torch.randn(2, 30, 9, 11).mul(4).round(), torch.randn(30, 30, 3, 3).mul(4).round()
    settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    exact = torch.convolution(x.double(), weight.double(), None, *settings)
    x[0, 0, 4, 5] = 1e20
    (result,) = claimed(
        lambda x, w: ops.convolution(x, w, None, *settings), x, weight
    ).to_callable()(x, weight)
    exact[0, :, 3:6, 4:7] = result[0, :, 3:6, 4:7]
    assert torch.equal(result.double(), exact)


def test_zero_taps_and_zero_inputs_give_exact_zeros_and_squares_stay_positive():
    settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    x, grad = (torch.zeros(2, 32, 16, 16) for _ in range(2))
    x[:, :, 3:9, 6] = torch.randn(2, 32, 6).mul(4).exp()
    grad[:, :, 7, 7] = torch.rand(2, 32)
    weight = torch.rand(32, 32, 3, 3) * torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 0]])

    def both_ways(grad, x, weight):
        grads = ops.convolution_backward(grad, x, weight, settings, (True, True))
        return ops.convolution(x, weight, None, *settings), grads

    trace = claimed(both_ways, grad, x, weight)
    assert len(kernels_of(trace)) == 2
    expected = [
        torch.convolution(x, weight, None, *settings),
        *ops.convolution_backward.run(grad, x, weight, settings, (True, True)),
    ]
    torch.testing.assert_close(trace.to_callable()(grad, x, weight), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("channels", [4, 30])
def test_nan_and_infinity_stay_in_their_windows(channels):
    x, weight = torch.randn(2, channels, 9, 11), torch.randn(channels, channels, 3, 3)
    x[0, 3, 8, 10], x[1, 0, 4, 0] = torch.nan, torch.inf
    settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    check(lambda x, w: ops.convolution(x, w, None, *settings), x, weight)
    check(lambda x, w: ops.convolution_backward(x, x, w, settings, (True, False)), x, weight)
    grad = torch.randn_like(x)
    check(
        lambda *tensors: ops.convolution_backward(*tensors, settings, (False, True)),
        grad,
        x,
        weight,
    )


@with_one_thread_and_three
def test_max_pooling_picks_torchs_places_among_ties_and_nans():
    choose = random.Random(7).choice
    for _ in range(25):
        window = choose([2, 3, 4]), choose([1, 2, 3])
        stride = choose([1, 2, 3]), choose([1, 2, 2, 5])
        settings = window, stride, tuple(choose([0, size // 2]) for size in window)
        x = torch.randn(*choose([(3,), (2, 40)]), choose([4, 9]), choose([3, 32, 71])).round()
        x[x == 2], x[x < 0] = torch.nan, -torch.inf
        trace = claimed(lambda x, s=settings: max_pool2d_forward(x, *s), x)
        assert len(kernels_of(trace)) == 1
        results, expected = trace.to_callable()(x), max_pool2d_forward.run(x, *settings)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def test_zeros_around_the_input_are_not_stored():
    choose = random.Random(9).choice
    for _ in range(20):
        x, weight, (*settings, groups) = random_problem(choose)
        if choose([False, True]):
            groups, weight = x.shape[1], torch.randn(x.shape[1], 1, *weight.shape[2:])
        margins = ((0, 0),) * 2 + tuple((choose([0, 3]), choose([1, 5])) for _ in x.shape[2:])

        def padded(x, weight, filling=0.0, margins=margins, settings=(*settings, groups)):
            return ops.convolution(ops.pad(x, margins, filling), weight, None, *settings)

        check(padded, x, weight)
    assert len(claimed(lambda x, w: padded(x, w, 1.0), x, weight).nodes) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 20, 9, 11), (1, 70, 1, 5), (2, 8, 3, 4, 5)])
def test_a_channels_last_one_by_one_is_a_matmul(shape, dtype):
    x = laid_out((shape[0], *shape[2:], shape[1]), "padded", dtype).movedim(-1, 1)
    ones, zeros = (1,) * (x.ndim - 2), (0,) * (x.ndim - 2)
    weight, bias = torch.randn(33, shape[1], *ones, dtype=dtype), torch.randn(33, dtype=dtype)
    check(lambda *t: ops.convolution(*t, ones, zeros, ones, False, zeros, 1), x, weight, bias)


@with_one_thread_and_three
def test_random_channels_last_convolutions():
    choose = random.Random(10).choice
    for _ in range(60):
        *tensors, settings = random_problem(choose)
        for position in choose([[0], [1], [0, 1]]) if tensors[0].ndim == 4 else ():
            tensors[position] = tensors[position].contiguous(memory_format=torch.channels_last)
        check(
            lambda *t, s=settings: ops.convolution(*t, *s), *tensors, torch.randn(len(tensors[1]))
        )


def test_channels_last_gradients_are_left_to_torch():
    x = torch.randn(2, 4, 9, 11).contiguous(memory_format=torch.channels_last)
    settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1), (True, True)
    weight = torch.randn(4, 4, 3, 3)
    trace = claimed(lambda x, w: ops.convolution_backward(x, x, w, *settings), x, weight)
    assert not kernels_of(trace)
    assert "channels-last" in trace.decisions[0].reason
