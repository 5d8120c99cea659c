"""Views: five primitives, and the many ways in which torch spells them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Shape, TensorType, Value, dense_strides, guard_equal, hint
from thunderlab.ops.definition import primitive, require, spelled
from thunderlab.ops.layout import agree, axis_of, expanded_strides, view_strides, with_size


@primitive(Kind.VIEW, torch.reshape)
def reshape(x: Value, shape: Shape) -> TensorType:
    if math.prod(shape) != x.numel:
        raise ValueError(f"{x!r} cannot take the shape {shape}")
    strides = view_strides(x.shape, x.strides, shape)
    return TensorType(shape, x.dtype, x.device, strides or dense_strides(shape))


@reshape.gradient("x")
def _reshape_gradient(grad: Value, result: Value, x: Value, shape: Shape) -> Value:
    return reshaped(grad, x.shape)


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    """`x` in `shape`, with no node if it is already."""
    shape = tuple(shape)
    return x if x.shape == shape else reshape(x, shape)  # type: ignore[no-any-return]


@spelled("view", "reshape", "_unsafe_view")
def _view(x: Value, shape: Sequence[int]) -> Any:
    known = math.prod([size for size in shape if size != -1])
    if any(hint(size) == -1 for size in shape):
        require(known > 0)  # Beside a 0 from data, torch refuses to infer a size.
    return reshape(x, tuple([x.numel // known if size == -1 else size for size in shape]))


@spelled("view_as", "reshape_as")
def _view_as(x: Value, other: Value) -> Any:
    return reshape(x, other.shape)


@spelled("unsqueeze")
def unsqueeze(x: Value, dim: int) -> Any:
    axis = axis_of(dim, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@spelled("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Any:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(each, x.ndim) for each in dims}
    kept = (n for axis, n in enumerate(x.shape) if axis not in axes or not guard_equal(n, 1))
    return reshape(x, tuple(kept))


@spelled("alias")
def _alias(x: Value) -> Any:
    return reshape(x, x.shape)


@primitive(Kind.VIEW, torch.permute)
def permute(x: Value, order: tuple[int, ...]) -> TensorType:
    shape, strides = x.shape, x.strides
    return TensorType(
        tuple([shape[axis] for axis in order]),
        x.dtype,
        x.device,
        tuple([strides[axis] for axis in order]),
    )


@permute.gradient("x")
def _permute_gradient(grad: Value, result: Value, x: Value, order: tuple[int, ...]) -> Any:
    return permute(grad, tuple(map(order.index, range(len(order)))))


@spelled("permute")
def _permute(x: Value, dims: Sequence[int]) -> Any:
    return permute(x, tuple([axis_of(dim, x.ndim) for dim in dims]))


@spelled("transpose.int", "swapaxes", "swapdims")
def transpose(x: Value, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, tuple(order))


@spelled("t")
def _t(x: Value) -> Any:
    return transpose(x, 0, -1)


@primitive(Kind.VIEW, torch.Tensor.expand)
def expand(x: Value, shape: Shape) -> TensorType:
    return TensorType(shape, x.dtype, x.device, expanded_strides(x.shape, x.strides, shape))


expand.gradient("x")(lambda grad, result, x, shape: grad)


def expanded(x: Value, shape: Sequence[int]) -> Value:
    """`x` broadcast to `shape`, with no node if it is already."""
    shape = tuple(shape)
    return x if x.shape == shape else expand(x, shape)  # type: ignore[no-any-return]


@spelled("expand", "broadcast_to")
def _expand(x: Value, size: Sequence[int], *, implicit: bool = False) -> Any:
    return expand(x, tuple(x.shape[i] if n == -1 else n for i, n in enumerate(size, -len(size))))


@spelled("expand_as")
def _expand_as(x: Value, other: Value) -> Any:
    return expand(x, other.shape)


def _run_slice(x: torch.Tensor, dim: int, start: int, stop: int, step: int) -> torch.Tensor:
    if step == 1:
        return x.narrow(dim, start, stop - start)
    return x[(slice(None),) * dim + (slice(start, stop, step),)]


@primitive(Kind.VIEW, _run_slice)
def slice_(x: Value, dim: int, start: int, stop: int, step: int = 1) -> TensorType:
    """Needs 0 <= start <= stop <= size, and a positive step."""
    shape = with_size(x.shape, dim, (stop - start + step - 1) // step)
    return TensorType(shape, x.dtype, x.device, with_size(x.strides, dim, x.strides[dim] * step))


@slice_.gradient("x")
def _slice_gradient(
    grad: Value, result: Value, x: Value, dim: int, start: int, stop: int, step: int
) -> Value:
    return ops.spread(grad, dim, x.shape[dim], start, step)


def slice_bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    def clamped(index: int) -> int:
        if index < 0:
            return max(index + size, 0)
        # Each comparison leaves a constraint, and either answer also serves a tie.
        if hint(index) > hint(size):
            return size if size <= index else index
        return index if index <= size else size

    start = 0 if start is None else clamped(start)
    stop = size if end is None else clamped(end)
    stop = start if stop < start else stop
    if step == 1:
        return start, stop, 1
    return start, stop, step if step < stop - start else 1 if stop == start else stop - start


@spelled("slice.Tensor")
def _slice(
    x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    return slice_(x, axis_of(dim, x.ndim), *slice_bounds(x.shape[dim], start, end, step))


@spelled("narrow")
def _narrow(x: Value, dim: int, start: int, length: int) -> Any:
    start += x.shape[dim] if start < 0 else 0
    require(0 <= start <= start + length <= x.shape[dim])
    return slice_(x, axis_of(dim, x.ndim), start, start + length)


def position_in(size: int, index: int) -> int:
    position = index + size if index < 0 else index
    require(0 <= position < size)
    return position


@spelled("select.int")
def select(x: Value, dim: int, index: int) -> Any:
    axis, start = axis_of(dim, x.ndim), position_in(x.shape[dim], index)
    return reshape(slice_(x, axis, start, start + 1), with_size(x.shape, axis))


@spelled("unbind.int")
def _unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@spelled("split_with_sizes", "split.sizes")
def split(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    agree([sum(sizes)], [x.shape[dim]])
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_(x, axis_of(dim, x.ndim), start, stop) for start, stop in bounds]


@spelled("split.Tensor")
def _split_evenly(x: Value, size: int, dim: int = 0) -> list[Value]:
    total = x.shape[dim]
    require(size > 0)
    count = -(-hint(total) // hint(size))
    last = total - (count - 1) * size
    require(0 < last <= size)
    return split(x, [size] * (count - 1) + [last], dim)


@spelled("chunk")
def chunk(x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return _split_evenly(x, -(-x.shape[dim] // chunks), dim)


@primitive(Kind.VIEW, torch.Tensor.detach)
def detach(x: Value) -> TensorType:
    return x.tensor_type


spelled("detach")(detach.build)
