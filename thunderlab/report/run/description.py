"""A recording in the report's form."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

from thunderlab.recording.nan_watch import FirstNan
from thunderlab.recording.recorder import Mark, Recording
from thunderlab.recording.timeline import Bar, Timeline
from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.catalog import Catalog, without_local_paths
from thunderlab.report.document.verdict import NO_DIFFERENCE, are_close, speed_against
from thunderlab.report.run import verdict
from thunderlab.report.run.steps import step_statistics
from thunderlab.util.phases import PHASES

MIN_SAMPLES = 4
MAX_HOT_LINES = 3

_SUBJECTS = {
    "loss": "The loss is not finite",
    "gradient": "A gradient is not finite",
    "output": "A compiled call returns NaN",
}
_TOO_LATE = "The run did not wait for the GPU, so only the step is known."
_NOTE = (
    "Each moment of this thread's wall time is counted once. Data is the time inside a DataLoader. "
    "Forward is the calls of modules and of compiled functions. Waiting is collectives that block, "
    "and explicit waits for a GPU."
)
_GPU_NOTE = (
    " On a GPU these are the host's times: a phase queues work, and whichever line first reads a "
    "result waits for it."
)

Replays = Mapping[int, tuple[schema.Spread, schema.Spread]]


def _seconds(bar: Bar) -> schema.Seconds:
    shown = {phase: time for phase, time in bar.seconds.items() if time or phase != "fused"}
    return cast(schema.Seconds, shown)


def _bar(bar: Bar, listed: set[int]) -> schema.Steps:
    calls = (item for item in bar.costliest_calls().items() if item[0] in listed)
    return {
        "first": bar.first,
        "count": bar.count,
        "seconds": _seconds(bar),
        "longest": bar.longest,
        "calls": [{"call": key, "calls": count, "seconds": time} for key, (count, time) in calls],
    }


def _step_time(timeline: Timeline) -> schema.StepTime | None:
    if not (steps := timeline.steady):
        return None
    wholes = [sum(step.values()) for step in steps]
    parts: dict[str, list[float]] = {phase: [step[phase] for step in steps] for phase in PHASES}
    if not any(parts["fused"]):
        del parts["fused"]
    return step_statistics(wholes, parts, timeline.steady_steps)


def _estimate(
    timeline: Timeline, step: schema.StepTime, compiling: float, replays: Replays, names: Any
) -> schema.Estimate | None:
    saved, used = 0.0, []
    for key, (eager, compiled) in replays.items():
        in_a_step = timeline.steady_calls.calls.get(key, (0, 0.0))[0] / timeline.steady_steps
        if in_a_step >= 0.5:
            differs = speed_against(compiled, eager)[0] != NO_DIFFERENCE
            if differs or are_close(compiled, eager):  # Or else it was too noisy to tell.
                used.append(names[key])
            if differs:
                # As a ratio: the replay ran at another time, under another load.
                count, seconds = timeline.steady_calls.calls[key]
                in_the_run = seconds / count * max(round(in_a_step), 1)
                in_the_run = min(in_the_run, step["whole"]["median"])
                saved += in_the_run * (eager["median"] / compiled["median"] - 1)
    if not used:
        return None
    return {
        "eager_step": step["whole"]["median"] + saved,
        "payback_steps": math.ceil(compiling / saved) if saved > 0 else None,
        "note": f"Estimated from replays of {' and '.join(used)}, compiled and in eager. "
        "The rest of a step is taken to cost the same.",
    }


def _event(mark: Mark, catalog: Catalog) -> schema.RunEvent:
    event = mark.event
    return {
        "step": mark.step,
        "kind": event.kind if event else "compile",
        "function": mark.function,
        "message": without_local_paths(event.message) if event else "its first call",
        "advice": event.advice if event else "",
        "line": catalog.line(event.line) if event else None,
    }


def _hot_lines(recording: Recording, catalog: Catalog) -> Iterator[schema.HotLine]:
    for phase in PHASES:
        counts = Counter(
            {line: n for (part, line), n in recording.samples.items() if part == phase}
        )
        for line, count in counts.most_common(MAX_HOT_LINES):
            if count >= MIN_SAMPLES and (position := catalog.line(line)) is not None:
                yield {"part": phase, "line": position, "share": count / counts.total()}


def _nan_message(found: FirstNan, recording: Recording) -> str:
    if found.step is None:
        return (
            "A weight holds NaN at the end of the run, though no loss showed it. It came from an "
            "update, or from a part of a large gradient that was not sampled."
        )
    cause = found.cause.message if found.cause else _TOO_LATE
    subject = _SUBJECTS[found.subject] if found.cause else "The loss or a gradient is not finite"
    is_after = recording.error is None and 0 < found.step == recording.timeline.steps
    when = f"after step {found.step - 1}, the last" if is_after else f"at step {found.step}"
    return f"{subject} {when}. {cause}"


def diagnosis(
    found: FirstNan, recording: Recording, report: schema.Report, catalog: Catalog
) -> schema.Diagnosis:
    result: schema.Diagnosis = {
        "problem": "nonfinite",
        "message": _nan_message(found, recording),
        "target": {},
    }
    if found.step is not None:
        result["step"] = found.step
    if (cause := found.cause) is None:
        return result
    result["phase"] = cause.phase
    if cause.node is not None and cause.usage_id == report["call"]:
        result["target"] = catalog.target(cause.node)
        if not any(node["id"] == cause.node.id for node in report["nodes"]):
            del result["target"]["node"]  # A gradient's, from a replay without fusion.
    if (line := catalog.line(cause.line)) is not None:
        result["target"]["line"] = line
    return result


def _first_nan(
    found: FirstNan, recording: Recording, listed: set[int], catalog: Catalog
) -> schema.FirstNan:
    cause = found.cause
    return {
        "message": _nan_message(found, recording),
        "line": catalog.line(cause.line) if cause else None,
        "call": cause.usage_id if cause and cause.usage_id in listed else None,
        "can_catch": cause is None and found.step is not None,
    }


def describe(
    recording: Recording, report: schema.Report, catalog: Catalog, replays: Replays, switched: bool
) -> schema.Run:
    """`report` is the main call's, and lists the calls already."""
    timeline, error, nan = recording.timeline, recording.error, recording.first_nan
    names = {each["id"]: each["name"] for each in report["calls"]}
    seconds, step = _seconds(timeline.total()), _step_time(timeline)
    note = _NOTE + ("" if report["environment"]["device"].startswith("cpu") else _GPU_NOTE)
    if "fused" in seconds:
        note += " Fused passes are kernels that do work of more than one part of a whole step."
    if (unlisted := len(recording.calls) - len(names)) > 0:
        note += f" The list leaves out the {wording.counted(unlisted, 'cheapest call')}."
    is_stopped = error is not None and not issubclass(error, Exception)
    run: schema.Run = {
        "started": recording.started,
        "outcome": "finished" if error is None else "stopped" if is_stopped else "raised",
        "error": error.__name__ if error else "",
        "wall": sum(timeline.total().seconds.values()),
        "seconds": seconds,
        "compiled_seconds": recording.compiled_seconds,
        "steps": timeline.steps,
        "step_ends_at": recording.step_ends_at,
        "step": step,
        "estimate": step and _estimate(timeline, step, seconds["compile"], replays, names),
        "first_nan_step": nan.step if nan else None,
        "first_nan": _first_nan(nan, recording, set(names), catalog) if nan else None,
        "timeline": [_bar(bar, set(names)) for bar in timeline.bars],
        "events": [_event(mark, catalog) for mark in recording.marks],
        "hot_lines": list(_hot_lines(recording, catalog)),
        "loader_workers": recording.loader_workers,
        "verdict": [],
        "switched_since": switched,
        "note": note,
    }
    run["verdict"] = verdict.facts(run, recording.nan_checks)
    return run
