"""Splits a thread's wall time into phases: data loading, compiling, forward and so on."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Literal, TypeAlias, get_args

from thunderlab import _torch
from thunderlab.util import garbage, progress

Phase: TypeAlias = Literal[
    "data", "compile", "forward", "backward", "optimizer", "fused", "waiting", "other"
]
PHASES: tuple[Phase, ...] = get_args(Phase)


class PhaseClock:
    """A stack of phases. Each moment is charged to the innermost one, so the phases add up."""

    def __init__(self) -> None:
        self.stack: list[Phase] = ["other"]
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.is_paused = False
        self._since = perf_counter()

    def _charge(self) -> None:
        now = perf_counter()
        self.seconds[self.stack[-1]] += now - self._since
        self._since = now

    def enter(self, phase: Phase) -> int:
        """Returns the depth to give `leave`, which also ends phases that an error left open."""
        self._charge()
        self.stack.append(phase)
        return len(self.stack) - 1

    def leave(self, depth: int) -> None:
        self._charge()
        del self.stack[depth:]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around time that is no part of the run."""
        self._charge()
        self.is_paused = True
        try:
            yield
        finally:
            self._since, self.is_paused = perf_counter(), False

    def reassign(self, seconds: Mapping[Phase, float]) -> None:
        """Take over the phases that an inner clock has measured meanwhile."""
        self._charge()
        present = self.stack[-1]
        self.seconds[present] = max(self.seconds[present] - sum(seconds.values()), 0.0)
        for phase, time in seconds.items():
            self.seconds[phase] += time

    def lap(self) -> dict[Phase, float]:
        """The seconds since the last lap."""
        self._charge()
        seconds, self.seconds = self.seconds, dict.fromkeys(PHASES, 0.0)
        return seconds


class _Thread(threading.local):
    clock: PhaseClock | None = None
    compile_seconds = 0.0  # in all, so that a call's time can leave them out
    stopped_at: float | None = None  # the running time at which it began to compile


thread = _Thread()
# The clock of a thread that is blocked in `backward()`, while a GPU's autograd thread works for it.
lent: PhaseClock | None = None


@contextmanager
def in_phase(phase: Phase) -> Iterator[None]:
    clock = thread.clock or (lent if _torch.current_graph_task_id() != -1 else None)
    if clock is None:
        yield
        return
    depth = clock.enter(phase)
    try:
        yield
    finally:
        clock.leave(depth)


@contextmanager
def _set_compiling(is_compiling: bool) -> Iterator[None]:
    def switch(to: bool) -> None:
        now, was = running_time(), thread.stopped_at is not None
        thread.stopped_at, thread.compile_seconds = (now if to else None), perf_counter() - now
        if to != was:
            (garbage.collect_seldom if to else garbage.collect_as_usual)()
            (progress.begin if to else progress.end)()

    before = thread.stopped_at is not None
    switch(is_compiling)
    try:
        yield
    finally:
        switch(before)


@contextmanager
def compiling() -> Iterator[None]:
    """Around work that is done once for a compilation: capture, passes, builds and autotuning."""
    with _set_compiling(True), in_phase("compile"):
        yield


@contextmanager
def running() -> Iterator[None]:
    """Inside `compiling`, around a new program's first run, which belongs to the phase outside."""
    stack = thread.clock.stack if thread.clock else ["other"]
    outer = next(phase for phase in reversed(stack) if phase != "compile")
    with _set_compiling(False), in_phase(outer):  # type: ignore[arg-type]
        yield


def running_time() -> float:
    """A clock for timing calls, which stands still while this thread compiles."""
    stopped_at = thread.stopped_at
    return perf_counter() - thread.compile_seconds if stopped_at is None else stopped_at
