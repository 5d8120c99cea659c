"""Replaces the planned regions of a trace with an executor's kernels, and records why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thunderlab.executors.base import Context
from thunderlab.executors.fusion.planner import FusionPlan, Policy, is_free
from thunderlab.executors.fusion.regions import Region
from thunderlab.executors.fusion.scheduling import in_running_order, schedule
from thunderlab.ir import Decision, Kernel, Kind, Node, Rewriter, Trace, emit, merge_origins


@dataclass(frozen=True)
class Built:
    """`run_for` gives a kernel its function, from the region's inputs to its outputs."""

    run_for: Callable[[Kernel], Callable[..., Any]]
    sources: dict[str, str]


def fuse(
    trace: Trace,
    context: Context,
    policy: Policy,
    build: Callable[[list[Region]], Sequence[Built | str]],
) -> Trace:
    """The next stage. `build` answers each region with its kernel, or with why there is none."""
    planned, regions, order = schedule(trace, policy, context.unfused)
    built: dict[Region, Built] = {}
    for region, result in zip(regions, build(regions) if regions else (), strict=True):
        if isinstance(result, str):
            failed = [node for node in region.trace.nodes if not is_free(node)]
            planned.declined.update(dict.fromkeys(failed, result))
        else:
            built[region] = result
    with Rewriter(trace, policy.name) as rewriter:
        if len(built) < len(regions):
            order = in_running_order(trace, built)
        kept = {unit for unit in order if isinstance(unit, Node)}
        names: dict[Region, str] = {}
        suffix = "_backward" if trace.name == "backward" else ""
        for unit in order:
            if isinstance(unit, Node):
                rewriter.keep(unit)
            else:
                names[unit] = f"{policy.name}_fusion_{len(names)}{suffix}"
                _emit_kernel(rewriter, names[unit], policy.name, unit, built[unit], kept)
        rewriter.decisions += _verdicts(trace, planned, names, policy.name)
        rewriter.decisions += _boundaries(trace, planned, names, kept, policy.name)
        return rewriter.finish()


def _emit_kernel(
    rewriter: Rewriter, name: str, executor: str, region: Region, built: Built, kept: set[Node]
) -> None:
    trace = Trace(name, region.trace.inputs, region.trace.nodes, region.trace.outputs)
    kernel = Kernel(name, built.run_for, executor=executor, region=trace, sources=built.sources)
    kernel.run = built.run_for(kernel)
    outputs = [value for value in trace.outputs if value is not None]
    removed = [node for node in trace.nodes if node not in kept]
    # The first origin labels the kernel, so it should be a line that does some of the work.
    work_first = sorted(trace.nodes, key=lambda node: node.op.kind is Kind.VIEW)
    origins = merge_origins(node.origins for node in work_first)
    with rewriter.replacing(removed, "fused", origins):
        results = emit(kernel, [*map(rewriter.lookup, trace.inputs)], [x.type for x in outputs])
    for old, new in zip(outputs, results, strict=True):
        rewriter.bind(old, new)


def _verdicts(
    trace: Trace, planned: FusionPlan, names: dict[Region, str], executor: str
) -> Iterator[Decision]:
    homes: dict[Node, str] = {}
    for region, name in names.items():
        homes.update(dict.fromkeys(region.trace.nodes, f"fused into {name}"))
    for node in trace.nodes:
        if node in homes:
            yield Decision(executor, node.id, "claimed", homes[node])
        elif node.op.kind is not Kind.KERNEL:
            yield Decision(executor, node.id, "declined", _why_declined(node, planned))


def _why_declined(node: Node, planned: FusionPlan) -> str:
    if node in planned.declined:
        return planned.declined[node]
    if node.op.kind is Kind.VIEW:
        return "no fused operation reads this view, and views alone make no kernel"
    return "no fused operation reads it, and a fill alone makes no kernel"


def _boundaries(
    trace: Trace, planned: FusionPlan, names: dict[Region, str], kept: set[Node], executor: str
) -> Iterator[Decision]:
    """One for each edge that enters a region, or that leaves one for an unfused node."""
    producers = {value: node for node in trace.nodes for value in node.outputs}
    users = trace.users()

    def unfused(node: Node) -> str:
        while node not in planned.declined and node.op.kind is Kind.VIEW:
            readers = [user for user in users.get(node.output, ()) if user in kept]
            if not readers:
                return "a view of its result is needed as a tensor"
            node = readers[0]
        return f"{node.op.name} is not fused: {_why_declined(node, planned)}"

    for region in names:
        inputs = set(region.trace.inputs)
        for node in region.trace.nodes:
            if inputs.isdisjoint(node.inputs):
                continue
            for source in dict.fromkeys([producers.get(x) for x in node.inputs if x in inputs]):
                if source is not None:
                    cause = planned.boundaries.get((source.id, region.group))
                    apart = cause is not None and source not in planned.declined
                    reason = f"{source.op.name} runs apart: {cause}" if apart else unfused(source)
                    yield Decision(executor, source.id, "boundary", reason, node.id)
        for value in filter(lambda value: value is not None, region.trace.outputs):
            assert value is not None
            for user in users.get(value, ()):
                if user in kept:
                    yield Decision(
                        executor, producers[value].id, "boundary", unfused(user), user.id
                    )
