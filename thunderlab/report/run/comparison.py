"""Two runs, or two reports, side by side: did the edit help?"""

from __future__ import annotations

import html
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from thunderlab.ir import as_comment
from thunderlab.report import schema
from thunderlab.report.document import calls, wording
from thunderlab.report.document.costs import ESTIMATE_NOTE, Cost
from thunderlab.report.document.verdict import (
    NO_DIFFERENCE,
    NOT_MEASURED,
    change,
    size_change,
    times,
)
from thunderlab.report.export.summary import module_costs
from thunderlab.report.kineto import costs as profiled
from thunderlab.report.run.verdict import PART_NAMES, parts_of

MIME_TYPE = "application/vnd.thunderlab.comparison+json"
MIN_STEPS = 3
MAX_ROWS = 6
# The runs did not take turns, so the machine's drift between them is part of the noise.
NOISE_SHARE, NOISE_SECONDS = 0.1, 1e-4
WITHIN_NOISE = "within noise"

_PROFILE_TABLES = {"GPU": "gpu", "Operators": "operator", "Modules": "module", "Kernels": "kernel"}

_NONE: schema.Spread = {"median": 0.0, "low": 0.0, "high": 0.0, "runs": 0}  # A part that is absent.


def _differ(before: schema.Spread, after: schema.Spread, least_seconds: float) -> bool:
    overlap = before["low"] <= after["high"] and after["low"] <= before["high"]
    least = max(NOISE_SHARE * min(before["median"], after["median"]), least_seconds)
    return not overlap and abs(after["median"] - before["median"]) > least


def _row(label: str, before: float, after: float, is_real: bool | None) -> schema.Change:
    """`is_real` is None for a single figure on each side, whose noise is unknown."""
    sides = wording.duration(before), wording.duration(after)
    if is_real is False or sides[0] == sides[1]:
        return change(label, *sides, WITHIN_NOISE)
    difference = f"{wording.duration(abs(after - before))} {'more' if after > before else 'less'}"
    tone: schema.Tone = "warning" if after > before else "good"
    return change(label, *sides, difference, tone if is_real else "neutral")


def _steps(report: schema.Report) -> schema.StepTime | None:
    step = run["step"] if (run := report.get("run")) else None
    return step if step and step["count"] >= MIN_STEPS else None


def _title(report: schema.Report) -> str:
    if (run := report.get("run")) is None:
        return report["name"]
    return f"{report['name']}, run at {time.strftime('%H:%M:%S', time.localtime(run['started']))}"


def _call(report: schema.Report) -> str:
    call = calls.described(report)
    return f"{call['name']} at {call['sizes']}" if call and call["sizes"] else report["name"]


def _calls_note(before: schema.Report, after: schema.Report) -> str:
    old, new = _call(before), _call(after)
    return f"Replays of {old}." if old == new else f"Replays of {old} before, and of {new} after."


def _telling(
    old: schema.StepTime, new: schema.StepTime, part: str, scales: tuple[int, int] = (1, 1)
) -> tuple[schema.Spread, schema.Spread, bool]:
    """Usual steps, or else means, which also show a stall in every few. And whether they differ."""
    usual = [
        each["whole"] if part == "whole" else each["parts"].get(part, _NONE) for each in (old, new)
    ]
    means = [each["means"].get(part, _NONE) for each in (old, new)]
    least = NOISE_SECONDS / max(scales)
    pairs = [[*map(_per, pair, scales)] for pair in (usual, means)]
    one, other = next((pair for pair in pairs if _differ(pair[0], pair[1], least)), pairs[0])
    return one, other, _differ(one, other, least)


def _per(time: schema.Spread, count: int) -> schema.Spread:
    median, low, high = time["median"] / count, time["low"] / count, time["high"] / count
    return {"median": median, "low": low, "high": high, "runs": time["runs"]}


def _batch_sizes(before: schema.Report, after: schema.Report) -> tuple[int, int]:
    """Ones, unless they differ: a step of a larger batch does more."""
    old, new = (
        (call["rows"] if (call := calls.described(each)) else 0) for each in (before, after)
    )
    return (old, new) if old and new and old != new else (1, 1)


def _headline(before: schema.Report, after: schema.Report) -> tuple[Any, schema.Change, str]:
    old_steps, new_steps = _steps(before), _steps(after)
    units = {run["step_ends_at"] for run in (before.get("run"), after.get("run")) if run}
    profiles = sum("profile" in each for each in (before, after))
    if old_steps and new_steps and len(units - {"profiler"}) <= 1:
        rows = _batch_sizes(before, after)
        label = "Step" if rows == (1, 1) else "Step, per row of the batch"
        old, new, differ = _telling(old_steps, new_steps, "whole", rows)
        source = f"Over {old_steps['count']} and {new_steps['count']} steps."
        if profiles == 1:
            source += " Only one side ran under torch.profiler, which slows it."
        elif profiles and profiled.has_stacks(before) != profiled.has_stacks(after):
            source += " Only one side was profiled with_stack, which slows it."
        elif not profiles and _call(before) != _call(after):
            source += f" They ran {_call(before)} before, and {_call(after)} after."
    elif before["timings"] and after["timings"]:
        label, old, new = "Call", before["timings"]["compiled"], after["timings"]["compiled"]
        source, differ = _calls_note(before, after), _differ(old, new, 0)
    else:
        reason = f"It takes {MIN_STEPS} steps without compiling on both sides, or a measured call."
        if profiles:
            reason = f"It takes {MIN_STEPS} like steps on both sides to tell a change from noise."
        return NOT_MEASURED, change("Step", None, None), reason
    noise = (
        f"{source} A difference counts if the usual ranges of the times do not overlap, and their "
        f"middles are over {NOISE_SHARE:.0%} apart."
    )
    sides = wording.spread(old), wording.spread(new)
    if not differ:
        return NO_DIFFERENCE, change(label, *sides, NO_DIFFERENCE), noise
    ratio = old["median"] / new["median"]
    if ratio > 1:
        return "faster", change(label, *sides, f"{times(ratio)} faster", "good"), noise
    return "slower", change(label, *sides, f"{times(1 / ratio)} slower", "warning"), noise


def _phase_groups(before: schema.Report, after: schema.Report) -> list[schema.ChangeGroup]:
    groups: list[schema.ChangeGroup] = []
    if (old := _steps(before)) and (new := _steps(after)):
        sides = ((name, *_telling(old, new, part)) for part, name in PART_NAMES.items())
        rows = [
            _row(name, one["median"], other["median"], differ)
            for name, one, other, differ in sides
            if one["median"] or other["median"]
        ]
        note = "Over the steps in which nothing was compiled."
        groups.append({"title": "Time per step", "note": note, "changes": rows})
    if (first := before.get("run")) and (second := after.get("run")):
        rows = [_row("wall time", first["wall"], second["wall"], None)]
        rows += [
            _row(name, parts_of(first)[part], parts_of(second)[part], None)
            for part, name in PART_NAMES.items()
            if parts_of(first)[part] or parts_of(second)[part]
        ]
        steps = f"{first['steps']} and {wording.counted(second['steps'], 'step')}"
        note = f"Totals of {steps}. Each was measured once, so its noise is unknown."
        groups.append({"title": "Whole run", "note": note, "changes": rows})
    return groups


def _kernel_labels(report: schema.Report) -> dict[int, str]:
    """By what they compute, as names and ids differ from one compilation to the next."""
    nodes = {node["id"]: node for node in report["nodes"]}
    backward = [s for s in report["stages"] if s["phase"] == "backward" and "graph" in s]
    in_backward = set(backward[-1]["graph"]["nodes"]) if backward else set()
    labels = {}
    for kernel in report["kernels"]:
        inside = (nodes[each] for each in kernel["region"]["nodes"])
        names = [*dict.fromkeys(node["op"] for node in inside if node["kind"] != "view")]
        shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        phase = ", backward" if kernel["node"] in in_backward else ""
        labels[kernel["node"]] = f"{shown} ({kernel['executor']}{phase})"
    return labels


def _kernel_costs(report: schema.Report) -> dict[str, float]:
    labels, operators = _kernel_labels(report), {n["id"]: n["op"] for n in report["nodes"]}
    costs: dict[str, float] = defaultdict(float)
    for each in report["timings"]["nodes"] if report["timings"] else ():
        phase = ", backward" if each["phase"] == "backward" else ""
        label = labels.get(each["node"]) or f"{operators[each['node']]} (torch{phase})"
        costs[label] += each["seconds"]
    return costs


def _largest_changes(
    before: Mapping[str, float], after: Mapping[str, float], noise: float, whole: float
) -> list[schema.Change]:
    pairs = {name: (before.get(name, 0.0), after.get(name, 0.0)) for name in (*before, *after)}
    names = sorted(pairs, key=lambda name: -abs(pairs[name][1] - pairs[name][0]))[:MAX_ROWS]
    return [
        _row(name, old, new, abs(new - old) > max(noise * min(old, new), 0.02 * whole))
        for name, (old, new) in ((name, pairs[name]) for name in names)
    ]


def _module_changes(
    before: schema.Report, after: schema.Report, noise: float, whole: float
) -> list[schema.Change]:
    old, new = module_costs(before), module_costs(after)
    seconds = [{name: cost.seconds for name, cost in side.items()} for side in (old, new)]
    rows = _largest_changes(seconds[0], seconds[1], noise, whole)
    for row in rows:
        row["before"], row["after"] = (
            side.get(row["label"], Cost(0, 0)).text for side in (old, new)
        )
    return rows


def _replay_groups(before: schema.Report, after: schema.Report) -> list[schema.ChangeGroup]:
    groups: list[schema.ChangeGroup] = []
    replays = _calls_note(before, after)
    if (old := before["timings"]) and (new := after["timings"]):
        wholes = old["compiled"], new["compiled"]
        noise = max(
            NOISE_SHARE, sum((each["high"] - each["low"]) / each["median"] for each in wholes)
        )
        whole = max(each["median"] for each in wholes)
        note = f"{replays} Changes under {noise:.0%}, or under 2% of the call, are noise."
        note = note if noise < 1 else f"{replays} They were too noisy to show small changes."
        if rows := _module_changes(before, after, noise, whole):
            remark = f"{note} Each is without its submodules. {ESTIMATE_NOTE}"
            groups.append({"title": "Modules", "note": remark, "changes": rows})
        if rows := _largest_changes(_kernel_costs(before), _kernel_costs(after), noise, whole):
            groups.append({"title": "Kernels", "note": note, "changes": rows})
    if (first := before["memory"]) and (second := after["memory"]):
        peaks = [each["peak"] for each in (first, second)]
        if ("resident" in first) != ("resident" in second):  # An older report did not count it.
            peaks = [each["peak"] - each.get("resident", 0) for each in (first, second)]
        rows = [size_change("peak", *peaks)]
        if rows[0]["difference"] == NO_DIFFERENCE:
            rows[0]["difference"] = "the same"
        groups.append({"title": "Memory", "note": replays, "changes": rows})
    return groups


def _profile_groups(before: schema.Report, after: schema.Report) -> list[schema.ChangeGroup]:
    if "profile" not in before or "profile" not in after:
        return []
    steps = [run["steps"] if (run := each.get("run")) else 0 for each in (before, after)]
    note = "Totals, divided by the steps." if all(steps) else "Totals."
    note += f" Changes under {NOISE_SHARE:.0%}, or under 2% of the table, are taken for noise."
    # Without a GPU an operator's time is the host's, which cannot be set against its kernels'.
    if bool(profiled.costs(before, "kernel")) != bool(profiled.costs(after, "kernel")):
        return []
    groups: list[schema.ChangeGroup] = []
    for title, by in _PROFILE_TABLES.items():
        old, new = (
            {name: time / count for name, time in profiled.costs(report, by).items()}
            for report, count in zip((before, after), steps if all(steps) else (1, 1), strict=True)
        )
        if old and new:
            rows = _largest_changes(
                old, new, NOISE_SHARE, max(sum(old.values()), sum(new.values()))
            )
            groups.append({"title": title, "note": note, "changes": rows})
    return groups


def _kernel_names(report: schema.Report) -> Counter[str]:
    if "profile" not in report:
        return Counter(_kernel_labels(report).values())
    kernels = profiled.groups(report, "kernel")
    return Counter(each["name"] for each in kernels if each["longest"] is not None)


def _counted(labels: Counter[str]) -> list[str]:
    sign = "\N{MULTIPLICATION SIGN}"
    return [f"{name} {sign} {n}" if n > 1 else name for name, n in labels.most_common(4 * MAX_ROWS)]


def compare_reports(before: schema.Report, after: schema.Report) -> schema.RunComparison:
    verdict, headline, noise = _headline(before, after)
    old, new = _kernel_names(before), _kernel_names(after)
    if ("profile" in before) != ("profile" in after):
        old = new  # They name their kernels differently.
    if "abridged" in before or "abridged" in after:
        old = new  # Either may have lost its kernels.
    return {
        "before": _title(before),
        "after": _title(after),
        "verdict": verdict,
        "headline": headline,
        "noise": noise,
        "groups": [
            *_phase_groups(before, after),
            *_profile_groups(before, after),
            *_replay_groups(before, after),
        ],
        "kernels_gained": _counted(new - old),
        "kernels_lost": _counted(old - new),
    }


class ComparisonView:
    """What `thunderlab.compare` returns. `verdict` is its first line's words, `data` all of it."""

    def __init__(self, data: schema.RunComparison) -> None:
        self.data, self.verdict = data, data["verdict"]

    def __str__(self) -> str:
        data, headline = self.data, self.data["headline"]
        lines = [f"thunderlab: {headline['difference']}"]
        if self.verdict != NOT_MEASURED:
            lines[0] += f". {headline['label']}: {headline['before']} -> {headline['after']}"
        lines += [f"  Before: {data['before']}", f"  After:  {data['after']}", f"  {data['noise']}"]
        for group in data["groups"]:
            lines.append(f"{group['title']}. {group['note']}")
            lines += [
                f"  {row['before']:>9} -> {row['after']:>9}  {row['difference']:<14} {row['label']}"
                for row in group["changes"]
            ]
        for title, names in (("gained", data["kernels_gained"]), ("lost", data["kernels_lost"])):
            lines += [f"Kernels {title}", *(f"  {name}" for name in names)] if names else []
        return "\n".join(map(as_comment, lines))

    def __repr__(self) -> str:
        # Short, as a terminal shows it below what `compare` has just printed.
        return f"<comparison: {self.verdict}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {MIME_TYPE: self.data, "text/html": f"<pre>{html.escape(str(self))}</pre>"}
