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


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost one that is in no library and no generated code."""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType | None) -> SourceLine | None:
    if frame is None:
        return None
    code = frame.f_code
    return SourceLine(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_qualname)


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
            phase = self._clock.stack[-1]
            if phase in ("data", "other", "waiting") and not self._clock.is_paused:
                line = line_of(users_frame(sys._current_frames().get(self._watched)))
                self.counts[phase, line] += 1
