"""Takes all the measurements of a call, in as few replays as they allow."""

from __future__ import annotations

import time

from thunderlab.ir.interpreter import Observer
from thunderlab.report.document.analysis import Analysis, Measurements
from thunderlab.report.profile.memory import measure_memory, with_peak
from thunderlab.report.profile.numerics import differences
from thunderlab.report.profile.own_function import whole_calls
from thunderlab.report.profile.profiling_run import ProfilingRun, Progress
from thunderlab.report.profile.timing import measure_time
from thunderlab.util.timer import wait_for


def measure(analysis: Analysis, profiling_run: ProfilingRun, progress: Progress) -> Measurements:
    catalog = analysis.describer.catalog
    progress("Replaying in eager", 0.0)
    eager_peak: int | None
    returned, eager_peak = with_peak(profiling_run, lambda: profiling_run.eager(Observer()))
    expected = profiling_run.named(*returned)
    del returned

    progress("Comparing the results", 0.1)
    profiling_run.reset()
    numerics = None
    if not profiling_run.communicates:
        numerics = differences(
            profiling_run, profiling_run.named(*profiling_run.compiled()), expected
        )
    expected = {name: tensor for name, tensor in expected.items() if name.startswith("output")}
    calls = whole_calls(analysis.example_inputs, profiling_run, expected)
    del expected
    if any(origin.checkpoint for node in profiling_run.captured.nodes for origin in node.origins):
        # The captured operations save all that eager would have recomputed.
        eager_peak = with_peak(profiling_run, calls[1])[1] if calls else None

    progress("Following the memory", 0.25)
    names = {
        v: name for trace in analysis.finals for v, name in analysis.describer.names(trace).items()
    }
    started = time.perf_counter()
    arguments = analysis.example_inputs.argument_positions
    memory = measure_memory(profiling_run, catalog, names, eager_peak, arguments)
    wait_for(profiling_run.device)
    step_seconds = time.perf_counter() - started

    timings, in_turns = measure_time(
        profiling_run,
        catalog,
        calls,
        analysis.earlier.program if analysis.earlier else None,
        step_seconds,
        lambda label, fraction: progress(label, 0.35 + 0.6 * fraction),
    )
    return Measurements(timings, memory, numerics, in_turns)
