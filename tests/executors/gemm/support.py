"""Runs traces through the gemm executor with its choice forced."""

import functools

import torch

from thunderlab.executors.base import Context
from thunderlab.executors.gemm import EXECUTOR, executor, tuning
from thunderlab.ir import Builder, Kernel, TensorType, Trace, Value, validate, values_in

TOLERANCES = {torch.float32: 5e-6, torch.bfloat16: 2**-8 + 5e-6}


def force(monkeypatch, way=tuning.Provider.OWN):
    monkeypatch.setattr(tuning, "fastest", lambda job, library, dimensions: way)
    monkeypatch.setattr(executor, "MIN_WORK", 0)


def with_one_thread_and_three(test):
    @functools.wraps(test)
    def repeated(*args, **kwargs):
        before = torch.get_num_threads()
        try:
            for threads in (1, 3):
                torch.set_num_threads(threads)
                test(*args, **kwargs)
        finally:
            torch.set_num_threads(before)

    return repeated


def traced(function, *tensors):
    inputs = [Value(TensorType.of(tensor)) for tensor in tensors]
    with Builder() as builder:
        outputs = tuple(values_in(function(*inputs)))
    return Trace("test", tuple(inputs), tuple(builder.nodes), outputs)


def claimed(function, *tensors):
    trace = EXECUTOR.claim(traced(function, *tensors), Context())
    validate(trace)
    return trace


def kernels_of(trace):
    return [node.op for node in trace.nodes if isinstance(node.op, Kernel)]


def laid_out(shape, layout, dtype=torch.float32):
    """Random values with NaN all around them, so that reading past an edge shows."""
    order = list(range(len(shape)))
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "reversed":
        order.reverse()
    step = 2 if layout == "strided" else 1
    margin = 0 if layout == "contiguous" else 1
    room = torch.full([shape[axis] * step + 3 * margin for axis in order], torch.nan, dtype=dtype)
    inside = tuple(slice(margin, margin + shape[axis] * step, step) for axis in order)
    tensor = room[inside].permute([order.index(axis) for axis in range(len(shape))])
    return tensor.copy_(torch.randn(shape))


def assert_near(actual, exact, tolerance=None):
    """Within rounding of a float64 result, relative to its largest finite element."""
    tolerance = tolerance or TOLERANCES[actual.dtype]
    scale = exact.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        actual.double(), exact.double(), rtol=0, atol=tolerance * scale, equal_nan=True
    )


def check(function, *tensors, kernels=1, tolerance=None):
    """Only kernels are left, and on two sets of data they give what float64 gives."""
    original, trace = traced(function, *tensors), claimed(function, *tensors)
    assert len(kernels_of(trace)) == len(trace.nodes) == kernels, str(trace)
    for _ in range(2):
        exact = original.to_callable()(
            *(t.double() if t.is_floating_point() else t for t in tensors)
        )
        results = trace.to_callable()(*tensors)
        for result, expected, value in zip(results, exact, trace.outputs, strict=True):
            assert TensorType.of(result) == value.type
            assert_near(result, expected, tolerance)
        tensors[0].mul_(-0.5)
    return trace
