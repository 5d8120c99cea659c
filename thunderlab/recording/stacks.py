"""Finds the user's own line in a stack, and samples it to say where a phase's time goes."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from thunderlab.ir import SourceLine
from thunderlab.util.paths import LIBRARY_FOLDERS
from thunderlab.util.phases import Phase, PhaseClock

SAMPLE_INTERVAL = 0.025


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line(frame: FrameType | None) -> SourceLine | None:
    """The innermost line that is in no library and no generated code."""
    while frame is not None:
        code = frame.f_code
        filename = code.co_filename
        if not filename.startswith(LIBRARY_FOLDERS):
            return SourceLine(filename, frame.f_lineno or code.co_firstlineno, code.co_qualname)
        frame = frame.f_back
    return None


class StackSampler:
    """Counts, by phase, the lines at which a thread of its own finds the thread that made it."""

    def __init__(self, clock: PhaseClock) -> None:
        self.counts: Counter[tuple[Phase, SourceLine | None]] = Counter()
        self._clock, self._watched = clock, threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="thunderlab sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._stopped.wait(SAMPLE_INTERVAL):
            if (phase := self._clock.stack[-1]) in ("data", "other", "waiting"):
                self.counts[phase, users_line(sys._current_frames().get(self._watched))] += 1
