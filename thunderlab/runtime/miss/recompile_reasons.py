"""Says in the user's words why a call has to be compiled again."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from thunderlab import capture
from thunderlab.capture.guards.prologue import Change, Miss
from thunderlab.capture.guards.torch_modes import current_modes
from thunderlab.ir import CheckFailed, Kind, SourceLine, Trace
from thunderlab.ir.origins import CALLER
from thunderlab.runtime.cache_entry import Event
from thunderlab.util.paths import LIBRARY_FOLDERS

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_ATTRIBUTE_HOOKS = ("__getattribute__", "__getattr__")  # Their lines are the same for every read.
_ONCE = "That is expected. Each is compiled once, and both are kept."


def _modes(old: tuple[Any, ...], new: tuple[Any, ...]) -> tuple[str, str, str]:
    """The subject, and its old and new state, of the first mode that differs."""

    def on(flag: object) -> str:
        return "on" if flag else "off"

    def autocast(state: Any) -> str:
        return " and ".join(f"{dtype} on {device}" for device, dtype in state) or "off"

    subjects: list[tuple[str, int, Callable[[Any], str]]] = [
        ("inference mode", 1, on),
        ("gradient mode", 0, on),
        ("the default dtype", 2, str),
        ("autocast", 3, autocast),
        ("torch's other modes", 4, lambda modes: ", ".join(map(str, modes)) or "none"),
    ]
    name, at, text = next(each for each in subjects if old[each[1]] != new[each[1]])
    return name, text(old[at]), text(new[at])


def _is_training(callee: Any) -> bool | None:
    module = getattr(callee, "__self__", callee)
    return module.training if isinstance(module, torch.nn.Module) else None


def _switch(to_training: bool) -> str:
    ends = ("evaluation", "training") if to_training else ("training", "evaluation")
    return f"it went from {ends[0]} to {ends[1]}"


def _redefined(change: Change, found: Any) -> str | None:
    """The name of a class or function that has taken the place of one with the same name."""
    if isinstance(found, types.CodeType):
        return found.co_qualname
    if isinstance(found, types.FunctionType):
        return found.__qualname__ if change.old.startswith("a function") else None
    if isinstance(found, type):
        return found.__name__ if change.old == found.__name__ else None
    return type(found).__name__ if change.old == f"a {type(found).__name__}" else None


def guard_event(change: Change, miss: Exception, modes: tuple[Any, ...], callee: Any) -> Event:
    """`modes` are those of the compilation whose guard missed."""
    subject, old, new = change.subject, _ADDRESS.sub("", change.old), _ADDRESS.sub("", change.new)
    found = miss.args[0] if isinstance(miss, Miss) else None
    message = advice = ""
    if modes != (now := current_modes()):
        subject, old, new = _modes(modes, now)
        if modes[0] != now[0]:
            advice = _ONCE
            if _is_training(callee) in (None, now[0]):
                message = f"{_switch(now[0])}: {subject} is now {new}"
    elif subject.endswith(".training") and type(found) is bool:
        message, advice = f"{_switch(found)}: {subject} is now {new}", _ONCE
    elif not change.is_tensor and (name := _redefined(change, found)):
        message, advice = f"{name} was defined again", "That is expected after an edit."
    elif old == new:
        message = f"{subject} is now another object"
        advice = "Pass the same object each time, or make it outside the loop."
    elif change.is_tensor:
        advice = "A size that has changed becomes a symbol, so this is usually paid once."
    message = message or f"{subject} changed from {old} to {new}"
    facts = change.line, subject, old, new, advice
    return Event("recompile", message, *facts, affects_modules=change.is_tensor)


def failure_event(error: Exception) -> Event:
    """For a compiled program that raised, which a check of a value does when that has changed."""
    if not isinstance(error, CheckFailed):
        return Event("recompile", f"the compiled program raised {type(error).__name__}")
    old, new = (capture.describe(each) for each in (error.expected, error.found))
    message = f"{error.label} changed from {old} to {new}"
    return Event("recompile", message, None, error.label, old, new)


def _calling_line() -> SourceLine | None:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame and SourceLine(frame.f_code.co_filename, frame.f_lineno, CALLER)


def located(event: Event, trace: Trace) -> Event:
    """With the line that read what has changed, or else the user's line that made the call.

    `trace` is the new capture. Arguments and torch's modes are read before any line runs.
    """
    line = event.line
    if line and line.function not in _ATTRIBUTE_HOOKS and not line.text.startswith(("def ", "@")):
        return event
    checks = (node for node in trace.nodes if node.op.kind is Kind.CHECK and node.origins)
    lines = (node.origins[0].line for node in checks if event.guard in node.args)
    return replace(event, line=next(lines, None) or _calling_line() or event.line)
