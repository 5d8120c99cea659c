"""The kernel's half of the protocol in `extension/kernel/connection.ts`."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from thunderlab.executors.registry import EXECUTORS
from thunderlab.jupyter.comm import snapshot
from thunderlab.jupyter.comm.channel import ExtensionChannel
from thunderlab.jupyter.comm.entries import Entry, Output
from thunderlab.jupyter.comm.worker import Worker
from thunderlab.report.run.comparison import compare_reports
from thunderlab.report.run.subject import RunSubject
from thunderlab.report.subjects import explorer_for
from thunderlab.runtime.compiled import live_functions
from thunderlab.transforms.registry import TRANSFORMS

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

    from thunderlab.report.views import ReportView

_PROGRESS_INTERVAL = 0.25
MAX_REPLACED_OUTPUTS = 20
# These change no report, so they neither cancel a measurement nor touch the saved output.
_QUESTIONS = ("report", "script", "compare", "catch_nan")


class Cancelled(BaseException):
    """Not an Exception, so that no handler for a failed kernel mistakes it for one."""


class Listener(Protocol):
    def receive(self, update: dict[str, Any], buffers: list[bytes]) -> None: ...


class Hub:
    def __init__(self, shell: InteractiveShell) -> None:
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._outputs: weakref.WeakKeyDictionary[ReportView, Output] = weakref.WeakKeyDictionary()
        self._replaced: deque[Output] = deque(maxlen=MAX_REPLACED_OUTPUTS)
        self._outputs_lock = threading.Lock()
        self._cell: str | None = None
        self._shell = shell
        self._execution_count: int | None = None
        self._next_execution_count: int | None = None
        self._busy_with: Output | None = None
        self._is_tuning = False
        self._cancel = threading.Event()
        self._worker = Worker(interrupt=self._cancel.set)
        self._listed: list[dict[str, Any]] = []
        self._registered = EXECUTORS.version, TRANSFORMS.version
        self._extension = ExtensionChannel(self.handle)
        shell.events.register("pre_run_cell", self._cell_started)
        shell.events.register("post_run_cell", self._cell_ended)

    def _output_of(self, view: ReportView) -> Output:
        with self._outputs_lock:
            if view not in self._outputs:
                output = self._outputs[view] = Output(self._cell, self._execution_count)
                output.entries.append(Entry(view, output))
            return self._outputs[view]

    def output_to_display(self, view: ReportView) -> Output:
        """An earlier output of the same view keeps what it shows, if that has changed since."""
        output = self._output_of(view)
        if output.is_displayed and output.entries[0].report is not view.current():
            with self._outputs_lock:
                output.is_replaced = True
                self._replaced.append(self._outputs.pop(view))
            output = self._output_of(view)
        if not output.is_displayed:
            output.cell, output.execution_count = self._cell, self._execution_count
            output.show([view, *(each for each in view.calls if each is not view)])
        return output

    def publish(self, entry: Entry) -> None:
        """Bring the entry's report up to date, and send it."""
        entry.update()
        self._send_report(entry)

    def _find(self, key: object) -> Entry | None:
        entries = (entry for output in self._all_outputs() for entry in output.entries)
        return next((entry for entry in entries if entry.id == key), None)

    def handle(self, request: dict[str, Any]) -> None:
        """Answer a front end. It may be called on any thread, also while a cell runs."""
        action, entry = request.get("action"), self._find(request.get("id"))
        if action == "runs" or entry is None:
            self._send({"type": "runs", "runs": self._summaries()})
            return
        output = entry.output
        if action == "report" and entry.report is not None:
            self._send_report(entry)
            return
        if action == "cancel":
            self._worker.withdraw(output)
            output.pending.clear()
            self._send_status(entry)
        elif action == "switch":
            output.pending.append({key: request.get(key) for key in ("kind", "name", "on")})
            self._send_status(entry, {"label": "Waiting for the kernel", "fraction": None})
        # Opening another call measures it unasked, which must not end a long search.
        waits = action in _QUESTIONS or (action == "measure" and self._is_tuning)
        if self._busy_with is output and not waits:
            self._cancel.set()  # what it is measuring is no longer what the user wants
        if action != "cancel":
            self._worker.submit(output, lambda: self._perform_and_save(entry, request))

    def _perform_and_save(self, entry: Entry, command: dict[str, Any]) -> None:
        self.perform(entry, command)
        output = entry.output
        if output.is_displayed and command.get("action") not in _QUESTIONS and not output.pending:
            data = snapshot.mime_bundle(output.entries)
            self._send({"type": "output", "id": entry.main.id, "data": data})
            self._send_list_if_changed()

    def perform(self, entry: Entry, command: dict[str, Any]) -> None:
        """Carry out a command on this thread. Its failure is shown to the user, not raised."""
        self._cancel.clear()
        self._busy_with, entry.error = entry.output, ""
        self._is_tuning = command.get("action") == "tune"
        try:
            self._act(entry, command, self._progress_of(entry))
        except Cancelled:
            pass
        except ValueError as refusal:
            entry.error = str(refusal)
        except Exception as error:
            entry.error = f"{type(error).__name__}: {error}"
        finally:
            self._busy_with = None
            self._send_status(entry)

    def _act(self, entry: Entry, command: dict[str, Any], progress: Callable[..., None]) -> None:
        match command:
            case {"action": "report"}:
                pass
            case {"action": "measure"}:
                progress("Measuring", None)
                if entry.report is None or entry.is_outdated:
                    self.publish(entry)
                self._measure(entry, progress)
            case {"action": "catch_up"}:
                is_outdated = entry.is_outdated
                self.publish(entry)
                if is_outdated and entry.wants_measuring:
                    self._measure(entry, progress)
            case {"action": "weigh", "kind": str(kind), "name": str(name)}:
                progress("Compiling", None)
                entry.explorer().weigh(name, progress, kind=kind)
            case {"action": "try_switch", "kind": str(kind), "name": str(name), "on": bool(on)}:
                progress("Compiling", None)
                entry.explorer().try_switch(kind, name, on, progress)
            case {"action": "tune", "budget": int(budget) | float(budget)}:
                tune = functools.partial(entry.explorer().tune, budget, progress=progress)
                self._recompile(entry, tune, progress)
            case {"action": "set_up", "executors": list(names), "transforms": list(chosen)}:
                self._recompile(entry, lambda: entry.explorer().set_up(names, chosen), progress)
            case {"action": "diagnose"}:
                entry.explorer().diagnose(progress)
            case {"action": "free_replay"}:
                entry.explorer().free_replay()
            case {"action": "switch", "kind": str(kind), "name": str(name), "on": bool(on)}:
                self._recompile(entry, lambda: self._switch(entry, kind, name, on), progress)
            case {"action": "set_executors", "names": list(names)}:
                self._recompile(entry, lambda: entry.explorer().set_executors(names), progress)
            case {"action": "unfuse", "node": int(node)}:
                self._recompile(entry, lambda: entry.explorer().unfuse(node), progress)
            case {"action": "fuse_again"}:
                self._recompile(entry, entry.explorer().fuse_again, progress)
            case {"action": "script", "node": int(node), "token": str(token)}:
                text = entry.explorer().script(node)
                self._send({"type": "script", "id": entry.id, "token": token, "text": text})
            case {"action": "compare", "other": str(other), "token": str(token)}:
                answer = {"type": "comparison", "id": entry.id, "token": token}
                self._send(answer | {"comparison": self._compare(self._find(other), entry)})
            case {"action": "catch_nan"}:
                if isinstance(subject := entry.explorer().subject, RunSubject):
                    subject.compiler.catches_next_nan = True
            case _:
                raise ValueError(f"Unknown command {command.get('action')!r}: reload the page.")
        self.publish(entry)
        if entry is not entry.main and entry.main.is_live:
            self.publish(entry.main)  # The run's estimates draw on every call's measurements.

    @staticmethod
    def _switch(entry: Entry, kind: str, name: str, on: bool) -> None:
        try:
            entry.explorer().switch(kind, name, on)
        finally:
            del entry.output.pending[:1]

    @staticmethod
    def _compare(before: Entry | None, after: Entry) -> object:
        if before is None:
            raise ValueError("The kernel no longer holds that run.")
        for entry in (before, after):
            entry.update()
        assert before.saved_report is not None and after.saved_report is not None
        return compare_reports(before.saved_report, after.saved_report)

    def _recompile(
        self, entry: Entry, change: Callable[[], object], progress: Callable[..., None]
    ) -> None:
        self._send_status(entry, {"label": "Compiling", "fraction": None})
        change()
        if not entry.output.pending:
            self.publish(entry)  # the new trace shows while it is being measured
            if entry.wants_measuring:
                self._measure(entry, progress)

    def _measure(self, entry: Entry, progress: Callable[..., None]) -> None:
        """Whoever writes a kernel wants to know at once whether it wins."""
        explorer = entry.explorer()
        explorer.measure(progress)
        for each in explorer.current().get("extensions", ()):
            is_running = each["enabled"] and each["kind"] == "executor" and each.get("matches")
            if is_running and not each["effect"] and not any(c["fault"] for c in each["checks"]):
                self.publish(entry)
                explorer.weigh(each["name"], progress, kind="executor")

    def _progress_of(self, entry: Entry) -> Callable[[str, float | None], None]:
        last_sent = -_PROGRESS_INTERVAL

        def progress(label: str, fraction: float | None) -> None:
            nonlocal last_sent
            if self._cancel.is_set():
                raise Cancelled
            if time.monotonic() - last_sent >= _PROGRESS_INTERVAL:
                last_sent = time.monotonic()
                self._send_status(entry, {"label": label, "fraction": fraction})

        return progress

    def _cell_started(self, info: ExecutionInfo) -> None:
        self._cell = info.cell_id or self._cell
        self._execution_count = self._next_execution_count
        self._worker.cell_started()

    def _cell_ended(self, result: Any) -> None:
        # Read now: IPython counts a cell before it runs, or after, depending on its version.
        self._next_execution_count = self._shell.execution_count
        self._worker.cell_ended()
        for function in live_functions():
            self._output_of(explorer_for(function))
        registered, self._registered = self._registered, (EXECUTORS.version, TRANSFORMS.version)
        for output in self._all_outputs()[::-1]:
            for entry in output.entries:
                has_new_names = entry is entry.main and registered != self._registered
                if (has_new_names or entry.was_tuned_since) and entry.is_live and entry.report:
                    job = functools.partial(self._perform_and_save, entry, {"action": "catch_up"})
                    self._worker.submit(output, job)
        self._send_list_if_changed()

    def _send_list_if_changed(self) -> None:
        listed, self._listed = self._listed, self._summaries()
        if listed != self._listed:
            self._send({"type": "runs", "runs": self._listed})

    def _all_outputs(self) -> list[Output]:
        with self._outputs_lock:
            return [*self._replaced, *self._outputs.values()]

    def _summaries(self) -> list[dict[str, Any]]:
        entries = (entry for output in self._all_outputs() for entry in output.entries)
        return [entry.summary() for entry in entries if entry is entry.main or entry.report]

    def _send_report(self, entry: Entry) -> None:
        update = {"type": "report", "id": entry.id, "summary": entry.summary()}
        self._send(update, entry.packed_report)

    def _send_status(self, entry: Entry, progress: dict[str, Any] | None = None) -> None:
        status = {"progress": progress, "error": entry.error, "pending": list(entry.output.pending)}
        self._send({"type": "status", "id": entry.id, **status})

    def _send(self, update: dict[str, Any], *buffers: bytes) -> None:
        self._extension.send(update, list(buffers))
        for listener in list(self.listeners):
            listener.receive(update, list(buffers))
