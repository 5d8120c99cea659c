"""All that has been found out about one compiled call."""

from __future__ import annotations

from dataclasses import dataclass

from thunderlab.ir import Trace
from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document import structure
from thunderlab.report.document.calls import sizes_of
from thunderlab.report.document.catalog import without_local_paths
from thunderlab.report.document.coverage import coverage
from thunderlab.report.document.dataflow import dataflow
from thunderlab.report.document.extensions import Surveyor
from thunderlab.report.document.structure import Describer
from thunderlab.report.profile.profiling_run import outside_effect
from thunderlab.runtime.pipeline import Program


@dataclass(frozen=True)
class Measurements:
    timings: schema.Timings
    memory: schema.Memory
    numerics: list[schema.Difference] | None
    # The earlier program's time and this one's, taken in turns.
    in_turns: tuple[schema.Spread, schema.Spread] | None


@dataclass(frozen=True)
class Earlier:
    """The program that a toggle replaced."""

    report: schema.Report
    program: Program


class Analysis:
    """One program of one cache entry, described and measured on one replay's inputs."""

    def __init__(
        self, call: Call, program: Program, sibling: Analysis | None, earlier: Earlier | None
    ) -> None:
        """`sibling` is an earlier analysis with the same replay."""
        cache_entry = call.cache_entry
        self.call, self.example_inputs, self.sizes = call, call.usage.example_inputs, sizes_of(call)
        self.describer: Describer = sibling.describer if sibling else Describer(self.sizes)
        self.surveyor: Surveyor = sibling.surveyor if sibling else Surveyor()
        self.cache_entry, self.program = cache_entry, program
        describer, self.earlier = self.describer, earlier
        self.forward, self.backward = self.program.forward_stages, self.program.backward_stages()
        self.finals = [stages[-1] for stages in (self.forward, self.backward) if stages]
        self.stages = [
            _python_stage("prologue", cache_entry.prologue, cache_entry.capture_seconds),
            *describer.stages("forward", self.forward),
            *describer.stages("backward", self.backward),
            _python_stage("epilogue", cache_entry.epilogue, 0.0),
        ]
        self.dataflow = dataflow(describer, program, self.forward, self.backward)
        self.decisions = structure.decisions([*self.forward, *self.backward])
        self.coverage = coverage(self.forward)
        self.forget_results()

    def forget_results(self) -> None:
        """They hold for the weights and data of their time, which later calls may have changed."""
        self.calls_seen = self.call.usage.calls
        self.measurements: Measurements | None = None
        self.diagnosis: schema.Diagnosis | None = None
        self.failure = ""

    @property
    def stage_positions(self) -> dict[Trace, int]:
        return {trace: at for at, trace in enumerate([*self.forward, *self.backward], start=1)}

    @property
    def compile_seconds(self) -> float:
        """What the calls waited for. The passes of a program from disk ran only for the viewer."""
        program = self.program
        passes = 0.0 if program.is_from_disk else sum(trace.seconds for trace in self.forward)
        waited = program.backward.seconds if program.backward else 0.0
        backward = waited or sum(trace.seconds for trace in self.backward)
        return self.cache_entry.capture_seconds + max(program.seconds, passes) + backward

    def kernel_state(self) -> list[tuple[int, str | None]]:
        """A GPU kernel learns its sources, or its fault, when it first runs."""
        kernels = (kernel for trace in self.finals for _, kernel in structure.kernel_nodes(trace))
        return [(len(kernel.sources), kernel.fault) for kernel in kernels]

    def obstacle(self) -> str:
        """Why the program cannot be replayed, if so."""
        if node := outside_effect(self.program):
            return f"It calls {node.op.name}, whose effect must not happen an extra time."
        if self.example_inputs.inputs() is None:
            return (
                "The inputs kept for replay are gone, so it cannot be measured: they were freed, "
                "or were too large to copy."
            )
        return ""


def _python_stage(phase: schema.Phase, code: object, seconds: float) -> schema.Stage:
    text = without_local_paths(str(code))
    return {"phase": phase, "name": phase, "seconds": seconds, "edits": [], "text": text}
