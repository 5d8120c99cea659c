"""Text with a varying number in it, which only `print` or a logger gets to see.

The epilogue formats it, so `print(f"{loss.item():.3f}")` neither pins the loss nor ends the trace.
"""

from __future__ import annotations

import logging
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import Outlives, native
from thunderlab.capture.guards.deep_guards import formats_only_numbers
from thunderlab.capture.tracing.numbers import VARYING, plain
from thunderlab.capture.vm.atoms import ATOMS
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import NULL, Frame

_LEVELS = ("debug", "info", "warning", "error", "critical")
_LOG_FUNCTIONS = [getattr(logging, name) for name in _LEVELS]
_LOG_METHODS = [getattr(logging.Logger, name) for name in _LEVELS]
# How many items each takes off the stack, before it pushes one.
_OPERANDS = {
    "LOAD_CONST": 0, "LOAD_FAST": 0, "LOAD_DEREF": 0, "LOAD_GLOBAL": 0, "PUSH_NULL": 0,
    "LOAD_ATTR": 1, "UNARY_NEGATIVE": 1, "CONVERT_VALUE": 1, "GET_ITEM": 2, "BINARY_OP": 2,
}  # fmt: skip


class LateText:
    """Its text is what `format`, `str.format` or `str.__mod__` makes of the parts."""

    def __init__(self, function: Callable[..., str], *parts: Any) -> None:
        self.function, self.parts = function, parts

    def __str__(self) -> str:
        if self.function is str.__mod__:
            return self.parts[0] % self.parts[1:]  # type: ignore[no-any-return]
        return self.function(*self.parts)


class LateTexts(RuleState):
    """Where a graph break comes between such text and its reader, the text is made natively."""

    def on_return(self) -> None:
        frames: list[Any] = self.capture.stack.frames
        for item in (item for frame in frames for item in frame.stack):
            if type(item) is LateText:
                raise Outlives("formatted text outlives a graph break", item)


def _operand_count(instruction: Instruction) -> int | None:
    match instruction.name:
        case "BUILD_STRING" | "BUILD_TUPLE":
            return instruction.arg
        case "CALL" | "CALL_KW":
            return instruction.arg + 2 + (instruction.name == "CALL_KW")
        case "FORMAT":
            return 1 + bool(instruction.arg)
    return _OPERANDS.get(instruction.name)


def _reader(frame: Frame) -> Any:
    """The function that is given the result of the instruction in hand, alone or in an f-string."""
    above = below = 0
    for instruction in frame.instructions[frame.position :]:
        if instruction.name == "KW_NAMES":
            continue
        if (count := _operand_count(instruction)) is None:
            break
        if count <= above:
            above += 1 - count
            continue
        above, below = 0, below + count - above - 1
        if instruction.name.startswith("CALL") and below >= 2:
            return next(each for each in frame.stack[-below:] if each is not NULL)
        if instruction.name != "BUILD_STRING":
            break
    return None


def _is_only_shown(frame: Frame) -> bool:
    reader, sources = _reader(frame), frame.capture.sources
    if type(reader) is types.MethodType:
        logger, method = (sources.c_attribute(reader, name) for name in ("__self__", "__func__"))
        is_plain = type(logger) in (logging.Logger, logging.RootLogger)
        return is_plain and any(method is each for each in _LOG_METHODS)
    return any(reader is each for each in (print, *_LOG_FUNCTIONS))


def _is_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.ndim and value.is_floating_point()


def _pushed(frame: Frame, text: LateText) -> bool:
    frame.capture.breaks.note_made(text)
    frame.push(text)
    return True


def push_late(frame: Frame, function: Callable[..., str], *parts: Any) -> bool:
    """Push `function(*parts)` as late text, if it can be. A scalar tensor formats as its number."""
    capture: Capture = frame.capture
    varying = [each for each in parts if type(each) in VARYING or _is_scalar(each)]
    others = sum(type(each) in ATOMS for each in parts)
    if not varying or len(varying) + others < len(parts) or not _is_only_shown(frame):
        return False
    parts = tuple(capture.numbers.from_tensor(p) if _is_scalar(p) else p for p in parts)
    native(str, LateText(function, *map(plain, parts)))  # The program may catch a bad format.
    return _pushed(frame, LateText(function, *parts))


def push_late_join(frame: Frame, pieces: list[Any]) -> bool:
    if not any(type(each) is LateText for each in pieces):
        return False
    return _pushed(frame, LateText(str.format, "{}" * len(pieces), *pieces))


def push_late_interpolation(frame: Frame, template: str, values: Any) -> bool:
    """For `%`, whose `%s` shows a tensor as one."""
    values = values if type(values) is tuple else (values,)
    has_tensors = any(isinstance(each, torch.Tensor) for each in values)
    if has_tensors and not formats_only_numbers(template):
        return False
    return push_late(frame, str.__mod__, template, *values)


def push_late_call(frame: Frame, function: Any, args: list[Any]) -> bool:
    """For `str.format`, with fields that read no attribute and ask for no conversion."""
    if type(function) is not types.BuiltinFunctionType or type(function.__self__) is not str:
        return False
    read = frame.capture.sources.c_attribute
    template, name = read(function, "__self__"), read(function, "__name__")
    if name != "format" or re.search(r"\{[^{}:]*[.\[!]", template):
        return False
    return push_late(frame, str.format, template, *args)
