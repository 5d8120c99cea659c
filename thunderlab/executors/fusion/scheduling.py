"""Plans the regions of a trace and puts them in order, within the memory that eager would need.

A region runs once all its inputs exist. So one that sums the losses of a loop would keep every
iteration's logits alive. Such a plan is made again, with regions that reach less far.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container
from typing import NamedTuple

from thunderlab.executors.fusion.planner import FusionPlan, Policy, Reach, Survey, plan
from thunderlab.executors.fusion.regions import Region, region_of
from thunderlab.ir import Kind, Node, Trace, Value
from thunderlab.passes.liveness import Liveness


class Schedule(NamedTuple):
    plan: FusionPlan
    regions: list[Region]
    order: list[Node | Region]


def schedule(trace: Trace, policy: Policy, unfused: Container[int]) -> Schedule:
    positions = {node: position for position, node in enumerate(trace.nodes)}
    survey = Survey(trace, policy, unfused)

    def planned(reach: Reach | None) -> Schedule:
        found = plan(survey, reach)
        regions = [
            region_of(group, positions)
            for group in found.groups
            if any(node.op.kind not in (Kind.VIEW, Kind.FACTORY) for node in group.nodes)
        ]
        return Schedule(found, regions, in_running_order(trace, regions))

    def steps_of(candidate: Schedule) -> list[tuple[Value | None, ...]]:
        units = [unit if isinstance(unit, Node) else unit.trace for unit in candidate.order]
        return [*[unit.inputs + unit.outputs for unit in units], trace.outputs]

    unlimited = planned(None)
    if not unlimited.regions or (liveness := Liveness(trace)).is_negligible:
        return unlimited
    stored = set(liveness.owners.of(itertools.chain(*steps_of(unlimited))))
    offsets = liveness.offsets(stored)
    return liveness.within_budget(
        _eager_peak(liveness, stored),
        unlimited,
        lambda most: planned(Reach(offsets, most)),
        lambda candidate: max(liveness.live_bytes(steps_of(candidate))),
    )


def _eager_peak(liveness: Liveness, stored: Container[Value | None]) -> int:
    """In the program's order. Of the values inside regions, one at a time is counted: the others
    are mostly parts of a composite, which eager's own kernel does not store either.
    """
    steps, temporaries = [], []
    for values in liveness.in_program_order():
        kept, largest = [], 0
        for owner in liveness.owners.of(values):
            if owner in stored:
                kept.append(owner)
            elif (size := liveness.sizes.get(owner, 0)) > largest:
                largest = size
        steps.append(kept)
        temporaries.append(largest)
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
