"""Executors are chosen for a whole function or cell, so its other calls must not lose by them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from thunderlab.recording.recorder import Call
from thunderlab.report.document.calls import sizes_of
from thunderlab.report.profile import footprint
from thunderlab.report.profile.profiling_run import (
    has_custom_backward,
    outside_effect,
    profiling,
)
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.report.tuning import evidence
from thunderlab.report.tuning.bench import Bench, fingerprint
from thunderlab.report.tuning.budget import Budget
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup

_SECONDS = 0.2


def unreplayed_backward(program: Program) -> str:
    if program.backward is not None and has_custom_backward(program):
        return "has a backward pass that calls your own code, and so cannot be timed"
    return ""


def objection(calls: Iterable[Call], executors: Sequence[str], budget: Budget) -> str:
    """Why these executors must not be kept, if so. Raises `Wrong`."""
    for call in calls:
        if harm := _harm(call, executors, budget):
            return f"another compiled call, of {call.function.name}, {harm}"
    return ""


def _harm(call: Call, executors: Sequence[str], budget: Budget) -> str:
    budget.check()
    present = call.cache_entry.program
    if reason := unreplayed_backward(present):
        return reason
    program = trial_program(present, Setup.of(executors, present.setup.transforms, present.unfused))
    if fingerprint(program) == fingerprint(present):
        return ""
    inputs = call.usage.example_inputs.inputs()
    if inputs is None or call.cache_entry.communicates or outside_effect(present):
        return "would change too, and cannot be replayed"
    if footprint.excess(present, sizes_of(call), 0):
        return "would change too, and replaying it takes more memory than it did"
    with profiling(present, inputs) as run:
        bench = Bench(run, budget)
        for each in (present, program):
            bench.warm_up(each)
        bench.require_right(program)
        time, before = bench.time(program, present, rounds=evidence.MIN_ROUNDS, seconds=_SECONDS)
    return "would be slower" if evidence.speed(time, before) == "slower" else ""
