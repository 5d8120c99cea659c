"""A planned region, as an executor receives it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from thunderlab.executors.fusion.groups import Group
from thunderlab.ir import Node, Trace, Value, map_values


@dataclass(frozen=True, eq=False)
class Region:
    """`trace` holds the original nodes. Regions with equal `key`s can share one kernel."""

    trace: Trace
    key: Hashable
    group: Group


def region_of(group: Group, positions: Mapping[Node, int]) -> Region:
    nodes = sorted(set(group.nodes), key=positions.__getitem__)
    made = {node.output for node in nodes}
    inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
    stored = set(group.outputs)
    outputs = tuple(node.output for node in nodes if node.output in stored)
    trace = Trace("region", inputs, tuple(nodes), outputs)
    return Region(trace, _key(trace), group)


def _key(trace: Trace) -> Hashable:
    values = (*trace.inputs, *(node.output for node in trace.nodes))
    numbers: dict[Value | None, str] = {value: f"%{n}" for n, value in enumerate(values)}
    # As text, since 0.0 equals -0.0 and NaN equals nothing.
    calls = [(node.op.name, map_values(numbers.get, node.args)) for node in trace.nodes]
    types = tuple([value.type for value in (*trace.inputs, *trace.outputs) if value is not None])
    return repr((calls, [numbers[value] for value in trace.outputs])), types
