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
from thunderlab.ir import TensorType, emit
from thunderlab.ir.building import open_builders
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


def random_transposed_problem(choose):
    x, weight, (stride, padding, dilation, *_, groups) = random_problem(choose)
    result = torch.convolution(x, weight, None, stride, padding, dilation, False, (0,), groups)
    reached = torch.convolution(result, weight, None, stride, (0,), dilation, True, (0,), groups)
    sizes = zip(x.shape[2:], reached.shape[2:], padding, strict=True)
    extra = tuple(size - (reach - 2 * margin) for size, reach, margin in sizes)
    return torch.randn(result.shape), weight, (stride, padding, dilation, True, extra, groups)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def laid_out_as(results, layouts):
    """The same node, told to write its results as `layouts` lay out a tensor."""
    many = isinstance(results, tuple)
    values = results if many else (results,)
    types = [
        TensorType.of(layout(torch.empty(value.shape)))
        for value, layout in zip(values, layouts, strict=False)
    ]
    node, strides = open_builders()[-1].nodes.pop(), tuple(each.strides for each in types)
    told = {"strides": strides if many else strides[0]}
    return emit(node.op, node.args, types if many else types[0], told)


def check_with_gradients(x, weight, settings, needed=(True, True), layout=None):
    """`layout()` picks the layout of each tensor."""
    result = torch.convolution(x, weight, None, *settings)
    grad, bias = torch.randn_like(result), torch.randn(result.shape[1])
    layouts = layout and [layout(), layout()]
    if layout:
        x, weight, grad = (layout()(each) for each in (x, weight, grad))

    def finish(results):
        return laid_out_as(results, layouts) if layout else results

    check(lambda *t: finish(ops.convolution(*t, *settings)), x, weight, bias)
    check(lambda *t: finish(ops.convolution_backward(*t, settings, needed)), grad, x, weight)


def any_layout(choose):
    return lambda: choose([channels_last, channels_last, torch.Tensor.contiguous])


@pytest.mark.parametrize("problem", [random_problem, random_transposed_problem])
@with_one_thread_and_three
def test_random_convolutions(problem):
    choose = random.Random(4).choice
    for _ in range(60):
        needed = choose([(True, True), (True, False), (False, True)])
        check_with_gradients(*problem(choose), needed, choose([None, any_layout(choose)]))


@pytest.mark.parametrize(
    "x_shape, weight_shape, stride, padding",
    [
        ((2, 8, 16, 16), (12, 8, 3, 3), 1, 1),
        ((2, 3, 40, 25), (20, 3, 5, 5), 5, 0),
        ((70, 5, 1, 1), (6, 5, 3, 3), 1, 1),
        ((3, 50, 24, 16), (70, 50, 3, 3), 1, 1),
        ((5, 400, 9, 9), (100, 400, 1, 1), 1, 0),
        ((1, 130, 7, 7), (530, 130, 3, 3), 1, 1),
        ((2, 16, 40, 30), (96, 16, 1, 1), 1, 0),
        ((2, 900, 6, 6), (32, 900, 1, 1), 2, 0),
        ((1, 16, 3, 700), (16, 16, 3, 3), 1, 1),
        ((2, 112, 9, 13), (3, 112, 3, 3), 1, 1),
        ((2, 3, 20, 20), (32, 3, 7, 7), 2, 3),
    ],
)
@with_one_thread_and_three
def test_common_shapes(x_shape, weight_shape, stride, padding):
    settings = ((stride,) * 2, (padding,) * 2, (1, 1), False, (0, 0), 1)
    x, weight = torch.randn(x_shape), torch.randn(weight_shape)
    for each in (x, channels_last(x)):
        check_with_gradients(each, weight, settings)


@with_one_thread_and_three
def test_random_depthwise_convolutions():
    choose = random.Random(6).choice
    for _ in range(30):
        x, _, (stride, padding, dilation, _, extra, _) = random_problem(choose)
        channels, taps = choose([2, 16, 37]), [choose([1, 3, 4, 5, 7]) for _ in stride]
        size = [choose([13, 17]) for _ in stride[1:]] + [
            choose([13, 24, 41 if x.ndim == 4 else 600])
        ]
        x, weight = torch.randn(x.shape[0], channels, *size), torch.randn(channels, 1, *taps)
        settings = (stride, padding, dilation, choose([False, False, True]), extra, channels)
        check_with_gradients(x, weight, settings, layout=any_layout(choose))


@with_one_thread_and_three
def test_random_filters_of_planes():
    choose = random.Random(12).choice
    for _ in range(20):
        channels, size = choose([1, 3, 17]), choose([(1100,), (9, 33), (70, 70)])
        taps, padding, dilation = (
            tuple(choose(options) for _ in size) for options in ([1, 2, 5], [0, 1, 4], [1, 2])
        )
        x, weight = torch.randn(2, channels, *size), torch.randn(channels, 1, *taps)
        is_transposed = choose([False, False, True]) and max(padding) < 4
        settings = ((1,) * len(size), padding, dilation, is_transposed, (0,) * len(size), channels)
        check_with_gradients(x, weight, settings)


def test_a_patch_embedding():
    settings = ((14, 14), (0, 0), (1, 1), False, (0, 0), 1)
    x, weight = torch.randn(2, 3, 42, 28), torch.randn(20, 3, 14, 14)
    check_with_gradients(x, weight, settings, (False, True))


def test_an_overlap_add_is_left_to_torch():
    settings = ((64,), (0,), (1,), True, (0,), 1)
    x, weight = torch.randn(1, 20, 9), torch.randn(20, 1, 128)
    trace = claimed(lambda x, w: ops.convolution(x, w, None, *settings), x, weight)
    assert not kernels_of(trace) and "stride is too long" in trace.decisions[0].reason


@with_one_thread_and_three
def test_random_small_groups():
    choose = random.Random(11).choice
    for _ in range(20):
        size, groups, taps = choose([2, 4, 8]), choose([2, 3, 5, 11]), choose([1, 2, 3])
        x, weight = torch.randn(2, groups * size, 7, 11), torch.randn(groups * size, size, taps, 3)
        stride, is_transposed = choose([(1, 1), (2, 2)]), choose([False, True])
        settings = (stride, (1, 1), (1, 1), is_transposed, (0, 0), groups)
        check_with_gradients(x, weight, settings, layout=any_layout(choose))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("padding", [0, 8, 17])
def test_a_long_window(padding, transposed):
    settings = ((1,), (padding,), (1,), transposed, (0,), 1)
    check_with_gradients(torch.randn(2, 12, 40), torch.randn(12, 12, 16), settings)


@pytest.mark.parametrize("groups", [1, 32])
def test_results_do_not_depend_on_the_number_of_threads(groups):
    settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), groups)
    x, weight = channels_last(torch.randn(3, 32, 30, 31)), torch.randn(32, 32 // groups, 3, 3)

    def both_ways(x, weight):
        grads = ops.convolution_backward(x, x, weight, settings, (True, True))
        return ops.convolution(x, weight, None, *settings), grads

    run, results = claimed(both_ways, x, weight).to_callable(), []
    with_one_thread_and_three(lambda: results.append(run(x, weight)))()
    torch.testing.assert_close(*results, rtol=0, atol=0)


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

        def gradients(grad, x, weight, margins=margins, settings=(*settings, groups)):
            x = ops.pad(x, margins, 0.0)
            return ops.convolution_backward(grad, x, weight, settings, (True, True))

        weight[(0,) * weight.ndim] = torch.inf  # A zero makes NaN of it.
        (result,) = check(padded, x, weight).outputs
        if weight.shape[:2] == (groups, 1) and groups > 1:
            check(gradients, torch.randn(result.shape), x, weight.nan_to_num(0, 0, 0))
    assert len(claimed(lambda x, w: padded(x, w, 1.0), x, weight).nodes) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 20, 9, 11), (1, 70, 1, 5), (2, 8, 3, 4, 5)])
def test_a_channels_last_one_by_one_may_be_bf16_or_3d(shape, dtype):
    x = laid_out((shape[0], *shape[2:], shape[1]), "padded", dtype).movedim(-1, 1)
    ones, zeros = (1,) * (x.ndim - 2), (0,) * (x.ndim - 2)
    weight, bias = torch.randn(33, shape[1], *ones, dtype=dtype), torch.randn(33, dtype=dtype)
    check(lambda *t: ops.convolution(*t, ones, zeros, ones, False, zeros, 1), x, weight, bias)
