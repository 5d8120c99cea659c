import copy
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
    laid_out,
    traced,
    with_one_thread_and_three,
)
from tests.support import kernels
from thunderlab import ops
from thunderlab.executors.base import Context
from thunderlab.executors.gemm import EXECUTOR, epilogue_writer, executor


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)
    monkeypatch.setattr(executor, "MIN_FOR_EPILOGUE", dict.fromkeys(executor.MIN_FOR_EPILOGUE, 0))


def names_in(kernel):
    return [node.op.name for node in kernel.region.nodes]


def assert_same_results(function, *tensors):
    trace = claimed(function, *tensors)
    exact = traced(function, *tensors).to_callable()(*(each.double() for each in tensors))
    for result, expected in zip(trace.to_callable()(*tensors), exact, strict=True):
        assert_near(result, expected)
    return trace


@pytest.mark.parametrize(
    "m, n, k",
    [(1, 70, 33), (3, 300, 512), (50, 3, 17), (32, 530, 900), (100, 131, 1100), (400, 64, 20)],
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@with_one_thread_and_three
def test_every_path_of_the_matmul_runs_it_once_on_each_element(m, n, k, layout):
    def layer(x, weight, bias, scale, residual):
        product = ops.linear(x, weight, bias)
        return ops.maximum(product * scale, 0) + residual, product

    tensors = torch.randn(m, k), laid_out((n, k), layout), torch.randn(n), torch.randn(n)
    (kernel,) = kernels_of(check(layer, *tensors, torch.randn(m, n)))
    assert kernel.fault is None and "epilogue" in kernel.sources["c"]


@with_one_thread_and_three
def test_batches_of_matmuls():
    def scores(a, b, addend, scale):
        product = ops.matmul(a, b) * scale
        return ops.where(product > addend, product, 0.5)

    for a, b in [((2, 3, 20, 9), (3, 9, 33)), ((5, 7, 9), (9, 1)), ((5, 1, 9), (5, 9, 40))]:
        a, b = torch.randn(a), torch.randn(b)
        check(scores, a, b, torch.randn_like(a @ b), torch.tensor(0.25))


def test_a_gate_goes_with_the_later_of_its_matmuls():
    def gated(x, first, second):
        gate = ops.linear(x, first)
        return gate * ops.sigmoid(gate) * ops.linear(x, second)

    trace = check(gated, torch.randn(2, 9, 8), torch.randn(40, 8), torch.randn(40, 8), kernels=2)
    assert list(map(len, map(names_in, kernels_of(trace)))) == [1, 4]


@with_one_thread_and_three
def test_random_convolutions_with_a_norm_and_a_residual():
    choose = random.Random(8).choice
    for _ in range(40):
        channels, images = choose([3, 20, 70]), choose([1, 3])
        groups, taps, stride = choose([1, channels]), choose([1, 3]), choose([1, 1, 2])
        x = torch.randn(images, channels, choose([1, 4, 16]), choose([1, 7, 16, 29]))
        if choose([False, True]):
            x = x.contiguous(memory_format=torch.channels_last)
        weight = torch.randn(channels, channels // groups, taps, taps)
        settings = ((stride,) * 2, (taps // 2,) * 2, (1, 1), False, (0, 0), groups)

        def block(x, weight, scale, residual, settings=settings):
            product = ops.convolution(x, weight, None, *settings)
            return ops.maximum(product * ops.reshape(scale, (*scale.shape, 1, 1)) + residual, 0)

        (result,) = traced(lambda *t, s=settings: ops.convolution(*t, None, *s), x, weight).outputs
        residual = torch.empty_strided(result.shape, result.strides).normal_()
        by_image = x.is_contiguous() and choose([False, True])
        check(block, x, weight, torch.randn((images,) * by_image + (channels,)), residual)


@with_one_thread_and_three
@pytest.mark.parametrize("filters", [1, 3, 70])
@pytest.mark.parametrize("shape", [(2, 20, 9, 11), (1, 900, 40), (40, 12, 6, 6)])
def test_a_one_by_one_between_planes(shape, filters):
    ones, zeros = (1,) * (len(shape) - 2), (0,) * (len(shape) - 2)

    def block(x, weight, bias, residual):
        product = ops.convolution(x, weight, bias, ones, zeros, ones, False, zeros, 1)
        return product * ops.reshape(bias, (filters, *ones)) + residual

    shapes = shape, (filters, shape[1], *ones), (filters,), (shape[0], filters, *shape[2:])
    check(block, *map(torch.randn, shapes))


def test_a_view_that_is_both_the_input_and_the_residual():
    def mix(tokens, weight):
        image = ops.permute(tokens, (0, 3, 1, 2))
        return image + ops.convolution(
            image, weight, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 6
        )

    trace = assert_same_results(mix, torch.randn(2, 5, 5, 6), torch.randn(6, 1, 3, 3))
    assert list(map(names_in, kernels_of(trace))) == [["convolution", "add"]]


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, other: ops.sum(y * 2, (1,)),  # That kernel multiplies at no cost.
        lambda y, other: y + ops.permute(other, (1, 0)),
        lambda y, other: y + ops.slice(other, 1, 0, 1),
        lambda y, other: y + ops.reshape(ops.slice(other, 0, 3, 4), (8,)),
        lambda y, other: ops.sin(y),
        lambda y, other: y + ops.flip(y, (0,)),
    ],
)
def test_what_is_left_to_a_fused_kernel(rest):
    def function(x, other):
        return rest(ops.linear(x, x), other)

    trace = assert_same_results(function, torch.randn(8, 8), torch.randn(8, 8))
    assert list(map(names_in, kernels_of(trace))) == [["linear"]]


def test_no_matmul_is_put_off_past_a_write_to_its_operand():
    def step(x, weight):
        product = ops.linear(x, weight)
        ops.state.write(weight, weight * 2, False)
        return product + 1

    x, weight = torch.randn(9, 20), torch.randn(30, 20)
    expected = x.double() @ weight.double().T + 1
    assert_near(claimed(step, x, weight).to_callable()(x, weight)[0], expected)


def test_no_projection_joins_a_call_before_its_weight_is_there():
    def function(x, other):
        weight = ops.linear(other, other)
        first = ops.linear(x, other)
        doubled = weight * 2
        return first, doubled, ops.linear(x, weight)

    check(function, torch.randn(5, 8), torch.randn(8, 8), kernels=3)


def test_a_node_that_is_out_of_fusion_and_one_without_c_stay_apart(monkeypatch):
    def function(x):
        return ops.linear(x, x) * 2

    trace = traced(function, x := torch.randn(8, 8))
    unfused = Context(unfused=frozenset([trace.nodes[-1].id]))
    assert len(EXECUTOR.claim(trace, unfused).nodes) == 2
    monkeypatch.setattr(epilogue_writer, "write", lambda epilogue: "not C")
    assert len(assert_same_results(function, x).nodes) == 2


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(8, 24, 1), nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 8, 1, bias=False)]
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(each.out_channels) for each in self.convolutions)

    def forward(self, x):
        (first, second, third), norms = self.convolutions, self.norms
        y = F.relu6(norms[0](first(x)))
        y = F.hardswish(norms[1](second(F.pad(y, (0, 2, 1, 1)))))
        return x + norms[2](third(y))


def test_inference_batch_norm_leaves_no_other_kernel_and_is_never_stale():
    model = Bottleneck().eval()
    fast = thunderlab.jit(model, fallback=False)
    with torch.no_grad():
        for images, size in [(2, 9), (2, 9), (3, 12), (4, 5), (1, 1)]:
            for tensor in model.state_dict().values():
                tensor.numpy()[...] = torch.rand(tensor.shape) + 0.1
            x = torch.randn(images, 8, size, size)
            assert_near(fast(x), model(x), 1e-5)
            assert len(kernels(fast, "gemm")) == 3 and not kernels(fast, "c")
            assert not any(kernel.fault for kernel in kernels(fast, "gemm"))


def test_training_keeps_what_the_backward_pass_needs():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

        def forward(self, x):
            hidden = self.up(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            return x + self.down(F.gelu(hidden))

    model = Block()
    reference, fast = copy.deepcopy(model), thunderlab.jit(model, fallback=False)
    for length in (7, 7, 30):
        x = torch.randn(3, length, 16)
        ours, eager = (
            [y := run(x), *torch.autograd.grad(y.square().sum(), list(owner.parameters()))]
            for run, owner in [(fast, model), (reference, reference)]
        )
        for result, expected in zip(ours, eager, strict=True):
            assert_near(result, expected, 1e-5)
        assert "erf" in names_in(kernels(fast, "gemm")[0])


@pytest.mark.parametrize("m, n, k", [(2, 70, 33), (32, 530, 900), (100, 131, 40)])
@with_one_thread_and_three
def test_after_a_bf16_matmul_it_casts_and_rounds_as_torch_does(m, n, k):
    def gated(x, weight, up, residual):
        gate = ops.linear(x, weight)
        wide = ops.cast(gate, torch.float32)
        return ops.cast(wide * ops.maximum(wide, 0), torch.bfloat16) * up * 0.5, gate

    def added(x, weight, up, residual):
        product = ops.linear(x, weight) + up
        return ops.cast(product, torch.float32) + residual, product

    def widened(x, weight, up, residual):
        return ops.cast(ops.linear(x, weight), torch.float32) + residual

    # Sums of small whole numbers are exact in any order, so only roundings can differ.
    x, weight = (torch.randint(-9, 9, (rows, k)).bfloat16() for rows in (m, n))
    tensors = x, weight, torch.randn(m, n).bfloat16(), torch.randn(m, n)
    for function in (gated, added, widened):
        trace, expected = claimed(function, *tensors), traced(function, *tensors).to_callable()
        assert all(map(torch.equal, trace.to_callable()(*tensors), expected(*tensors)))
        assert len(trace.nodes) == 1 and kernels_of(trace)[0].fault is None


def test_each_matmul_of_a_running_sum_adds_its_own_term():
    def total(a, b, c):
        return ops.matmul(a, b) + ops.matmul(b, c) + ops.matmul(c, a)

    trace = check(total, *torch.randn(3, 9, 9), kernels=3)
    assert list(map(names_in, kernels_of(trace))) == [["matmul"], *[["matmul", "add"]] * 2]
