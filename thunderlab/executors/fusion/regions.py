"""A planned region, as an executor receives it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from thunderlab.executors.fusion.groups import FusionGroup
from thunderlab.ir import Node, Symbol, Trace, Value, map_values, symbols_in


@dataclass(frozen=True, eq=False)
class Region:
    """`trace` holds the original nodes. Regions with equal `key`s can share one kernel."""

    trace: Trace
    key: Hashable
    group: FusionGroup
    symbols: tuple[Symbol, ...] = ()


def region_of(group: FusionGroup, positions: Mapping[Node, int]) -> Region:
    nodes = tuple(sorted(set(group.nodes), key=positions.__getitem__))
    makers = {node.output: node for node in nodes}
    stored = set(group.outputs)
    outputs = tuple(value for value in makers if value in stored)
    # Numbered from the outputs back, so that the order of the program does not matter.
    numbers: dict[Value, str] = {}
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) not in numbers:
            numbers[value] = f"%{len(numbers)}"
            pending += reversed(makers[value].inputs) if value in makers else ()
    inputs = tuple(value for value in numbers if value not in makers)
    calls = [
        (makers[value].op.name, map_values(numbers.get, makers[value].args))
        if value in makers
        else None
        for value in numbers
    ]
    # As text, since 0.0 equals -0.0 and NaN equals nothing.
    program = repr((calls, [numbers[value] for value in outputs]))
    types: Hashable = tuple([value.type for value in inputs + outputs])
    if symbols := tuple(symbols_in(nodes)):
        # A kernel finds its symbols by name, and knows no more of them than their sign.
        signs = [(symbol.name, symbol.low >= 0) for symbol in symbols]
        types = repr((types, [value.shape for value in numbers], signs))
    return Region(Trace("region", inputs, nodes, outputs), (program, types), group, symbols)
