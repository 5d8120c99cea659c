"""`explore` and `load`: a compiled function's report, and what can be done with it."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thunderlab.ir import Kernel, Node
from thunderlab.report import charts, communication, ranks, schema
from thunderlab.report.coverage import operations
from thunderlab.report.diagnosis import diagnose
from thunderlab.report.document import Earlier, Run, assemble, family
from thunderlab.report.extensions import Switch, switches
from thunderlab.report.graph import as_svg, stage_graph
from thunderlab.report.loading import read_report
from thunderlab.report.measuring import measure
from thunderlab.report.redaction import redacted
from thunderlab.report.rehearsal import NO_RESULTS, Progress, Rehearsal, rehearsing
from thunderlab.report.scripts import script_text
from thunderlab.report.structure import kernel_nodes
from thunderlab.report.summary import summary
from thunderlab.report.twins import trial_program
from thunderlab.report.weighing import weigh
from thunderlab.runtime.compiled import CompiledFunction, compiled_function
from thunderlab.runtime.optimizers import STEP_NAMES
from thunderlab.transforms.registry import Choice, name_of

if TYPE_CHECKING:
    import graphviz
    from plotly.graph_objects import Figure

Location = str | os.PathLike[str]

_CHROME_TRACE = ".trace.json"
_SUFFIXES = (".html", _CHROME_TRACE, ".json", ".svg", ".dot")
_creating = threading.Lock()


class ReportView:
    """What a live report and a saved one both offer."""

    function: CompiledFunction | None = None

    def current(self) -> schema.Report:
        """What is known now. It measures nothing."""
        raise NotImplementedError

    @property
    def report(self) -> schema.Report:
        """The data, as docs/report-format.md describes it."""
        return self.current()

    def graph(self, stage: int | str = -1, phase: str = "forward") -> graphviz.Digraph:
        """A stage, by name or position, with each fused region as a cluster."""
        return stage_graph(redacted(self.current()), phase, stage)

    def timings(self, by: str = "kernel") -> Figure:
        """Measured time by "kernel", "module" or "line"."""
        return charts.timings_figure(redacted(self.report), by)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the viewer (.html), the report (.json), the final forward graph (.svg, .dot) or
        a timeline for Perfetto (.trace.json).
        """
        path = Path(path).expanduser()
        suffix = next(filter(path.name.lower().endswith, _SUFFIXES), None)
        if suffix is None:
            raise ValueError(
                f"cannot save as {path.name!r}: end the name in {', '.join(_SUFFIXES)}"
            )
        path.write_bytes(self._exported(suffix))

    def _exported(self, suffix: str) -> bytes:
        if suffix == ".svg":
            return as_svg(self.graph())
        if suffix == ".dot":
            text = self.graph().source
        elif suffix == ".html":
            from thunderlab.report.html import render_page

            text = render_page(redacted(self.report))
        else:
            report = redacted(self.report)
            document = charts.chrome_trace(report) if suffix == _CHROME_TRACE else report
            text = json.dumps(document, allow_nan=False, separators=(",", ":"))
        return text.encode("utf-8", errors="backslashreplace")

    def __str__(self) -> str:
        return summary(self.report)

    def __repr__(self) -> str:
        return summary(self.current())


class SavedReport(ReportView):
    def __init__(self, report: schema.Report) -> None:
        self._report = report

    def current(self) -> schema.Report:
        return self._report


def _unwatched(label: str, fraction: float) -> None:
    pass


def _kernel_of(run: Run, node_id: int) -> tuple[Node, Kernel]:
    for node, kernel in (pair for trace in run.finals for pair in kernel_nodes(trace)):
        if node.id == node_id:
            return node, kernel
    raise ValueError(f"Node {node_id} is not a kernel of the current program.")


class Explorer(ReportView):
    """Follows the variant that a compiled function ran last.

    If the function runs natively, it follows the largest module that was compiled inside it.
    """

    function: CompiledFunction

    def __init__(self, function: CompiledFunction) -> None:
        self.function = function
        # A replay refers to the weights weakly. Whoever keeps a view wants them to stay.
        self.subject: object = None
        # Not the function's lock: the report stays readable while a measurement holds that.
        self._lock = threading.RLock()
        self._run: Run | None = None
        self._report: schema.Report | None = None
        self._state: object = None
        # So that one which is not registered, or has settings, can be switched on again.
        self._transforms_seen: dict[str, Choice] = {}

    @property
    def _thunderlab(self) -> CompiledFunction:
        """So that `last_traces` and its like take an explorer, which is what the magic binds."""
        return self.function

    def _shown(self) -> CompiledFunction:
        if (latest := self.function.latest).last is not None:
            return latest

        def size(member: CompiledFunction) -> int:
            if member.last is None:
                return -1
            is_optimizer = member.name in STEP_NAMES
            return 0 if is_optimizer else len(member.last.program.forward_stages[0].nodes)

        return max(family(self.function), key=size)

    def _follow(self, shown: CompiledFunction) -> Run | None:
        variant, run = shown.last, self._run
        if variant is None:
            return None
        if run is None or run.variant is not variant:
            return Run(variant, None, None)
        if run.program is not variant.program:
            assert self._report is not None
            return Run(variant, run, Earlier(self._report, run.program))
        if run.backward != run.program.backward_stages():
            return Run(variant, run, run.earlier)
        return run

    def _switches(self) -> list[Switch]:
        self._transforms_seen |= {name_of(each): each for each in self.function.options.transforms}
        return switches(self._transforms_seen)

    def current(self) -> schema.Report:
        with self._lock:
            shown = self._shown()
            run = self._follow(shown)
            state: list[Any] = [run, shown.hits, shown.misses, self.function.options]
            switches = self._switches()
            state += [(each, each.record()) for each in switches]
            state += [tuple(member.events) for member in family(self.function)]
            if run is not None:
                found = id(run.measurements), id(run.diagnosis), run.failure
                state += [found, run.kernel_state(), run.obstacle(), run.surveyor.version]
                state.append(run.variant.prologue.constraints.version)
            state.append(communication.state(family(self.function)))
            if self._report is None or state != self._state:
                self._report = assemble(self.function, shown, run, switches)
                self._run, self._state = run, state
            return self._report

    @property
    def report(self) -> schema.Report:
        """The data, measured first if it can be. The verdict says why not."""
        with self.function.lock:
            self.current()
            run = self._run
            if run is not None and not (run.measurements or run.failure or run.obstacle()):
                try:
                    self.measure()
                except ValueError as error:
                    run.failure = str(error)
            return self.current()

    def _current_run(self) -> Run:
        self.current()
        if self._run is None:
            raise ValueError(f"Nothing of {self.function.name} has been compiled.")
        return self._run

    @contextlib.contextmanager
    def _replaying(self, *, needs_results: bool = True) -> Iterator[tuple[Run, Rehearsal]]:
        with self.function.lock, self._shown().lock:
            run = self._current_run()
            inputs = run.variant.replay.inputs()
            if inputs is None or run.obstacle():
                raise ValueError(run.obstacle())
            if needs_results and run.variant.communicates:
                raise ValueError(NO_RESULTS)
            with rehearsing(run.program, inputs) as rehearsal:
                yield run, rehearsal

    def measure(self, progress: Progress | None = None) -> None:
        """Measure time, memory and accuracy afresh. `progress` may raise to cancel."""
        with self._replaying(needs_results=False) as (run, rehearsal):
            run.measurements = measure(run, rehearsal, progress or _unwatched)
            run.failure = ""
        self.current()

    def diagnose(self, progress: Progress | None = None) -> schema.Diagnosis:
        """Find the first NaN, infinity or drift from eager, and what causes it."""
        with self._replaying() as (run, rehearsal):
            catalog, positions = run.describer.catalog, run.stage_positions
            run.diagnosis = diagnose(rehearsal, catalog, positions, progress or _unwatched)
        self.current()
        return run.diagnosis

    def set_executors(self, names: Iterable[str]) -> None:
        self.current()
        self.function.set_executors(names)

    def set_transforms(self, names: Iterable[str]) -> None:
        """Those that are on already keep their order."""
        self.current()
        wanted, present = list(names), self.function.options.transforms
        kept = [each for each in present if name_of(each) in wanted]
        added = [name for name in wanted if name not in map(name_of, present)]
        self.function.set_transforms([*kept, *(self._transforms_seen.get(n, n) for n in added)])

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
        with self._replaying() as (run, present):
            setup, is_on = run.program.setup, switch.is_on(run.program.setup)
            program = trial_program(run.program, switch.set(setup, on=not is_on))
            with rehearsing(program, present.originals) as other:
                off, on = (other, present) if is_on else (present, other)
                effect = weigh(off, on, progress or _unwatched)
            run.surveyor.remember(switch, setup, effect)
        self.current()
        return effect

    def unfuse(self, kernel_node: int) -> None:
        """Leave the operations of one kernel to torch."""
        with self.function.lock:
            run = self._current_run()
            inside = {node.id for node, _ in operations(_kernel_of(run, kernel_node)[1].region)}
            self._set_unfused(run.program.unfused | inside)

    def script(self, kernel_node: int) -> str:
        """A script that runs one kernel on made-up inputs, and needs only torch."""
        run = self._current_run()
        return script_text(run.program, _kernel_of(run, kernel_node)[0])

    def fuse_again(self) -> None:
        self.current()
        self._set_unfused(frozenset())

    def _set_unfused(self, nodes: frozenset[int]) -> None:
        shown = self._shown()
        shown.set_executors(shown.executors, unfused=nodes)

    def free_replay(self) -> None:
        """Let go of the inputs kept for measuring. What has been measured stays."""
        for member in family(self.function):
            with member.lock:
                for variant in member.variants:
                    variant.replay.free()


def entries(function: CompiledFunction) -> list[CompiledFunction]:
    """What a viewer lists: after `generate`, its phases, with the latest first."""
    phases = [child for child in function.children if child.phase]
    listed = phases if phases and function.last is None else [function, *phases]
    return sorted(listed, key=lambda each: each is not function.latest)


def explorer_for(function: CompiledFunction) -> Explorer:
    with _creating:
        if function.explorer is None:
            function.explorer = Explorer(function)
        explorer: Explorer = function.explorer
        return explorer


def explore(fast: Any) -> Explorer:
    """The viewer of a function or module that `jit` returned. Its `report` is the data."""
    explorer = explorer_for(compiled_function(fast))
    explorer.subject = fast
    return explorer


def load(paths: Location | Iterable[Location]) -> SavedReport:
    """A report that was saved as JSON, or those of several ranks as one."""
    if isinstance(paths, str | os.PathLike):
        return SavedReport(read_report(Path(paths).expanduser()))
    files = [Path(path).expanduser() for path in paths]
    return SavedReport(ranks.together([(str(file), read_report(file)) for file in files]))
