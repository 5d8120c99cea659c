"""`record_function`: a call under a profiler is compiled with its ranges, and others without."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import Kind, Operator, emit

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture


def _enter_range(name: str, note: str | None) -> tuple[Any]:
    return (torch.ops.profiler._record_function_enter_new(name, note),)


def _exit_range(record: Any) -> None:
    torch.ops.profiler._record_function_exit._RecordFunction(record)


ENTER_RANGE = Operator("enter_range", Kind.OPAQUE, _enter_range, effect=True)
EXIT_RANGE = Operator("exit_range", Kind.OPAQUE, _exit_range, effect=True)


def _is_profiling(capture: Capture) -> bool:
    is_on, guards = _torch.profiler_enabled(), capture.guards
    ask = guards.scope.constant(_torch.profiler_enabled)
    guards.equals(f"{ask}()", is_on, "whether a profiler is on")
    return is_on


@instead_of("torch.autograd.profiler", "record_function.__enter__")
def enter_range(capture: Capture, _: Any, context: Any) -> Any:
    if _is_profiling(capture):
        labels = tuple(attributes.get(capture, context, name) for name in ("name", "args"))
        guard_deeply(capture, labels, "data")
        capture.tensors.builder.origins = capture.origins()
        capture.open_ranges.append((context, *emit(ENTER_RANGE, labels, [None])))
    return context


@instead_of("torch.autograd.profiler", "record_function.__exit__")
def exit_range(capture: Capture, _: Any, context: Any, *error: Any) -> None:
    if not _is_profiling(capture):
        return
    if not capture.open_ranges or capture.open_ranges[-1][0] is not context:
        raise GraphBreak("the program ends a profiler range other than the last that it began")
    capture.tensors.builder.origins = capture.origins()
    emit(EXIT_RANGE, (capture.open_ranges.pop()[1],), None)
