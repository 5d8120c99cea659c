"""Operators that copy elements to places known in advance: joining, padding and repeating."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Scalar, TensorType, Value, dense_strides, guard_equal
from thunderlab.ops.definition import Gradients, composite, primitive, require, spelled
from thunderlab.ops.layout import (
    agree,
    axis_of,
    channels_last_strides,
    is_channels_last,
    pointwise_layout,
    suggested_strides,
    with_size,
)
from thunderlab.ops.pointwise import rounded_to
from thunderlab.ops.promotion import stored_in
from thunderlab.ops.views import position_in, slice_bounds, split

Padding: TypeAlias = tuple[tuple[int, int], ...]


@primitive(Kind.MOVEMENT, torch.cat)
def cat(tensors: Sequence[Value], dim: int) -> TensorType:
    first = tensors[0]
    shape = with_size(first.shape, dim, sum(x.shape[dim] for x in tensors))
    layout = channels_last_strides if all(map(is_channels_last, tensors)) else dense_strides
    return TensorType(shape, first.dtype, first.device, layout(shape))


@cat.joint_gradient
def _cat_gradient(node: Node, grads: Sequence[Value], wanted: Container[Value]) -> Gradients:
    tensors, dim = node.args
    pieces = split(grads[0], [x.shape[dim] for x in tensors], dim)
    return [(x, piece) for x, piece in zip(tensors, pieces, strict=True) if x in wanted]


@spelled("cat", "concat", "concatenate", takes_empty=True)
def _cat(tensors: Sequence[Value], dim: int = 0) -> Any:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    parts = tuple(ops.convert(x, dtype) for x in tensors if x.numel)
    # A cache starts from `torch.tensor([])`. Any other empty input may want its empty gradient.
    require(parts and all(x.numel or x.shape == (0,) for x in tensors))
    if len(parts) == 1:
        return ops.clone(parts[0], suggested_strides(parts[0], parts[0].shape))
    axis = axis_of(dim, parts[0].ndim)
    for part in parts[1:]:
        agree(with_size(part.shape, axis), with_size(parts[0].shape, axis))
    return cat(parts, axis)


@spelled("stack")
def _stack(tensors: Sequence[Value], dim: int = 0) -> Any:
    return _cat([ops.unsqueeze(x, dim) for x in tensors], dim)


def _run_pad(x: torch.Tensor, padding: Padding, value: Scalar) -> torch.Tensor:
    return torch.constant_pad_nd(x, [n for pair in reversed(padding) for n in pair], value)


@primitive(Kind.MOVEMENT, _run_pad)
def pad(x: Value, padding: Padding, value: Scalar) -> TensorType:
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, padding, strict=True))
    return TensorType(shape, x.dtype, x.device, suggested_strides(x, shape))


@pad.gradient("x")
def _pad_gradient(grad: Value, result: Value, x: Value, padding: Padding, value: Scalar) -> Value:
    return _cropped(grad, padding)


def _cropped(x: Value, margins: Sequence[tuple[int, int]]) -> Value:
    for axis, (before, after) in enumerate(margins):
        if before or after:
            require(before + after < x.shape[axis])
            x = ops.slice(x, axis, before, x.shape[axis] - after)
    return x


@spelled("constant_pad_nd")
def _constant_pad(x: Value, amounts: Sequence[int], value: Scalar = 0) -> Any:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
    x = _cropped(x, [(max(-before, 0), max(-after, 0)) for before, after in pairs])
    if max(amounts, default=0) <= 0:
        return ops.clone(x)
    padding = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    return pad(x, padding, stored_in(x.dtype, value))


def _padded_along(x: Value, axis: int, before: int, after: int) -> Any:
    if not before and not after:
        return x
    padding = tuple((before, after) if each == axis else (0, 0) for each in range(x.ndim))
    return pad(x, padding, rounded_to(x.dtype, 0))


def spread(x: Value, dim: int, size: int, start: int, step: int) -> Value:
    """Zeros of `size` along `dim`, with the elements of `x` at every `step` from `start`."""
    count = x.shape[dim]
    if step > 1 and count != 1:
        spaced = _padded_along(ops.unsqueeze(x, dim + 1), dim + 1, 0, step - 1)
        x = ops.reshape(spaced, with_size(x.shape, dim, count * step))
        if start + count * step > size:
            x = ops.slice(x, dim, 0, size - start)
    return _padded_along(x, dim, start, size - start - x.shape[dim])  # type: ignore[no-any-return]


def _run_slice_scatter(base: torch.Tensor, source: torch.Tensor, *where: int) -> torch.Tensor:
    # torch's own keeps the whole storage of a base that is a view, and fails if that overlaps.
    result = base.clone()
    ops.slice.run(result, *where).copy_(source)
    return result


@composite(_run_slice_scatter)
def slice_scatter(base: Value, source: Value, dim: int, start: int, stop: int, step: int) -> Any:
    """A copy of `base` with `source` in place of a slice, whose shape and dtype it has."""
    size, count = base.shape[dim], source.shape[dim]
    if count in (0, size):
        return ops.clone(source if count else base)
    if step == 1 or count == 1:
        before = [] if guard_equal(start, 0) else [ops.slice(base, dim, 0, start)]
        end = start + count
        after = [] if guard_equal(end, size) else [ops.slice(base, dim, end, size)]
        return cat((*before, source, *after), dim)
    marks = ops.full(with_size((1,) * base.ndim, dim, count), True, torch.bool, base.device)
    inside = spread(marks, dim, size, start, step)
    return ops.where(inside, spread(source, dim, size, start, step), base)


@slice_scatter.gradient("base")
def _base_gradient(grad: Value, result: Value, base: Value, source: Value, *where: int) -> Any:
    return slice_scatter(grad, ops.zeros_like(source), *where)


@slice_scatter.gradient("source")
def _source_gradient(grad: Value, result: Value, base: Value, source: Value, *where: int) -> Any:
    return ops.slice(grad, *where)


@spelled("slice_scatter")
def _slice_scatter(
    base: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    bounds = slice_bounds(base.shape[dim], start, end, step)
    count = (bounds[1] - bounds[0] + bounds[2] - 1) // bounds[2]
    agree(source.shape, with_size(base.shape, axis_of(dim, base.ndim), count))
    return slice_scatter(base, ops.convert(source, base.dtype), axis_of(dim, base.ndim), *bounds)


@spelled("select_scatter")
def _select_scatter(base: Value, source: Value, dim: int, index: int) -> Any:
    start = position_in(base.shape[dim], index)
    return _slice_scatter(base, ops.unsqueeze(source, dim), dim, start, start + 1)


@primitive(Kind.MOVEMENT, torch.flip)
def flip(x: Value, dims: tuple[int, ...]) -> TensorType:
    return TensorType(x.shape, x.dtype, x.device, pointwise_layout((x.shape, x.strides))[1])


flip.gradient("x")(lambda grad, result, x, dims: flip(grad, dims))


@spelled("flip")
def _flip(x: Value, dims: Sequence[int]) -> Any:
    if not x.ndim or not dims:
        return ops.clone(x)
    return flip(x, tuple(sorted(axis_of(dim, x.ndim) for dim in dims)))


@spelled("roll")
def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    require(x.ndim)
    if not dims:
        return ops.clone(ops.reshaped(_roll(ops.reshaped(x, (x.numel,)), shifts, (0,)), x.shape))
    rolled = x
    for shift, dim in zip(shifts, dims, strict=True):
        if (moved := shift % x.shape[dim]) > 0:
            head, tail = split(rolled, (x.shape[dim] - moved, moved), dim)
            rolled = cat((tail, head), axis_of(dim, x.ndim))
    return ops.clone(x) if rolled is x else rolled


def above_diagonal(rows: int, columns: int, device: torch.device) -> Any:
    """How far each element of a matrix lies above the main diagonal."""
    row = ops.reshape(ops.iota(rows, torch.int64, device), (rows, 1))
    return ops.iota(columns, torch.int64, device) - row


@composite(torch.tril, contiguous=True)
def tril(x: Value, diagonal: int = 0) -> Any:
    return ops.where(above_diagonal(x.shape[-2], x.shape[-1], x.device) <= diagonal, x, 0)


@composite(torch.triu, contiguous=True)
def triu(x: Value, diagonal: int = 0) -> Any:
    return ops.where(above_diagonal(x.shape[-2], x.shape[-1], x.device) >= diagonal, x, 0)


spelled("tril")(tril.build)
spelled("triu")(triu.build)
