"""Operators that read at positions held in a tensor. A position out of range raises."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Shape, TensorType, Value
from thunderlab.ops.definition import composite, primitive, require, spelled
from thunderlab.ops.layout import axis_of, broadcast_shapes, dense_like, with_size


def _run_take(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    if index.ndim == 1:
        return torch.index_select(x, dim, index)
    if dim == 0 and x.ndim == 2:
        return torch.embedding(x, index)
    return torch.index_select(x, dim, index.reshape(-1)).view(with_size(x.shape, dim, *index.shape))


@primitive(Kind.MOVEMENT, _run_take, may_raise=True)
def take(x: Value, dim: int, index: Value) -> TensorType:
    """The axes of `index`, which is int64, take the place of `dim`."""
    return dense_like(x, with_size(x.shape, dim, *index.shape))


def _run_take_backward(grad: torch.Tensor, shape: Shape, dim: int, index: torch.Tensor) -> Any:
    rows = grad.reshape(with_size(shape, dim, index.numel()))
    totals, positions = grad.new_zeros(shape), index.reshape(-1)
    if grad.is_cpu:
        return totals.index_add_(dim, positions, rows)
    # A GPU's `index_add_` uses atomics, so its bits vary, where eager's gradient of `x[i]` sorts.
    return torch.ops.aten.index_put_.default(totals, [*[None] * dim, positions], rows, True)


@primitive(Kind.LIBRARY, _run_take_backward)
def take_backward(grad: Value, shape: Shape, dim: int, index: Value) -> TensorType:
    return dense_like(grad, shape)


@take.gradient("x")
def _take_gradient(grad: Value, result: Value, x: Value, dim: int, index: Value) -> Any:
    return take_backward(grad, x.shape, dim, index)


@spelled("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Any:
    require(x.ndim)
    positions = ops.reshaped(ops.convert(index, torch.int64), (index.numel,))
    return take(x, axis_of(dim, x.ndim), positions)


@composite(torch.embedding, may_raise=True)
def embedding(weight: Value, index: Value, padding_index: int) -> Any:
    return take(weight, 0, ops.convert(index, torch.int64))


def _run_embedding_backward(
    grad: torch.Tensor, index: torch.Tensor, rows: int, padding_index: int
) -> Any:
    return torch.ops.aten.embedding_dense_backward.default(grad, index, rows, padding_index, False)


@primitive(Kind.LIBRARY, _run_embedding_backward)
def embedding_backward(grad: Value, index: Value, rows: int, padding_index: int) -> TensorType:
    return dense_like(grad, (rows, grad.shape[-1]))


@embedding.gradient("weight")
def _embedding_gradient(
    grad: Value, result: Value, weight: Value, index: Value, padding_index: int
) -> Any:
    return embedding_backward(grad, index, weight.shape[0], padding_index)


@spelled("embedding")
def _embedding(
    weight: Value,
    index: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    require(not scale_grad_by_freq and not sparse)
    return embedding(weight, index, padding_idx)


def _counted_from_the_front(index: Value, size: int) -> Any:
    index = ops.convert(index, torch.int64)
    return ops.where(index < 0, index + size, index)


def _flat_position(indices: Sequence[Value], sizes: Shape) -> Any:
    """One position for several axes, which is out of range if any of its parts is."""
    flat = _counted_from_the_front(indices[0], sizes[0])
    if len(indices) == 1:
        return flat
    valid = (flat >= 0) & (flat < sizes[0])
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        position = _counted_from_the_front(index, size)
        flat = flat * size + position
        valid = valid & (position >= 0) & (position < size)
    return ops.where(valid, flat, -1)


@spelled("index.Tensor", "_unsafe_index.Tensor")
def _index(x: Value, indices: Sequence[Value | None]) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and all(index.dtype in (torch.int32, torch.int64) for index in given.values()))
    first, count = min(given), len(given)
    if max(given) - first >= count:  # indexed axes that lie apart move to the front
        x = ops.permute(x, (*given, *(axis for axis in range(x.ndim) if axis not in given)))
        first = 0
    sizes = x.shape[first : first + count]
    merged = ops.reshaped(x, (*x.shape[:first], math.prod(sizes), *x.shape[first + count :]))
    return take(merged, first, _flat_position(list(given.values()), sizes))


@primitive(Kind.MOVEMENT, torch.gather, may_raise=True)
def gather(x: Value, dim: int, index: Value) -> TensorType:
    """`index` is int64, and has the shape of `x` except along `dim`."""
    return dense_like(x, index.shape)


def _run_gather_backward(grad: torch.Tensor, shape: Shape, dim: int, index: torch.Tensor) -> Any:
    return grad.new_zeros(shape).scatter_add_(dim, index, grad)


@primitive(Kind.LIBRARY, _run_gather_backward)
def gather_backward(grad: Value, shape: Shape, dim: int, index: Value) -> TensorType:
    return dense_like(grad, shape)


@gather.gradient("x")
def _gather_gradient(grad: Value, result: Value, x: Value, dim: int, index: Value) -> Any:
    if index.shape[dim] == 1:  # nothing collides, so no scatter is needed
        return ops.where(ops.eq(ops.positions_along(x, dim), index), grad, 0)
    return gather_backward(grad, x.shape, dim, index)


@spelled("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Any:
    require(x.ndim and x.ndim == index.ndim and not sparse_grad)
    dim = axis_of(dim, x.ndim)
    for axis, size in enumerate(index.shape):
        if axis != dim and size != x.shape[axis]:
            require(size <= x.shape[axis])
            x = ops.slice(x, axis, 0, size)
    return gather(x, dim, ops.convert(index, torch.int64))


@spelled("one_hot")
def _one_hot(labels: Value, classes: int = -1) -> Any:
    require(classes > 0)
    positions = ops.iota(classes, torch.int64, labels.device)
    checked = take(positions, 0, labels)  # the labels again, but one out of range raises
    return ops.cast(ops.eq(ops.unsqueeze(checked, -1), positions), torch.int64)


@spelled("index_put")
def _index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Any:
    """Only `x[mask] = number`, which needs no scatter."""
    mask = indices[0]
    require(len(indices) == 1 and values.ndim == 0 and not accumulate)
    require(mask is not None and mask.dtype is torch.bool)
    assert mask is not None
    mask = ops.reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
    require(broadcast_shapes(mask.shape, x.shape) == x.shape)
    return ops.where(mask, ops.convert(values, x.dtype), x)
