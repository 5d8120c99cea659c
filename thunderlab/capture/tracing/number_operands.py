"""Passes a varying number to an operator as a tensor, wherever that gives eager's result.

Elsewhere the number is left as it is, and the call specializes it.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.saved_tensors import storage_id
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.ops.pointwise import HALF_DTYPES, rounds_addends
from thunderlab.ops.promotion import rounds_scaled_addend

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_ARITHMETIC = re.compile(r"_*[ir]?(add|sub|mul|div|truediv)_*")
_COMPARISON = re.compile(r"_*(lt|le|gt|ge|eq|ne)_*")
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Operands(NamedTuple):
    """With `round_to`, they give a float32 result where the original call gave that half type."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    round_to: torch.dtype | None = None


def with_numbers_as_tensors(
    capture: Capture, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Operands:
    keyword = _SCALED.get(name.removesuffix("_"), "")
    if _is_read_as_a_number(factor := kwargs.get(keyword)):  # A learning rate may be a tensor.
        kwargs = kwargs | {keyword: capture.numbers.from_tensor(factor)}
    if _varies(kwargs.get(keyword)) and len(kwargs) == 1:
        return _with_factor_applied(capture, keyword, args, kwargs) or Operands(args, kwargs)
    if name in ("lerp", "lerp_") and len(args) == 3 and not kwargs:
        return _with_weight_as_tensor(capture, *args) or Operands(args, kwargs)
    is_arithmetic = _ARITHMETIC.fullmatch(name)
    if len(args) != 2 or kwargs or not (is_arithmetic or _COMPARISON.fullmatch(name)):
        return Operands(args, kwargs)
    at = int(_varies(args[1]))
    number, tensor = args[at], args[1 - at]
    # `number += tensor` must not write to the number's tensor.
    if (not at and name.startswith("i")) or (held := _beside(capture, number, tensor)) is None:
        return Operands(args, kwargs)
    round_to = None
    if is_arithmetic and tensor.dtype in HALF_DTYPES and not rounds_addends(tensor.device):
        # CUDA rounds a tensor without dimensions to the half type, but not a number.
        held, round_to = held.reshape(1), tensor.dtype
    return Operands((tensor, held) if at else (held, tensor), kwargs, round_to)


def _is_read_as_a_number(factor: Any) -> TypeGuard[torch.Tensor]:
    is_scalar = type(factor) in TENSORS and not factor.ndim
    return is_scalar and factor.is_floating_point() and not factor.requires_grad


def _varies(number: Any) -> bool:
    return type(number) in VARYING and not number.is_specialized


def _beside(capture: Capture, number: Any, tensor: Any) -> torch.Tensor | None:
    """`number` as a tensor without dimensions, which leaves the result the dtype of `tensor`."""
    if not _varies(number) or type(tensor) not in TENSORS:
        return None
    dtype = torch.float32 if tensor.dtype in HALF_DTYPES and tensor.ndim else tensor.dtype
    is_whole = isinstance(number, int)
    if is_whole and not -(2**63) <= number < 2**63:
        return None
    if dtype in (torch.float32, torch.float64) or (is_whole and dtype is torch.int64):
        held = capture.numbers.as_tensor(number, dtype, tensor.device)
        capture.saves.numbers.add(storage_id(held))
        return held
    return None


def _with_weight_as_tensor(capture: Capture, start: Any, end: Any, number: Any) -> Operands | None:
    if type(start) not in TENSORS or start.dtype not in (torch.float32, torch.float64):
        return None
    if not _varies(number) or not _is_in_range(capture, number, start.dtype):
        return None
    weight = _beside(capture, number, start)
    return None if weight is None else Operands((start, end, weight), {})


def _is_in_range(capture: Capture, factor: Any, dtype: torch.dtype) -> bool:
    """Eager refuses a factor that overflows `dtype`, where a tensor would hold infinity."""
    if dtype is torch.float64 or not dtype.is_floating_point:
        return True
    return capture.numbers.is_within(factor, torch.finfo(dtype).max)


def _with_factor_applied(
    capture: Capture, keyword: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Operands | None:
    """Multiplies the second operand by `alpha` or `value` beforehand."""
    if len(args) < 2 or any(type(each) not in TENSORS for each in args):
        return None
    first, scaled, *rest = args
    if len({each.is_floating_point() for each in args}) > 1:
        return None
    deciding = [each for each in args if each.ndim] or args
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in deciding])
    is_half = dtype in HALF_DTYPES
    if is_half and any(each.dtype is not dtype for each in args):
        return None
    rounds = is_half and keyword == "alpha" and rounds_addends(scaled.device)
    if rounds and scaled.requires_grad and torch.is_grad_enabled():
        return None  # Eager's gradient takes the factor unrounded.
    held_in = torch.float32 if is_half and not rounds else dtype
    if not _is_in_range(capture, kwargs[keyword], held_in):
        return None
    scaled = scaled.to(dtype)
    if (factor := _beside(capture, kwargs[keyword], scaled)) is None:
        return None
    if rounds:
        factor = factor.to(dtype)
        shapes = [capture.sizes.type_of(each).shape for each in args]
        if rounds_scaled_addend(scaled.device, *shapes):
            return Operands((first, scaled * factor), {})
    product = (scaled.float() if is_half else scaled) * factor
    return Operands((first, product, *rest), {}, dtype if is_half else None)
