"""Builds traces from operators, and fuses them with the `c` executor."""

import torch

from thunderlab.executors.base import Context
from thunderlab.executors.c import EXECUTOR
from thunderlab.ir import Builder, Kernel, TensorType, Trace, Value, validate


def traced(function, *tensors):
    inputs = tuple(Value(TensorType.of(tensor)) for tensor in tensors)
    with Builder() as builder:
        results = function(*inputs)
    outputs = results if isinstance(results, tuple) else (results,)
    return Trace("example", inputs, tuple(builder.nodes), outputs)


def fused(trace, unfused=frozenset()):
    result = EXECUTOR.claim(trace, Context(unfused=unfused))
    validate(result)
    return result


def kernels(trace):
    return [node.op for node in trace.nodes if isinstance(node.op, Kernel)]


def one_kernel(function, *tensors):
    """The kernel for `function`, which must be all that is left of it, and torch's version."""
    trace = traced(function, *tensors)
    result = fused(trace)
    assert len(result.nodes) == len(kernels(result)) == 1, result
    return result.to_callable(), trace.to_callable()


def assert_identical(found, expected):
    """Equal numbers, NaNs in the same places, and zeros of the same sign."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        zeros = expected == 0
        assert torch.equal(found[zeros].signbit(), expected[zeros].signbit())
