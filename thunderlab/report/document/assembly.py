"""Assembles the report from what the compiler recorded and what has been measured so far."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from thunderlab.executors.registry import skip_of
from thunderlab.report import schema
from thunderlab.report.document import structure, symbols, verdict
from thunderlab.report.document.analysis import Analysis
from thunderlab.report.document.catalog import Catalog, without_local_paths
from thunderlab.report.document.extensions import Switch, described
from thunderlab.report.document.findings import findings
from thunderlab.report.profile.profiling_run import NO_RESULTS, main_device
from thunderlab.report.profile.timing import describe_device
from thunderlab.report.ranks import communication
from thunderlab.report.tuning.spelling import magic_line
from thunderlab.runtime.cache_entry import Event
from thunderlab.runtime.compiled import CompiledFunction, Options, family
from thunderlab.runtime.pipeline import Program
from thunderlab.transforms.registry import name_of

_MAX_EVENTS = 200


def described_event(event: Event, catalog: Catalog) -> schema.Event:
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


def _action(before: Program, after: Program) -> str:
    old, new = ([*map(name_of, p.setup.transforms), *p.executors] for p in (before, after))
    switched = {
        way: [name for name in names if name not in others and not skip_of(name)]
        for way, names, others in (("off", old, new), ("on", new, old))
    }
    finals = (program.forward_stages[-1] for program in (before, after))
    busy = {kernel.executor for trace in finals for _, kernel in structure.kernel_nodes(trace)}
    idle = {*before.executors, *after.executors} - busy  # such as a GPU's, on a CPU
    actions = [
        f"switched {', '.join([name for name in names if name not in idle] or names)} {way}"
        for way, names in switched.items()
        if names
    ]
    if skipping := {*map(skip_of, {*old} ^ {*new})} & {*old} & {*new}:
        actions.append(f"changed the regions of {', '.join(sorted(map(str, skipping)))}")
    if before.executors != after.executors and not actions:
        actions.append(f"reordered the executors to {', '.join(after.executors)}")
    if old == new and before.setup.early_steps != after.setup.early_steps:
        actions.append("changed a definition")
    if before.unfused != after.unfused:
        actions.append("unfused a region" if after.unfused - before.unfused else "fused again")
    return " and ".join(actions) or "recompiled"


def _extensions(
    switches: Sequence[Switch], options: Options, analysis: Analysis | None, listed: Container[int]
) -> list[schema.Extension]:
    if analysis is not None:
        return [analysis.surveyor.describe(each, analysis.program, listed) for each in switches]
    chosen = {"executor": options.executors, "transform": options.transforms}
    return [described(each, each.choice in chosen[each.kind]) for each in switches]


def assemble(
    function: CompiledFunction,
    options: Options,
    analysis: Analysis | None,
    switches: Sequence[Switch],
    measuring: schema.Measuring,
    complete: Callable[[schema.Report, Catalog], None],
) -> schema.Report:
    """`analysis` is of `function` or one of its family. `complete` adds the calls and the run."""
    catalog = analysis.describer.catalog if analysis else Catalog()
    shown = analysis.call.function if analysis else function
    members = family(function)
    events = [described_event(event, catalog) for member in members for event in member.events]
    device = main_device(analysis.forward[0]) if analysis else torch.device("cpu")
    is_inside = shown is not function and not shown.phase
    report: schema.Report = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "name": f"{function.name}: {shown.name}" if is_inside else shown.name,
        "environment": _environment(device),
        "verdict": [],
        "findings": [],
        "sources": catalog.sources,
        "lines": catalog.lines,
        "modules": catalog.modules,
        "origins": catalog.origins,
        "nodes": [],
        "stages": [],
        "decisions": [],
        "kernels": [],
        "executors": structure.executors(
            options.executors, options.named_executors, analysis.finals if analysis else []
        ),
        "extensions": _extensions(switches, options, None, ()),
        "unfused": [],
        "magic_line": magic_line(options),
        "events": events[-_MAX_EVENTS:],
        "cache_hits": shown.hits,
        "cache_misses": shown.misses,
        "replay_bytes": None,
        "timings": None,
        "memory": None,
        "numerics": None,
        "diagnosis": None,
        "comparison": None,
        "read_numbers": analysis is not None and analysis.cache_entry.prologue.has_read_numbers,
        "call": analysis.call.usage.id if analysis else None,
        "calls": [],
        "measuring": measuring,
        "run": None,
        "since_previous": None,
    }
    finals = analysis.finals if analysis else []
    if analysis is not None:
        listed = _add_program(report, analysis)
        report["extensions"] = _extensions(switches, options, analysis, listed)
    if (exchanged := communication.described(members, finals, catalog)) is not None:
        report["communication"] = exchanged
    complete(report, catalog)
    # The catalog goes on growing for later reports.
    report["sources"], report["lines"] = list(catalog.sources), list(catalog.lines)
    report["modules"], report["origins"] = list(catalog.modules), list(catalog.origins)

    if analysis is None:
        report["verdict"] = verdict.facts(report, None, 0.0, "")
    else:
        obstacle = measuring["reason"] or (NO_RESULTS if analysis.measurements else "")
        seconds, is_from_disk = analysis.compile_seconds, analysis.program.is_from_disk
        report["verdict"] = verdict.facts(
            report, analysis.coverage, seconds, obstacle, is_from_disk=is_from_disk
        )
    random = {node.id for trace in finals for node in trace.nodes if node.op.random}
    report["findings"] = findings(report, random)
    if analysis and (earlier := analysis.earlier):
        action = _action(earlier.program, analysis.program)
        in_turns = analysis.measurements.in_turns if analysis.measurements else None
        report["comparison"] = verdict.comparison(earlier.report, report, action, in_turns)
    return report


def _add_program(report: schema.Report, analysis: Analysis) -> Container[int]:
    """Returns the nodes that the report lists."""
    describer, replay = analysis.describer, analysis.example_inputs
    stages = report["stages"] = analysis.stages
    report["dataflow"] = analysis.dataflow
    kernels = report["kernels"] = [k for trace in analysis.finals for k in describer.kernels(trace)]
    graphs = [*(s["graph"] for s in stages if "graph" in s), *(k["region"] for k in kernels)]
    listed = dict.fromkeys(node for graph in graphs for node in graph["nodes"])
    report["nodes"] = [describer.catalog.nodes[node] for node in listed]
    report["decisions"] = [each for each in analysis.decisions if each["node"] in listed]
    report["unfused"] = sorted(filter(listed.__contains__, analysis.program.unfused))
    report["replay_bytes"] = None if replay.inputs() is None else replay.nbytes
    report["diagnosis"] = analysis.diagnosis
    if (measured := analysis.measurements) is not None:
        report["timings"], report["memory"] = measured.timings, measured.memory
        report["numerics"] = measured.numerics
    shape_env = analysis.cache_entry.prologue.shape_env
    if described := symbols.described(shape_env, analysis.sizes, describer.catalog):
        report["symbols"], report["constraints"] = described
    return listed
