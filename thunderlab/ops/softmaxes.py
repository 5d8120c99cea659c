"""Softmax and its logarithm."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from thunderlab import _torch, ops
from thunderlab.ir import Value
from thunderlab.ops.definition import Defined, composite, require, spelled
from thunderlab.ops.layout import axis_of
from thunderlab.ops.pointwise import in_float32

aten = torch.ops.aten


def exponentials(x: Value, dim: int) -> tuple[Value, Value, Value]:
    """Each row's maximum, the exponentials of what is left without it, and their sum."""
    peak = ops.amax(x, (dim,), True)
    terms = ops.exp(x - peak)
    return peak, terms, ops.sum(terms, (dim,), True)


@composite(torch.softmax, contiguous=True)
@in_float32
def softmax(x: Value, dim: int) -> Any:
    _, terms, total = exponentials(x, dim)
    return terms * (1 / total)


@composite(lambda x, dim: aten._safe_softmax(x, dim), contiguous=True)
@in_float32
def safe_softmax(x: Value, dim: int) -> Any:
    """Zeros, not NaN, for a row that is masked entirely."""
    peak, terms, total = exponentials(x, dim)
    return ops.where(ops.eq(peak, -math.inf), 0, terms * (1 / total))


@composite(
    lambda grad, y, dim: _torch.softmax_backward_data(grad, y, dim, y.dtype), contiguous=True
)
@in_float32
def softmax_backward(grad: Value, y: Value, dim: int) -> Any:
    return y * (grad - ops.sum(grad * y, (dim,), True))


@softmax.gradient("x")
@safe_softmax.gradient("x")
def _softmax_gradient(grad: Value, y: Value, x: Value, dim: int) -> Any:
    return softmax_backward(grad, y, dim)


@composite(torch.log_softmax, contiguous=True)
@in_float32
def log_softmax(x: Value, dim: int) -> Any:
    peak, _, total = exponentials(x, dim)
    return x - peak - ops.log(total)


@composite(
    lambda grad, y, dim: _torch.log_softmax_backward_data(grad, y, dim, y.dtype), contiguous=True
)
@in_float32
def log_softmax_backward(grad: Value, y: Value, dim: int) -> Any:
    return grad - ops.exp(y) * ops.sum(grad, (dim,), True)


log_softmax.gradient("x")(lambda grad, y, x, dim: log_softmax_backward(grad, y, dim))


def _with_dtype(op: Defined, x: Value, dim: int, dtype: torch.dtype | None = None) -> Any:
    require(x.ndim)
    return op(ops.convert(x, dtype or x.dtype), axis_of(dim, x.ndim))


def _with_flag(op: Defined, x: Value, dim: int, half_to_float: bool) -> Any:
    return _with_dtype(op, x, dim, torch.float32 if half_to_float else None)


spelled("softmax.int")(functools.partial(_with_dtype, softmax))
spelled("log_softmax.int")(functools.partial(_with_dtype, log_softmax))
spelled("_safe_softmax")(functools.partial(_with_dtype, safe_softmax))
spelled("_softmax")(functools.partial(_with_flag, softmax))
spelled("_log_softmax")(functools.partial(_with_flag, log_softmax))
