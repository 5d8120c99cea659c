"""One gemm kernel for every size: traces with symbols, against float64."""

import pytest
import torch

from tests.executors.gemm.support import assert_near, force, kernels_of
from thunderlab import ops
from thunderlab.executors.base import Context
from thunderlab.executors.gemm import EXECUTOR, tuning
from thunderlab.executors.gemm.tuning import Provider
from thunderlab.executors.kernel import reference
from thunderlab.ir import (
    Builder,
    ShapeEnv,
    Sizes,
    TensorType,
    Trace,
    Value,
    concrete,
    emit,
    validate,
    values_in,
)
from thunderlab.ops.pooling import max_pool2d_forward

SIZES = [(3, 7), (1, 1), (1, 70), (9, 1), (2, 2), (5, 33)]


class Problem:
    """`function` of dense tensors, whose shapes `shapes` makes of the symbols `batch` and `seq`."""

    def __init__(self, function, shapes, *, dtype=torch.float32, low=1, hints=(3, 7)):
        shape_env = ShapeEnv()
        batch = shape_env.symbol("batch", hints[0], low=low)
        seq = shape_env.symbol("seq", hints[1], low=1)
        cpu = torch.device("cpu")
        inputs = [Value(TensorType.dense(shape, dtype, cpu)) for shape in shapes(batch, seq)]
        with Builder() as builder:
            outputs = tuple(values_in(function(*inputs)))
        self.original = Trace("test", tuple(inputs), tuple(builder.nodes), outputs)
        shape_env.close()
        version = shape_env.version
        self.trace = EXECUTOR.claim(self.original, Context())
        assert shape_env.version == version, list(map(str, shape_env))
        assert not shape_env.solved
        validate(self.trace)

    def check(self, sizes=SIZES, *, kernels=1, tolerance=None, prepare=lambda tensor: tensor):
        assert len(kernels_of(self.trace)) == len(self.trace.nodes) == kernels, str(self.trace)
        run, reference = self.trace.to_callable(), self.original.to_callable()
        for batch, seq in sizes:
            with Sizes(batch=batch, seq=seq):
                types = concrete([value.type for value in self.trace.inputs])
                tensors = [prepare(torch.randn(t.shape, dtype=t.dtype)) for t in types]
                exact = reference(*(tensor.double() for tensor in tensors))
                found = zip(run(*tensors), exact, self.trace.outputs, strict=True)
                for result, expected, value in found:
                    assert result.shape == expected.shape == concrete(value.shape)
                    if result.numel() and result.is_floating_point():
                        assert_near(result, expected, tolerance)
                    else:
                        assert torch.equal(result, expected.to(result.dtype))


def tail(x, start):
    batch, seq, width = x.shape
    result = TensorType((batch, seq - start, width), x.dtype, x.device, x.strides)
    return emit(ops.slice, (x, 1, start, seq, 1), result)


def projections(x, first, second, bias):
    return ops.linear(x, first, bias), ops.linear(x, second)


def projection_shapes(batch, seq):
    return [(batch, seq, 40), (50, 40), (3, 40), (50,)]


@pytest.mark.parametrize("way", list(Provider))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_projections_in_every_way(monkeypatch, way, dtype):
    force(monkeypatch, way)
    Problem(projections, projection_shapes, dtype=dtype).check()


@pytest.mark.parametrize(
    "function, shapes",
    [
        (ops.matmul, lambda batch, seq: [(batch, 2, seq, 8), (batch, 1, 8, seq + 3)]),
        (
            lambda a, b: ops.matmul(ops.permute(a, (1, 0)), b),
            lambda batch, seq: [(batch * seq, 20), (batch * seq, seq)],
        ),
        (
            lambda x, w: ops.linear(tail(x, x.shape[1] - 1), w),
            lambda batch, seq: [(batch, seq, 24), (30, 24)],
        ),
        (
            lambda x, w: ops.linear(tail(x, 2), w),
            lambda batch, seq: [(batch, seq + 2, 24), (30, 24)],
        ),
    ],
    ids=["batched", "summed over a symbol", "last token", "rows along either symbol"],
)
def test_products(monkeypatch, function, shapes):
    force(monkeypatch)
    Problem(function, shapes).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 2, None])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_a_growing_cache(monkeypatch, dtype, queries, causal):
    def shapes(batch, seq):
        rows, cache = queries or seq, (batch, 2, seq + 4, 80)
        return [(batch, 6, rows, 80), cache, cache, (batch, 1, rows, seq + 4)]

    def attend(q, k, v, mask):
        return ops.attention(q, k, v, None if causal else mask, causal, 0.1)

    force(monkeypatch)
    Problem(attend, shapes, dtype=dtype).check()


def test_attention_gradients(monkeypatch):
    def step(q, k, v, grad):
        result, totals = ops.attention_forward(q, k, v, None, True, 0.25)
        return (
            result,
            totals,
            ops.attention_backward(grad, q, k, v, result, totals, None, True, 0.25),
        )

    force(monkeypatch)
    problem = Problem(step, lambda batch, seq: [(batch, 2, seq + 1, 16)] * 4)
    problem.check(kernels=2, tolerance=2e-5)


@pytest.mark.parametrize("stride, groups", [(1, 1), (2, 1), (1, 24)])
def test_convolutions_and_their_gradients(monkeypatch, stride, groups):
    settings = ((stride, stride), (1, 1), (1, 1), False, (0, 0), groups)

    def step(x, weight, grad):
        gradients = ops.convolution_backward(grad, x, weight, settings, (True, True))
        return gradients, ops.convolution(x, weight, None, *settings) if groups == 1 else None

    def shapes(batch, seq):
        out = (batch, 24, (seq - 1) // stride + 1, 8 // stride)
        return [(batch, 24, seq, 8), (24, 24 // groups, 3, 3), out]

    force(monkeypatch)
    Problem(step, shapes).check(kernels=1 + (groups == 1), tolerance=2e-5)


def test_max_pooling(monkeypatch):
    force(monkeypatch)
    Problem(
        lambda x: max_pool2d_forward(x, (3, 3), (2, 2), (1, 1)),
        lambda batch, seq: [(batch, 3, seq, 9)],
    ).check()


def test_an_embedding_gradient():
    shape_env, cpu = ShapeEnv(), torch.device("cpu")
    seq = shape_env.symbol("seq", 7, low=0)
    grad = Value(TensorType.dense((seq, 64), torch.float32, cpu))
    index = Value(TensorType.dense((seq,), torch.int64, cpu))
    with Builder() as builder:
        table = ops.embedding_backward(grad, index, 5000, -1)
    version = shape_env.version
    trace = EXECUTOR.claim(Trace("test", (grad, index), tuple(builder.nodes), (table,)), Context())
    assert shape_env.version == version and len(kernels_of(trace)) == 1
    for length in (7, 1, 0, 300):
        rows, indices = torch.randn(length, 64), torch.randint(50, (length,))
        with Sizes(seq=length):
            (found,) = trace.to_callable()(rows, indices)
        torch.testing.assert_close(found, torch.zeros(5000, 64).index_add_(0, indices, rows))


def test_torch_takes_the_empty_calls(monkeypatch):
    force(monkeypatch)
    sizes = [(0, 5), (4, 5), (0, 1)]
    Problem(projections, projection_shapes, low=0).check(sizes)
    Problem(ops.matmul, lambda batch, seq: [(seq, batch), (batch, 9)], low=0).check(sizes)


def test_inputs_in_another_layout(monkeypatch):
    force(monkeypatch)
    problem = Problem(projections, projection_shapes)
    problem.check(prepare=lambda x: x.transpose(0, -1).contiguous().transpose(0, -1))


@pytest.mark.parametrize("hints", [(1000, 1000), (2, 2)])
def test_each_class_of_sizes_is_raced_once_whatever_the_hints(monkeypatch, hints):
    races, in_torch = [], []

    def fastest(job, library, dimensions):
        races.append(dimensions[1])
        return Provider.TORCH if dimensions[1] > 200 else Provider.OWN

    def noting(results, types, inputs):
        in_torch.append(inputs[0].shape[1])
        return results

    monkeypatch.setattr(tuning, "fastest", fastest)
    monkeypatch.setattr(reference, "as_results", noting)
    problem = Problem(ops.linear, lambda batch, seq: [(batch, seq, 40), (50, 40)], hints=hints)
    problem.check([(1, seq) for seq in (1, 20, 60, 61, 70, 250, 260, 62)])
    assert races == [60, 250]
    assert in_torch == [250, 260]
