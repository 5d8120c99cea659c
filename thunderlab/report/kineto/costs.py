"""A profile's times by name, for the summary, the charts and comparisons."""

from __future__ import annotations

from collections.abc import Mapping

from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.kineto import gpu
from thunderlab.report.kineto.assembly import shown_rank
from thunderlab.report.kineto.verdict import gpu_parts
from thunderlab.report.kineto.work import groups_by


def groups(report: schema.Report, by: str) -> list[schema.WorkGroup]:
    return groups_by(shown_rank(report["profile"]), by)


def has_stacks(report: schema.Report) -> bool:
    return shown_rank(report["profile"])["has_stacks"]


def costs(report: schema.Report, by: str) -> Mapping[str, float]:
    """The costliest first. `by` is a `schema.GroupedBy`, or "gpu" for the busiest GPU's time."""
    if by != "gpu":
        return {each["name"] or f"no {by}": each["seconds"] for each in groups(report, by)}
    devices = shown_rank(report["profile"])["gpus"]
    parts = gpu_parts(devices[0]) if devices else {}
    return {gpu.PART_NAMES[part]: time for part, time in parts.items() if time}


def profile_summary(report: schema.Report, count: int) -> list[str]:
    """The lines that a profile adds to the printed summary."""
    profile, lines = report["profile"], []
    if profile["message"] and profile["straggler"] is None:  # A straggler is a finding.
        lines.append(f"  {'Ranks':<13}{profile['message']}")
    if rows := [*(costs(report, "operator") or costs(report, "kernel")).items()][:count]:
        lines += ["Costliest", *(f"  {wording.duration(time):>9}  {name}" for name, time in rows)]
    return lines
