"""A compiled function as the front end knows it."""

from __future__ import annotations

import uuid
import weakref
from typing import TYPE_CHECKING, Any

from thunderlab.executors.registry import EXECUTORS
from thunderlab.report.explorer import Explorer, SavedReport, explorer_for
from thunderlab.report.html import packed
from thunderlab.report.redaction import redacted_error, redactions, with_redactions
from thunderlab.report.schema import Report
from thunderlab.transforms.registry import TRANSFORMS, name_of

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction


def _definitions(function: CompiledFunction) -> list[object]:
    executors = [EXECUTORS.loaded.get(name) for name in function.executors]
    return [*executors, *(TRANSFORMS.loaded.get(name_of(t)) for t in function.options.transforms)]


def _state(source: CompiledFunction | SavedReport) -> object:
    """Changes whenever the function comes to run other code."""
    if isinstance(source, SavedReport):
        return None
    return id(source.last), source.misses, source.options, source.unfused, _definitions(source)


class Run:
    """Holds the function weakly, so that an old output never keeps a model alive.

    `revision` counts the reports that were published; `report` is the last of them. Only
    `saved_report` and `summary(saved=True)` may go where a notebook keeps them.
    """

    def __init__(self, source: CompiledFunction | SavedReport, cell: str | None) -> None:
        self.id = uuid.uuid4().hex
        self.name = source.current()["name"] if isinstance(source, SavedReport) else source.name
        self.cell = cell
        self.error = ""
        self.revision = 0
        self.report: Report | None = None
        self.saved_report: Report | None = None
        self.packed_report = b""
        self._source = weakref.ref(source)
        self._published_state: object = None

    def _living_source(self) -> CompiledFunction | SavedReport:
        source = self._source()
        if source is None:
            raise ValueError("This function no longer exists. Run its cell again.")
        return source

    def explorer(self) -> Explorer:
        source = self._living_source()
        if isinstance(source, SavedReport):
            raise ValueError("This report was loaded from a file, so there is nothing to run.")
        return explorer_for(source)

    def update(self) -> None:
        source = self._living_source()
        report = (source if isinstance(source, SavedReport) else explorer_for(source)).current()
        self._published_state = _state(source)
        if report is not self.report:
            changes = redactions(report)  # The page applies them to what it exports.
            self.saved_report = with_redactions(report, changes)
            self.report, self.packed_report = report, packed({**report, "redactions": changes})
            self.revision += 1

    @property
    def is_live(self) -> bool:
        return not isinstance(self._source(), SavedReport | None)

    @property
    def wants_measuring(self) -> bool:
        report = self.report
        if report is None or report["timings"] is not None:
            return False
        return bool(report["stages"]) and report["replay_bytes"] is not None

    def summary(self, *, saved: bool = False) -> dict[str, Any]:
        """The `Summary` of `extension/kernel/run.ts`."""
        source, report = self._source(), self.saved_report if saved else self.report
        changed = source is not None and _state(source) != self._published_state
        return {
            "id": self.id,
            "name": self.name,
            "revision": self.revision,
            "outdated": report is not None and changed,
            "cell": self.cell,
            "error": redacted_error(self.error) if saved else self.error,
            "verdict": report["verdict"] if report else [],
            "executors": report["executors"] if report else [],
            "transforms": [
                {key: each[key] for key in ("name", "description", "enabled")}  # type: ignore[literal-required]
                for each in (report.get("extensions", ()) if report else ())
                if each["kind"] == "transform"
            ],
        }
