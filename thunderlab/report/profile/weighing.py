"""What one switch costs and gains: the program with it and without it, side by side."""

from __future__ import annotations

import functools

from thunderlab.ir.interpreter import Observer
from thunderlab.report import schema
from thunderlab.report.document import verdict, wording
from thunderlab.report.profile.memory import footprint
from thunderlab.report.profile.numerics import differences
from thunderlab.report.profile.profiling_run import ProfilingRun, Progress
from thunderlab.report.profile.timing import spread_of
from thunderlab.util.timer import time_calls

_BUDGET, _ROUNDS = 1.0, 5


def weigh(off: ProfilingRun, on: ProfilingRun, progress: Progress) -> schema.Effect:
    errors, footprints = [], []
    for position, profiling_run in enumerate((off, on)):
        progress("Comparing with eager", 0.2 * position)
        profiling_run.reset()
        expected = profiling_run.named(*profiling_run.eager(Observer()))
        profiling_run.reset()
        found = differences(profiling_run, profiling_run.named(*profiling_run.compiled()), expected)
        del expected
        errors.append(found)
        footprints.append(footprint(profiling_run))
    poll = functools.partial(progress, "Timing both in turns", 0.6)
    for profiling_run in off, on:
        profiling_run.warm_up(profiling_run.program, poll)
    timings = time_calls(
        {each: functools.partial(off.compiled, each.program) for each in (off, on)},
        device=off.device,
        budget=_BUDGET,
        min_rounds=_ROUNDS,
        between_samples=poll,
        reset=off.reset if off.changes_state else None,
    )
    before, after = (
        schema.Side(time=spread_of(time), peak=peak, saved=saved, error=verdict.worst_error(found))
        for time, (peak, saved), found in zip(timings.values(), footprints, errors, strict=True)
    )
    changes = [
        verdict.time_change(before["time"], after["time"]),
        verdict.size_change("Peak memory", before["peak"], after["peak"]),
    ]
    if before["saved"] or after["saved"]:
        changes.append(verdict.size_change("Saved for backward", before["saved"], after["saved"]))
    for label, is_gradient in (("Error of results", False), ("Error of gradients", True)):
        sides = [
            [d for d in side if d["name"].startswith("gradient") == is_gradient] for side in errors
        ]
        if all(sides):
            changes.append(_error_change(label, *sides))
    return {"off": before, "on": after, "changes": changes}


def _error_change(
    label: str, before: list[schema.Difference], after: list[schema.Difference]
) -> schema.Change:
    old, new = (verdict.worst_error(side) for side in (before, after))
    texts = ["not finite" if e is None else f"{e:.1e}" if e else "none" for e in (old, new)]
    if all(each["matches"] for each in after):
        return verdict.change(label, texts[0], texts[1], "within rounding")
    wrong = sum(not each["matches"] for each in after)
    difference = f"beyond rounding in {wrong} of {wording.counted(len(after), 'tensor')}"
    return verdict.change(label, texts[0], texts[1], difference, "warning")
