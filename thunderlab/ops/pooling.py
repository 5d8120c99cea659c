"""Pooling over small windows, as arithmetic on one strided slice for each place in the window."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from thunderlab import ops
from thunderlab.ir import Kind, Node, TensorType, Value
from thunderlab.ops.definition import Gradients, composite, primitive, require, spelled
from thunderlab.ops.layout import suggested_strides
from thunderlab.ops.pointwise import in_float32

aten = torch.ops.aten
Pair: TypeAlias = tuple[int, int]

_LARGEST_WINDOW = 16


def _geometry(x: Value, window: Any, stride: Any, padding: Any) -> list[Pair]:
    require(x.dtype.is_floating_point)
    pairs = [(each[0], each[-1]) for each in (window, stride or window, padding)]
    require(1 < math.prod(pairs[0]) <= _LARGEST_WINDOW)
    require(all(size > 0 for size in (*x.shape[-3:], *_pooled_sizes(x, *pairs))))
    return pairs


def _pooled_sizes(x: Value, window: Pair, stride: Pair, padding: Pair) -> list[int]:
    return [(x.shape[i] + 2 * padding[i] - window[i]) // stride[i] + 1 for i in (-2, -1)]


def _places(x: Value, window: Pair, stride: Pair, padding: Pair, outside: float) -> list[Value]:
    sizes = _pooled_sizes(x, window, stride, padding)
    if any(padding):
        x = ops.pad(x, ((0, 0),) * (x.ndim - 2) + tuple((n, n) for n in padding), outside)

    def shifted(x: Value, i: int, start: int) -> Any:
        return ops.slice(x, x.ndim + i, start, start + (sizes[i] - 1) * stride[i] + 1, stride[i])

    offsets = itertools.product(*map(range, window))
    return [shifted(shifted(x, -2, row), -1, column) for row, column in offsets]


@composite(F.max_pool2d)
def max_pool2d(x: Value, window: Pair, stride: Pair, padding: Pair) -> Any:
    return functools.reduce(ops.maximum, _places(x, window, stride, padding, -math.inf))


@primitive(Kind.LIBRARY, lambda *args: aten.max_pool2d_with_indices(*args))
def max_pool2d_forward(x: Value, window: Pair, stride: Pair, padding: Pair) -> list[TensorType]:
    """The maxima, and where each was found."""
    shape = (*x.shape[:-2], *_pooled_sizes(x, window, stride, padding))
    strides = suggested_strides(x, shape)
    return [TensorType(shape, dtype, x.device, strides) for dtype in (x.dtype, torch.int64)]


def _run_max_backward(grad: torch.Tensor, found: torch.Tensor, *args: Any) -> Any:
    return aten.max_pool2d_with_indices_backward(grad, *args, (1, 1), False, found)


@primitive(Kind.LIBRARY, _run_max_backward)
def max_pool2d_backward(
    grad: Value, found: Value, x: Value, window: Pair, stride: Pair, padding: Pair
) -> TensorType:
    return TensorType(x.shape, x.dtype, x.device, suggested_strides(x, x.shape))


max_pool2d.when_training(lambda *args: max_pool2d_forward(*args)[0])


@max_pool2d_forward.joint_gradient
def _max_gradient(node: Node, grads: Sequence[Value], wanted: Container[Value]) -> Gradients:
    return [(node.args[0], max_pool2d_backward(grads[0], node.outputs[1], *node.args))]


@spelled("max_pool2d")
def _max_pool2d(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    require(not ceil_mode and max(dilation) == 1)
    return max_pool2d(x, *_geometry(x, window, stride, padding))


@composite(F.avg_pool2d)
@in_float32
def avg_pool2d(x: Value, window: Pair, stride: Pair, padding: Pair) -> Any:
    return functools.reduce(ops.add, _places(x, window, stride, padding, 0.0)) / math.prod(window)


@primitive(Kind.LIBRARY, lambda *args: aten.avg_pool2d_backward(*args, False, True, None))
def avg_pool2d_backward(
    grad: Value, x: Value, window: Pair, stride: Pair, padding: Pair
) -> TensorType:
    return TensorType(x.shape, x.dtype, x.device, suggested_strides(x, x.shape))


avg_pool2d.gradient("x")(lambda grad, y, *args: avg_pool2d_backward(grad, *args))


@spelled("avg_pool2d")
def _avg_pool2d(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    require(not ceil_mode and divisor_override is None and (count_include_pad or not any(padding)))
    return avg_pool2d(x, *_geometry(x, window, stride, padding))
