"""The instructions behind the `match` statement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunderlab.capture.fallback import program_error
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import Frame, handles

_TYPE_FLAGS = {"MATCH_SEQUENCE": 1 << 5, "MATCH_MAPPING": 1 << 6}
_MATCHES_ITSELF = 1 << 22
Call = Callable[..., Any]  # Calls its first argument with the rest, traced or natively.


@handles(*_TYPE_FLAGS)
def match_kind(frame: Frame, instruction: Instruction) -> None:
    frame.push(bool(type(frame.stack[-1]).__flags__ & _TYPE_FLAGS[instruction.name]))


def _length_of_subject(frame: Frame, instruction: Instruction, call: Call) -> None:
    frame.push(call(len, frame.stack[-1]))


def _match_keys(frame: Frame, instruction: Instruction, call: Call) -> None:
    (subject, keys), absent = frame.stack[-2:], object()
    values = []
    for key in keys:
        values.append(call(call(getattr, subject, "get"), key, absent))
        if values[-1] is absent:
            frame.push(None)
            return
    frame.push(tuple(values))


def _match_class(frame: Frame, instruction: Instruction, call: Call) -> None:
    positional, absent = instruction.arg, object()
    subject, kind, keywords = frame.pop_many(3)
    if not call(isinstance, subject, kind):
        frame.push(None)
        return
    names = call(getattr, kind, "__match_args__", absent) if positional else ()
    values = []
    if names is absent:
        names, values = (), [subject] if kind.__flags__ & _MATCHES_ITSELF else []
    if positional > len(names) + len(values):
        raise program_error(TypeError(f"{kind.__name__}() got too many positional sub-patterns"))
    for name in (*names[:positional], *keywords):
        values.append(call(getattr, subject, name, absent))
        if values[-1] is absent:
            frame.push(None)
            return
    frame.push(tuple(values))


MATCHERS = {"GET_LEN": _length_of_subject, "MATCH_KEYS": _match_keys, "MATCH_CLASS": _match_class}


@handles(*MATCHERS)
def match(frame: Frame, instruction: Instruction) -> None:
    MATCHERS[instruction.name](frame, instruction, lambda f, *args: frame.capture.call(f, args))
