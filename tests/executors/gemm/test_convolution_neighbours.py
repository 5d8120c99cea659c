"""Convolutions that take in an upsampling, or run in one kernel with the next convolution."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.executors.gemm.support import (
    assert_near,
    check,
    claimed,
    force,
    kernels_of,
    with_one_thread_and_three,
)
from tests.executors.gemm.test_convolution import channels_last
from tests.support import kernels
from thunderlab import ops
from thunderlab.executors.gemm import executor
from thunderlab.executors.gemm.convolution import chains
from thunderlab.ops.repetition import repeat, upsample_nearest
from thunderlab.report.profile.roofline import flops


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)
    monkeypatch.setattr(chains, "MIN_IMAGES", 0)
    monkeypatch.setitem(executor.MIN_FOR_EPILOGUE, ops.convolution, 0)


def convolve(x, weight, bias=None, stride=1, padding=0, dilation=1):
    dims, groups = x.ndim - 2, x.shape[1] // weight.shape[1]
    steps = ((each,) * dims for each in (stride, padding, dilation))
    return ops.convolution(x, weight, bias, *steps, False, (0,) * dims, groups)


def convolutions_in(found):
    return [sum(node.op is ops.convolution for node in each.region.nodes) for each in found]


@with_one_thread_and_three
def test_random_upsampled_images_are_never_stored():
    choose = random.Random(1).choice
    for _ in range(25):
        factors = choose([(2,), (5,), (2, 2), (2, 2), (1, 3), (3, 2)])
        groups, channels, filters = choose([1, 1, 2]), choose([3, 16, 70]), choose([3, 20, 64])
        x = torch.randn(choose([1, 2]), groups * channels, *(choose([5, 8]) for _ in factors))
        weight = torch.randn(groups * filters, channels, *(choose([1, 3, 4]) for _ in factors))
        x, weight = (choose([channels_last, torch.clone])(each) for each in (x, weight))

        def upsampled(x, *parameters, factors=factors, padding=choose([0, 1, 4])):  # noqa: B008
            return convolve(upsample_nearest.body(x, factors), *parameters, padding=padding)

        check(upsampled, x, weight, torch.randn(len(weight)))


def test_an_upsampled_infinity_gives_nan_where_eager_does():
    x, weight = torch.randn(1, 4, 6, 6), torch.randn(16, 4, 3, 3)
    x[0, 1, 2, 3] = torch.inf
    assert F.conv2d(F.interpolate(x, scale_factor=2), weight).isnan().any()
    check(lambda x, weight: convolve(upsample_nearest.body(x, (2, 2)), weight), x, weight)


def test_the_report_counts_the_work_that_is_done():
    def decode(x, weight):
        large = convolve(upsample_nearest.body(x, (2, 2)), weight, padding=1)
        return ops.convolution(large, weight, None, (2, 2), (0, 0), (1, 1), True, (0, 0), 1)

    trace = claimed(decode, torch.randn(1, 4, 5, 5), torch.randn(16, 4, 3, 3))
    copies = 4 * 100
    assert [flops(node) for node in trace.nodes] == [2 * 6400 * 4 + copies, 2 * 6400 * 9]


def test_a_tiled_image_is_no_upsampled_one():
    x, weight = torch.randn(2, 4, 2, 2), torch.randn(16, 4, 3, 3)
    trace = claimed(lambda x, w: convolve(repeat.body(x, (1, 1, 2, 2)), w), x, weight)
    assert_near(trace.to_callable()(x, weight)[0], F.conv2d(x.repeat(1, 1, 2, 2), weight))


@with_one_thread_and_three
def test_random_chains():
    choose = random.Random(2).choice
    for _ in range(20):
        narrow, wide, taps = choose([3, 24]), choose([16, 40, 144]), choose([3, 5])
        x = channels_last(torch.randn(choose([1, 3]), narrow, choose([9, 50]), choose([9, 30])))
        shapes = (wide, narrow, *choose([(1, 1), (3, 3)])), (wide, 1, taps, taps), (20, wide, 1, 1)
        if shapes[0][1:] == (24, 3, 3):
            shapes = (wide, 24, 1, 1), *shapes[1:]
        window = {"stride": choose([1, 2]), "padding": choose([2, 7]), "dilation": choose([1, 2])}
        margins = choose([None, ((0, 0), (0, 0), (0, 1), (2, 1))])

        def block(x, expand, depthwise, project, bias, window=window, margins=margins):
            x = ops.maximum(convolve(x, expand, bias), 0)
            x = convolve(ops.pad(x, margins, 0.0) if margins else x, depthwise, bias, **window)
            return convolve(ops.maximum(x, 0), project)

        trace = check(block, x, *map(torch.randn, shapes), torch.randn(wide))
        assert convolutions_in(kernels_of(trace)) == [3]


def test_an_image_that_others_read_ends_a_chain():
    def block(x, expand, depthwise):
        wide = convolve(x, expand)
        return wide, convolve(wide, depthwise)

    def residual(x, expand, depthwise):
        wide = convolve(x, expand)
        return wide + convolve(wide, depthwise, padding=1)

    tensors = torch.randn(2, 8, 9, 9), torch.randn(16, 8, 1, 1), torch.randn(16, 1, 3, 3)
    for function in (block, residual):
        check(function, *map(channels_last, tensors), kernels=2)


class InvertedResidual(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(16, 48, 1), nn.Conv2d(48, 48, 3, 1, 1, groups=48), nn.Conv2d(48, 16, 1)]
        norms = [nn.BatchNorm2d(layer.out_channels) for layer in layers]
        super().__init__(*(each for pair in zip(layers, norms, strict=True) for each in pair))
        self.insert(2, nn.ReLU6())

    def forward(self, x):
        return x + super().forward(x)


def test_a_decoder_of_any_size_with_weights_that_change():
    model = nn.Sequential(
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 16, 3, padding=1),
        InvertedResidual(),
        InvertedResidual(),
        nn.ConvTranspose2d(16, 3, 4, 2, 1),
    ).eval()
    fast = thunderlab.jit(model, fallback=False)
    with torch.no_grad():
        for shape in [(2, 4, 9, 7), (2, 4, 9, 7), (3, 4, 20, 11), (4, 4, 2, 30)]:
            for tensor in model.state_dict().values():
                tensor.numpy()[...] = torch.rand(tensor.shape) * 0.2 + 0.01
            x = torch.randn(shape)
            assert_near(fast(x), model(x), 1e-5)
            assert convolutions_in(kernels(fast, "gemm")) == [1, 3, 3, 1] and not kernels(fast)
            assert not any(kernel.fault for kernel in kernels(fast, "gemm"))
    assert thunderlab.cache_misses(fast) == 2
