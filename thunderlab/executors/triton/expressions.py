"""Triton's spelling of each pointwise primitive. Half values are held in float32."""

from __future__ import annotations

import math

import torch

from thunderlab.ir import Scalar

HALVES = (torch.float16, torch.bfloat16)
# Each dtype's name in `triton.language`, and in a kernel's signature.
TYPES = {
    torch.float64: ("tl.float64", "fp64"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float16: ("tl.float16", "fp16"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.int64: ("tl.int64", "i64"),
    torch.int32: ("tl.int32", "i32"),
    torch.int16: ("tl.int16", "i16"),
    torch.int8: ("tl.int8", "i8"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.bool: ("tl.int1", "i1"),
}

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_BUILT_IN = ("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf", "floor", "ceil")
_GENERAL = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in _BUILT_IN},
    **{op: f"libdevice.{op}({{0}})" for op in ("expm1", "log1p", "tanh", "trunc")},
    "neg": "{0} * -1.0",  # `-x` is 0 - x, which loses the sign of zero
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "round": "libdevice.rint({0})",
    "pow": "libdevice.pow({0}, {1})",
    "div": "{0} / {1}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
_CORRECTLY_ROUNDED = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_ON_INTEGERS = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "neg": "-{0}",
    "bitwise_not": "~{0}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
}
_ON_BOOLS = {
    **dict.fromkeys(("abs", "sign"), "{0}"),
    "bitwise_not": "{0} == 0",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
}


def held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def held_type(dtype: torch.dtype) -> str:
    return TYPES[held_as(dtype)][0]


def apply(op: str, operands: list[str], dtype: torch.dtype, *, exact: bool) -> str:
    """`dtype` is the operands'. Unless `exact`, a float32 quotient or root may be 2 ulp off."""
    if op == "bitwise_not" and dtype is torch.uint8:
        return f"{operands[0]} ^ 255"  # `~` overflows in Triton 3.6's interpreter
    special: dict[str, str] = {}
    if not dtype.is_floating_point:
        special = _ON_BOOLS if dtype is torch.bool else _ON_INTEGERS
    elif exact and dtype is not torch.float64:
        special = _CORRECTLY_ROUNDED
    return (special.get(op) or _GENERAL[op]).format(*operands, type=held_type(dtype))


def narrowed(text: str, dtype: torch.dtype) -> str:
    """A held value in the type that memory has."""
    if dtype is torch.bfloat16:
        return f"bfloat16({text})"
    return f"{text}.to(tl.float16)" if dtype is torch.float16 else text


def widened(text: str, dtype: torch.dtype) -> str:
    return f"{text}.to(tl.float32)" if dtype in HALVES else text


def cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if target is torch.bool:
        return f"{text} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text = f"{text}.to(tl.int64)"  # as in torch, so that a negative value wraps around
    if held_as(source) is not held_as(target):
        text = f"{text}.to({held_type(target)})"
    return widened(narrowed(text, target), target)


def plain_literal(value: Scalar, dtype: torch.dtype) -> str | None:
    """The number as Python writes it, if Triton reads that rightly beside a tensor of `dtype`."""
    if held_as(dtype) is torch.float32:
        return repr(float(value)) if 1e-37 < abs(value) < 1e38 or repr(value) == "0.0" else None
    is_wide_integer = dtype in (torch.int32, torch.int64)
    return repr(int(value)) if is_wide_integer and abs(value) < 2**31 else None


def filled(shape: str, value: Scalar, dtype: torch.dtype) -> str:
    """A block that holds `value` everywhere."""
    dtype = held_as(dtype)
    if not dtype.is_floating_point:
        wrapped = torch.tensor(int(value), device="cpu").to(dtype).item()
        return f"tl.full({shape}, {int(wrapped)}, {held_type(dtype)})"
    number = torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item()
    if repr(number) == "-0.0":  # Triton makes every constant zero positive
        return f"({filled(shape, 0.0, dtype)} * -1.0)"
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {held_type(dtype)})"


def identity(combine: str, dtype: torch.dtype) -> Scalar:
    if combine == "sum":
        return 0
    if dtype.is_floating_point:
        return -math.inf if combine == "amax" else math.inf
    if dtype is torch.bool:
        return combine == "amin"
    return torch.iinfo(dtype).min if combine == "amax" else torch.iinfo(dtype).max


def combined(combine: str, a: str, b: str, dtype: torch.dtype) -> str:
    op = {"sum": "add", "amax": "maximum", "amin": "minimum"}[combine]
    return apply(op, [a, b], dtype, exact=True)


def reduced(combine: str, text: str, axis: int, dtype: torch.dtype) -> str:
    is_narrow = not dtype.is_floating_point and dtype.itemsize < 4
    text = f"{text}.to(tl.int32)" if is_narrow else text
    if combine == "sum":
        text = f"tl.sum({text}, {axis}, keep_dims=True)"
    else:
        text = f"{combine[1:]}_along({text}, {axis})"
    return cast(text, torch.int32, dtype) if is_narrow else text
