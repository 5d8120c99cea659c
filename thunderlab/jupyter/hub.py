"""The kernel's half of the protocol in `extension/kernel/connection.ts`.

Updates go to every front end over one comm that the kernel opens. Commands come in over comms
that front ends open and the kernel never sends on: ipykernel hands a comm's messages to the shell
that last sent on it, where a command (Cancel above all) would wait for the running cell.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import comm

from thunderlab.executors.registry import EXECUTORS
from thunderlab.jupyter.runs import Run
from thunderlab.jupyter.worker import Worker
from thunderlab.runtime.compiled import live_functions
from thunderlab.transforms.registry import TRANSFORMS

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

    from thunderlab.report.explorer import SavedReport
    from thunderlab.runtime.compiled import CompiledFunction

_UPDATES = "thunderlab.updates"
_COMMANDS = "thunderlab.commands"
_PROGRESS_INTERVAL = 0.25


class Cancelled(BaseException):
    """Not an Exception, so that no handler for a failed kernel mistakes it for one."""


class Listener(Protocol):
    def receive(self, update: dict[str, Any], buffers: list[bytes]) -> None: ...


class Hub:
    def __init__(self, shell: InteractiveShell) -> None:
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._runs: weakref.WeakKeyDictionary[object, Run] = weakref.WeakKeyDictionary()
        self._runs_lock = threading.Lock()
        self._cell: str | None = None
        self._busy_with: Run | None = None
        self._cancel = threading.Event()
        self._worker = Worker(interrupt=self._cancel.set)
        self._listed: list[dict[str, Any]] = []
        self._registered = EXECUTORS.version, TRANSFORMS.version
        comm.get_comm_manager().register_target(_COMMANDS, self._accept)
        self._updates = comm.create_comm(target_name=_UPDATES)
        shell.events.register("pre_run_cell", self._cell_started)
        shell.events.register("post_run_cell", self._cell_ended)

    def run_of(self, source: CompiledFunction | SavedReport) -> Run:
        with self._runs_lock:
            if source not in self._runs:
                self._runs[source] = Run(source, self._cell)
            return self._runs[source]

    def publish(self, run: Run) -> None:
        """Bring the run's report up to date, and send it."""
        run.update()
        self._send_report(run)

    def handle(self, request: dict[str, Any]) -> None:
        """Answer a front end. It may be called on any thread, also while a cell runs."""
        action = request.get("action")
        run = next((run for run in self._all_runs() if run.id == request.get("id")), None)
        if action == "runs" or run is None:
            self._send({"type": "runs", "runs": self._summaries()})
        elif action == "report" and run.report is not None:
            self._send_report(run)
        else:
            if action == "cancel":
                self._worker.withdraw(run)
                self._send_status(run)
            if self._busy_with is run and action not in ("report", "script"):
                self._cancel.set()  # what it is measuring is no longer what the user wants
            if action != "cancel":
                self._worker.submit(run, lambda: self.perform(run, request))

    def perform(self, run: Run, command: dict[str, Any]) -> None:
        """Carry out a command on this thread. Its failure is shown to the user, not raised."""
        self._cancel.clear()
        self._busy_with, run.error = run, ""
        try:
            self._act(run, command, self._progress_of(run))
        except Cancelled:
            pass
        except ValueError as refusal:
            run.error = str(refusal)
        except Exception as error:
            run.error = f"{type(error).__name__}: {error}"
        finally:
            self._busy_with = None
            self._send_status(run)

    def _act(self, run: Run, command: dict[str, Any], progress: Callable[..., None]) -> None:
        match command:
            case {"action": "report"}:
                pass
            case {"action": "measure"}:
                progress("Measuring", None)
                if run.report is None or run.summary()["outdated"]:
                    self.publish(run)
                self._measure(run, progress)
            case {"action": "catch_up"}:
                is_outdated = run.summary()["outdated"]
                self.publish(run)
                if is_outdated and run.wants_measuring:
                    self._measure(run, progress)
            case {"action": "weigh", "kind": str(kind), "name": str(name)}:
                progress("Compiling", None)
                run.explorer().weigh(name, progress, kind=kind)
            case {"action": "set_transforms", "names": list(names)}:
                self._recompile(run, lambda: run.explorer().set_transforms(names), progress)
            case {"action": "diagnose"}:
                run.explorer().diagnose(progress)
            case {"action": "free_replay"}:
                run.explorer().free_replay()
            case {"action": "set_executors", "names": list(names)}:
                self._recompile(run, lambda: run.explorer().set_executors(names), progress)
            case {"action": "unfuse", "node": int(node)}:
                self._recompile(run, lambda: run.explorer().unfuse(node), progress)
            case {"action": "script", "node": int(node), "token": str(token)}:
                text = run.explorer().script(node)
                self._send({"type": "script", "id": run.id, "token": token, "text": text})
            case {"action": "fuse_again"}:
                self._recompile(run, run.explorer().fuse_again, progress)
            case _:
                raise ValueError(f"Unknown command {command.get('action')!r}: reload the page.")
        self.publish(run)

    def _recompile(
        self, run: Run, change: Callable[[], object], progress: Callable[..., None]
    ) -> None:
        self._send_status(run, {"label": "Compiling", "fraction": None})
        change()
        self.publish(run)  # the new trace shows while it is being measured
        if run.wants_measuring:
            self._measure(run, progress)

    def _measure(self, run: Run, progress: Callable[..., None]) -> None:
        """Whoever writes a kernel wants to know at once whether it wins."""
        explorer = run.explorer()
        explorer.measure(progress)
        for each in explorer.current().get("extensions", ()):
            is_running = each["enabled"] and each["kind"] == "executor" and each.get("matches")
            if is_running and not each["effect"] and not any(c["fault"] for c in each["checks"]):
                self.publish(run)
                explorer.weigh(each["name"], progress, kind="executor")

    def _progress_of(self, run: Run) -> Callable[[str, float | None], None]:
        last_sent = -_PROGRESS_INTERVAL

        def progress(label: str, fraction: float | None) -> None:
            nonlocal last_sent
            if self._cancel.is_set():
                raise Cancelled
            if time.monotonic() - last_sent >= _PROGRESS_INTERVAL:
                last_sent = time.monotonic()
                self._send_status(run, {"label": label, "fraction": fraction})

        return progress

    def _accept(self, commands: Any, opening: dict[str, Any]) -> None:
        commands.on_msg(lambda message: self.handle(message["content"]["data"]))

    def _cell_started(self, info: ExecutionInfo) -> None:
        self._cell = info.cell_id or self._cell
        self._worker.cell_started()

    def _cell_ended(self, result: object) -> None:
        self._worker.cell_ended()
        for function in live_functions():
            self.run_of(function)
        registered, self._registered = self._registered, (EXECUTORS.version, TRANSFORMS.version)
        newest_first = self._all_runs()[::-1]
        for run in newest_first if registered != self._registered else ():
            if run.is_live and run.report is not None:
                job = functools.partial(self.perform, run, {"action": "catch_up"})
                self._worker.submit(run, job)
        listed, self._listed = self._listed, self._summaries()
        if listed != self._listed:
            self._send({"type": "runs", "runs": self._listed})

    def _all_runs(self) -> list[Run]:
        with self._runs_lock:
            return list(self._runs.values())

    def _summaries(self) -> list[dict[str, Any]]:
        return [run.summary() for run in self._all_runs()]

    def _send_report(self, run: Run) -> None:
        self._send({"type": "report", "id": run.id, "summary": run.summary()}, run.packed_report)

    def _send_status(self, run: Run, progress: dict[str, Any] | None = None) -> None:
        self._send({"type": "status", "id": run.id, "progress": progress, "error": run.error})

    def _send(self, update: dict[str, Any], *buffers: bytes) -> None:
        self._updates.send(update, buffers=list(buffers))
        for listener in list(self.listeners):
            listener.receive(update, list(buffers))
