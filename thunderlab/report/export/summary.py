"""A report's first screen, as plain text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from thunderlab.ir import as_comment
from thunderlab.report import schema
from thunderlab.report.document import calls, wording
from thunderlab.report.document.costs import ESTIMATE_NOTE, Cost, cost_of, total
from thunderlab.report.document.verdict import NOT_MEASURED
from thunderlab.report.export.redaction import redacted
from thunderlab.report.kineto.costs import profile_summary
from thunderlab.report.run.verdict import PART_NAMES, parts_of

_COSTLIEST = 5
_LAYER_NUMBER = re.compile(r"\b\d+\b")


def _layer_groups(report: schema.Report) -> dict[str, list[int]]:
    """The modules by names that do not depend on the number of layers."""
    groups: dict[str, list[int]] = defaultdict(list)
    for position in range(len(report["modules"])):
        groups[_LAYER_NUMBER.sub("*", wording.module_name(report, position))].append(position)
    return groups


def _costs(shares: Iterable[schema.Share]) -> dict[int, Cost]:
    return {each["index"]: cost_of(each) for each in shares if each["index"] is not None}


def costliest(report: schema.Report) -> list[tuple[str, Cost]]:
    """Modules without their submodules, repeated layers together. Without modules, lines."""
    if (timings := report["timings"]) is None:
        return []
    own = _costs(timings["modules"])
    if len(own) > 1:
        parents, costs = {module["parent"] for module in report["modules"]}, []
        for pattern, group in _layer_groups(report).items():
            if copies := [position for position in group if position in own]:
                name = f"{pattern} \N{MULTIPLICATION SIGN} {len(copies)}"
                name = name if len(copies) > 1 else wording.module_name(report, copies[0])
                name += "" if parents.isdisjoint(copies) else ", without submodules"
                costs.append((name, total(own[position] for position in copies)))
        outside = (each for each in timings["modules"] if each["index"] is None)
        updates = total(cost_of(each, ["optimizer"]) for each in outside)
        costs += [("the optimizer", updates)] if updates.seconds else []
    else:
        costs = [
            (f"{wording.line_place(report, line)}  {wording.line_text(report, line)}", cost)
            for line, cost in _costs(timings["lines"]).items()
        ]
    return sorted(costs, key=lambda pair: -pair[1].seconds)[:_COSTLIEST]


def module_costs(report: schema.Report) -> dict[str, Cost]:
    """Each without its submodules, repeated layers together."""
    own = _costs(report["timings"]["modules"] if report["timings"] else ())
    return {
        pattern: total(own[position] for position in group if position in own)
        for pattern, group in _layer_groups(report).items()
        if not own.keys().isdisjoint(group)
    }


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
    timed = call.get("timed_calls", call["calls"])
    if timed:
        some = "" if timed == call["calls"] else f", {timed} of them compiled"
        text += f"{some} in {wording.duration(call['seconds'])}"
    else:
        text += ", in eager while it was captured"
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
        lines += ["Costliest", *(f"  {cost.text:>9}  {name}" for name, cost in costs)]
        lines += [f"  {ESTIMATE_NOTE}"] if any(cost.estimated for _, cost in costs) else []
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
