"""Pointwise arithmetic, comparison and logic as torch spells them, with its type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Scalar, Value
from thunderlab.ops import pointwise
from thunderlab.ops.definition import Defined, composite, require, spelled
from thunderlab.ops.pointwise import Operand, convert, in_float32, where, wide
from thunderlab.ops.promotion import (
    float_dtype,
    in_dtype,
    promoted,
    promoted_to_float,
    result_dtype,
    scaling_dtype,
    stored_in,
)


def _as_float(x: Value) -> Value:
    return convert(x, float_dtype(x.dtype))


def _of_floats(op: Defined, x: Value) -> Any:
    return op(_as_float(x))


def _rounding(op: Defined, x: Value) -> Any:
    return op(x) if x.dtype.is_floating_point else ops.clone(x)


def _of_promoted(op: Defined, a: Operand, b: Operand) -> Any:
    return op(*promoted(a, b))


def _spell_each(spelling: Callable[..., Any], names: str, *overloads: str) -> None:
    for name in names.split():
        bound = functools.partial(spelling, getattr(pointwise, name))
        spelled(*(f"{name.rstrip('_')}.{each}" for each in overloads or ["default"]))(bound)


_spell_each(_of_floats, "exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid")
_spell_each(_rounding, "floor ceil trunc round_")
_spell_each(
    _of_promoted, "eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor", "Tensor", "Scalar"
)
spelled("neg")(pointwise.neg.build)
spelled("abs")(pointwise.abs_.build)
spelled("bitwise_not")(pointwise.bitwise_not.build)


@spelled("sign", "sgn")
def _sign(x: Value) -> Any:
    return ops.clone(x) if x.dtype is torch.bool else ops.sign(x)


def _scaled_pair(a: Operand, b: Operand, alpha: Scalar) -> list[Any]:
    dtype = result_dtype(a, b)
    if alpha == 1:
        return in_dtype(dtype, a, b)
    require(dtype is not torch.bool)
    a, b, alpha = in_dtype(dtype, a, b, alpha)
    return in_dtype(dtype, a, b * alpha)  # type: ignore[operator]


@spelled("add.Tensor", "add.Scalar")
def _add(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    op = ops.bitwise_or if result_dtype(a, b) is torch.bool else ops.add
    return op(*_scaled_pair(a, b, alpha))


@spelled("sub.Tensor", "sub.Scalar")
def _sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    return ops.sub(*_scaled_pair(a, b, alpha))


@spelled("rsub.Tensor", "rsub.Scalar")
def _rsub(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    return _sub(b, a, alpha)


def _scaled(op: Defined, a: Operand, b: Operand, dtype: torch.dtype) -> Value:
    (a,) = in_dtype(dtype, a)
    return convert(op(*in_dtype(scaling_dtype(dtype, b), a, b)), dtype)


@spelled("mul.Tensor", "mul.Scalar")
def _mul(a: Operand, b: Operand) -> Value:
    dtype = result_dtype(a, b)
    return _scaled(ops.bitwise_and if dtype is torch.bool else ops.mul, a, b, dtype)


@spelled("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None)
    return _scaled(ops.div, a, b, float_dtype(result_dtype(a, b)))


@spelled("reciprocal")
def _reciprocal(x: Value) -> Any:
    return 1 / _as_float(x)


_POWERS: dict[Scalar, Callable[[Value], Any]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
    0.5: pointwise.sqrt,
    -0.5: pointwise.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@composite(torch.pow)
@in_float32
def power(x: Value, exponent: Scalar) -> Any:
    """Only for the exponents that need no general `pow`."""
    return _POWERS[exponent](x)


def raised(x: Value, exponent: Scalar) -> Any:
    if exponent == 1:
        return x
    return (power if exponent in _POWERS else ops.pow)(x, exponent)


power.gradient("x")(wide(lambda grad, y, x, exponent: grad * (raised(x, exponent - 1) * exponent)))


@spelled("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _pow(base: Operand, exponent: Operand) -> Any:
    dtype = result_dtype(base, exponent)
    base, exponent = in_dtype(dtype, base, exponent)
    if not dtype.is_floating_point:
        require(dtype is not torch.bool and type(exponent) is int and exponent in (2, 3, 4))
    if isinstance(exponent, Value):
        return ops.pow(base, exponent)
    return ops.clone(base) if exponent == 1 else raised(base, exponent)  # type: ignore[arg-type]


@spelled("maximum", "max.other")
def _maximum(a: Value, b: Value) -> Any:
    return (ops.bitwise_or if result_dtype(a, b) is torch.bool else ops.maximum)(*promoted(a, b))


@spelled("minimum", "min.other")
def _minimum(a: Value, b: Value) -> Any:
    return (ops.bitwise_and if result_dtype(a, b) is torch.bool else ops.minimum)(*promoted(a, b))


@composite(torch.clamp)
def clamp(x: Value, low: Operand | None, high: Operand | None) -> Any:
    """The bounds are both values or both numbers."""
    if low is not None:
        x = ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@clamp.gradient("x")
def _clamp_gradient(grad: Value, y: Value, x: Value, low: Any, high: Any) -> Any:
    inside = x <= high if low is None else x >= low if high is None else (x >= low) & (x <= high)
    return where(inside, grad, 0)


@clamp.gradient("low")
def _low_gradient(grad: Value, y: Value, x: Value, low: Value, high: Value | None) -> Any:
    return where(x < low if high is None else (x < low) & (low < high), grad, 0)


@clamp.gradient("high")
def _high_gradient(grad: Value, y: Value, x: Value, low: Value | None, high: Value) -> Any:
    return where(x > high if low is None else (x > high) | (high < low), grad, 0)


@spelled("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Any:
    dtype = result_dtype(x, *(bound for bound in (low, high) if bound is not None))
    require(dtype is not torch.bool)
    bounds = [None if bound is None else in_dtype(dtype, bound)[0] for bound in (low, high)]
    return clamp(convert(x, dtype), *bounds)


@spelled("clamp_max", "clamp_max.Tensor")
def _clamp_max(x: Value, high: Operand) -> Any:
    return _clamp(x, None, high)


@spelled("where.self", "where.ScalarOther", "where.ScalarSelf")
def _where(condition: Value, a: Operand, b: Operand) -> Any:
    require(condition.dtype is torch.bool)
    return where(condition, *promoted(a, b))


@composite(torch.masked_fill, contiguous=True)
def masked_fill(x: Value, mask: Value, value: Operand) -> Any:
    return where(mask, value, x)


masked_fill.gradient("x")(lambda grad, y, x, mask, value: where(mask, 0, grad))
masked_fill.gradient("value")(lambda grad, y, x, mask, value: where(mask, grad, 0))


@spelled("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(x: Value, mask: Value, value: Operand) -> Any:
    require(mask.dtype is torch.bool)
    value = convert(value, x.dtype) if isinstance(value, Value) else stored_in(x.dtype, value)
    return masked_fill(x, mask, value)


def _of_truths(op: Defined, a: Value, b: Value) -> Any:
    return op(convert(a, torch.bool), convert(b, torch.bool))


spelled("logical_and")(functools.partial(_of_truths, pointwise.bitwise_and))
spelled("logical_or")(functools.partial(_of_truths, pointwise.bitwise_or))
spelled("logical_xor")(functools.partial(_of_truths, pointwise.bitwise_xor))


@spelled("logical_not")
def _logical_not(x: Value) -> Any:
    return ~x if x.dtype is torch.bool else ops.eq(x, 0)


@spelled("isnan")
def _isnan(x: Value) -> Any:
    return ops.ne(x, x)


def _of_infinities(test: Callable[[Value], Any]) -> Callable[[Value], Any]:
    def spelling(x: Value) -> Any:
        require(x.dtype.is_floating_point)
        return test(x)

    return spelling


spelled("isinf")(_of_infinities(lambda x: ops.eq(ops.abs(x), math.inf)))
spelled("isposinf")(_of_infinities(lambda x: ops.eq(x, math.inf)))
spelled("isneginf")(_of_infinities(lambda x: ops.eq(x, -math.inf)))
spelled("isfinite")(_of_infinities(lambda x: ops.abs(x) < math.inf))


@composite(torch.nan_to_num)
def nan_to_num(x: Value, nan: float, posinf: float, neginf: float) -> Any:
    finite = where(ops.eq(x, math.inf), posinf, where(ops.eq(x, -math.inf), neginf, x))
    return where(ops.ne(x, x), nan, finite)


@spelled("nan_to_num")
def _nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Any:
    require(x.dtype.is_floating_point)
    limits = torch.finfo(x.dtype)
    given = zip((nan, posinf, neginf), (0.0, limits.max, limits.min), strict=True)
    return nan_to_num(x, *(default if number is None else number for number, default in given))


@composite(torch.lerp)
@in_float32
def lerp(start: Value, end: Value, weight: Any) -> Any:
    """Measured from the nearer end, so that a weight of 0 or 1 is exact."""
    span = end - start
    if isinstance(weight, Value):
        return where(ops.abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))
    return start + span * weight if abs(weight) < 0.5 else end - span * (1 - weight)


@spelled("lerp.Scalar", "lerp.Tensor")
def _lerp(start: Value, end: Value, weight: Operand) -> Any:
    require(start.dtype is end.dtype is getattr(weight, "dtype", end.dtype))
    return lerp(start, end, weight)


@composite(lambda x, a, b, value: torch.addcmul(x, a, b, value=value))
@in_float32
def addcmul(x: Value, a: Value, b: Value, value: Scalar) -> Any:
    return x + (a if value == 1 else a * value) * b


@composite(lambda x, a, b, value: torch.addcdiv(x, a, b, value=value))
@in_float32
def addcdiv(x: Value, a: Value, b: Value, value: Scalar) -> Any:
    return x + (a if value == 1 else a * value) / b


@spelled("addcmul")
def _addcmul(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Any:
    require(result_dtype(x, a, b).is_floating_point)
    return addcmul(*promoted(x, a, b), value)


@spelled("addcdiv")
def _addcdiv(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Any:
    return addcdiv(*promoted_to_float(x, a, b), value)
