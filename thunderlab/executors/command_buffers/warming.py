"""A final trace that keeps being run gets command buffers. One that does not pays nothing."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from thunderlab.executors.base import Executor
from thunderlab.executors.command_buffers.planning import with_command_buffers
from thunderlab.ir import Trace
from thunderlab.ir.faults import log_fault
from thunderlab.util import phases
from thunderlab.util.interrupts import pass_on_interrupt
from thunderlab.util.trampoline import Trampoline

Run = Callable[..., Any]

WARM_AT = 10  # By this run, each kernel has had the last of its comparisons with torch.


def can_warm(executors: Sequence[Executor]) -> bool:
    """The buffers' driver needs the C compiler."""
    return any(executor.name == "c" for executor in executors)


def warming(
    trace: Trace,
    load: Callable[[Trace], Run],
    executors: Sequence[Executor],
    *,
    consume: bool = False,
) -> Run:
    """What `load` makes of the trace. With `consume`, that takes a list of inputs to empty."""
    plain, runs = load(trace), itertools.count(1)
    if not can_warm(executors):
        return plain

    def counting(*inputs: Any) -> Any:
        if next(runs) != WARM_AT or (entry := reference()) is None:
            return plain(*inputs)
        entry.to(plain)
        try:
            with phases.compiling():
                buffered, buffers = with_command_buffers(trace, consume=consume)
                warm = load(buffered) if buffers else plain
        except Exception as error:
            pass_on_interrupt(error)
            log_fault(f"making command buffers for `{trace.name}` failed", error)
            return plain(*inputs)
        entry.to(warm)
        results = warm(*inputs)
        if any(buffer.agrees is False for buffer in buffers):
            entry.to(plain)
        return results

    run = Trampoline(counting)
    reference = weakref.ref(run)
    return run
