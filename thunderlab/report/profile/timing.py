"""Times a replay as a whole, against eager, and node by node."""

from __future__ import annotations

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlab.autodiff.step_parts import StepParts
from thunderlab.distributed.collectives import communication
from thunderlab.ir import Kernel, Node, Origin, current_sizes
from thunderlab.ir.interpreter import Observer
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.profile import charging, roofline
from thunderlab.report.profile.attribution import (
    ProfilerEvent,
    Totals,
    profile_call,
    totals_by_owner,
)
from thunderlab.report.profile.profiling_run import ProfilingRun, Progress, has_custom_backward
from thunderlab.runtime.pipeline import Program
from thunderlab.util.timer import Timing, time_calls
from thunderlab.util.trees import tensors_in

_BUDGET = 0.6
# Up to this long a step, extra runs are affordable. Past the second, two rounds have to do.
_QUICK_STEP, _SLOW_STEP = 0.05, 1.0
JITTER = "interruptions"
_RANGE_PREFIX = "thunderlab node "

Call = Callable[[], object]


class _Clock(Observer):
    def __init__(self) -> None:
        self.samples: dict[Node, list[float]] = defaultdict(list)
        self.phases: dict[Node, schema.Phase] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        run, started = node.op.run, time.perf_counter()
        returned = run(*args, **kwargs)
        seconds = time.perf_counter() - started
        self.samples[node].append(seconds)
        self.phases[node] = self.phase
        return returned


class _EagerClock(_Clock):
    """Also credits each node with the autograd nodes that it made."""

    def __init__(self) -> None:
        super().__init__()
        self._hooked: set[Any] = set()

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = super().call(node, args, kwargs)
        pending = [tensor.grad_fn for tensor in tensors_in(returned)]
        while pending:
            function = pending.pop()
            if function is not None and function not in self._hooked and function.next_functions:
                self._hooked.add(function)
                _time_into(self.samples[node], function)
                pending += (earlier for earlier, _ in function.next_functions)
        return returned


def _time_into(samples: list[float], function: Any) -> None:
    function.register_prehook(lambda *_: samples.append(-time.perf_counter()))
    function.register_hook(lambda *_: samples.append(samples.pop() + time.perf_counter()))


class _Annotator(Observer):
    def __init__(self) -> None:
        self.nodes: dict[str, tuple[Node, schema.Phase]] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = f"{_RANGE_PREFIX}{node.id}"
        self.nodes[name] = node, self.phase
        with torch.profiler.record_function(name):
            return node.op.run(*args, **kwargs)


@dataclass
class Parts:
    """The time of each node, and of what belongs to none."""

    nodes: dict[Node, schema.NodeTime]
    lanes: list[schema.Lane]
    note: str
    rest: str = "unattributed"
    remainder: list[schema.Remainder] = field(default_factory=list)


def _node_time(node: Node, phase: schema.Phase, seconds: float) -> schema.NodeTime:
    work = roofline.bytes_moved(node, current_sizes()), roofline.flops(node, current_sizes())
    return {"node": node.id, "phase": phase, "seconds": seconds, "bytes": work[0], "flops": work[1]}


def _host_parts(clock: _Clock) -> Parts:
    nodes, spans, start = {}, [], 0.0
    for node, samples in clock.samples.items():
        seconds = statistics.median(samples)
        nodes[node] = _node_time(node, clock.phases[node], seconds)
        spans.append(schema.Span(name=node.op.name, start=start, seconds=seconds, node=node.id))
        start += seconds
    note = (
        "A node's time is its median in separate replays, laid end to end in the timeline. "
        "Unattributed time is autograd's engine, Python between the nodes, and freeing memory."
    )
    # On a busy machine some node is interrupted in every replay, which no node's median shows.
    replays = [sum(times) for times in zip(*clock.samples.values(), strict=True)] or [0.0]
    jitter: schema.Remainder = {"label": JITTER, "seconds": statistics.median(replays) - start}
    lanes: list[schema.Lane] = [{"name": "host", "kind": "host", "spans": spans}]
    return Parts(nodes, lanes, note, remainder=[jitter] if jitter["seconds"] > 0.02 * start else [])


def device_parts(
    spans: Sequence[ProfilerEvent], ranges: dict[str, tuple[Node, schema.Phase]]
) -> Parts:
    """From a profile in which each node ran inside the range of its name."""
    totals = totals_by_owner(spans)
    nodes = {}
    for name, (node, phase) in ranges.items():
        total = totals.get(name, Totals())
        nodes[node] = _node_time(node, phase, total.device_seconds)
        nodes[node]["host_seconds"] = total.host_seconds
    lanes: dict[str, schema.Lane] = {}
    for span in spans:
        if span.kind == "launch":
            continue
        entry: schema.Span = {"name": span.name, "start": span.start, "seconds": span.seconds}
        if span.owner in ranges:
            node, _ = ranges[span.owner]
            entry["node"], entry["name"] = node.id, span.name if span.on_device else node.op.name
        empty: schema.Lane = {
            "name": span.lane,
            "kind": "stream" if span.on_device else "host",
            "spans": [],
        }
        lanes.setdefault(span.lane, empty)["spans"].append(entry)
    note = (
        "A node's time is its device time in one profiled replay, with CUDA graphs off. Profiling "
        "slows the host lane, so launch gaps are what device time leaves of the unprofiled whole."
    )
    stray = sum(total.device_seconds for name, total in totals.items() if name not in ranges)
    remainder: list[schema.Remainder] = [{"label": "unattributed", "seconds": stray}]
    return Parts(nodes, list(lanes.values()), note, "launch gaps", remainder)


def _profiled_parts(profiling_run: ProfilingRun) -> Parts:
    annotator = _Annotator()
    profiling_run.reset()
    spans = profile_call(
        lambda: profiling_run.stepwise(annotator), profiling_run.device, _RANGE_PREFIX
    )
    if not any(span.on_device for span in spans):
        return Parts({}, [], "The profiler saw no device work: another one may be running.")
    return device_parts(spans, annotator.nodes)


def spread_of(timing: Timing) -> schema.Spread:
    low, high = timing.usual_range
    return {"median": timing.median, "low": low, "high": high, "runs": len(timing.samples)}


def measure_time(
    profiling_run: ProfilingRun,
    catalog: Catalog,
    whole_calls: tuple[Call, Call] | None,
    earlier: Program | None,
    step_seconds: float,
    progress: Progress,
) -> tuple[schema.Timings, tuple[schema.Spread, schema.Spread] | None]:
    """`whole_calls` are the compiled and the user's own function, where those can be called.

    Also returns the times of the `earlier` program and of this one, taken in turns.
    """
    quick, on_host = step_seconds < _QUICK_STEP, profiling_run.device.type != "cuda"
    compiled, eager = whole_calls or (profiling_run.compiled, profiling_run.eager_at_speed())
    calls: dict[str, Call] = {"compiled": compiled, "eager": eager}
    if whole_calls and (step_seconds < _SLOW_STEP / 4 or earlier):
        calls["program"] = profiling_run.compiled
    if earlier is not None:
        if earlier.backward is not None:
            earlier.backward.usage = None  # No real call is left to count for.
        calls["earlier"] = lambda: profiling_run.compiled(earlier)
    if step_seconds < _SLOW_STEP / 4:
        for program in filter(None, (profiling_run.program, earlier)):
            profiling_run.warm_up(program, lambda: progress("Timing", 0.0))
    clock = _Clock()
    if on_host:
        calls["nodes"] = lambda: profiling_run.stepwise(clock)
    rounds = 5 if quick else 3 if step_seconds < _SLOW_STEP else 2
    started, expected = time.perf_counter(), max(_BUDGET, rounds * len(calls) * step_seconds)
    timings = time_calls(
        calls,
        device=profiling_run.device,
        budget=_BUDGET,
        warmup=int(quick),
        min_rounds=rounds,
        between_samples=lambda: progress(
            "Timing", min((time.perf_counter() - started) / expected, 1)
        ),
        reset=profiling_run.reset if profiling_run.changes_state else None,
    )
    parts = _host_parts(clock) if on_host else _profiled_parts(profiling_run)
    if profiling_run.communicates:
        _set_stand_ins_apart(parts)
    program_time = timings.get("program", timings["compiled"])
    remainder = _remainder(parts, timings["compiled"].median, program_time.median)
    eager_times = _eager_times(profiling_run, 3 if quick else 1) if on_host else {}
    document: schema.Timings = {
        "device": describe_device(profiling_run.device),
        "compiled": spread_of(timings["compiled"]),
        "eager": spread_of(timings["eager"]),
        "note": " ".join(
            _notes(profiling_run, whole_calls is not None, parts, timings["compiled"])
        ),
        "nodes": list(parts.nodes.values()),
        "modules": [],
        "lines": [],
        "remainder": remainder,
        "lanes": parts.lanes,
        "roofline": _limits(profiling_run, parts),
    }
    _add_charges(document, parts, eager_times, profiling_run.program.shared.step_parts, catalog)
    if profiling_run.communicates:
        document["without_communication"] = True
    return document, (spread_of(timings["earlier"]), spread_of(program_time)) if earlier else None


def _set_stand_ins_apart(parts: Parts) -> None:
    """Their time says nothing about the collectives."""
    apart = {node.id: parts.nodes.pop(node) for node in list(parts.nodes) if communication(node)}
    seconds = sum(each["seconds"] for each in apart.values())
    parts.remainder.append({"label": "stand-ins for collectives", "seconds": seconds})
    for lane in parts.lanes:
        lane["spans"] = [span for span in lane["spans"] if span.get("node") not in apart]


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device}, {torch.cuda.get_device_name(device)}"
    return (
        f"cpu, {wording.counted(torch.get_num_threads(), 'thread')}"
        if device.type == "cpu"
        else str(device)
    )


def _remainder(parts: Parts, whole: float, without_guards: float) -> list[schema.Remainder]:
    """Shares out what the nodes leave of the whole, as far as it goes."""
    rest = max(whole - sum(each["seconds"] for each in parts.nodes.values()), 0.0)
    guards: schema.Remainder = {"label": "guards and epilogue", "seconds": whole - without_guards}
    remainder: list[schema.Remainder] = []
    for claim in (*parts.remainder, guards):
        if (seconds := min(claim["seconds"], rest)) > 0:
            remainder.append({"label": claim["label"], "seconds": seconds})
            rest -= seconds
    return [*remainder, {"label": parts.rest, "seconds": rest}]


def _notes(profiling_run: ProfilingRun, native: bool, parts: Parts, whole: Timing) -> Iterator[str]:
    if native:
        yield "Eager is your own function, timed in turns with the compiled one and its guards."
    else:
        yield (
            "Eager is the captured operations replayed in torch, as calling your function again "
            "could change your state. Neither side includes your Python or the guards."
        )
    if profiling_run.communicates:
        yield "Neither side communicates: collectives give stand-ins. Ranks has the real waits."
    if profiling_run.cotangents:
        yield "Both run forward and backward."
    elif has_custom_backward(profiling_run.program):
        yield "Only the forward pass is replayed: the backward pass would call your own code."
    yield parts.note
    if sum(each["seconds"] for each in parts.nodes.values()) > 1.02 * whole.median:
        yield "Timed one by one, the nodes took longer than the whole call."


def _limits(profiling_run: ProfilingRun, parts: Parts) -> schema.Roofline | None:
    rates = [
        each["flops"] / each["seconds"]
        for node, each in parts.nodes.items()
        if each["seconds"] and any(part.op.name in ("linear", "matmul") for part in _inside(node))
    ]
    return roofline.measure_limits(
        profiling_run.device, profiling_run.precision, max(rates, default=0.0)
    )


def _eager_times(profiling_run: ProfilingRun, runs: int) -> dict[Node, float]:
    samples: dict[Node, list[float]] = defaultdict(list)
    for _ in range(runs):
        clock, reference = _EagerClock(), profiling_run.timed_reference
        profiling_run.reset()
        profiling_run.eager(clock, trace=reference)
        for node, pieces in clock.samples.items():
            # The engine's time has gone to the nodes that it differentiated.
            if not communication(node) and node.op is not GRADIENTS:
                samples[node].append(sum(pieces))
    return {node: statistics.median(times) for node, times in samples.items()}


def _inside(node: Node) -> Sequence[Node]:
    return node.op.region.nodes or (node,) if isinstance(node.op, Kernel) else (node,)


def _add_charges(
    document: schema.Timings,
    parts: Parts,
    eager: dict[Node, float],
    step_parts: StepParts,
    catalog: Catalog,
) -> None:
    def described(part: charging.Charge, trace_phase: schema.Phase) -> schema.TimePart:
        origin, phase = (
            catalog.origin(part.origin),
            charging.phase_of(part.origin, trace_phase, step_parts),
        )
        entry = schema.TimePart(operation=part.operation.id, origin=origin, share=part.share)
        return entry if phase == trace_phase else {**entry, "phase": phase}

    timed = [(entry, charging.parts_of(node)) for node, entry in parts.nodes.items()]
    for entry, charges in timed:
        entry["parts"] = [described(each, entry["phase"]) for each in charges]

    def enclosing_modules(origin: Origin) -> Iterator[int | None]:
        return (catalog.module(origin.modules[: at + 1]) for at in range(len(origin.modules)))

    charge = functools.partial(charging.charge, timed, eager, step_parts)
    document["modules"] = charge(lambda origin: [catalog.module(origin.modules)])
    document["lines"] = charge(lambda origin: [catalog.line(origin.line)])
    document["inclusive_modules"] = charge(enclosing_modules)
    document["inclusive_lines"] = charge(lambda origin: map(catalog.line, origin.stack))
