"""Plans the regions of a trace and puts them in order, within the memory that eager would need.

A region runs once all its inputs exist. So one that sums the losses of a loop would keep every
iteration's logits alive. Such a plan is made again, with regions that reach less far.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

from thunderlab.executors.fusion.planner import FusionPlan, Policy, Reach, plan
from thunderlab.executors.fusion.regions import Region, region_of
from thunderlab.ir import Kind, Node, Trace, Value
from thunderlab.passes.liveness import Liveness


class Schedule(NamedTuple):
    plan: FusionPlan
    regions: list[Region]


def schedule(trace: Trace, policy: Policy, unfused: Container[int]) -> Schedule:
    positions = {node: position for position, node in enumerate(trace.nodes)}

    def planned(reach: Reach | None) -> Schedule:
        found = plan(trace, policy, unfused, reach)
        regions = [
            region_of(group, positions)
            for group in found.groups
            if any(node.op.kind not in (Kind.VIEW, Kind.FACTORY) for node in group.nodes)
        ]
        return Schedule(found, regions)

    def steps_of(candidate: Schedule) -> list[tuple[Value | None, ...]]:
        order = in_running_order(trace, candidate.regions)
        units = (unit if isinstance(unit, Node) else unit.trace for unit in order)
        return [*((*unit.inputs, *unit.outputs) for unit in units), trace.outputs]

    unlimited, liveness = planned(None), Liveness(trace)
    if liveness.is_negligible or not unlimited.regions:
        return unlimited
    stored = {liveness.owners[x] for step in steps_of(unlimited) for x in step if x is not None}
    offsets = liveness.offsets(stored)
    return liveness.within_budget(
        _eager_peak(liveness, stored),
        unlimited,
        lambda most: planned(Reach(offsets, most)),
        lambda candidate: max(liveness.live_bytes(steps_of(candidate))),
    )


def _eager_peak(liveness: Liveness, stored: Container[Value]) -> int:
    """In the program's order. Of the values inside regions, one at a time is counted: the others
    are mostly parts of a composite, which eager's own kernel does not store either.
    """
    steps, temporaries = [], []
    for values in liveness.in_program_order():
        owners = [liveness.owners[x] for x in values if x is not None]
        steps.append([x for x in owners if x in stored])
        inner = (liveness.sizes.get(x, 0) for x in owners if x not in stored)
        temporaries.append(max(inner, default=0))
    return max(map(sum, zip(liveness.live_bytes(steps), temporaries, strict=True)))


def in_running_order(trace: Trace, regions: Collection[Region]) -> list[Node | Region]:
    """A region runs where its last node stood, or earlier if something there reads it."""
    makers: dict[Value | None, Node | Region] = {x: n for n in trace.nodes for x in n.outputs}
    makers.update((value, region) for region in regions for value in region.trace.outputs)
    fused = {node for region in regions for node in region.trace.nodes}
    ending = {region.trace.nodes[-1]: region for region in regions}
    goals = [ending.get(n, n) for n in trace.nodes if n in ending or n not in fused]
    goals += [makers[value] for value in trace.outputs if value in makers]
    order: dict[Node | Region, None] = {}
    pending = goals[::-1]
    while pending:
        unit = pending[-1]
        inputs = unit.inputs if isinstance(unit, Node) else unit.trace.inputs
        missing = [makers[x] for x in inputs if x in makers and makers[x] not in order]
        if missing:
            pending += missing[::-1]
        else:
            order[pending.pop()] = None
    return list(order)
