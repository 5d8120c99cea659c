"""Shapes and dimensions, and the strides that torch gives to a result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from thunderlab.ir import (
    Node,
    Shape,
    TensorType,
    Value,
    dense_strides,
    divides,
    guard_equal,
    hint,
    hints,
    surely_equal,
)

Strides: TypeAlias = tuple[int, ...]


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A tensor without dimensions takes 0 and -1."""
    return dim % max(ndim, 1)


def axes_of(dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The sorted axes of a reduction, where naming none means all."""
    dims = (dims,) if isinstance(dims, int) else dims
    if not dims or ndim == 0:
        return tuple(range(ndim))
    return tuple(sorted(dim % ndim for dim in dims))


def with_size(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """`shape` with any number of `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def dense_like(x: Value, shape: Sequence[int]) -> TensorType:
    return TensorType.dense(shape, x.dtype, x.device)


def agree(first: Sequence[int], second: Sequence[int]) -> None:
    """Hold symbolic sizes to an equality that eager demands, and has found in this call."""
    for a, b in zip(first, second, strict=False):
        if hint(a) == hint(b):
            guard_equal(a, b)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"shapes {shapes} do not broadcast")
    return tuple(result)


def expanded_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    added = len(target) - len(shape)
    kept = zip(shape, strides, target[added:], strict=True)
    return (0,) * added + tuple(stride if size == new else 0 for size, stride, new in kept)


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    expected = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in expected)


@functools.lru_cache(maxsize=4096)
def pointwise_layout(*operands: tuple[Shape, Strides]) -> tuple[Shape, Strides]:
    """The result is dense. The first operand that orders two axes in memory decides for them."""
    shape = broadcast_shapes(*(shape for shape, _ in operands))
    if all(own == shape and is_contiguous(own, strides) for own, strides in operands):
        return shape, dense_strides(shape)
    all_strides = [hints(expanded_strides(*operand, shape)) for operand in operands]

    def compare(first: int, second: int) -> int:
        for strides in all_strides:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if hint(shape[first]) > hint(shape[second]):
                    return 1
        return 0

    # The comparison is not transitive, so only the insertion sort that torch uses gives its order.
    innermost_first = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):
        for earlier in reversed(range(moving)):
            a, b = innermost_first[earlier], innermost_first[moving]
            if (order := compare(a, b)) < 0:
                break
            if order > 0:
                innermost_first[earlier], innermost_first[moving] = b, a
                moving = earlier
    return shape, _strides_in_order(shape, innermost_first)


def _strides_in_order(shape: Shape, innermost_first: Sequence[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def view_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides of a view in the shape `target`, or None if reshaping has to copy."""
    if math.prod(hints(shape)) <= 1:
        return dense_strides(target)
    runs: list[list[int]] = []  # [size, stride] of each evenly spaced stretch, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    result, run, covered = [], 0, 1
    for size in reversed(target):
        if size != 1 and covered == runs[run][0]:
            run, covered = run + 1, 1
        result.append(runs[run][1] * covered)
        covered *= size
        if not divides(covered, runs[run][0]):
            return None
    return tuple(reversed(result))


def channels_last_strides(shape: Shape) -> Strides:
    return _strides_in_order(shape, [1, *reversed(range(2, len(shape))), 0])


def strides_with_innermost(shape: Shape, axes: Sequence[int]) -> Strides:
    """Dense, with `axes` moved to the end of the row-major order. It adds no guard."""
    strides, step = [0] * len(shape), 1
    for axis in reversed([*(each for each in range(len(shape)) if each not in axes), *axes]):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def has_strides(x: Value, strides: Strides) -> bool:
    """On every call, wherever a stride is used. It adds no guard."""
    layout = zip(x.shape, x.strides, strides, strict=True)
    return all(surely_equal(own, wanted) or surely_equal(size, 1) for size, own, wanted in layout)


def layout_keywords(node: Node, results: Sequence[TensorType]) -> dict[str, Any]:
    """Tell a copy or a convolution, where torch runs it, to lay out its results so."""
    strides = tuple(each.strides for each in results)
    return {"strides": strides if node.unpacks else strides[0]}


def is_channels_last(x: Value) -> bool:
    """Whether torch's kernels would answer this input in the channels-last format."""
    if x.ndim not in (4, 5) or x.shape[1] == 1 or is_contiguous(x.shape, x.strides):
        return False
    order = [0, *range(2, x.ndim), 1]
    steps = [hint(x.strides[axis]) for axis in order if x.shape[axis] != 1]
    return steps[-1] != 0 and steps == sorted(steps, reverse=True)


def suggested_strides(x: Value, shape: Shape) -> Strides:
    return channels_last_strides(shape) if is_channels_last(x) else dense_strides(shape)


def strides_in_format(x: Value, memory_format: torch.memory_format | None) -> Strides:
    """The layout of a copy of `x`."""
    if memory_format is None or memory_format is torch.preserve_format:
        return pointwise_layout((x.shape, x.strides))[1]
    if memory_format is torch.contiguous_format:
        return dense_strides(x.shape)
    return channels_last_strides(x.shape)
