"""The line of facts at the top of a report, and what changed since the run before a toggle."""

from __future__ import annotations

from thunderlab.report import schema
from thunderlab.report.document import calls, wording
from thunderlab.report.document.coverage import Coverage
from thunderlab.report.profile.numerics import CANCELS, NONFINITE

NO_DIFFERENCE = "no detectable difference"
NOT_MEASURED = "not measured"
_SMALLEST_DIFFERENCE = 0.03


def speed_against(time: schema.Spread, other: schema.Spread) -> tuple[str, schema.Tone]:
    """Ranges that overlap, or medians within 3%, show no difference."""
    ratio = other["median"] / time["median"]
    overlap = time["low"] <= other["high"] and other["low"] <= time["high"]
    if overlap or abs(ratio - 1) < _SMALLEST_DIFFERENCE:
        return NO_DIFFERENCE, "neutral"
    return (
        (f"{times(ratio)} faster", "good")
        if ratio > 1
        else (f"{times(1 / ratio)} slower", "warning")
    )


def are_close(time: schema.Spread, other: schema.Spread) -> bool:
    return 0.9 < time["median"] / other["median"] < 1.1


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.2 else 1}f}\N{MULTIPLICATION SIGN}"


def _cancels(difference: schema.Difference) -> bool:
    return difference["note"].startswith(CANCELS)


def worst_error(numerics: list[schema.Difference]) -> float | None:
    """The largest relative error, among the mismatches if there are any. None if not finite."""
    wrong = [each for each in numerics if not each["matches"]]
    numerics = [each for each in numerics if not each.get("near_tie")]
    telling = [each for each in numerics if not _cancels(each)]
    errors = [each["relative"] for each in wrong or telling or numerics]
    return None if None in errors else max(filter(None, errors), default=0.0)


def _accuracy(numerics: list[schema.Difference]) -> str:
    error = worst_error(numerics)
    if error is None:
        return "no finite error"
    text = f"relative error {error:.1e}" if error else "identical"
    if 0 < (rough := sum(map(_cancels, numerics))) < len(numerics):
        text += f", but for {rough} where {CANCELS}"
    if ties := sum(each.get("near_tie", False) for each in numerics):
        text = f"{text}, but for near ties in {ties}" if ties < len(numerics) else "near ties"
    return text


def facts(
    report: schema.Report,
    coverage: Coverage | None,
    compile_seconds: float,
    obstacle: str,
    *,
    is_from_disk: bool = False,
) -> list[schema.Fact]:
    """`obstacle` says why nothing can be measured, if so."""

    def unmeasured(label: str, view: schema.View) -> schema.Fact:
        return fact(label, NOT_MEASURED, obstacle, "neutral", view)

    timings, numerics, memory = report["timings"], report["numerics"], report["memory"]
    kernels = wording.counted(len(report["kernels"]), "kernel")
    compiling = f"capture and {'loading from disk' if is_from_disk else 'passes'}, {kernels}"
    return [
        _time_fact(report, timings) if timings else unmeasured("Time", "time"),
        _match_fact(numerics, report["diagnosis"])
        if numerics is not None
        else unmeasured("Results", "numerics"),
        _memory_fact(memory) if memory else unmeasured("Peak memory", "memory"),
        fact("Compile time", wording.duration(compile_seconds), compiling, "neutral", "stages"),
        _capture_fact(report, coverage),
        *([ranks_fact(report["communication"])] if "communication" in report else ()),
    ]


def ranks_fact(communication: schema.Communication) -> schema.Fact:
    if len(communication["ranks"]) == 1:
        waited = communication["ranks"][0]["waited"]
        value = NOT_MEASURED if waited is None else wording.duration(waited)
        return fact("Waiting", value, communication["message"], "neutral", "ranks")
    if (straggler := communication["straggler"]) is None:
        return fact("Straggler", "none found", communication["message"], "neutral", "ranks")
    return fact("Straggler", f"rank {straggler}", communication["message"], "warning", "ranks")


def fact(label: str, value: str, detail: str, tone: schema.Tone, view: schema.View) -> schema.Fact:
    return {"label": label, "value": value, "detail": detail, "tone": tone, "view": view}


def is_interpreted(report: schema.Report) -> bool:
    """Triton runs on a CPU only in its interpreter, whose times say nothing about its kernels."""
    on_cpu = report["environment"]["device"].startswith("cpu")
    return on_cpu and any(kernel["executor"] == "triton" for kernel in report["kernels"])


def _time_fact(report: schema.Report, timings: schema.Timings) -> schema.Fact:
    trains = any(stage["phase"] == "backward" for stage in report["stages"])
    detail = wording.spread(timings["compiled"])
    if timings["eager"] is None:
        return fact(
            "Time", wording.duration(timings["compiled"]["median"]), detail, "neutral", "time"
        )
    value, tone = speed_against(timings["compiled"], timings["eager"])
    detail += f", eager {wording.spread(timings['eager'])}"
    if any(node["phase"] == "backward" for node in timings["nodes"]):
        detail += ", forward and backward"
    elif trains and timings["nodes"]:
        detail = f"forward only, {detail}"
    if timings.get("without_communication"):
        detail = f"without communication, {detail}"
    if "part_of" in (calls.described(report) or {}):
        detail = f"this part alone, {detail}"
    if is_interpreted(report):
        detail = f"in Triton's interpreter, {detail}"
    if value == NO_DIFFERENCE:
        close = are_close(timings["compiled"], timings["eager"])
        value = "same as eager" if close else "too noisy to tell"
    return fact("Time", value, detail, tone, "time")


def _match_fact(numerics: list[schema.Difference], found: schema.Diagnosis | None) -> schema.Fact:
    wrong = [each for each in numerics if not each["matches"]]
    if wrong:
        detail = f"{len(wrong)} of {len(numerics)}; {wrong[0]['name']}: {wrong[0]['note']}"
        return fact("Results", "differ from eager", detail, "bad", "numerics")
    if nonfinite := nonfinite_results(numerics):
        detail = f"in {nonfinite[0]['name']}, as in eager"
        return fact("Results", "NaN or infinity", detail, "warning", "numerics")
    detail = f"{wording.counted(len(numerics), 'tensor')}, {_accuracy(numerics)}"
    if found is not None and found["problem"] == "nonfinite":
        detail = f"not on the replayed inputs, which match eager. {found['message']}"
        return fact("Results", "NaN in the run", detail, "warning", "numerics")
    if ties := [each for each in numerics if each.get("near_tie")]:
        detail = f"{len(ties)} of {len(numerics)}; {ties[0]['name']} {ties[0]['note']}"
        return fact("Results", "match but for near ties", detail, "neutral", "numerics")
    return fact("Results", "match eager", detail, "good", "numerics")


def nonfinite_results(numerics: list[schema.Difference]) -> list[schema.Difference]:
    return [each for each in numerics if NONFINITE in each["note"]]


def _memory_fact(memory: schema.Memory) -> schema.Fact:
    peak, eager = memory["peak"], memory["eager_peak"]
    if not eager:
        return fact("Peak memory", wording.size(peak), "", "neutral", "memory")
    tone: schema.Tone = "good" if peak < 0.9 * eager else "neutral"
    tone = "warning" if peak > 1.2 * eager else tone
    return fact("Peak memory", wording.size(peak), f"eager {wording.size(eager)}", tone, "memory")


def _capture_fact(report: schema.Report, coverage: Coverage | None) -> schema.Fact:
    stops = [event for event in report["events"] if event["kind"] in ("break", "fallback", "limit")]
    if coverage is None:
        detail = stops[-1]["message"] if stops else "it has not been called yet"
        return fact("Captured", "nothing", detail, "warning" if stops else "neutral", "events")
    detail = wording.counted(coverage.total, "operation")
    if coverage.fusible:
        detail += f"; {coverage.fused_share:.0%} of the {coverage.fusible} fusible ones are fused"
    if stops:
        breaks = sum(event["kind"] == "break" for event in stops)
        if breaks == len(stops):
            detail = f"{wording.counted(breaks, 'graph break')}; {detail}"
        else:
            detail += "; " + [each for each in stops if each["kind"] != "break"][-1]["message"]
        return fact("Captured", "in part", detail, "warning", "events")
    return fact("Captured", "100%", detail, "good", "fusion")


def comparison(
    before: schema.Report,
    after: schema.Report,
    action: str,
    in_turns: tuple[schema.Spread, schema.Spread] | None,
) -> schema.Comparison:
    """`in_turns` holds the times of both programs, once they have been taken side by side."""
    times = in_turns or [
        r["timings"]["compiled"] if r["timings"] else None for r in (before, after)
    ]
    texts = [s["text"] for s in before["stages"] if s["phase"] == "forward" and "text" in s]
    old, new = len(before["kernels"]), len(after["kernels"])
    peaks = [r["memory"]["peak"] if r["memory"] else None for r in (before, after)]
    more = f"{abs(new - old)} {'more' if new > old else 'fewer'}"
    return {
        "executors": [executor["name"] for executor in before["executors"] if executor["enabled"]],
        "action": action,
        "compiled": times[0],
        "changes": [
            time_change(*times),
            size_change("Peak memory", *peaks),
            _accuracy_change(before["numerics"], after["numerics"]),
            change("Kernels", str(old), str(new), "as many" if old == new else more),
        ],
        "text": texts[-1] if texts else "",
    }


def change(
    label: str,
    before: str | None,
    after: str | None,
    difference: str = NOT_MEASURED,
    tone: schema.Tone = "neutral",
) -> schema.Change:
    sides = before or NOT_MEASURED, after or NOT_MEASURED
    return {
        "label": label,
        "before": sides[0],
        "after": sides[1],
        "difference": difference,
        "tone": tone,
    }


def time_change(before: schema.Spread | None, after: schema.Spread | None) -> schema.Change:
    old, new = (wording.spread(time) if time else None for time in (before, after))
    if before is None or after is None:
        return change("Time", old, new)
    return change("Time", old, new, *speed_against(after, before))


def size_change(label: str, before: int | None, after: int | None) -> schema.Change:
    old, new = (None if size is None else wording.size(size) for size in (before, after))
    if before is None or after is None:
        return change(label, old, new)
    if old == new:
        return change(label, old, new, NO_DIFFERENCE)
    difference = f"{wording.size(abs(after - before))} {'more' if after > before else 'less'}"
    return change(label, old, new, difference, "warning" if after > before else "good")


def _accuracy_change(
    before: list[schema.Difference] | None, after: list[schema.Difference] | None
) -> schema.Change:
    old, new = (None if numerics is None else _accuracy(numerics) for numerics in (before, after))
    if before is None or after is None:
        return change("Accuracy", old, new)
    matched, matches = (all(each["matches"] for each in side) for side in (before, after))
    if not matches:
        difference = f"{'now' if matched else 'still'} differs from eager"
        return change("Accuracy", old, new, difference, "bad")
    if not matched:
        return change("Accuracy", old, new, "now matches eager", "good")
    return change("Accuracy", old, new, NO_DIFFERENCE if old == new else "within rounding")
