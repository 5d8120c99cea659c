"""What a cell's output holds, so that a saved notebook is useful without a kernel."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterator, Sequence
from typing import Any

from thunderlab.jupyter.comm.entries import Entry
from thunderlab.report.export.html import packed
from thunderlab.report.export.redaction import redacted_error
from thunderlab.report.export.summary import summary
from thunderlab.report.kineto.assembly import abridged
from thunderlab.report.schema import Rank, Report, Stage

MIME_TYPE = "application/vnd.thunderlab.report+json"

# With base64 and the static forms, an output stays under 500 KB.
_PACKED_BUDGET = 300_000
_TRACE_CHARACTERS = 20_000
_RECENT_TRANSFERS = 200
_NOTE = "To keep the notebook small, this saved result leaves out {}."


def mime_bundle(entries: Sequence[Entry]) -> dict[str, Any]:
    """The reports for the extension's renderer, and the first screen for everything else."""
    saved, budget = [], _PACKED_BUDGET
    for entry in entries:
        data = fitted(report, budget, packed(report)) if (report := entry.saved_report) else None
        budget -= len(data or b"")
        encoded = data and base64.b64encode(data).decode()
        saved.append({"summary": entry.summary(saved=True), "report": encoded})
    main = entries[0].saved_report
    errors = [redacted_error(entry.error) for entry in entries if entry.error]
    text = "\n\n".join([summary(main), *errors] if main else errors)
    return {
        MIME_TYPE: {"runs": saved},
        "text/plain": text,
        "text/html": f"<pre>{html.escape(text)}</pre>{_trace_html(main) if main else ''}",
    }


def fitted(report: Report, budget: int, whole: bytes) -> bytes | None:
    """The fullest packed form of `report` within `budget` bytes. `whole` is all of it, packed."""
    if len(whole) <= budget:
        return whole
    return next((data for data in map(packed, _cuts(report)) if len(data) <= budget), None)


def _omitted(stage: Stage) -> Stage:
    cut: Stage = {
        "phase": stage["phase"],
        "name": stage["name"],
        "seconds": stage["seconds"],
        "edits": [],
    }
    return {**cut, "omitted": True} if "text" in stage else cut


def _recent(rank: Rank) -> Rank:
    transfers = rank["transfers"][-_RECENT_TRANSFERS:]
    since = transfers[0]["start"] if transfers else 0.0
    calls = [each for each in rank["calls"] if each["start"] + each["seconds"] >= since]
    return {**rank, "calls": calls, "transfers": transfers}


def _cuts(report: Report) -> Iterator[Report]:
    """Ever smaller forms of the report."""
    if "profile" in report:
        for smaller, part in abridged(report):
            yield {**smaller, "abridged": _NOTE.format(part)}
        return
    note = _NOTE
    stages = report["stages"]
    last = {stage["phase"]: stage for stage in stages if "text" in stage}
    final: list[Stage] = [
        {**stage, "edits": []} if stage is last.get(stage["phase"]) else _omitted(stage)
        for stage in stages
    ]
    kept = {node for stage in final if "graph" in stage for node in stage["graph"]["nodes"]}
    kept.update(node for kernel in report["kernels"] for node in kernel["region"]["nodes"])
    kept.update(node for flow in report.get("dataflow", ()) for node in flow["graph"]["nodes"])
    extensions = report.get("extensions", [])
    places = (p for e in extensions for p in (*e.get("matches", ()), *e.get("near_misses", ())))
    kept.update(place["node"] for place in places)
    report = {
        **report,
        "stages": final,
        "nodes": [node for node in report["nodes"] if node["id"] in kept],
        "abridged": note.format("the earlier stages"),
    }
    yield report
    if communication := report.get("communication"):
        recent: list[Rank] = [_recent(rank) for rank in communication["ranks"]]
        note = note.format("the ranks' earlier calls, {}")
        report = {**report, "communication": {**communication, "ranks": recent}}
    report = {
        **report,
        "kernels": [{**kernel, "sources": {}} for kernel in report["kernels"]],
        "decisions": [],
        "comparison": None,
        "abridged": note.format("the earlier stages, the decisions and the kernels' source"),
    }
    yield report
    timings = report["timings"]
    if communication := report.get("communication"):
        ranks: list[Rank] = [
            {**rank, "groups": [], "collectives": [], "calls": [], "transfers": []}
            for rank in communication["ranks"]
        ]
        report = {**report, "communication": {**communication, "ranks": ranks}}
    yield {
        **report,
        "stages": [_omitted(stage) for stage in stages],
        "dataflow": [],
        "nodes": [],
        "origins": [],
        "kernels": [],
        "extensions": [],
        "memory": None,
        "timings": {**timings, "nodes": [], "lanes": []} if timings else None,
        "abridged": _NOTE.format("all but the verdict and the times by module and line"),
    }


def _trace_html(report: Report) -> str:
    texts = [s["text"] for s in report["stages"] if s["phase"] == "forward" and "text" in s]
    if not texts:
        return ""
    text = texts[-1]
    if len(text) > _TRACE_CHARACTERS:
        text = text[:_TRACE_CHARACTERS].rpartition("\n")[0] + "\n    ..."
    return f"<details><summary>Final trace</summary><pre>{html.escape(text)}</pre></details>"
