"""The instructions behind the `match` statement."""

from __future__ import annotations

from thunderlab.capture.fallback import program_error
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import Frame, handles

_TYPE_FLAGS = {"MATCH_SEQUENCE": 1 << 5, "MATCH_MAPPING": 1 << 6}
_MATCHES_ITSELF = 1 << 22


@handles("GET_LEN")
def length_of_subject(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.capture.call(len, (frame.stack[-1],)))


@handles(*_TYPE_FLAGS)
def match_kind(frame: Frame, instruction: Instruction) -> None:
    frame.push(bool(type(frame.stack[-1]).__flags__ & _TYPE_FLAGS[instruction.name]))


@handles("MATCH_KEYS")
def match_keys(frame: Frame, instruction: Instruction) -> None:
    capture, (subject, keys), absent = frame.capture, frame.stack[-2:], object()
    values = []
    for key in keys:
        values.append(capture.call(capture.optional_attribute(subject, "get"), (key, absent)))
        if values[-1] is absent:
            frame.push(None)
            return
    frame.push(tuple(values))


@handles("MATCH_CLASS")
def match_class(frame: Frame, instruction: Instruction) -> None:
    capture, positional = frame.capture, instruction.arg
    subject, kind, keywords = frame.pop_many(3)
    if not capture.call(isinstance, (subject, kind)):
        frame.push(None)
        return
    names = capture.optional_attribute(kind, "__match_args__") if positional else ()
    values = []
    if names is MISSING:
        names, values = (), [subject] if kind.__flags__ & _MATCHES_ITSELF else []
    if positional > len(names) + len(values):
        raise program_error(TypeError(f"{kind.__name__}() got too many positional sub-patterns"))
    for name in (*names[:positional], *keywords):
        values.append(capture.optional_attribute(subject, name))
        if values[-1] is MISSING:
            frame.push(None)
            return
    frame.push(tuple(values))
