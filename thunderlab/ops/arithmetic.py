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
from thunderlab.ops.pointwise import (
    HALF_DTYPES,
    Operand,
    convert,
    in_float32,
    in_single_precision,
    rounded_to,
    rounds_addends,
    where,
    widened,
)
from thunderlab.ops.promotion import (
    float_dtype,
    in_dtype,
    promoted,
    promoted_to_float,
    result_dtype,
    rounds_scaled_addend,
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


@composite(lambda a, b, alpha: torch.add(a, b, alpha=alpha))
def add_scaled(a: Operand, b: Operand, alpha: Scalar) -> Any:
    """`a + alpha * b` in a half type, where eager rounds otherwise than those two operators do."""
    tensors = [each for each in (a, b) if isinstance(each, Value)]
    dtype, device = tensors[0].dtype, tensors[0].device
    if rounds_addends(device):
        a, b = (x if isinstance(x, Value) else rounded_to(dtype, x) for x in (a, b))
        alpha = rounded_to(dtype, alpha)
    if rounds_scaled_addend(device, *(each.shape for each in tensors)):
        return a + b * alpha  # type: ignore[operator]
    return convert(widened(a) + widened(b) * alpha, dtype)


add_scaled.gradient("a")(lambda grad, y, a, b, alpha: grad)
add_scaled.gradient("b")(lambda grad, y, a, b, alpha: grad * alpha)


def _add_or_subtract(op: Defined, a: Operand, b: Operand, alpha: Scalar) -> Any:
    dtype = result_dtype(a, b)
    if alpha == 1:
        return op(*in_dtype(dtype, a, b))
    require(dtype is not torch.bool)
    a, b, alpha = in_dtype(dtype, a, b, alpha)
    if dtype in HALF_DTYPES:
        return add_scaled(a, b, alpha if op is ops.add else -alpha)
    if dtype is torch.float32 and not isinstance(b, Value):
        b, alpha = in_single_precision(b), in_single_precision(alpha)
    return op(*in_dtype(dtype, a, b * alpha))  # type: ignore[operator]


@spelled("add.Tensor", "add.Scalar")
def _add(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    op = ops.bitwise_or if result_dtype(a, b) is torch.bool else ops.add
    return _add_or_subtract(op, a, b, alpha)


@spelled("sub.Tensor", "sub.Scalar")
def _sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    return _add_or_subtract(ops.sub, a, b, alpha)


@spelled("rsub.Tensor", "rsub.Scalar")
def _rsub(a: Operand, b: Operand, alpha: Scalar = 1) -> Any:
    return _sub(b, a, alpha)


def _scaled(op: Defined, a: Operand, b: Operand, dtype: torch.dtype) -> Value:
    (a,) = in_dtype(dtype, a)
    return convert(op(*in_dtype(scaling_dtype(dtype, b), a, b)), dtype)


@spelled("mul.Tensor", "mul.Scalar")
def _mul(a: Operand, b: Operand) -> Value:
    dtype = result_dtype(a, b)
    require(isinstance(a, Value) or dtype not in HALF_DTYPES)  # A CPU rounds a number on the left.
    return _scaled(ops.bitwise_and if dtype is torch.bool else ops.mul, a, b, dtype)


@spelled("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None)
    return _scaled(ops.div, a, b, float_dtype(result_dtype(a, b)))


@composite(torch.reciprocal)
def reciprocal(x: Value) -> Any:
    return 1 / x


reciprocal.gradient("x")(lambda grad, y, x: -grad * (y * y))
spelled("reciprocal")(functools.partial(_of_floats, reciprocal))


@spelled("maximum", "max.other")
def _maximum(a: Value, b: Value) -> Any:
    return (ops.bitwise_or if result_dtype(a, b) is torch.bool else ops.maximum)(*promoted(a, b))


@spelled("minimum", "min.other")
def _minimum(a: Value, b: Value) -> Any:
    return (ops.bitwise_and if result_dtype(a, b) is torch.bool else ops.minimum)(*promoted(a, b))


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
        is_near = ops.abs(weight) < 0.5
        return where(is_near, start, end) + span * where(is_near, weight, weight - 1)
    return start + span * weight if abs(weight) < 0.5 else end + span * (weight - 1)


lerp.gradient("start")(lambda grad, y, start, end, weight: grad * (1 - weight))
lerp.gradient("end")(lambda grad, y, start, end, weight: grad * weight)
lerp.gradient("weight")(lambda grad, y, start, end, weight: grad * (end - start))


@spelled("lerp.Scalar", "lerp.Tensor")
def _lerp(start: Value, end: Value, weight: Operand) -> Any:
    require(start.dtype is end.dtype is getattr(weight, "dtype", end.dtype))
    return lerp(start, end, weight)


@composite(lambda x, a, b, value: torch.addcmul(x, a, b, value=value))
@in_float32
def addcmul(x: Value, a: Value, b: Value, value: Scalar) -> Any:
    return x + _times(a, value) * b


@composite(lambda x, a, b, value: torch.addcdiv(x, a, b, value=value))
@in_float32
def addcdiv(x: Value, a: Value, b: Value, value: Scalar) -> Any:
    return x + _times(a, value) / b


def _times(x: Value, value: Scalar) -> Any:
    return x if value == 1 else x * value


addcmul.gradient("x")(lambda grad, y, x, a, b, value: grad)
addcmul.gradient("a")(lambda grad, y, x, a, b, value: grad * _times(b, value))
addcmul.gradient("b")(lambda grad, y, x, a, b, value: grad * _times(a, value))
addcdiv.gradient("x")(lambda grad, y, x, a, b, value: grad)
addcdiv.gradient("a")(lambda grad, y, x, a, b, value: grad * (rounded_to(b.dtype, value) / b))
addcdiv.gradient("b")(lambda grad, y, x, a, b, value: -grad * (_times(a, value) / (b * b)))


@spelled("addcmul")
def _addcmul(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Any:
    require(result_dtype(x, a, b).is_floating_point)
    return addcmul(*promoted(x, a, b), value)


@spelled("addcdiv")
def _addcdiv(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Any:
    return addcdiv(*promoted_to_float(x, a, b), value)
