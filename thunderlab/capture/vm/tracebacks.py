"""Real frames that stand for interpreted ones, for tracebacks and for code that asks who called."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, TracebackType
from typing import Any

from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.call_stack import FrameView
from thunderlab.capture.vm.frames import Unread
from thunderlab.util.paths import GENERATED_CODE, OUR_FOLDER, TORCH_FOLDER

_CALLEE = "callee"
_TEMPLATE = compile(f"({_CALLEE!r} if True else {_CALLEE!r})()", "", "eval")
_OURS = OUR_FOLDER, GENERATED_CODE, f"{TORCH_FOLDER}_ops.py"  # The tracer calls operators there.


def _line_table(offset: int) -> bytes:
    """In CPython's format: every instruction is `offset` lines into the code, at no column."""
    number, digits = abs(offset) << 1 | (offset < 0), []
    while number >= 64:
        digits.append(64 | number & 63)
        number >>= 6
    no_columns = 0x80 | 13 << 3
    return bytes(
        [no_columns, *digits, number, *(no_columns, 0) * (len(_TEMPLATE.co_code) // 2 - 1)]
    )


@functools.lru_cache(maxsize=4096)
def _stand_in(filename: str, name: str, qualified_name: str, first: int, line: int) -> CodeType:
    return _TEMPLATE.replace(
        co_filename=filename,
        co_name=name,
        co_qualname=qualified_name,
        co_firstlineno=first,
        co_linetable=_line_table(line - first),
    )


def local_variables(frame: FrameView) -> dict[str, Any]:
    if frame.namespace is not None:
        return frame.namespace  # type: ignore[no-any-return]
    found, cells = {}, frame.code.co_cellvars + frame.code.co_freevars
    for name, value in zip(frame.slot_names, frame.slots, strict=True):
        if type(value) is Unread:
            value = value.value
        if name in cells and value is not MISSING:
            try:
                value = value.cell_contents
            except (AttributeError, ValueError):  # It is empty, or not yet a cell.
                continue
        if value is not MISSING:
            found[name] = value
    return found


def call_from(frame: FrameView, callee: Callable[[], Any]) -> Any:
    """Call it from a frame with this one's file, line, globals and variables."""
    code = frame.code
    place = code.co_filename, code.co_name, code.co_qualname, code.co_firstlineno
    caller = _stand_in(*place, frame.instruction.line)
    constants = tuple([callee if each == _CALLEE else each for each in caller.co_consts])
    return eval(caller.replace(co_consts=constants), frame.globals, local_variables(frame))


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def with_frame(traceback: TracebackType | None, frame: FrameView | None) -> TracebackType | None:
    """The traceback without the interpreter's frames, and having passed through `frame`."""
    entries = [
        e for e in _entries(traceback) if not e.tb_frame.f_code.co_filename.startswith(_OURS)
    ]
    traceback = None
    for entry in reversed(entries):
        entry.tb_next, traceback = traceback, entry
    if frame is None or (traceback and _is_from(traceback, frame)):
        return traceback
    real = call_from(frame, sys._getframe)
    return TracebackType(traceback, real, real.f_lasti, frame.instruction.line)


def has_passed_through(error: BaseException, code: CodeType) -> bool:
    """Whether the error has been through an interpreted frame of this code."""
    passed = (entry.tb_frame.f_code for entry in _entries(error.__traceback__))
    place = _TEMPLATE.co_code, code.co_filename, code.co_qualname
    return any((each.co_code, each.co_filename, each.co_qualname) == place for each in passed)


def _is_from(entry: TracebackType, frame: FrameView) -> bool:
    """Whether `call_from` has added the frame already, as the exception left that call."""
    code = entry.tb_frame.f_code
    return (
        code.co_code == _TEMPLATE.co_code
        and sys._getframe not in code.co_consts
        and (code.co_qualname, entry.tb_lineno) == (frame.code.co_qualname, frame.instruction.line)
    )
