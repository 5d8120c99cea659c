"""Assembles the report from what the compiler recorded and what has been measured so far."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.executors.registry import default_executors
from thunderlab.ir import Trace
from thunderlab.report import communication, schema, structure, symbols, verdict
from thunderlab.report.catalog import Catalog, without_local_paths
from thunderlab.report.coverage import coverage
from thunderlab.report.extensions import Surveyor, Switch, described
from thunderlab.report.findings import findings
from thunderlab.report.rehearsal import NO_RESULTS, main_device, outside_effect
from thunderlab.report.structure import Describer
from thunderlab.report.timing import describe_device
from thunderlab.runtime.compiled import CompiledFunction, Options
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.records import Event, Variant
from thunderlab.runtime.replay import MAX_BYTES
from thunderlab.transforms.registry import name_of

_MOST_EVENTS = 200


@dataclass(frozen=True)
class Measurements:
    timings: schema.Timings
    memory: schema.Memory
    numerics: list[schema.Difference] | None
    # The earlier program's time and this one's, taken in turns.
    in_turns: tuple[schema.Spread, schema.Spread] | None


@dataclass(frozen=True)
class Earlier:
    """The run that a toggle replaced."""

    report: schema.Report
    program: Program


class Run:
    """One program of one variant, and all that has been found out about it."""

    def __init__(self, variant: Variant, sibling: Run | None, earlier: Earlier | None) -> None:
        """`sibling` is an earlier run of the same variant."""
        self.describer: Describer = sibling.describer if sibling else Describer()
        self.surveyor: Surveyor = sibling.surveyor if sibling else Surveyor()
        self.variant, self.program = variant, variant.program
        describer, self.earlier = self.describer, earlier
        self.forward, self.backward = self.program.forward_stages, self.program.backward_stages()
        self.finals = [stages[-1] for stages in (self.forward, self.backward) if stages]
        self.stages = [
            _python_stage("prologue", variant.prologue, variant.capture_seconds),
            *describer.stages("forward", self.forward),
            *describer.stages("backward", self.backward),
            _python_stage("epilogue", variant.epilogue, 0.0),
        ]
        self.decisions = structure.decisions([*self.forward, *self.backward])
        self.coverage = coverage(self.forward)
        self.measurements: Measurements | None = None
        self.diagnosis: schema.Diagnosis | None = None
        self.failure = ""

    @property
    def stage_positions(self) -> dict[Trace, int]:
        return {trace: at for at, trace in enumerate([*self.forward, *self.backward], start=1)}

    @property
    def compile_seconds(self) -> float:
        passes = sum(trace.seconds for trace in self.forward)
        backward = sum(trace.seconds for trace in self.backward)
        return self.variant.capture_seconds + max(self.program.seconds, passes) + backward

    def kernel_state(self) -> list[tuple[int, str | None]]:
        """A GPU kernel learns its sources, or its fault, when it first runs."""
        kernels = (kernel for trace in self.finals for _, kernel in structure.kernel_nodes(trace))
        return [(len(kernel.sources), kernel.fault) for kernel in kernels]

    def obstacle(self) -> str:
        """Why the program cannot be replayed, if so."""
        if node := outside_effect(self.program):
            return f"It calls {node.op.name}, whose effect must not happen an extra time."
        if self.variant.replay.inputs() is None:
            return (
                "The inputs kept for replay are gone, so it cannot be measured: they were freed, "
                f"or were over {MAX_BYTES >> 20} MiB and so were not copied."
            )
        return ""


def _python_stage(phase: schema.Phase, code: object, seconds: float) -> schema.Stage:
    text = without_local_paths(str(code))
    return {"phase": phase, "name": phase, "seconds": seconds, "edits": [], "text": text}


def family(function: CompiledFunction) -> list[CompiledFunction]:
    """The function, and the modules that were compiled by themselves when it fell back."""
    members = [function]
    for member in members:
        members += [child for child in member.children if child not in members]
    return members


def _event(event: Event, catalog: Catalog) -> schema.Event:
    def text(item: Any) -> str:
        return "" if item is None else without_local_paths(str(item))

    return {
        "kind": event.kind,
        "message": text(event.message),
        "line": catalog.line(event.line),
        "guard": text(event.guard),
        "old": text(event.old),
        "new": text(event.new),
        "advice": text(event.advice),
    }


def _environment(device: torch.device) -> dict[str, str]:
    try:
        version = importlib.metadata.version("thunderlab")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "thunderlab": version,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": describe_device(device),
    }


def _magic_line(options: Options) -> str:
    executors, usual = ",".join(options.executors), ",".join(default_executors())
    words = ["%%thunder"]
    if executors != usual:
        words += "--executors", executors.replace(f",{usual}", ",default")
    if named := [each for each in options.transforms if isinstance(each, str)]:
        words += "--transforms", ",".join(named)
    return " ".join(words)


def _action(before: Program, after: Program) -> str:
    old, new = ([*map(name_of, p.setup.transforms), *p.executors] for p in (before, after))
    switched = {"off": [n for n in old if n not in new], "on": [n for n in new if n not in old]}
    finals = (program.forward_stages[-1] for program in (before, after))
    busy = {kernel.executor for trace in finals for _, kernel in structure.kernel_nodes(trace)}
    idle = {*before.executors, *after.executors} - busy  # such as a GPU's, on a CPU
    actions = [
        f"switched {', '.join([name for name in names if name not in idle] or names)} {way}"
        for way, names in switched.items()
        if names
    ]
    if before.executors != after.executors and not actions:
        actions.append(f"reordered the executors to {', '.join(after.executors)}")
    if old == new and before.setup.early_steps != after.setup.early_steps:
        actions.append("changed a definition")
    if before.unfused != after.unfused:
        actions.append("unfused a region" if after.unfused - before.unfused else "fused again")
    return " and ".join(actions) or "recompiled"


def _extensions(
    switches: Sequence[Switch], options: Options, run: Run | None, listed: Container[int]
) -> list[schema.Extension]:
    if run is not None:
        return [run.surveyor.describe(each, run.program, listed) for each in switches]
    chosen = {"executor": options.executors, "transform": options.transforms}
    return [described(each, each.choice in chosen[each.kind]) for each in switches]


def assemble(
    function: CompiledFunction, shown: CompiledFunction, run: Run | None, switches: Sequence[Switch]
) -> schema.Report:
    """`run` belongs to `shown`, which is `function` or one of its family."""
    catalog = run.describer.catalog if run else Catalog()
    finals, stages = (run.finals, run.stages) if run else ([], [])
    kernels = [kernel for trace in finals for kernel in run.describer.kernels(trace)] if run else []
    graphs = [*(s["graph"] for s in stages if "graph" in s), *(k["region"] for k in kernels)]
    listed = dict.fromkeys(node for graph in graphs for node in graph["nodes"])
    members = family(function)
    events = [_event(event, catalog) for member in members for event in member.events]
    measured = run.measurements if run else None
    replay = run.variant.replay if run else None
    device = main_device(run.forward[0]) if run else torch.device("cpu")
    # Before the catalog's tables are copied, as these add lines to them.
    constraints = run.variant.prologue.constraints if run else None
    sizes = symbols.described(constraints, catalog) if constraints else None
    exchanged = communication.described(members, finals, catalog)
    is_inside = shown is not function and not shown.phase
    report: schema.Report = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "name": f"{function.name}: {shown.name}" if is_inside else shown.name,
        "environment": _environment(device),
        "verdict": [],
        "findings": [],
        "sources": list(catalog.sources),
        "lines": list(catalog.lines),
        "modules": list(catalog.modules),
        "origins": list(catalog.origins),
        "nodes": [catalog.nodes[node] for node in listed],
        "stages": stages,
        "decisions": [each for each in run.decisions if each["node"] in listed] if run else [],
        "kernels": kernels,
        "executors": structure.executors(function.executors, finals),
        "extensions": _extensions(switches, function.options, run, listed),
        "unfused": sorted(filter(listed.__contains__, run.program.unfused)) if run else [],
        "magic_line": _magic_line(function.options),
        "events": events[-_MOST_EVENTS:],
        "cache_hits": shown.hits,
        "cache_misses": shown.misses,
        "replay_bytes": replay.nbytes if replay and replay.inputs() is not None else None,
        "timings": measured.timings if measured else None,
        "memory": measured.memory if measured else None,
        "numerics": measured.numerics if measured else None,
        "diagnosis": run.diagnosis if run else None,
        "comparison": None,
    }
    if sizes is not None:
        report["symbols"], report["constraints"] = sizes
    if exchanged is not None:
        report["communication"] = exchanged
    if run is None:
        report["verdict"] = verdict.facts(report, None, 0.0, "")
    else:
        obstacle = run.obstacle() or run.failure or (NO_RESULTS if measured else "")
        report["verdict"] = verdict.facts(report, run.coverage, run.compile_seconds, obstacle)
    random = {node.id for trace in finals for node in trace.nodes if node.op.random}
    report["findings"] = findings(report, random)
    if run and run.earlier:
        action = _action(run.earlier.program, run.program)
        in_turns = measured.in_turns if measured else None
        report["comparison"] = verdict.comparison(run.earlier.report, report, action, in_turns)
    return report
