"""`record_function`: a call under a profiler is compiled with its ranges, and others without."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import Outlives
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import Kind, Operator, Value, emit


def _enter_range(name: str, note: str | None) -> tuple[Any]:
    return (torch.ops.profiler._record_function_enter_new(name, note),)


def _exit_range(record: Any) -> None:
    torch.ops.profiler._record_function_exit._RecordFunction(record)


ENTER_RANGE = Operator("enter_range", Kind.OPAQUE, _enter_range, effect=True)
EXIT_RANGE = Operator("exit_range", Kind.OPAQUE, _exit_range, effect=True)


# Ending it again does nothing. It lets native code leave a range that traced code has entered.
(_ENDED,) = _enter_range("", None)
_exit_range(_ENDED)


def _mark_entered(context: Any) -> None:
    if vars(context).get("record") is None:
        vars(context)["record"] = _ENDED


class Ranges(RuleState):
    """The profiler ranges that the call has open, each with its value if a profiler is on."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.open: list[tuple[Any, Value | None]] = []

    def on_return(self) -> None:
        for context, record in self.open:
            if record is not None:
                raise Outlives("the call returns inside a profiler range", record)
            self.capture.side_effects.defer(_mark_entered, context)


def _is_profiling(capture: Capture) -> bool:
    """An optimizer's own range is left out, so that profiling a step does not compile it again."""
    frames = capture.stack.frames
    if frames and frames[-1].globals.get("__name__") == "torch.optim.optimizer":
        return False
    is_on, guards = _torch.profiler_enabled(), capture.guards
    ask = guards.scope.constant(_torch.profiler_enabled)
    guards.equals(f"{ask}()", is_on, "whether a profiler is on")
    return is_on


@instead_of("torch.autograd.profiler", "record_function.__enter__")
def enter_range(capture: Capture, _: Any, context: Any) -> Any:
    record = None
    if _is_profiling(capture):
        labels = tuple(attributes.get(capture, context, name) for name in ("name", "args"))
        guard_deeply(capture, labels, "data")
        capture.origins.update()
        (record,) = emit(ENTER_RANGE, labels, [None])
        capture.breaks.note_made(record)
    capture.state(Ranges).open.append((context, record))
    capture.sources.add_namespace(_ENDED, "ended range")
    _mark_entered(context)
    return context


@instead_of("torch.autograd.profiler", "record_function.__exit__")
def exit_range(capture: Capture, _: Any, context: Any, *error: Any) -> None:
    ranges = capture.state(Ranges).open
    at = next((at for at in reversed(range(len(ranges))) if ranges[at][0] is context), None)
    if at is None:
        if _is_profiling(capture):
            raise side_exit("it ends a profiler range that began before")
    elif (record := ranges.pop(at)[1]) is not None:
        capture.origins.update()
        emit(EXIT_RANGE, (record,), None)
