"""The report of one profile or of several ranks', and what other parts read from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from thunderlab.report import schema
from thunderlab.report.kineto import ranks
from thunderlab.report.kineto.analysis import Analysis
from thunderlab.report.kineto.verdict import MAX_FINDINGS

# Of all ranks together, so that a saved report stays one that the viewer opens.
MAX_DRAWN_EVENTS = 7_000_000


def limit_spans(analyses: Sequence[Analysis]) -> None:
    """Drops the last rank's lanes if the others have used up the room. Its figures stay."""
    drawn = (each.rank["spans"] for each in analyses)
    if sum(len(spans["label"]) for spans in drawn if spans) > MAX_DRAWN_EVENTS:
        analyses[-1].rank["spans"] = None


def assemble(analyses: Sequence[Analysis]) -> schema.Report:
    straggler, message = None, ""
    if len(analyses) > 1:
        analyses = ranks.checked(analyses)
        straggler, message = ranks.combine(analyses)
    profile: schema.Profile = {
        "world_size": analyses[0].header.distributed_info.world_size,
        "ranks": [each.rank for each in analyses],
        "straggler": straggler,
        "message": message,
    }
    if straggler is not None:
        finding: schema.Finding = {
            "tone": "warning",
            "message": message,
            "next_step": f"Compare rank {straggler}'s data loading and kernels with the others'.",
            "view": "ranks",
            "target": {},
        }
        for each in profile["ranks"]:
            each["findings"] = [finding.copy(), *each["findings"]][:MAX_FINDINGS]
    shown = shown_rank(profile)
    others = f", rank {shown['rank']} of the {len(analyses)} open" * (len(analyses) > 1)
    return {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "name": shown["file"] + others,
        "environment": {"device": shown["gpus"][0]["name"] if shown["gpus"] else "cpu"},
        "verdict": shown["run"]["verdict"],
        "findings": shown["findings"],
        "sources": [],
        "lines": [],
        "modules": [],
        "origins": [],
        "nodes": [],
        "stages": [],
        "decisions": [],
        "kernels": [],
        "executors": [],
        "unfused": [],
        "magic_line": "",
        "events": [],
        "cache_hits": 0,
        "cache_misses": 0,
        "replay_bytes": None,
        "timings": None,
        "memory": None,
        "numerics": None,
        "diagnosis": None,
        "comparison": None,
        "read_numbers": False,
        "call": None,
        "calls": [],
        "measuring": {"state": "impossible", "reason": "A profile has no traces to replay."},
        "run": shown["run"],
        "profile": profile,
    }


def shown_rank(profile: schema.Profile) -> schema.ProfiledRank:
    """The one that the report's `run`, `verdict` and `findings` describe."""
    late = (each for each in profile["ranks"] if each["rank"] == profile["straggler"])
    return next(late, profile["ranks"][0])


def abridged(report: schema.Report) -> Iterator[tuple[schema.Report, str]]:
    """Ever smaller forms of a profile's report, each with what it leaves out."""
    profile = report["profile"]
    kept: list[schema.ProfiledRank] = [{**each, "spans": None} for each in profile["ranks"]]
    yield {**report, "profile": {**profile, "ranks": kept}}, "the timeline"
    shown = shown_rank({**profile, "ranks": kept})
    yield {**report, "profile": {**profile, "ranks": [shown]}}, "the timeline and the other ranks"
    bare: schema.ProfiledRank = {**shown, "groupings": []}
    yield {**report, "profile": {**profile, "ranks": [bare]}}, "all but the first screen"


def damage(profile: schema.Profile) -> str | None:
    """What is wrong with the references in a saved profile, if anything."""
    if not profile["ranks"]:
        return "has no rank"
    for spans in filter(None, (each["spans"] for each in profile["ranks"])):
        count = len(spans["label"])
        columns = spans["start_delta_ns"], spans["duration_ns"], spans["depth"], spans["site"]
        if any(len(column) != count for column in (*columns, spans["link"])):
            return "has columns of different lengths"
        lanes = spans["lanes"]
        references = (
            (spans["label"], 0, len(spans["labels"])),
            (spans["site"], -1, len(spans["sites"])),
            (spans["link"], -1, count),
            ([each["name"] for each in spans["labels"]], 0, len(spans["names"])),
            ([n for e in lanes for n in (e["first"], e["first"] + e["count"])], 0, count + 1),
        )
        if any(each and not low <= min(each) <= max(each) < end for each, low, end in references):
            return "refers to a label, a site or a span that it does not list"
    return None
