"""Lowers and writes one kernel for a family: regions that differ only in numbers and offsets.

The steps of an unrolled loop are one. Whatever differs between them becomes a parameter.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from thunderlab import ops
from thunderlab.executors.c.offsets import with_starts
from thunderlab.executors.c.writer import CSource, write
from thunderlab.executors.fusion import Region, lower
from thunderlab.executors.fusion.loops import LoopNest
from thunderlab.executors.fusion.regions import Argument
from thunderlab.ir import Node, Scalar
from thunderlab.ops.pointwise import number_for, rounded_to

# Fewer regions keep their numbers in their C, which is easier to read.
_SMALLEST_FAMILY = 4


class Written(NamedTuple):
    """`nest` has the region's own `starts` and `numbers`, and `source` may be its family's."""

    nest: LoopNest
    source: CSource


def write_all(regions: Sequence[Region]) -> list[Written]:
    families: dict[Hashable, list[Region]] = defaultdict(list)
    for region in regions:
        families[region.outline.key].append(region)
    written: dict[Region, Written] = {}
    for family in families.values():
        if len(family) >= _SMALLEST_FAMILY:
            written.update(_write_family(family))
            continue
        for region in family:
            nest = with_starts(lower(region))
            written[region] = Written(nest, write(nest))
    return [written[region] for region in regions]


def _write_family(family: Sequence[Region]) -> Iterator[tuple[Region, Written]]:
    varying = [
        at
        for at, column in enumerate(zip(*(each.outline.blanks for each in family), strict=True))
        if column[0].node.op is not ops.slice and len({repr(each.number) for each in column}) > 1
    ]

    def parameters(region: Region) -> list[Argument]:
        return [region.outline.blanks[at] for at in varying]

    def numbers(region: Region) -> tuple[Scalar, ...]:
        return tuple(map(_as_passed, parameters(region)))

    shifted: dict[Hashable, dict[Region, dict[int, int]]] = defaultdict(dict)
    for region in family:
        shifts, rest = _shifts(region)
        shifted[rest][region] = shifts
    for members in shifted.values():
        first, own = next(iter(members.items()))
        moving = {at: own[at] for at in own if any(s[at] != own[at] for s in members.values())}
        nest = with_starts(lower(first, parameters(first)), moving)
        # The writer asks how far a load may reach past its start, so it is told the last one.
        last = {at: max(shifts[at] for shifts in members.values()) for at in moving}
        source = write(dataclasses.replace(nest, starts=nest.starts | last, numbers=numbers(first)))
        for region, shifts in members.items():
            starts = nest.starts | {at: shifts[at] for at in moving}
            mine = dataclasses.replace(nest, starts=starts, numbers=numbers(region))
            yield region, Written(mine, source)


def _as_passed(blank: Argument) -> Scalar:
    node = blank.node
    if node.op is ops.full:
        return rounded_to(node.output.dtype, blank.number)
    dtype = node.output.dtype if node.op is ops.where else node.inputs[0].dtype
    return number_for(dtype, blank.number)


def _shifts(region: Region) -> tuple[dict[int, int], Hashable]:
    """By input, the first element of those that are read only through slices; and the rest.

    Two members with the same rest have the same loop nest, but for where its loads start.
    """
    trace = region.trace
    slices = [blank.node for blank in region.outline.blanks if blank.node.op is ops.slice]
    # Whether a load of a cat or a pad needs its guard depends on where in the input it lies.
    if region.symbols or any(node.op in (ops.cat, ops.pad) for node in trace.nodes):
        return {}, repr([node.args[2] for node in slices])
    readers, shifts = trace.users(), {}
    for x in trace.inputs:
        if all(node.op is ops.slice for node in readers[x]):
            shifts[x] = min(map(_offset, readers[x]))
    rest = [_offset(n) - shifts[n.args[0]] if n.args[0] in shifts else n.args[2] for n in slices]
    return {at: shifts[x] for at, x in enumerate(trace.inputs) if x in shifts}, tuple(rest)


def _offset(view: Node) -> int:
    x, dim, start = view.args[:3]
    offset: int = start * x.strides[dim]
    return offset
