"""Runs the viewer's jobs between cells, so that measuring never races with the user's code."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable


class Worker:
    """One job at a time, on a thread that exists only while jobs wait.

    A cell that starts calls `interrupt` and waits for the job in progress to end.
    """

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._changed = threading.Condition()
        self._jobs: deque[tuple[object, Callable[[], None]]] = deque()
        self._has_thread = False
        self._working = False
        self._cells = 0
        # The cell that makes the worker started before the worker could be told.
        self._in_first_cell = True

    def submit(self, owner: object, job: Callable[[], None]) -> None:
        """`job` must not raise."""
        with self._changed:
            self._jobs.append((owner, job))
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._work, name="thunderlab viewer", daemon=True).start()

    def withdraw(self, owner: object) -> None:
        with self._changed:
            self._jobs = deque(entry for entry in self._jobs if entry[0] is not owner)

    def cell_started(self) -> None:
        with self._changed:
            self._cells += 1
            while self._working:
                self._interrupt()
                self._changed.wait(0.05)

    def cell_ended(self) -> None:
        with self._changed:
            self._cells = max(self._cells - 1, 0)
            self._in_first_cell = False
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._working = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: not (self._cells or self._in_first_cell))
                if not self._jobs:
                    self._has_thread = False
                    return
                _, job = self._jobs.popleft()
                self._working = True
            job()
