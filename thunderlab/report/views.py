"""What every view of a report offers, live or saved, and `load`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from thunderlab.report import schema
from thunderlab.report.export import charts
from thunderlab.report.export.graph import as_svg, stage_graph
from thunderlab.report.export.loading import read_report
from thunderlab.report.export.redaction import redacted
from thunderlab.report.export.summary import summary

if TYPE_CHECKING:
    import graphviz
    from plotly.graph_objects import Figure

Location = str | os.PathLike[str]

MAX_SAVED_CALLS = 4
_CHROME_TRACE = ".trace.json"
_SUFFIXES = (".html", _CHROME_TRACE, ".json", ".svg", ".dot")


class ReportView:
    """What a live report and a saved one both offer."""

    def current(self) -> schema.Report:
        """What is known now. It measures nothing."""
        raise NotImplementedError

    @property
    def report(self) -> schema.Report:
        """The data, as docs/report-format.md describes it."""
        return self.current()

    @property
    def calls(self) -> Sequence[ReportView]:
        """A view of each compiled call, the one with the most time first."""
        raise NotImplementedError

    def graph(self, stage: int | str = -1, phase: str = "forward") -> graphviz.Digraph:
        """A stage, by name or position, with each fused region as a cluster."""
        return stage_graph(redacted(self.current()), phase, stage)

    def timings(self, by: str = "kernel") -> Figure:
        """Measured time by "kernel", "module" or "line"."""
        return charts.timings_figure(redacted(self.report), by)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the viewer (.html), the report (.json), the final forward graph (.svg, .dot) or
        a timeline for Perfetto (.trace.json).
        """
        path = Path(path).expanduser()
        suffix = next(filter(path.name.lower().endswith, _SUFFIXES), None)
        if suffix is None:
            raise ValueError(
                f"cannot save as {path.name!r}: end the name in {', '.join(_SUFFIXES)}"
            )
        path.write_bytes(self._exported(suffix))

    def _exported(self, suffix: str) -> bytes:
        if suffix == ".svg":
            return as_svg(self.graph())
        if suffix == ".dot":
            text = self.graph().source
        elif suffix == ".html":
            from thunderlab.report.export.html import render_page

            text = render_page(self._document())
        else:
            is_trace = suffix == _CHROME_TRACE
            document = charts.chrome_trace(redacted(self.report)) if is_trace else self._document()
            text = json.dumps(document, allow_nan=False, separators=(",", ":"))
        return text.encode("utf-8", errors="backslashreplace")

    def _document(self) -> schema.Report:
        report = self.report
        others = [each.current() for each in self.calls[:MAX_SAVED_CALLS] if each is not self]
        return redacted({**report, "others": others} if others else report)

    def __str__(self) -> str:
        return summary(self.report)

    def __repr__(self) -> str:
        try:
            return summary(self.current())
        except ValueError as reason:  # A debugger asks for it while the run is being recorded.
            return f"<thunderlab view: {reason}>"


class SavedReport(ReportView):
    def __init__(self, report: schema.Report) -> None:
        self._report = report.copy()
        self._others = [*map(SavedReport, self._report.pop("others", ()))]

    @property
    def calls(self) -> Sequence[SavedReport]:
        return [self, *self._others]

    def current(self) -> schema.Report:
        return self._report

    def diagnose(self) -> schema.Diagnosis:
        """The one that was saved."""
        if self._report["diagnosis"] is None:
            raise ValueError("This report was saved without a diagnosis, and cannot be replayed.")
        return self._report["diagnosis"]

    def tune(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("This report was loaded from a file, so there is nothing to tune.")


def load(*sources: Location | Iterable[Location]) -> SavedReport:
    """A saved report or a profile, or those of several ranks as one."""
    lists = ([each] if isinstance(each, str | os.PathLike) else each for each in sources)
    return SavedReport(read_report(*(Path(path).expanduser() for each in lists for path in each)))


def exported_report(source: ReportView | Location) -> schema.Report:
    """Measured, and redacted as for a file."""
    if isinstance(source, str | os.PathLike):
        source = load(source)
    if not isinstance(source, ReportView):
        raise TypeError(f"expected a view or a report's path, not a {type(source).__name__}")
    return redacted(source.report)
