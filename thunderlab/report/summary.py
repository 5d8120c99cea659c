"""A report's first screen, as plain text."""

from __future__ import annotations

from thunderlab.ir import as_comment
from thunderlab.report import schema, wording

_COSTLIEST = 5


def costliest(report: schema.Report) -> list[tuple[str, float]]:
    """The modules that take longest, without their children. The lines, if there are few."""
    timings = report["timings"]
    if timings is None:
        return []
    by_module = sum(share["index"] is not None for share in timings["modules"]) > 1

    def name(position: int) -> str:
        if by_module:
            return wording.module_name(report, position)
        return f"{wording.line_place(report, position)}  {wording.line_text(report, position)}"

    costs = [
        (name(share["index"]), share["forward"] + share["backward"])
        for share in timings["modules" if by_module else "lines"]
        if share["index"] is not None
    ]
    return sorted(costs, key=lambda cost: -cost[1])[:_COSTLIEST]


def summary(report: schema.Report) -> str:
    lines = [f"thunderlab: {report['name']}"]
    for fact in report["verdict"]:
        detail = f": {fact['detail']}" if fact["detail"] else ""
        lines.append(f"  {fact['label']:<13}{fact['value']}{detail}")
    if costs := costliest(report):
        lines += ["Costliest", *(f"  {wording.duration(time):>9}  {name}" for name, time in costs)]
    if earlier := report["comparison"]:
        lines.append(f"Since you {earlier['action']}")
        lines += [
            f"  {each['label']:<13}{each['difference']}: {each['before']} -> {each['after']}"
            for each in earlier["changes"]
        ]
    if report["findings"]:
        lines.append("Findings")
    for finding in report["findings"]:
        lines += [f"  {finding['message']}", f"    Next: {finding['next_step']}"]
    return "\n".join(map(as_comment, lines))
