"""A view of one compiled call as the front end knows it, and the output that it is shown in."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thunderlab.executors.registry import EXECUTORS
from thunderlab.report.explorer import SUPERSEDED, Explorer
from thunderlab.report.export.html import packed
from thunderlab.report.export.redaction import redacted_error, redactions, with_redactions
from thunderlab.report.schema import Report
from thunderlab.report.views import ReportView
from thunderlab.transforms.registry import TRANSFORMS, name_of


def _state(view: ReportView | None) -> object:
    """Changes whenever the view comes to be of other code."""
    if not isinstance(view, Explorer):
        return None
    call, options = view.call, view.function.options
    definitions: list[object] = [EXECUTORS.loaded.get(name) for name in options.executors]
    definitions += [TRANSFORMS.loaded.get(name_of(each)) for each in options.transforms]
    return call and (call.usage.id, id(call.cache_entry.program)), options, definitions


@dataclass(eq=False)
class Output:
    """The entries that one viewer shows, the main call's first."""

    cell: str | None
    execution_count: int | None
    entries: list[Entry] = field(default_factory=list)
    is_displayed: bool = False
    is_replaced: bool = False  # A later output shows its view.
    pending: list[dict[str, Any]] = field(default_factory=list)  # switches not yet in effect

    def show(self, views: Sequence[ReportView]) -> None:
        """The first of `views` is the main one, which has its entry already."""
        self.entries[1:] = [Entry(view, self) for view in views[1:]]
        self.is_displayed = True


class Entry:
    """Holds the view weakly, so that an old output never keeps a model alive.

    `revision` counts the reports that were published; `report` is the last of them. Only
    `saved_report` and `summary(saved=True)` may go where a notebook keeps them.
    """

    def __init__(self, view: ReportView, output: Output) -> None:
        self.id, self.output = uuid.uuid4().hex, output
        self.error = ""
        self.revision = 0
        self.report: Report | None = None
        self.saved_report: Report | None = None
        self.packed_report = b""
        self._view = weakref.ref(view)
        self._published_state: object = None
        self._published_tunings = 0
        if isinstance(view, Explorer):
            call = view.call
            is_main = not output.entries
            self._name = (view.function if is_main or call is None else call.function).name
            self._call = call and call.usage.id
        else:
            self._name, self._call = view.current()["name"], view.current().get("call")

    @property
    def main(self) -> Entry:
        return self.output.entries[0]

    @property
    def view(self) -> ReportView | None:
        return self._view()

    @property
    def is_superseded(self) -> bool:
        view = self._view()
        return self.output.is_replaced or (isinstance(view, Explorer) and view.is_frozen)

    @property
    def is_live(self) -> bool:
        return isinstance(self._view(), Explorer) and not self.is_superseded

    def _living_view(self) -> ReportView:
        if (view := self._view()) is None:
            raise ValueError("This function no longer exists. Run its cell again.")
        return view

    def explorer(self) -> Explorer:
        view = self._living_view()
        if not isinstance(view, Explorer):
            raise ValueError("This report was loaded from a file, so there is nothing to run.")
        if self.output.is_replaced:
            raise ValueError(SUPERSEDED)
        return view

    def update(self) -> None:
        if self.output.is_replaced and self.report is not None:
            return
        view = self._living_view()
        report = view.current()
        self._published_state = _state(view)
        self._published_tunings = view.tunings if isinstance(view, Explorer) else 0
        if report is not self.report:
            changes = redactions(report)  # The page applies them to what it exports.
            self.saved_report = with_redactions(report, changes)
            self.report, self.packed_report = report, packed({**report, "redactions": changes})
            self._name, self._call = report["name"], report.get("call")
            self.revision += 1

    @property
    def is_outdated(self) -> bool:
        is_known = self.is_live and self.report is not None
        return is_known and _state(self._view()) != self._published_state

    @property
    def was_tuned_since(self) -> bool:
        """By `view.tune()` in a cell, whose outcome this entry should show too."""
        view = self._view()
        return isinstance(view, Explorer) and view.tunings != self._published_tunings

    @property
    def wants_measuring(self) -> bool:
        measuring = self.report and self.report.get("measuring")
        return self.is_live and bool(measuring and measuring["state"] == "due")

    def summary(self, *, saved: bool = False) -> dict[str, Any]:
        """The `Summary` of `extension/kernel/entry.ts`."""
        report: Any = (self.saved_report if saved else self.report) or {}
        run, change = report.get("run"), report.get("since_previous")
        return {
            "id": self.id,
            "name": self._name,
            "revision": self.revision,
            "outdated": self.is_outdated,
            "cell": self.output.cell,
            "execution_count": self.output.execution_count,
            "group": self.main.id,
            "main": self is self.main,
            "call": self._call,
            "started": run and run["started"],
            "superseded": self.is_superseded,
            "measuring": report.get("measuring", {"state": "due", "reason": ""}),
            "change": change and change["headline"],
            "error": redacted_error(self.error) if saved else self.error,
            "verdict": (run or report).get("verdict", []),
            "replay": report["verdict"][:2] if run and report["timings"] else [],
            "executors": report.get("executors", []),
            "transforms": [
                {key: each[key] for key in ("name", "description", "enabled")}
                for each in report.get("extensions", ())
                if each["kind"] == "transform"
            ],
        }
