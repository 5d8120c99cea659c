"""Builds, checks and times candidates on the example inputs of one call."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator

from thunderlab.ir import CheckFailed, Kernel, Trace
from thunderlab.ir.interpreter import Observer
from thunderlab.report import schema
from thunderlab.report.document.structure import kernel_nodes
from thunderlab.report.profile.numerics import differences, judge
from thunderlab.report.profile.profiling_run import (
    ProfilingRun,
    Results,
    has_custom_backward,
    precision_of,
    profiling,
)
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.report.tuning.budget import Budget, Checking
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.util.timer import Timing, time_calls

_CALLS_TO_RECORD_A_GRAPH = 3


class Wrong(Exception):
    """A candidate does not give the results that it should."""


def _finals(program: Program) -> list[Trace]:
    backward = [] if has_custom_backward(program) else program.backward_stages()
    return [program.forward_stages[-1], *backward[-1:]]


def kernels_of(program: Program) -> list[Kernel]:
    return [kernel for trace in _finals(program) for _, kernel in kernel_nodes(trace)]


def fingerprint(program: Program) -> bytes:
    """Equal for setups that come to the same code, of which one is enough to time."""
    traces = [*_finals(program), *(kernel.region for kernel in kernels_of(program))]
    return hashlib.sha256("\n".join(map(str, traces)).encode(errors="replace")).digest()


class Bench:
    """Candidates are programs of their own, so the function's stays as it is."""

    def __init__(self, run: ProfilingRun, budget: Budget) -> None:
        self.run, self.budget, self.present = run, budget, run.program

    def build(self, setup: Setup) -> Program:
        self.budget.check()
        program = trial_program(self.present, setup)
        self.budget.check()
        return program

    @contextlib.contextmanager
    def stepping(self, program: Program) -> Iterator[ProfilingRun]:
        """For running `program` node by node."""
        self.run.reset()
        with profiling(program, self.run.originals) as run:
            try:
                yield run
                return
            except CheckFailed as error:  # `profiling` would blame the weights, not the candidate.
                failure = error
        raise failure

    def warm_up(self, program: Program) -> None:
        """Until it runs as it will from then on."""
        with self.stepping(program) as run:
            run.stepwise(Checking(self.budget))
        for _ in range(_CALLS_TO_RECORD_A_GRAPH if "cudagraphs" in program.executors else 0):
            self._results(program)
        self.run.warm_up(program, self.budget.check)

    def _results(self, program: Program) -> Results:
        self.budget.check()
        self.run.reset()
        return self.run.named(*self.run.compiled(program))

    @functools.cached_property
    def _in_eager(self) -> Results:
        self.run.reset()
        return self.run.named(*self.run.eager(Observer()))

    def against_eager(self, program: Program) -> list[schema.Difference]:
        expected = self._in_eager
        return differences(self.run, self._results(program), expected)

    @functools.cached_property
    def _transformed_in_torch(self) -> Results:
        return self._results(self.build(Setup.of(["torch"], self.present.setup.transforms, ())))

    def require_right(self, program: Program) -> None:
        """For a program with the function's transforms, whose own error is no fault of it."""
        wrong = [each for each in self.against_eager(program) if not each["matches"]]
        problem = wrong and f"{wrong[0]['name']} differs from eager's: {wrong[0]['note']}"
        if wrong and program.setup.transforms:
            expected, precision = self._transformed_in_torch, precision_of(program.shared.early[-1])
            verdicts = judge(self._results(program), expected, precision, dict)
            problems = (
                f"{name} differs from the transformed trace's in torch: {verdict.description}"
                for name, verdict in verdicts.items()
                if not verdict.matches
            )
            problem = next(problems, "")
        if problem:
            raise Wrong(problem)
        # Torch answers for a dropped kernel, so the results alone would not show it.
        known = {(each.executor, each.fault) for each in kernels_of(self.present)}
        for kernel in kernels_of(program):
            if kernel.fault and (kernel.executor, kernel.fault) not in known:
                raise Wrong(f"{kernel.name} was dropped: {kernel.fault}")

    def time(self, *programs: Program, rounds: int, seconds: float) -> list[Timing]:
        """In turns, for at least `rounds`."""
        timings = time_calls(
            {each: functools.partial(self.run.compiled, each) for each in programs},
            device=self.run.device,
            budget=seconds,
            warmup=0,
            min_rounds=rounds,
            between_samples=self.budget.check,
            reset=self.run.reset if self.run.changes_state else None,
        )
        return [timings[each] for each in programs]
