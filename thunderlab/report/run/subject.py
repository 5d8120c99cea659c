"""A recorded run as the subject of a view, and the recording of one."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from thunderlab.recording.modules import ModuleCompiler
from thunderlab.recording.recorder import Call, Recorder, Recording
from thunderlab.report import schema
from thunderlab.report.document import calls
from thunderlab.report.document.analysis import Analysis
from thunderlab.report.document.assembly import described_event
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.run import description
from thunderlab.report.run.comparison import compare_reports
from thunderlab.report.run.first_nan import explain
from thunderlab.report.subjects import Owner, Subject
from thunderlab.runtime.compiled import CompiledFunction, all_functions, family

MIN_NOTABLE_LOADING = 0.25  # seconds


class RunSubject(Subject):
    """It records this thread from its making until `finish`."""

    def __init__(self, compiler: ModuleCompiler, catch_nan: bool) -> None:
        super().__init__()
        self.compiler = compiler
        self.previous: schema.Report | None = None  # of the same cell
        self.recorder: Recorder | None = Recorder(explain, catch_nan)
        self._recording: Recording | None = None
        self._as_recorded: schema.Report | None = None  # The last one before any switch.
        self._calls: list[Call] = []
        self._owners: dict[CompiledFunction, Owner] = {}
        self._setups: dict[int, object] = {}
        # By usage: eager's time and ours in a replay of the program that was recorded.
        self._replays: dict[int, tuple[schema.Spread, schema.Spread]] = {}

    def finish(self, error: BaseException | None, variables: Mapping[str, Any]) -> None:
        assert self.recorder is not None
        recording = self._recording = self.recorder.finish(error, variables)
        self.recorder, self.has_nan = None, recording.first_nan is not None
        self._calls = calls.ranked(
            recording.calls,
            lambda call: call.usage.seconds,
            lambda call: call.usage.calls * calls.elements_read(call),
            recording.optimizer_calls,
        )
        self._setups = {call.usage.id: call.cache_entry.program.setup for call in self._calls}
        roots: list[tuple[CompiledFunction, Owner]]
        roots = [(each, each) for each in all_functions() if not each.is_child and not each.phase]
        called = {call.function for call in self._calls}
        roots += [(each, self.compiler) for each in self.compiler.roots()]
        for root, owner in roots:
            self._owners |= dict.fromkeys(called.intersection(family(root)), owner)

    @property
    def recording(self) -> Recording:
        if self._recording is None:
            raise ValueError("The run is still being recorded: use its view after the block.")
        return self._recording

    @property
    def has_work(self) -> bool:
        timeline = self.recording.timeline
        is_loading_slow = timeline.total().seconds["data"] > MIN_NOTABLE_LOADING
        return bool(self.recording.calls or timeline.steps or is_loading_slow)

    def supersede(self) -> schema.Report:
        """The next run will reuse the functions, so fix what this one shows. Returns its report."""
        for explorer in self.explorers():
            explorer.freeze()
        report = self.main.current()
        for call in self.recording.calls:
            if (
                call.usage is not call.cache_entry.usage
                or self._owners.get(call.function) is self.compiler
            ):
                call.usage.example_inputs.free()
        return self._as_recorded or report

    def all_calls(self) -> list[Call]:
        return self.recording.calls

    def calls(self) -> list[Call]:
        return self._calls if self.recording else []

    def optimizer_calls(self) -> Container[int]:
        return self.recording.optimizer_calls

    def function_of(self, call: Call | None) -> CompiledFunction:
        return call.function if call else self.compiler.modules

    def owner_of(self, call: Call | None) -> Owner:
        return self._owners.get(call.function, call.function) if call else self.compiler

    def _is_switched(self, call: Call) -> bool:
        return call.cache_entry.program.setup != self._setups[call.usage.id]

    def state(self) -> object:
        return dict(self._replays), any(map(self._is_switched, self._calls))

    def note_measured(self, analysis: Analysis) -> None:
        assert analysis.measurements is not None
        call, timings = analysis.call, analysis.measurements.timings
        replays_backward = any(node["phase"] == "backward" for node in timings["nodes"])
        is_alike = replays_backward == bool(call.usage.backward_seconds)
        if is_alike and timings["eager"] is not None and not self._is_switched(call):
            self._replays[call.usage.id] = timings["eager"], timings["compiled"]

    def complete(self, is_main: bool, report: schema.Report, catalog: Catalog) -> None:
        super().complete(is_main, report, catalog)
        recording = self.recording
        if recording.first_nan is not None:
            report["diagnosis"] = description.diagnosis(
                recording.first_nan, recording, report, catalog
            )
        # A function's own events go back to its first run, and lack what fell back around it.
        call = next((each for each in self._calls if each.usage.id == report["call"]), None)
        name, whole = (call.function.name, calls.part_of(call)) if call else (None, None)
        report["events"] = [
            described_event(event, catalog)
            for _, function, event in recording.marks
            if event
            and (function == name or ((is_main or function == whole) and event.kind != "recompile"))
        ]
        if not is_main:
            return
        is_switched = any(map(self._is_switched, self._calls))
        report["run"] = description.describe(recording, report, catalog, self._replays, is_switched)
        if not is_switched:
            self._as_recorded = report
        if self.previous is not None:
            report["since_previous"] = compare_reports(self.previous, self._as_recorded or report)
