"""The C for types, numbers and each pointwise primitive."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from thunderlab.executors.fusion.loops import Apply, Combine
from thunderlab.ir import Scalar

_INTEGER_TYPES = {
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
}
_HALF_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_PLAIN_TYPES = _INTEGER_TYPES | {torch.float32: "float", torch.float64: "double"}
# A half is held as a float that is rounded after each operation, as eager rounds it.
VALUE_TYPES = _PLAIN_TYPES | dict.fromkeys(_HALF_NAMES, "float") | {torch.bool: "int"}
MEMORY_TYPES = (
    _PLAIN_TYPES | dict.fromkeys(_HALF_NAMES, "unsigned short") | {torch.bool: "unsigned char"}
)

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
_BUILTINS = _ROUNDINGS | {"abs": "fabs", "sqrt": "sqrt"}
POLYNOMIALS = frozenset(
    ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "pow")
)
_NEVER_ROUNDS = frozenset(("neg", "abs", "sign", "where", "maximum", "minimum", *_ROUNDINGS))
COMBINERS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def literal(value: Scalar, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return str(int(bool(value)))
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        number = (int(value) - limits.min) % (1 << limits.bits) + limits.min
        suffix = "L" * (dtype is torch.int64)
        text = f"{number + 1}{suffix} - 1" if number < -(1 << 30) else f"{number}{suffix}"
        return f"({text})" if number < 0 else text
    suffix = "" if dtype is torch.float64 else "f"
    real = _as_float32(float(value)) if suffix else float(value)
    if math.isnan(real):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(real):
        text = f"__builtin_inf{suffix}()"
    else:
        size = abs(real)
        short = float(f"{size:.7g}")
        is_exact = _as_float32(short) == size
        text = f"{size if not suffix else short if is_exact else float(f'{size:.9g}')!r}{suffix}"
    return f"(-{text})" if math.copysign(1, real) < 0 else text


def _as_float32(number: float) -> float:
    try:
        return struct.unpack("<f", struct.pack("<f", number))[0]  # type: ignore[no-any-return]
    except OverflowError:
        return math.copysign(math.inf, number)


def loaded(element: str, dtype: torch.dtype) -> str:
    if dtype in _HALF_NAMES:
        return f"from_{_HALF_NAMES[dtype]}({element})"
    return f"{element} != 0" if dtype is torch.bool else element


def stored(value: str, dtype: torch.dtype) -> str:
    return f"to_{_HALF_NAMES[dtype]}({value})" if dtype in _HALF_NAMES else value


def rounded(value: str, dtype: torch.dtype) -> str:
    return f"round_{_HALF_NAMES[dtype]}({value})" if dtype in _HALF_NAMES else value


def applied(step: Apply, operands: Sequence[str]) -> str:
    if step.op == "cast":
        return _cast(operands[0], step.operands[0].dtype, step.dtype)
    text = _operation(step.op, step.operands[-1].dtype, operands)
    return text if step.op in _NEVER_ROUNDS else rounded(text, step.dtype)


def _cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if target is torch.bool:
        return f"{value} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        value = f"(long){value}" if target is torch.uint8 else f"(int){value}"  # as torch wraps
    if source in _INTEGER_TYPES and target.is_floating_point:
        # gcc 12 turns (float)(int)x into trunc(x), which makes -0.0 of -0.3.
        value = _operation(
            "where", target, (f"{value} != 0", f"({VALUE_TYPES[target]}){value}", "0")
        )
    elif VALUE_TYPES[source] != VALUE_TYPES[target]:
        value = f"({VALUE_TYPES[target]}){value}"
    return rounded(value, target)


def _operation(op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    a, b, c = (*operands, "", "")[:3]
    is_single = VALUE_TYPES[dtype] == "float"
    suffix = "f" * is_single
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op == "where":
        return f"pick({a}, {b}, {c})" if is_single else f"{a} ? {b} : {c}"
    if op in ("maximum", "minimum"):
        wins = f"{b} {'>' if op == 'maximum' else '<'} {a}"
        wins = f"({wins}) | ({b} != {b})" if dtype.is_floating_point else wins
        return _operation("where", dtype, (wins, b, a))
    if op == "neg":
        return f"-{a}"
    if op == "sign":
        return f"({a} > 0) - ({a} < 0)"
    if op == "bitwise_not":
        return f"{a} ^ 1" if dtype is torch.bool else f"~{a}"
    if not dtype.is_floating_point:
        return f"{a} < 0 ? -{a} : {a}" if op == "abs" else a
    if op == "rsqrt":
        return f"1 / __builtin_sqrt{suffix}({a})"
    if op in POLYNOMIALS and is_single:
        return f"{op}_float({', '.join(operands)})"
    if op == "sigmoid":
        return f"1 / (1 + __builtin_exp(-{a}))"
    return f"__builtin_{_BUILTINS.get(op, op)}{suffix}({', '.join(operands)})"


def supports(op: str, dtype: torch.dtype) -> bool:
    """Whether there is C for the pointwise primitive `op` on operands of `dtype`."""
    if op in ("cast", "clone", "where", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"):
        return True
    if op.startswith("bitwise_"):
        return not dtype.is_floating_point
    if op in ("add", "sub", "mul", "neg", "abs", "sign", *_ROUNDINGS):
        return dtype is not torch.bool
    return dtype.is_floating_point and (op in POLYNOMIALS or op in ("div", "rsqrt", *_BUILTINS))


def combined(op: Combine, dtype: torch.dtype, total: str, value: str) -> str:
    """The statement that adds `value` to a running `total`."""
    return f"{total} = {_operation(COMBINERS[op], dtype, (total, value))};"


def identity(op: Combine, dtype: torch.dtype) -> str:
    if op == "sum" or dtype is torch.bool:
        return literal(op == "amin", dtype)
    if dtype.is_floating_point:
        return literal(math.inf if op == "amin" else -math.inf, dtype)
    return literal(torch.iinfo(dtype).max if op == "amin" else torch.iinfo(dtype).min, dtype)


_CALL = re.compile(r"\b(\w+)\(")


@functools.cache
def _functions() -> list[tuple[str, str]]:
    paragraphs = Path(__file__).with_name("functions.h").read_text().strip().split("\n\n")
    names = [re.search(r"^INLINE [\w ]+ (\w+)\(", text, re.MULTILINE) for text in paragraphs]
    return [(name[1], text) for name, text in zip(names, paragraphs, strict=True) if name]


def functions_used_by(code: str) -> str:
    """The definitions that `code` needs from functions.h."""
    used, called = [], set(_CALL.findall(code))
    for name, definition in reversed(_functions()):
        if name in called:
            used.append(definition)
            called.update(_CALL.findall(definition))
    if used:
        used.append("#define INLINE static inline __attribute__((always_inline))")
    return "".join(f"{text}\n\n" for text in reversed(used))
