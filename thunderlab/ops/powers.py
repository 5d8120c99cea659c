"""`pow`, and the exponents for which eager multiplies or takes a root instead."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Scalar, Value
from thunderlab.ops import pointwise
from thunderlab.ops.definition import composite, require, spelled
from thunderlab.ops.pointwise import Operand, convert, in_single_precision, widened
from thunderlab.ops.promotion import in_dtype, result_dtype

_SHORTCUTS: dict[Scalar, Callable[[Value], Any]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
    0.5: pointwise.sqrt,
    -0.5: pointwise.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _is_float16_on_a_cpu(x: Value) -> bool:
    """There eager has no shortcuts, and calls the general `pow` for every exponent."""
    return x.dtype is torch.float16 and x.device.type == "cpu"


@composite(torch.pow)
def power(x: Value, exponent: Scalar) -> Any:
    # A root and the general `pow` disagree about -0.0 and -inf.
    if exponent not in _SHORTCUTS or (abs(exponent) == 0.5 and _is_float16_on_a_cpu(x)):
        return ops.pow(x, exponent)
    rounds_once = exponent == 4 or _is_float16_on_a_cpu(x)
    return convert(_SHORTCUTS[exponent](widened(x) if rounds_once else x), x.dtype)


@power.gradient("x")
def _power_gradient(grad: Value, y: Value, x: Value, exponent: Scalar) -> Any:
    if exponent == 0:
        return ops.zeros_like(grad)
    return grad * ((x if exponent == 2 else power(x, exponent - 1)) * exponent)


@composite(torch.pow)
def exponential(base: Scalar, x: Value) -> Any:
    return ops.pow(base, x)


@exponential.gradient("x")
def _exponential_gradient(grad: Value, y: Value, base: Scalar, x: Value) -> Any:
    if base == 0:
        return grad * ops.where(x >= 0, 0, y * -math.inf)
    return grad * (y * (math.log(base) if base > 0 else math.nan))


def _survives_float32(exponent: Scalar) -> bool:
    """Whether rounding leaves alone what a negative base asks: is it whole, and is it odd?"""
    rounded = in_single_precision(exponent)
    return rounded == exponent or (math.isfinite(rounded) and not rounded.is_integer())


@spelled("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _pow(base: Operand, exponent: Operand) -> Any:
    dtype = result_dtype(base, exponent)
    base, exponent = in_dtype(dtype, base, exponent)
    if not dtype.is_floating_point:
        require(dtype is not torch.bool and type(exponent) is int and exponent in (2, 3, 4))
    if isinstance(exponent, Value):
        return (ops.pow if isinstance(base, Value) else exponential)(base, exponent)
    # Eager rounds the exponent in its vectorised loop, but not for the elements left over.
    require(_survives_float32(exponent) and _survives_float32(exponent - 1))
    return ops.clone(base) if exponent == 1 else power(base, exponent)
