"""The live view of one compiled call: its report, and the measurements and switches behind it.

Any thread may use it. `progress(label, fraction)` is called often, and cancels the work by raising.
An action that cannot be done raises ValueError with words for the user.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from thunderlab.executors.registry import EXECUTORS, default_executors, resolve, skip_of
from thunderlab.ir import Kernel, Node
from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document.analysis import Analysis, Earlier
from thunderlab.report.document.assembly import assemble
from thunderlab.report.document.coverage import operations
from thunderlab.report.document.extensions import Switch, switches
from thunderlab.report.document.structure import kernel_nodes
from thunderlab.report.export.redaction import redacted
from thunderlab.report.profile import footprint
from thunderlab.report.profile.diagnosis import diagnose
from thunderlab.report.profile.measuring import measure
from thunderlab.report.profile.profiling_run import NO_RESULTS, ProfilingRun, Progress, profiling
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.report.profile.weighing import weigh
from thunderlab.report.ranks import communication
from thunderlab.report.scripts import script_text
from thunderlab.report.tuning import tuner
from thunderlab.report.tuning.results import Results
from thunderlab.report.views import ReportView
from thunderlab.runtime.compiled import CompiledFunction, Options, family
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import Choice, name_of, resolve_transforms

if TYPE_CHECKING:
    from thunderlab.report.subjects import Subject

SUPERSEDED = "Its cell has run again since, so this run stays as it is."
IN_TORCH = "Its Python depends on the last bits of a result, so only torch may run this call."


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
        self._results = Results()
        self.tunings = 0  # How many have finished, so that an output can catch up.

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
            self._results = Results()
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
            state += [self._results.version, EXECUTORS.version]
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
                report = assemble(function, options, analysis, switches, measuring, complete)
                if analysis is not None:
                    self._results.add_to(report, options, analysis.program.setup)
                self._report, self._analysis, self._state = report, analysis, state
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
        self.subject.owner_of(self.call).set_transforms(self._choices(transforms))

    def _choices(self, transforms: Iterable[Choice]) -> tuple[Choice, ...]:
        seen = self.subject.transforms_seen
        if not isinstance(transforms, str):
            transforms = [
                seen.get(each, each) if isinstance(each, str) else each for each in transforms
            ]
        return resolve_transforms(transforms)

    def _sharing_calls(self) -> list[Call]:
        """Those that a switch recompiles: the function's, or all of the cell's."""
        subject, owner = self.subject, self.subject.owner_of(self.call)
        if not isinstance(owner, CompiledFunction):
            return [each for each in subject.all_calls() if subject.owner_of(each) is owner]
        return [Call(f, each, each.usage) for f in family(owner) for each in f.cache_entries]

    def set_up(self, executors: Iterable[str], transforms: Iterable[Choice]) -> None:
        """Set both. If that fails or is interrupted, both are as they were."""
        self._before_a_change()
        owner, names = self.subject.owner_of(self.call), resolve(executors)
        choices, before = self._choices(transforms), owner.options
        programs = [(each.cache_entry, each.cache_entry.program) for each in self._sharing_calls()]
        steps: list[tuple[Callable[[Any], None], Any, Any]] = [
            (owner.set_executors, before.executors, names),
            (owner.set_transforms, before.transforms, choices),
        ]
        begun = []
        try:
            for change, old, new in steps:
                if new != old:
                    begun.append((change, old))
                    change(new)
        except BaseException:
            if any(entry.program is not program for entry, program in programs):
                for change, old in reversed(begun):
                    change(old)
            raise

    def switch(self, kind: str, name: str, on: bool) -> None:
        """Turn one executor or transform on or off. An executor goes back to where it was."""
        self._before_a_change()
        subject, names = self.subject, self.subject.owner_of(self.call).options.executors
        goes_off = kind == "executor" and not on and name in names
        if goes_off and not set(names) < set(subject.executor_order):
            subject.executor_order = names
        self.set_up(*self._switched(kind, name, on))

    def _switched(self, kind: str, name: str, on: bool) -> tuple[Sequence[str], Sequence[Choice]]:
        """The executors and the transforms that a switch leads to."""
        options, earlier = self.subject.owner_of(self.call).options, self.subject.executor_order
        names, transforms = options.executors, options.transforms
        if kind == "transform":
            others = [each for each in transforms if name_of(each) != name]
            is_on = len(others) < len(transforms)
            return names, transforms if on == is_on else [*others, name] if on else others
        EXECUTORS.require(name)
        if on == (name in names):
            return names, transforms
        if not on:
            return [each for each in names if name not in (each, skip_of(each))], transforms
        order = earlier if name in earlier else default_executors()
        before = order[: order.index(name)] if name in order else ()
        skips = [each for each in order if skip_of(each) == name]
        position = sum(each in before or bool(skip_of(each)) for each in names)
        return [*skips, *names[:position], name, *names[position:]], transforms

    def try_switch(
        self, kind: str, name: str, on: bool, progress: Progress | None = None
    ) -> list[schema.Change]:
        """What `switch` would do to time, memory and error. The function stays as it is."""
        with self._replaying() as (analysis, present):
            executors, transforms = self._switched(kind, name, on)
            program = analysis.program
            setup = Setup.of(executors, self._choices(transforms), program.unfused)
            with profiling(trial_program(program, setup), present.originals) as other:
                changes = weigh(present, other, progress or _unwatched)["changes"]
            self._results.note_tried(program.setup, kind, name, setup, changes)
        self.current()
        return changes

    def tune(
        self,
        budget: float = tuner.DEFAULT_BUDGET,
        *,
        executors: Iterable[str] | None = None,
        transforms: Iterable[str] | None = None,
        progress: Progress | None = None,
    ) -> tuner.Tuned:
        """Search the executors for about `budget` seconds at most, and keep the fastest choice.

        It also measures each transform, and applies none. `executors` and `transforms` limit which
        are tried. If it is interrupted or fails, nothing has changed.
        """
        request = tuner.Request.of(budget, executors, transforms, self._switches())
        with self.function.lock:
            with self._replaying() as (analysis, run):
                options, calls = self.subject.owner_of(self.call).options, self._sharing_calls()
                if analysis.program.executors != options.executors:
                    raise ValueError(IN_TORCH)
                others = [each for each in calls if each.cache_entry is not analysis.cache_entry]
                found = tuner.search(run, options, others, request, progress or _unwatched)
            if found.document["gain"] is not None:
                self.set_up(found.options.executors, options.transforms)
            self._results.note_tuned(found)
            self.tunings += 1
            report = self.current()
        shown = report.get("tuning", found.document)
        return tuner.Tuned(shown, redacted({**report, "tuning": shown})["tuning"], found.options)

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
