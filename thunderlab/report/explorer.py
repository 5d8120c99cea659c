"""The live view of one compiled call: its report, and the measurements and switches behind it.

Any thread may use it. `progress(label, fraction)` is called often, and cancels the work by raising.
An action that cannot be done raises ValueError with words for the user.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from thunderlab.executors.registry import default_executors
from thunderlab.ir import Kernel, Node
from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document.analysis import Analysis, Earlier
from thunderlab.report.document.assembly import assemble
from thunderlab.report.document.coverage import operations
from thunderlab.report.document.extensions import Switch, switches
from thunderlab.report.document.structure import kernel_nodes
from thunderlab.report.profile import footprint
from thunderlab.report.profile.diagnosis import diagnose
from thunderlab.report.profile.measuring import measure
from thunderlab.report.profile.profiling_run import NO_RESULTS, ProfilingRun, Progress, profiling
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.report.profile.weighing import weigh
from thunderlab.report.ranks import communication
from thunderlab.report.scripts import script_text
from thunderlab.report.views import ReportView
from thunderlab.runtime.compiled import CompiledFunction, Options, family
from thunderlab.runtime.pipeline import Program
from thunderlab.transforms.registry import Choice, name_of

if TYPE_CHECKING:
    from thunderlab.report.subjects import Subject

SUPERSEDED = "Its cell has run again since, so this run stays as it is."


def _unwatched(label: str, fraction: float) -> None:
    pass


def _kernel_of(analysis: Analysis, node_id: int) -> tuple[Node, Kernel]:
    for node, kernel in (pair for trace in analysis.finals for pair in kernel_nodes(trace)):
        if node.id == node_id:
            return node, kernel
    raise ValueError(f"Node {node_id} is not a kernel of the current program.")


class Explorer(ReportView):
    """Describes `call`, or else whichever of the subject's calls has taken the most time."""

    def __init__(self, subject: Subject, call: Call | None = None) -> None:
        self.subject, self._thunderlab_call = subject, call
        # Not the function's lock: the report stays readable while a measurement holds that.
        self._lock = threading.RLock()
        self._analysis: Analysis | None = None
        self._report: schema.Report | None = None
        self._state: object = None
        self._frozen: tuple[Options, Program | None] | None = None

    @property
    def call(self) -> Call | None:
        return self._thunderlab_call or next(iter(self.subject.calls()), None)

    @property
    def calls(self) -> Sequence[Explorer]:
        return self.subject.explorers()

    @property
    def function(self) -> CompiledFunction:
        return self.subject.function_of(self.call)

    @property
    def _thunderlab(self) -> CompiledFunction:
        """So that `last_traces` and its like take an explorer, which is what the magic binds."""
        return self.function

    @property
    def is_frozen(self) -> bool:
        return self._frozen is not None

    def freeze(self) -> None:
        """From now on it describes what it does now, whatever becomes of the function."""
        with self._lock:
            if self._frozen is None:
                call = self.call
                self._frozen = self.function.options, call and call.cache_entry.program
                self._state = None

    def _follow(self, call: Call, program: Program) -> Analysis:
        known = self._analysis
        if known is None or known.example_inputs is not call.usage.example_inputs:
            return Analysis(call, program, None, None)
        if known.program is not program:
            assert self._report is not None
            return Analysis(call, program, known, Earlier(self._report, known.program))
        if not self.is_frozen and known.backward != program.backward_stages():
            return Analysis(call, program, known, known.earlier)
        if known.calls_seen != call.usage.calls:
            known.forget_results()
        return known

    def _switches(self) -> list[Switch]:
        seen = self.subject.transforms_seen
        seen |= {name_of(each): each for each in self.function.options.transforms}
        return switches(seen)

    def _measuring(self, analysis: Analysis | None) -> schema.Measuring:
        if analysis is None:
            return {"state": "impossible", "reason": "Nothing was compiled."}
        if analysis.measurements is not None:
            return {"state": "done", "reason": ""}
        if reason := SUPERSEDED if self.is_frozen else analysis.obstacle() or analysis.failure:
            return {"state": "impossible", "reason": reason}
        others = (each for each in self.subject.calls() if each.usage is not analysis.call.usage)
        reason = footprint.excess(
            analysis.program, analysis.sizes, self.subject.state_bytes(others)
        )
        return {"state": "on request" if reason else "due", "reason": reason}

    def current(self) -> schema.Report:
        """The very same object until something changes."""
        with self._lock:
            if self.is_frozen and self._report is not None and self._state is not None:
                return self._report
            call, function = self.call, self.function
            options, program = self._frozen or (function.options, call and call.cache_entry.program)
            analysis = self._follow(call, program) if call and program else None
            members, switches = family(function), self._switches()
            state: list[Any] = [analysis, options, self.subject.state()]
            state += [(each, each.record()) for each in switches]
            state += [(each.hits, each.misses, tuple(each.events)) for each in members]
            if analysis is not None:
                state += [id(analysis.measurements), id(analysis.diagnosis), analysis.failure]
                state += [analysis.kernel_state(), analysis.obstacle(), analysis.surveyor.version]
                state.append(analysis.cache_entry.prologue.shape_env.version)
            state.append(communication.state(members))
            if self._report is None or state != self._state:
                complete = functools.partial(self.subject.complete, self is self.subject.main)
                measuring = self._measuring(analysis)
                self._report = assemble(function, options, analysis, switches, measuring, complete)
                self._analysis, self._state = analysis, state
            return self._report

    @property
    def report(self) -> schema.Report:
        """The data, measured first if it can be. The verdict says why not."""
        with self.function.lock:
            if self.current()["measuring"]["state"] in ("due", "on request"):
                try:
                    self.measure()
                except ValueError as error:
                    self._current_analysis().failure = str(error)
            return self.current()

    def _current_analysis(self) -> Analysis:
        self.current()
        if self._analysis is None:
            raise ValueError(f"Nothing of {self.function.name} has been compiled.")
        return self._analysis

    def _before_a_change(self) -> None:
        if self.is_frozen:
            raise ValueError(SUPERSEDED)
        self.current()

    @contextlib.contextmanager
    def _replaying(self, *, needs_results: bool = True) -> Iterator[tuple[Analysis, ProfilingRun]]:
        self._before_a_change()
        with self.function.lock, self._current_analysis().call.function.lock:
            analysis = self._current_analysis()
            inputs = analysis.example_inputs.inputs()
            if inputs is None or analysis.obstacle():
                raise ValueError(analysis.obstacle())
            if needs_results and analysis.cache_entry.communicates:
                raise ValueError(NO_RESULTS)
            with profiling(analysis.program, inputs) as profiling_run:
                yield analysis, profiling_run

    def measure(self, progress: Progress | None = None) -> None:
        """Measure time, memory and accuracy afresh."""
        with self._replaying(needs_results=False) as (analysis, profiling_run):
            analysis.measurements = measure(analysis, profiling_run, progress or _unwatched)
            analysis.failure = ""
            self.subject.note_measured(analysis)
        self.current()

    def diagnose(self, progress: Progress | None = None) -> schema.Diagnosis:
        """The run's first NaN. Without one, a replay's first NaN or drift, and what causes it."""
        if self.subject.has_nan and (recorded := self.current()["diagnosis"]) is not None:
            return recorded
        with self._replaying() as (analysis, profiling_run):
            catalog, positions = analysis.describer.catalog, analysis.stage_positions
            analysis.diagnosis = diagnose(profiling_run, catalog, positions, progress or _unwatched)
        self.current()
        return analysis.diagnosis

    def set_executors(self, names: Iterable[str] | None) -> None:
        """Recompiles without measuring. The program that it replaces becomes `comparison`."""
        self._before_a_change()
        self.subject.owner_of(self.call).set_executors(names)

    def set_transforms(self, transforms: Iterable[Choice]) -> None:
        """A name may also be that of a transform that it has had, and that is not registered."""
        self._before_a_change()
        seen = self.subject.transforms_seen
        if not isinstance(transforms, str):
            transforms = [
                seen.get(each, each) if isinstance(each, str) else each for each in transforms
            ]
        self.subject.owner_of(self.call).set_transforms(transforms)

    def switch(self, kind: str, name: str, on: bool) -> None:
        """Turn one executor or transform on or off. An executor goes back to where it was."""
        self._before_a_change()
        options, subject = self.subject.owner_of(self.call).options, self.subject
        if kind == "transform":
            others = [each for each in options.transforms if name_of(each) != name]
            if on != (len(others) < len(options.transforms)):
                self.set_transforms([*others, name] if on else others)
            return
        names = list(options.executors)
        if name in names and not on:
            if not set(names) < set(subject.executor_order):
                subject.executor_order = tuple(names)
            names.remove(name)
        elif on and name not in names:
            order = (
                subject.executor_order if name in subject.executor_order else default_executors()
            )
            before = order[: order.index(name)] if name in order else ()
            names.insert(sum(each in before for each in names), name)
        else:
            return
        self.set_executors(names)

    def weigh(
        self, name: str, progress: Progress | None = None, *, kind: str | None = None
    ) -> schema.Effect:
        """Time, memory and error with and without a transform, or an executor of yours.

        The function itself stays as it is.
        """
        known = [each for each in self._switches() if kind in (None, each.kind)]
        switch = next((each for each in known if each.name == name), None)
        if switch is None:
            valid = ", ".join(each.name for each in known)
            raise ValueError(f"{name!r} cannot be weighed; the valid names are {valid}.")
        with self._replaying() as (analysis, present):
            setup, is_on = analysis.program.setup, switch.is_on(analysis.program.setup)
            program = trial_program(analysis.program, switch.set(setup, on=not is_on))
            with profiling(program, present.originals) as other:
                off, on = (other, present) if is_on else (present, other)
                effect = weigh(off, on, progress or _unwatched)
            analysis.surveyor.remember(switch, setup, effect)
        self.current()
        return effect

    def unfuse(self, kernel_node: int) -> None:
        """Leave the operations of one kernel to torch."""
        with self.function.lock:
            analysis = self._current_analysis()
            inside = {
                node.id for node, _ in operations(_kernel_of(analysis, kernel_node)[1].region)
            }
            self._set_unfused(analysis.program.unfused | inside)

    def script(self, kernel_node: int) -> str:
        """A script that runs one kernel on made-up inputs, and needs only torch."""
        analysis = self._current_analysis()
        return script_text(analysis.program, _kernel_of(analysis, kernel_node)[0], analysis.sizes)

    def fuse_again(self) -> None:
        self._set_unfused(frozenset())

    def _set_unfused(self, nodes: frozenset[int]) -> None:
        self._before_a_change()
        shown = self._current_analysis().call.function
        shown.set_executors(shown.executors, unfused=nodes)

    def free_replay(self) -> None:
        """Let go of the inputs kept for measuring. What has been measured stays."""
        for call in self.subject.all_calls():
            with call.function.lock:
                call.usage.example_inputs.free()
