"""torch's type promotion, made explicit as casts."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunderlab.ir import Scalar, Shape, Value, is_symbolic
from thunderlab.ops.definition import require
from thunderlab.ops.layout import broadcast_shapes
from thunderlab.ops.pointwise import HALF_DTYPES, Operand, convert, rounded_to

_HALVES_IN_A_CPU_STEP = 32


def dtype_of_number(number: Scalar) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def result_dtype(*operands: Operand) -> torch.dtype:
    """Tensors with dimensions decide, then those without, then numbers.

    A later group only counts if it is of a higher category: bool, integer or float.
    """
    groups: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Value):
            group, dtype = int(not operand.shape), operand.dtype
        else:
            group, dtype = 2, dtype_of_number(operand)
        known = groups[group]
        groups[group] = torch.promote_types(known, dtype) if known not in (None, dtype) else dtype  # type: ignore[arg-type]
    require(groups[0] or groups[1])
    return max(filter(None, groups), key=_category)


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _fits(dtype: torch.dtype, number: Scalar) -> bool:
    if dtype.is_floating_point or dtype is torch.bool:
        return True
    if dtype is torch.int64 and is_symbolic(number):
        return True
    limits = torch.iinfo(dtype)
    return limits.min <= number <= limits.max


def stored_in(dtype: torch.dtype, number: Scalar) -> Scalar:
    """`number` as an element of `dtype`. Declines one that wraps around."""
    require(_fits(dtype, number))
    return rounded_to(dtype, number)


def in_dtype(dtype: torch.dtype, *operands: Operand) -> list[Any]:
    require(all(isinstance(each, Value) or _fits(dtype, each) for each in operands))
    return [convert(each, dtype) if isinstance(each, Value) else each for each in operands]


def promoted(*operands: Operand) -> list[Any]:
    return in_dtype(result_dtype(*operands), *operands)


def promoted_to_float(*operands: Operand) -> list[Any]:
    return in_dtype(float_dtype(result_dtype(*operands)), *operands)


def scaling_dtype(dtype: torch.dtype, factor: Operand) -> torch.dtype:
    """Where to multiply or divide. A CPU does not round a lone `factor` to a half `dtype`."""
    if dtype not in HALF_DTYPES or not isinstance(factor, Value) or factor.dtype is dtype:
        return dtype
    is_lone = not is_symbolic(factor.numel) and factor.numel == 1
    return torch.float32 if is_lone and factor.device.type == "cpu" else dtype


def rounds_scaled_addend(device: torch.device, *shapes: Shape) -> bool:
    """Whether eager rounds `alpha * b` to a half type before it adds: too few to vectorise."""
    count = math.prod(broadcast_shapes(*shapes))
    return device.type == "cpu" and not is_symbolic(count) and count < _HALVES_IN_A_CPU_STEP
