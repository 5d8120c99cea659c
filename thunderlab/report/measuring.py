"""Takes all the measurements of a call, in as few replays as they allow."""

from __future__ import annotations

import time

from thunderlab.measure.timer import wait_for
from thunderlab.report.analysis import Analysis, Measurements
from thunderlab.report.memory import measure_memory, with_peak
from thunderlab.report.numerics import differences
from thunderlab.report.own_function import whole_calls
from thunderlab.report.rehearsal import Progress, Rehearsal
from thunderlab.report.stepping import Observer
from thunderlab.report.timing import measure_time


def measure(analysis: Analysis, rehearsal: Rehearsal, progress: Progress) -> Measurements:
    catalog = analysis.describer.catalog
    progress("Replaying in eager", 0.0)
    eager_peak: int | None
    returned, eager_peak = with_peak(rehearsal, lambda: rehearsal.eager(Observer()))
    expected = rehearsal.named(*returned)
    del returned

    progress("Comparing the results", 0.1)
    rehearsal.reset()
    numerics = None
    if not rehearsal.communicates:
        numerics = differences(rehearsal, rehearsal.named(*rehearsal.compiled()), expected)
    expected = {name: tensor for name, tensor in expected.items() if name.startswith("output")}
    calls = whole_calls(analysis.replay, rehearsal, expected)
    del expected
    if any(origin.checkpoint for node in rehearsal.captured.nodes for origin in node.origins):
        # The captured operations save all that eager would have recomputed.
        eager_peak = with_peak(rehearsal, calls[1])[1] if calls else None

    progress("Following the memory", 0.25)
    names = {
        v: name for trace in analysis.finals for v, name in analysis.describer.names(trace).items()
    }
    started = time.perf_counter()
    memory = measure_memory(rehearsal, catalog, names, eager_peak)
    wait_for(rehearsal.device)
    step_seconds = time.perf_counter() - started

    timings, in_turns = measure_time(
        rehearsal,
        catalog,
        calls,
        analysis.earlier.program if analysis.earlier else None,
        step_seconds,
        lambda label, fraction: progress(label, 0.35 + 0.6 * fraction),
    )
    return Measurements(timings, memory, numerics, in_turns)
