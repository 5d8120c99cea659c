"""Runs of the C compiler, and those that were started before anything waits for them.

These need no thread: each is a process, which is looked at when the next is asked for.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from thunderlab.util.locks import reentrant_lock


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_cores() -> int:
    """On a core of torch's, a compiler would hold up each operator that waits for that thread."""
    return cores() - torch.get_num_threads()


class CompilerRun:
    """One C file, in a folder of its own. `stem` names its .c, .so and .log. Raises OSError."""

    def __init__(self, command: Sequence[str], key: str, source: str) -> None:
        self.stem = stem = Path(tempfile.mkdtemp(prefix="thunderlab-"), key)
        try:
            stem.with_suffix(".c").write_text(source, encoding="utf-8")
            with stem.with_suffix(".log").open("wb") as log:
                self.process = subprocess.Popen(
                    [*command, f"{stem}.c", "-o", f"{stem}.so", "-lm"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,  # so that `discard` can end the compiler's own children too
                )
        except BaseException:
            shutil.rmtree(stem.parent, ignore_errors=True)
            raise

    def is_over(self) -> bool:
        return self.process.poll() is not None

    def discard(self) -> None:
        if not self.is_over():
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        shutil.rmtree(self.stem.parent, ignore_errors=True)


class EarlyRuns:
    """By key. Each takes a spare core, or waits for one."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._runs: dict[str, CompilerRun] = {}
        self._waiting: dict[str, Sequence[str]] = {}
        self._of_the_parent: list[CompilerRun] = []  # Else `Popen.__del__` would warn of them.
        self._is_forked = False
        self._lock = reentrant_lock()

    def add(self, command: Sequence[str], key: str, source: str) -> None:
        with self._lock:
            # A forked child leaves by `os._exit`, and so could not end them.
            if not self._is_forked:
                self.sources[key], self._waiting[key] = source, command

    def start_more(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The build that needs it will say why.
            for key in list(self._waiting):
                if sum(not run.is_over() for run in self._runs.values()) >= spare_cores():
                    break
                self._runs[key] = CompilerRun(self._waiting.pop(key), key, self.sources[key])

    def take(self, key: str) -> CompilerRun | None:
        """The caller has to `discard` it."""
        with self._lock:
            self.sources.pop(key, None)
            self._waiting.pop(key, None)
            return self._runs.pop(key, None)

    def started(self) -> list[str]:
        return list(self._runs)

    def after_fork(self) -> None:
        self._of_the_parent += self._runs.values()
        self.sources, self._runs, self._waiting, self._is_forked = {}, {}, {}, True


early = EarlyRuns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=early.after_fork)
