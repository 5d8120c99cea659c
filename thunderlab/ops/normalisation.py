"""Layer, RMS, group and batch normalisation.

They differ only in how they view the input. Their gradient works the statistics out again with
the same nodes, so the backward pass needs the input, and may share the statistics or not.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab import ops
from thunderlab.ir import Node, Shape, Value
from thunderlab.ops.definition import Defined, Gradients, composite, require, spelled
from thunderlab.ops.layout import agree
from thunderlab.ops.pointwise import in_float32, widened
from thunderlab.ops.reductions import Axes
from thunderlab.ops.statistics import average, count_over, exact_mean, moments, var


class _Grouping(NamedTuple):
    """The input's shape, the axes of it that share statistics, and the weight's shape beside it."""

    shape: Shape
    dims: Axes
    weight_shape: Shape
    centred: bool = True


def _rows(x: Value, row: Shape, centred: bool = True) -> _Grouping:
    agree(x.shape[x.ndim - len(row) :], row)
    return _Grouping(x.shape, tuple(range(x.ndim - len(row), x.ndim)), row, centred)


def _groups(x: Value, groups: int) -> _Grouping:
    batch, channels, *space = x.shape
    split = (groups, channels // groups)
    dims = tuple(range(2, x.ndim + 1))
    return _Grouping((batch, *split, *space), dims, split + (1,) * len(space))


def _channels(x: Value) -> _Grouping:
    return _Grouping(x.shape, (0, *range(2, x.ndim)), (x.shape[1],) + (1,) * (x.ndim - 2))


def _standardised(x: Value, grouping: _Grouping, eps: float) -> tuple[Value, Value]:
    """Also gives the reciprocal of the standard deviation."""
    x = ops.reshaped(widened(x), grouping.shape)
    if grouping.centred:
        centre, squares = moments(x, grouping.dims)
        x = x - centre
    else:
        squares = ops.sum(x * x, grouping.dims, True)
    scale = ops.rsqrt(squares / count_over(x, grouping.dims) + eps)
    return x * scale, scale


def _beside(parameter: Value, x: Value, grouping: _Grouping) -> Value:
    return ops.reshaped(ops.convert(parameter, x.dtype), grouping.weight_shape)


def _normalised(
    x: Value, grouping: _Grouping, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    y, _ = _standardised(x, grouping, eps)
    if weight is not None:
        y = y * _beside(weight, y, grouping)
    if bias is not None:
        y = y + _beside(bias, y, grouping)
    return ops.reshaped(ops.convert(y, x.dtype), x.shape)


def _define_gradient(op: Defined, arguments: Callable[..., tuple[Any, ...]]) -> None:
    """`arguments` turns those of a node into those of `_normalised`."""
    op.max_order = 2  # Eager's third derivative takes the statistics for constants.

    @op.joint_gradient
    def rule(node: Node, grads: Sequence[Value], wanted: Container[Value]) -> Gradients:
        x, grouping, weight, bias, eps = arguments(*node.args)
        grad = ops.reshaped(widened(grads[0]), grouping.shape)
        standard, scale = _standardised(x, grouping, eps)
        if x in wanted:
            inner = grad if weight is None else grad * _beside(weight, grad, grouping)
            along_itself = standard * average(inner * standard, grouping.dims)
            if grouping.centred:
                inner = inner - average(inner, grouping.dims)
            yield x, ops.reshaped(ops.convert((inner - along_itself) * scale, x.dtype), x.shape)
        if weight is not None and weight in wanted:
            total = ops.sum_to_shape(grad * standard, grouping.weight_shape)
            yield weight, ops.reshaped(total, weight.shape)
        if bias is not None and bias in wanted:
            yield bias, ops.reshaped(ops.sum_to_shape(grad, grouping.weight_shape), bias.shape)


@composite(torch.layer_norm, contiguous=True)
def layer_norm(x: Value, row: Shape, weight: Value | None, bias: Value | None, eps: float) -> Value:
    return _normalised(x, _rows(x, row), weight, bias, eps)


_define_gradient(layer_norm, lambda x, row, *rest: (x, _rows(x, row), *rest))


@spelled("layer_norm")
def _layer_norm(
    x: Value,
    row: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return layer_norm(x, tuple(row), weight, bias, eps)


@composite(torch.rms_norm)
def rms_norm(x: Value, row: Shape, weight: Value | None, eps: float) -> Value:
    return _normalised(x, _rows(x, row, centred=False), weight, None, eps)


_define_gradient(rms_norm, lambda x, row, w, eps: (x, _rows(x, row, centred=False), w, None, eps))


@spelled("rms_norm")
def _rms_norm(
    x: Value, row: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Any:
    require(weight is None or weight.dtype is not torch.float64 or x.dtype is torch.float64)
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return rms_norm(x, tuple(row), weight, eps)


@composite(torch.group_norm)
def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Any:
    return _normalised(x, _groups(x, groups), weight, bias, eps)


_define_gradient(group_norm, lambda x, groups, *rest: (x, _groups(x, groups), *rest))


@spelled("group_norm")
def _group_norm(
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    return group_norm(x, groups, weight, bias, eps)


@composite(lambda x, w, b, eps: torch.batch_norm(x, w, b, None, None, True, 0.0, eps, True))
def batch_norm(x: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    """By the statistics of this batch."""
    return _normalised(x, _channels(x), weight, bias, eps)


_define_gradient(batch_norm, lambda x, *rest: (x, _channels(x), *rest))


@composite(lambda x, w, b, m, v, eps: torch.batch_norm(x, w, b, m, v, False, 0.0, eps, True))
@in_float32
def frozen_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, centre: Value, variance: Value, eps: float
) -> Value:
    channels = _channels(x)
    scale = ops.rsqrt(_beside(variance, x, channels) + eps)
    if weight is not None:
        scale = scale * _beside(weight, x, channels)
    y = (x - _beside(centre, x, channels)) * scale
    return y if bias is None else y + _beside(bias, x, channels)


def _move_towards(running: Value, current: Value, momentum: float) -> None:
    current = ops.reshape(current, running.shape)
    blend = current * momentum + ops.convert(running, current.dtype) * (1 - momentum)
    ops.state.write(running, ops.convert(blend, running.dtype), False)


@spelled("batch_norm")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    require(all(each is None or each.ndim == 1 for each in (weight, bias, running_mean)))
    if not training:
        return frozen_batch_norm(x, weight, bias, running_mean, running_var, eps)
    dims = _channels(x).dims
    require(count_over(x, dims) > 1)
    result = batch_norm(x, weight, bias, eps)
    if running_mean is not None:
        _move_towards(running_mean, exact_mean(widened(x), dims, True), momentum)
    if running_var is not None:
        _move_towards(running_var, var(widened(x), dims, 1, True), momentum)
    return result
