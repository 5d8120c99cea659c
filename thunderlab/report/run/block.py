"""`with thunderlab.record() as view:`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from types import TracebackType

from thunderlab.recording.modules import ModuleCalls, ModuleCompiler
from thunderlab.report.explorer import Explorer
from thunderlab.report.run.subject import RunSubject
from thunderlab.runtime.compiled import Options


class RecordedBlock:
    """Each `with` is a new run, with compilations of its own."""

    def __init__(self, options: Options, catch_nan: bool) -> None:
        self._options, self._catch_nan = options, catch_nan
        self._open: list[tuple[RunSubject, ExitStack]] = []

    def __enter__(self) -> Explorer:
        compiler, interception = ModuleCompiler("block", self._options), ExitStack()
        subject = RunSubject(compiler, self._catch_nan)
        calls = ModuleCalls(compiler)
        subject.kept_alive = calls.keep_modules()
        interception.enter_context(calls.intercepting())
        self._open.append((subject, interception))
        return subject.main

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        subject, interception = self._open.pop()
        interception.close()
        subject.finish(error, sys._getframe(1).f_locals)
