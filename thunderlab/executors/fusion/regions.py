"""A planned region, as an executor receives it."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunderlab import ops
from thunderlab.executors.fusion.groups import FusionGroup
from thunderlab.ir import Kind, Node, Symbol, Trace, Value, map_values, symbols_in


class Argument(NamedTuple):
    node: Node
    position: int

    @property
    def number(self) -> Any:
        return self.node.args[self.position]


class Outline(NamedTuple):
    """A region but for its `blanks`: its plain numbers, and where its slices start.

    The steps of an unrolled loop have equal `key`s, whatever they do with the step's number.
    """

    key: Hashable
    blanks: list[Argument]


@dataclass(frozen=True, eq=False)
class Region:
    """`trace` holds the original nodes. Regions with equal `key`s can share one kernel."""

    trace: Trace
    group: FusionGroup
    values: tuple[Value, ...]  # From the outputs back, so the program's order does not matter.

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(symbols_in(self.trace.nodes))

    @functools.cached_property
    def key(self) -> Hashable:
        # As text, since 0.0 equals -0.0 and NaN equals nothing.
        return self.outline.key, repr([blank.number for blank in self.outline.blanks])

    @functools.cached_property
    def outline(self) -> Outline:
        trace, names = self.trace, {value: f"%{at}" for at, value in enumerate(self.values)}
        makers = {node.outputs[0]: node for node in trace.nodes}
        blanks: list[Argument] = []
        calls = [
            _call(makers[value], names, blanks) if value in makers else None
            for value in self.values
        ]
        program = repr((calls, map_values(names.get, trace.outputs)))
        types: Hashable = tuple([x.type for x in trace.inputs + trace.outputs if x is not None])
        if self.symbols:
            # A kernel finds its symbols by name, and knows no more of them than their sign.
            signs = [(symbol.name, symbol.low >= 0) for symbol in self.symbols]
            types = repr((types, [value.shape for value in self.values], signs))
        return Outline((program, types), blanks)


def _call(node: Node, names: Mapping[Value, str], blanks: list[Argument]) -> list[Any]:
    """The node's part of an outline. Its blanks are added to `blanks`."""
    op, args = node.op, list(map_values(names.get, node.args))
    if op is ops.slice:
        blanks.append(Argument(node, 2))
        args[2:4] = [node.output.shape[args[1]]]
    # C simplifies a power whose exponent it knows.
    elif op is ops.full or (op.kind is Kind.POINTWISE and op is not ops.pow):
        for position, item in enumerate(args):
            if type(item) is int or (type(item) is float and math.isfinite(item)):
                blanks.append(Argument(node, position))
                args[position] = "number"
    return [op.name, *args]


def region_of(group: FusionGroup, positions: Mapping[Node, int]) -> Region:
    nodes = tuple(sorted(set(group.nodes), key=positions.__getitem__))
    makers = {node.outputs[0]: node for node in nodes}
    stored = set(group.outputs)
    outputs = tuple([value for value in makers if value in stored])
    values: dict[Value, None] = {}
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) not in values:
            values[value] = None
            pending += reversed(makers[value].inputs) if value in makers else ()
    inputs = tuple([value for value in values if value not in makers])
    return Region(Trace("region", inputs, nodes, outputs), group, tuple(values))
