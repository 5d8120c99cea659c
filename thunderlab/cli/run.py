"""`thunderlab run`: records a script, and writes its report however the script ends."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from thunderlab.cli.outputs import Outputs
from thunderlab.cli.script import Script, hide_our_frames
from thunderlab.cli.signals import ExitGuard, deferring_interrupts
from thunderlab.ir.faults import log_fault
from thunderlab.recording.modules import ModuleCalls, ModuleCompiler
from thunderlab.report.document import wording
from thunderlab.report.run.subject import RunSubject
from thunderlab.report.views import MAX_SAVED_CALLS, SavedReport
from thunderlab.runtime.compiled import Options
from thunderlab.runtime.interception import compiling_modules

# Models are kept alive to be measured once the script has ended, but only small ones: a script
# may drop a large one to make room for the next.
MAX_KEPT_BYTES = 512 * 2**20

_READ_ON_IMPORT = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_NOTHING = (
    "the script called no module and no optimizer. Its other threads, and the processes that it "
    "starts, are not recorded: start ranks with `torchrun -m thunderlab run`"
)
_GONE = "the script had dropped the model by its end. With --steps N it is measured while it lives"


class ScriptRun:
    """The report is written as soon as the recording ends, and again once it has been measured."""

    def __init__(
        self, script: Script, outputs: Outputs, options: Options, catch_nan: bool, steps: int | None
    ) -> None:
        self._script, self._outputs = script, outputs
        self._options, self._catch_nan, self._steps = options, catch_nan, steps
        self._process = os.getpid()
        self._encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        self._settings = {name: os.environ.get(name) for name in _READ_ON_IMPORT}
        self._lock = threading.RLock()
        self._is_ending = False
        self._is_due = False  # to be told of, and perhaps measured
        self._notes: list[str] = []

    def execute(self) -> None:
        """Raises what the script does."""
        compiler = ModuleCompiler(self._script.name, self._options)
        calls = ModuleCalls(compiler)
        self._subject = subject = RunSubject(compiler, self._catch_nan)
        subject.kept_alive = calls.keep_modules(MAX_KEPT_BYTES)
        if self._steps is not None and subject.recorder is not None:
            subject.recorder.limit(self._steps, self._end_at_the_limit)
        with ExitGuard(self._end_suddenly, self._is_busy):
            try:
                with calls.intercepting():
                    self._script.run()
            except BaseException as error:
                self._end(error, may_measure=True)
                hide_our_frames(error)
                raise
            self._end(None, may_measure=True)

    def _is_busy(self) -> bool:
        """Whether the main thread may hold a lock that writing the report needs."""
        recorder = self._subject.recorder
        return self._is_ending or (recorder is not None and recorder.is_compiling_backward)

    def _end_at_the_limit(self) -> None:
        with compiling_modules(None):
            self._end(None, may_measure=True, is_early=True)
        self._say(
            f"thunderlab: {wording.counted(self._steps or 0, 'step')} recorded; the script goes on"
        )

    def _end_suddenly(self, error: BaseException) -> None:
        self._end(error, may_measure=False)

    def _end(self, error: BaseException | None, may_measure: bool, is_early: bool = False) -> None:
        if os.getpid() != self._process:
            return  # A forked child has run to the script's end.
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        with self._sparing_the_script():
            try:
                with deferring_interrupts():
                    self._finish_and_write(error)
                if self._is_due and may_measure and error is None:
                    self._measure(is_early)
            except KeyboardInterrupt:
                if is_early:  # Otherwise the script has ended, and keeps its exit code.
                    raise
            if self._is_due:
                self._is_due = False
                self._tell()

    @contextlib.contextmanager
    def _sparing_the_script(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._is_due = False
            self._say(f"thunderlab: a fault while making the report:\n{traceback.format_exc()}")

    def _finish_and_write(self, error: BaseException | None) -> None:
        with self._lock:
            if self._subject.recorder is None:
                return
            try:
                self._is_ending = threading.current_thread() is threading.main_thread()
                self._subject.finish(error, dict(vars(self._script.module)))
                if self._subject.has_work or self._outputs.asked:
                    self._write()
                self._is_due = True
            finally:
                self._is_ending = False

    def _write(self) -> None:
        main, *others = (each.current() for each in self._subject.main.calls[:MAX_SAVED_CALLS])
        self._saved = SavedReport({**main, "others": others})
        self._notes = self._outputs.write(self._saved)

    def _measure(self, is_early: bool) -> None:
        view = self._subject.main
        if view.call is None:
            return
        if view.current()["measuring"]["state"] != "due":
            if not is_early and view.current()["replay_bytes"] is None:
                self._notes.insert(0, _GONE)
            return
        with contextlib.suppress(Exception):  # The script's last words should not wait for us.
            sys.stdout.flush()
        try:
            view.measure()
        except Exception as error:
            if not isinstance(error, ValueError):
                log_fault("measuring a script's main call failed", error)
            self._notes.insert(0, f"the main call could not be measured: {error}")
        else:
            self._write()

    def _tell(self) -> None:
        if not self._subject.has_work:
            has_ended_well = self._subject.recording.error is None
            self._notes[:0] = [_NOTHING] if has_ended_well else []
        elif not self._outputs.rank:  # One rank's summary is enough for a shared terminal.
            self._say(str(self._saved))
        for name, value in self._settings.items():
            if os.environ.get(name) != value:
                self._notes.insert(
                    0, f"torch was loaded before {name} changed: set it in the shell"
                )
        for note in self._notes:
            self._say(f"thunderlab: {note}")

    def _say(self, text: str) -> None:
        """Straight to the descriptor: the script may have closed or replaced `sys.stderr`."""
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
            stream.write(f"{text}\n".encode(self._encoding, "backslashreplace"))
