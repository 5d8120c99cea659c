"""A report's first screen, as plain text."""

from __future__ import annotations

import re
from collections import defaultdict

from thunderlab.ir import as_comment
from thunderlab.report import schema, wording
from thunderlab.report.redaction import redacted
from thunderlab.report.verdict import NOT_MEASURED

_COSTLIEST = 5
_LAYER_NUMBER = re.compile(r"\b\d+\b")


def costliest(report: schema.Report) -> list[tuple[str, float]]:
    """Modules without their children, repeated layers together. Lines, if there are no modules."""
    timings = report["timings"]
    if timings is None:
        return []
    by_module = sum(share["index"] is not None for share in timings["modules"]) > 1

    def name(position: int) -> str:
        if by_module:
            return wording.module_name(report, position)
        return f"{wording.line_place(report, position)}  {wording.line_text(report, position)}"

    groups: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for share in timings["modules"] if by_module else timings["lines"]:
        if share["index"] is not None:
            label = name(share["index"])
            folded = _LAYER_NUMBER.sub("*", label) if by_module else label
            groups[folded].append((label, share["forward"] + share["backward"]))
    costs = [
        (f"{folded} \N{MULTIPLICATION SIGN} {len(group)}", sum(seconds for _, seconds in group))
        if len(group) > 1
        else group[0]
        for folded, group in groups.items()
    ]
    return sorted(costs, key=lambda cost: -cost[1])[:_COSTLIEST]


def summary(report: schema.Report) -> str:
    """Redacted, as what is printed stays in logs and notebooks."""
    report = redacted(report)
    lines = [f"thunderlab: {report['name']}"]
    for fact in report["verdict"]:
        detail = f": {fact['detail']}" if fact["detail"] else ""
        lines.append(f"  {fact['label']:<13}{fact['value']}{detail}")
    if symbols := report.get("symbols"):
        values = ", ".join(f"{each['name']} = {each['value']}" for each in symbols)
        lines.append(f"  {'Symbols':<13}captured at {values}")
    if costs := costliest(report):
        lines += ["Costliest", *(f"  {wording.duration(time):>9}  {name}" for name, time in costs)]
    if earlier := report["comparison"]:
        lines.append(f"Since you {earlier['action']}")
        lines += [
            f"  {each['label']:<13}{each['before']} -> {each['after']}"
            + ("" if each["difference"] == NOT_MEASURED else f": {each['difference']}")
            for each in earlier["changes"]
        ]
    if report["findings"]:
        lines.append("Findings")
    for finding in report["findings"]:
        lines += [f"  {finding['message']}", f"    Next: {finding['next_step']}"]
    return "\n".join(map(as_comment, lines))
