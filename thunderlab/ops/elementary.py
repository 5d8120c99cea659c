"""Elementary functions that are written in the primitive ones."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Value
from thunderlab.ops.definition import Defined, composite, require, spelled
from thunderlab.ops.pointwise import convert, exp, expm1, in_float32, log, where, wide
from thunderlab.ops.promotion import promoted_to_float


def _spelled_by_name(op: Defined, overload: str = "default") -> None:
    spelled(f"{op.name}.{overload}")(lambda *operands: op(*promoted_to_float(*operands)))


@composite(torch.exp2)
def exp2(x: Value) -> Any:
    return ops.pow(2, x)


exp2.gradient("x")(lambda grad, y, x: grad * y * math.log(2))
_spelled_by_name(exp2)


def _logarithm(x: Value, base: int) -> Value:
    # In the input's own precision, the quotient can miss the whole number for a power of the base.
    require(x.dtype is not torch.float64)
    return convert(log(ops.cast(x, torch.float64)) / math.log(base), x.dtype)


@composite(torch.log2)
def log2(x: Value) -> Value:
    return _logarithm(x, 2)


@composite(torch.log10)
def log10(x: Value) -> Value:
    return _logarithm(x, 10)


log2.gradient("x")(lambda grad, y, x: grad / (x * math.log(2)))
log10.gradient("x")(lambda grad, y, x: grad / (x * math.log(10)))
_spelled_by_name(log2)
_spelled_by_name(log10)


@composite(torch.tan)
@in_float32
def tan(x: Value) -> Any:
    return ops.sin(x) / ops.cos(x)


tan.gradient("x")(lambda grad, y, x: grad * (y * y + 1))
_spelled_by_name(tan)


def _half_exp(x: Value) -> Any:
    """exp(x) / 2, which is still finite a little past where exp overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


@composite(torch.cosh)
@in_float32
def cosh(x: Value) -> Any:
    return _half_exp(x) + _half_exp(-x)


@composite(torch.sinh)
@in_float32
def sinh(x: Value) -> Any:
    return where(ops.abs(x) < 1, (expm1(x) - expm1(-x)) * 0.5, _half_exp(x) - _half_exp(-x))


cosh.gradient("x")(lambda grad, y, x: grad * sinh(x))
sinh.gradient("x")(lambda grad, y, x: grad * cosh(x))
_spelled_by_name(cosh)
_spelled_by_name(sinh)


@composite(torch.frac)
def frac(x: Value) -> Any:
    return x - ops.trunc(x)


frac.gradient("x")(lambda grad, y, x: grad)
_spelled_by_name(frac)


@composite(torch.xlogy)
@in_float32
def xlogy(x: Value, y: Value) -> Any:
    return where(ops.eq(x, 0) & ops.eq(y, y), 0, x * log(y))


xlogy.gradient("x")(lambda grad, _, x, y: where(ops.eq(x, 0) & (y <= 0), 0, xlogy(grad, y)))
xlogy.gradient("y")(lambda grad, _, x, y: grad * x / y)


@spelled("xlogy.Tensor")
def _xlogy(x: Value, y: Value) -> Any:
    require(isinstance(x, Value) and isinstance(y, Value))
    return xlogy(*promoted_to_float(x, y))


@composite(torch.logaddexp)
@in_float32
def logaddexp(a: Value, b: Value) -> Any:
    distance = where(ops.eq(a, b), 0, ops.abs(a - b))  # equal infinities have no difference
    return ops.maximum(a, b) + ops.log1p(exp(-distance))


logaddexp.gradient("a")(wide(lambda grad, y, a, b: grad * ops.sigmoid(a - b)))
logaddexp.gradient("b")(wide(lambda grad, y, a, b: grad * ops.sigmoid(b - a)))
_spelled_by_name(logaddexp)
