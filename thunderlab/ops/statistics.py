"""Reductions that are made of others: means, variances, norms and extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Scalar, TensorType, Value, is_symbolic
from thunderlab.ops.definition import Defined, composite, primitive, require, spelled
from thunderlab.ops.layout import axes_of, axis_of
from thunderlab.ops.pointwise import in_float32, where, wide, widened
from thunderlab.ops.reductions import (
    Axes,
    Dims,
    aligned,
    amax,
    amin,
    reduced_shape,
    require_elements,
    sum_,
)


def count_over(x: Value, dims: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dims)


def average(x: Value, dims: Axes) -> Any:
    """In primitives, with the dimensions kept, so that all who need it share the same nodes."""
    return sum_(x, dims, True) / count_over(x, dims)


def _float_axes(x: Value, dim: Dims) -> Axes:
    require(x.ndim and x.dtype.is_floating_point)
    return axes_of(dim, x.ndim)


@composite(torch.mean, contiguous=True)
@in_float32
def mean(x: Value, dims: Axes, keepdim: bool = False) -> Any:
    return sum_(x, dims, keepdim) / count_over(x, dims)


@mean.gradient("x")
def _mean_gradient(grad: Value, y: Value, x: Value, dims: Axes, keepdim: bool) -> Any:
    return ops.expanded(aligned(grad, x, dims) / count_over(x, dims), x.shape)


@spelled("mean", "mean.dim")
def _mean(
    x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    x = ops.convert(x, dtype or x.dtype)
    return mean(x, _float_axes(x, dim), keepdim)


@spelled("adaptive_avg_pool2d")
def _global_average(x: Value, output_size: Sequence[int]) -> Any:
    # torch's own takes this mean too, but then restrides it in place, which specializes sizes.
    require(tuple(output_size) == (1, 1) and x.ndim in (3, 4))
    return _mean(x, (-2, -1), True)


def moments(x: Value, dims: Axes) -> tuple[Value, Value]:
    """The mean and the summed squares around it, which for a constant row are its value and 0.

    A plain sum misses the mean by a few units in the last place, and dividing by the deviation
    would blow that up.
    """
    # On a CPU a wider sum is cheaper than a second one. Most GPUs are slow at it.
    is_wide = x.dtype is torch.float32 and x.device.type == "cpu"
    centre = ops.convert(average(ops.cast(x, torch.float64) if is_wide else x, dims), x.dtype)
    squares = sum_((centred := x - centre) * centred, dims, True)
    if is_wide:
        return centre, squares
    # The pass that sums the squares measures the error too.
    excess = sum_(centred, dims, True)
    error = excess / count_over(x, dims)
    corrected = squares - error * excess
    is_noise = corrected < squares * (4 * torch.finfo(x.dtype).eps)
    return where(ops.ne(error, error), centre, centre + error), where(is_noise, 0, corrected)


def _variance(x: Value, dims: Axes, correction: Scalar, keepdim: bool) -> Any:
    # Two passes: the mean of the squares, less the square of the mean, cancels.
    squares = ops.reshaped(moments(x, dims)[1], reduced_shape(x.shape, dims, keepdim))
    return squares / (count_over(x, dims) - correction)


def _variance_gradient(grad: Value, x: Value, dims: Axes, correction: Scalar) -> Any:
    count, grad = count_over(x, dims) - correction, aligned(grad, x, dims)
    scale = grad * 2 / count if is_symbolic(count) else grad * (2 / count)
    return scale * (x - moments(x, dims)[0])


@composite(lambda x, dims, n, keep: torch.var(x, dims, correction=n, keepdim=keep), contiguous=True)
@in_float32
def var(x: Value, dims: Axes, correction: Scalar, keepdim: bool) -> Any:
    return _variance(x, dims, correction, keepdim)


@var.gradient("x")
@wide
def _var_gradient(grad: Value, y: Value, x: Value, dims: Axes, correction: Scalar, _: bool) -> Any:
    return _variance_gradient(grad, x, dims, correction)


@composite(lambda x, dims, n, keep: torch.std(x, dims, correction=n, keepdim=keep), contiguous=True)
@in_float32
def std(x: Value, dims: Axes, correction: Scalar, keepdim: bool) -> Any:
    return ops.sqrt(_variance(x, dims, correction, keepdim))


@std.gradient("x")
@wide
def _std_gradient(grad: Value, y: Value, x: Value, dims: Axes, correction: Scalar, _: bool) -> Any:
    return _variance_gradient(where(ops.eq(y, 0), 0, grad / (y * 2)), x, dims, correction)


def _spread(
    op: Defined,
    x: Value,
    dim: Dims = None,
    *,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> Any:
    dims, correction = _float_axes(x, dim), 1 if correction is None else correction
    require(count_over(x, dims) > correction)  # or eager warns
    return op(x, dims, correction, keepdim)


@composite(lambda x, dims, keep: torch.var_mean(x, dims, False, keep)[1], contiguous=True)
@in_float32
def exact_mean(x: Value, dims: Axes, keepdim: bool) -> Any:
    """A mean that gives a constant row's own value."""
    centre = moments(x, dims)[0]
    if keepdim:
        return centre
    return ops.clone(ops.reshape(centre, reduced_shape(x.shape, dims, keepdim)))


exact_mean.gradient("x")(_mean_gradient)


def _spread_and_mean(op: Defined, x: Value, dim: Dims = None, **options: Any) -> Any:
    spread = _spread(op, x, dim, **options)
    return spread, exact_mean(x, _float_axes(x, dim), options.get("keepdim", False))


spelled("var.correction")(functools.partial(_spread, var))
spelled("std.correction")(functools.partial(_spread, std))
spelled("var_mean.correction")(functools.partial(_spread_and_mean, var))
spelled("std_mean.correction")(functools.partial(_spread_and_mean, std))


@composite(torch.logsumexp, contiguous=True)
@in_float32
def logsumexp(x: Value, dims: Axes, keepdim: bool) -> Any:
    peak = amax(x, dims, True)
    peak = where(ops.eq(ops.abs(peak), math.inf), 0, peak)
    total = sum_(ops.exp(x - peak), dims, keepdim)
    return ops.log(total) + ops.reshaped(peak, total.shape)


@logsumexp.gradient("x")
@wide
def _logsumexp_gradient(grad: Value, y: Value, x: Value, dims: Axes, keepdim: bool) -> Any:
    return aligned(grad, x, dims) * ops.exp(x - aligned(y, x, dims))


@spelled("logsumexp")
def _logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Any:
    return logsumexp(x, _float_axes(x, dim), keepdim)


@composite(lambda x, dims, keep: torch.linalg.vector_norm(x, 2, dims, keep), contiguous=True)
@in_float32
def euclidean_norm(x: Value, dims: Axes, keepdim: bool) -> Any:
    return ops.sqrt(sum_(x * x, dims, keepdim))


@euclidean_norm.gradient("x")
@wide
def _norm_gradient(grad: Value, y: Value, x: Value, dims: Axes, keepdim: bool) -> Any:
    norm = aligned(y, x, dims)
    return aligned(grad, x, dims) * where(ops.eq(norm, 0), 0, x / norm)


@spelled("linalg_vector_norm")
def _vector_norm(
    x: Value,
    order: Scalar = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    x = ops.convert(x, dtype or x.dtype)
    dims = _float_axes(x, dim)
    require(order in (1, 2) and count_over(x, dims) > 1)  # the square of one element may overflow
    return euclidean_norm(x, dims, keepdim) if order == 2 else sum_(ops.abs(x), dims, keepdim)


def _define_extreme(name: str, reduction: Defined) -> None:
    """`max` and `min` differ from `amax` and `amin` in where their gradient goes."""
    torch_extreme = getattr(torch, name)

    def position_type(x: Value, dim: int, keepdim: bool) -> TensorType:
        return TensorType.dense(reduced_shape(x.shape, (dim,), keepdim), torch.int64, x.device)

    def overall_body(x: Value) -> Any:
        return reduction(x, tuple(range(x.ndim)), False)

    def along_body(x: Value, dim: int, keepdim: bool) -> Any:
        return reduction(x, (dim,), keepdim)

    position = primitive(Kind.LIBRARY, getattr(torch, f"arg{name}"))(position_type)
    overall = composite(torch_extreme)(overall_body)
    along = composite(lambda *args: torch_extreme(*args).values)(along_body)
    position.name, overall.name, along.name = f"arg{name}", name, f"{name}_along"

    @overall.gradient("x")
    def shared_among_ties(grad: Value, y: Value, x: Value) -> Any:
        ties, grad = ops.eq(x, y) | ops.ne(x, x), widened(grad)
        return where(ties, grad / sum_(ops.cast(ties, grad.dtype), tuple(range(x.ndim))), 0)

    @along.gradient("x")
    def given_to_the_first(grad: Value, y: Value, x: Value, dim: int, keepdim: bool) -> Any:
        first = aligned(position(x, dim, keepdim), x, (dim,))
        return where(ops.eq(ops.positions_along(x, dim), first), aligned(grad, x, (dim,)), 0)

    @spelled(name, f"{name}.dim")
    def spelling(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        require(x.ndim)
        require_elements(x, axes_of(dim, x.ndim))
        if dim is None:
            return overall(x)
        require(x.dtype is not torch.bool)  # which argmax refuses
        dim = axis_of(dim, x.ndim)
        return along(x, dim, keepdim), position(x, dim, keepdim)


_define_extreme("max", amax)
_define_extreme("min", amin)
