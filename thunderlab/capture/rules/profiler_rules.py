"""`record_function`: a call under a profiler is compiled with its ranges, and others without."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak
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


class Ranges(RuleState):
    """The profiler ranges that the call has open."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.open: list[tuple[Any, Value]] = []

    def on_return(self) -> None:
        if self.open:
            raise GraphBreak("the call returns inside a profiler range")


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
    if _is_profiling(capture):
        labels = tuple(attributes.get(capture, context, name) for name in ("name", "args"))
        guard_deeply(capture, labels, "data")
        capture.origins.update()
        capture.state(Ranges).open.append((context, *emit(ENTER_RANGE, labels, [None])))
    return context


@instead_of("torch.autograd.profiler", "record_function.__exit__")
def exit_range(capture: Capture, _: Any, context: Any, *error: Any) -> None:
    if not _is_profiling(capture):
        return
    if not capture.state(Ranges).open or capture.state(Ranges).open[-1][0] is not context:
        raise GraphBreak("the program ends a profiler range other than the last that it began")
    capture.origins.update()
    emit(EXIT_RANGE, (capture.state(Ranges).open.pop()[1],), None)
