"""A report's first screen, as plain text."""

from __future__ import annotations

import re
from collections import defaultdict

from thunderlab.ir import as_comment
from thunderlab.report import schema
from thunderlab.report.document import calls, wording
from thunderlab.report.document.verdict import NOT_MEASURED
from thunderlab.report.export.redaction import redacted
from thunderlab.report.kineto.costs import profile_summary
from thunderlab.report.run.verdict import PART_NAMES, parts_of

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


def module_costs(report: schema.Report) -> dict[str, float]:
    """By names that do not depend on the number of layers."""
    costs: dict[str, float] = defaultdict(float)
    for share in report["timings"]["modules"] if report["timings"] else ():
        if share["index"] is not None:
            name = _LAYER_NUMBER.sub("*", wording.module_name(report, share["index"]))
            costs[name] += share["forward"] + share["backward"]
    return costs


def _facts(facts: list[schema.Fact]) -> list[str]:
    return [
        f"  {fact['label']:<13}{fact['value']}" + (f": {fact['detail']}" if fact["detail"] else "")
        for fact in facts
    ]


def _run(run: schema.Run) -> list[str]:
    parts = sorted(parts_of(run).items(), key=lambda item: -item[1])
    times = [f"{PART_NAMES[part]} {wording.duration(time)}" for part, time in parts if time]
    facts = _facts(run["verdict"])
    return [facts[0], f"  {'':<13}{', '.join(times)}", *facts[1:]]


def _call(call: schema.CompiledCall) -> str:
    text = f"{call['name']}: {wording.counted(call['calls'], 'call')}"
    text += f" in {wording.duration(call['seconds'])}"
    if call["sizes"]:
        some = "" if call["calls_at_sizes"] == call["calls"] else f" {call['calls_at_sizes']}"
        text += f",{some} at {call['sizes']}"
    return text


def summary(report: schema.Report) -> str:
    """Redacted, as what is printed stays in logs and notebooks."""
    report = redacted(report)
    lines = [f"thunderlab: {report['name']}"]
    if run := report.get("run"):
        lines += _run(run)
    if change := report.get("since_previous"):
        headline = change["headline"]
        sides = f": {headline['before']} -> {headline['after']}"
        sides = "" if change["verdict"] == NOT_MEASURED else sides
        lines.append(f"  {'Since last':<13}{headline['difference']}{sides}")
    if call := calls.described(report):
        lines.append(_call(call))
    if call or not run:
        lines += _facts(report["verdict"])
    if symbols := report.get("symbols"):
        values = ", ".join(f"{each['name']} = {each['value']}" for each in symbols)
        lines.append(f"  {'Symbols':<13}measured at {values}")
    if costs := costliest(report):
        lines += ["Costliest", *(f"  {wording.duration(time):>9}  {name}" for name, time in costs)]
    if "profile" in report:
        lines += profile_summary(report, _COSTLIEST)
    if others := [each for each in report.get("calls", ()) if each is not call]:
        lines += ["Other calls", *(f"  {_call(each)}" for each in others[:_COSTLIEST])]
    if earlier := report["comparison"]:
        lines.append(f"Since you {earlier['action']}")
        lines += [
            f"  {each['label']:<13}{each['before']} -> {each['after']}"
            + ("" if each["difference"] == NOT_MEASURED else f": {each['difference']}")
            for each in earlier["changes"]
        ]
    if tuning := report.get("tuning"):
        lines += [f"Tuning: {tuning['message']}", f"  {tuning['magic_line']}"]
    if report["findings"]:
        lines.append("Findings")
    for finding in report["findings"]:
        lines += [f"  {finding['message']}", f"    Next: {finding['next_step']}"]
    return "\n".join(map(as_comment, lines))
