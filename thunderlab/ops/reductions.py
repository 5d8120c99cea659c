"""The reduction primitives, and the spellings that need nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Shape, TensorType, Value
from thunderlab.ops.definition import Defined, primitive, require, spelled
from thunderlab.ops.layout import axes_of, dense_like

Axes: TypeAlias = tuple[int, ...]
Dims: TypeAlias = int | Sequence[int] | None


def reduced_shape(shape: Shape, dims: Axes, keepdim: bool) -> Shape:
    if keepdim:
        return tuple([1 if axis in dims else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in dims])


def aligned(reduced: Value, x: Value, dims: Axes) -> Value:
    """A reduction of `x`, or its gradient, in the shape that broadcasts against `x`."""
    return ops.reshaped(reduced, reduced_shape(x.shape, dims, keepdim=True))


def _reduced_type(x: Value, dims: Axes, keepdim: bool) -> TensorType:
    if not dims:
        raise ValueError(f"a reduction of {x!r} needs at least one dimension")
    return dense_like(x, reduced_shape(x.shape, dims, keepdim))


@primitive(Kind.REDUCTION, lambda x, dims, keepdim: torch.sum(x, dims, keepdim, dtype=x.dtype))
def sum_(x: Value, dims: Axes, keepdim: bool = False) -> TensorType:
    return _reduced_type(x, dims, keepdim)


@sum_.gradient("x")
def _sum_gradient(grad: Value, result: Value, x: Value, dims: Axes, keepdim: bool) -> Value:
    return ops.expanded(aligned(grad, x, dims), x.shape)


def sum_to_shape(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape`."""
    if x.shape == shape:
        return x
    added = x.ndim - len(shape)
    dims = tuple(axis for axis, size in enumerate((1,) * added + shape) if size != x.shape[axis])
    if dims == tuple(range(added)):
        return sum_(x, dims, False)  # type: ignore[no-any-return]
    return ops.reshaped(sum_(x, dims, True) if dims else x, shape)


def require_elements(x: Value, dims: Axes) -> None:
    """For what raises on nothing, even if unused. This constrains a size that depends on data."""
    require(all(x.shape[axis] > 0 for axis in dims))


def reduce(op: Defined, x: Value, dim: Dims, keepdim: bool) -> Any:
    """Apply `op` to dimensions as torch takes them."""
    if op is not sum_ and x.ndim:
        require_elements(x, axes_of(dim, x.ndim))
    return op(x, axes_of(dim, x.ndim), keepdim) if x.ndim else ops.clone(x)


@spelled("sum", "sum.dim_IntList")
def _sum(
    x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    require(dtype is not torch.bool)
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    return reduce(sum_, ops.convert(x, dtype), dim, keepdim)


@primitive(Kind.REDUCTION, torch.amax)
def amax(x: Value, dims: Axes, keepdim: bool = False) -> TensorType:
    return _reduced_type(x, dims, keepdim)


@primitive(Kind.REDUCTION, torch.amin)
def amin(x: Value, dims: Axes, keepdim: bool = False) -> TensorType:
    return _reduced_type(x, dims, keepdim)


@amax.gradient("x")
@amin.gradient("x")
def _shared_among_ties(grad: Value, result: Value, x: Value, dims: Axes, keepdim: bool) -> Any:
    grad = ops.widened(aligned(grad, x, dims))
    ties = ops.cast(ops.eq(x, aligned(result, x, dims)), grad.dtype)
    return grad / sum_(ties, dims, True) * ties


@spelled("amax")
def _amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
    return reduce(amax, x, dim, keepdim)


@spelled("amin")
def _amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
    return reduce(amin, x, dim, keepdim)


def _truth_of(op: Defined, x: Value, dim: Dims, keepdim: bool) -> Value:
    require(dim is None or isinstance(dim, int) or len(dim) > 0)  # here, no dimensions means none
    result = reduce(op, ops.convert(x, torch.bool), dim, keepdim)
    return ops.convert(result, torch.uint8 if x.dtype is torch.uint8 else torch.bool)


@spelled("any", "any.dim", "any.dims")
def _any(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth_of(amax, x, dim, keepdim)


@spelled("all", "all.dim", "all.dims")
def _all(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth_of(amin, x, dim, keepdim)
