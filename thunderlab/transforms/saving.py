"""Chooses what the forward pass saves and what the backward pass computes again.

Each value is an edge whose capacity is the cost of saving it, and the source reaches it at the cost
of recomputing it. A minimum cut between the source and what the backward pass reads is then the
cheapest choice. Costs are in bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable

from thunderlab import ops
from thunderlab.ir import Kind, Node, Value
from thunderlab.transforms.minimum_cut import SINK, SOURCE, Network

# Costs are scaled by this, so that they are whole numbers.
_PER_BYTE = 64
_PER_TENSOR = 64 * _PER_BYTE
_CHEAP, _DEAR = 1, 8
_DEAR_OPERATORS = frozenset(
    (ops.exp, ops.expm1, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh, ops.erf, ops.pow)
)


def values_to_save(
    needed: Iterable[Value],
    computed_anyway: Container[Node],
    free_inputs: Container[Value],
    fusible: Callable[[Node], bool],
    exact: Container[Value],
) -> set[Value]:
    """Values from which all that is `needed` can be computed again.

    `computed_anyway` holds the nodes that the forward pass runs for its own sake. Of their
    results, those that must be `exact` are not recomputed: another kernel may round otherwise.
    """
    network = Network()
    made: dict[Value, int] = {}  # a value's edge runs from this vertex to the next
    pending: list[Value] = []

    def available(value: Value) -> int:
        if value not in made:
            made[value] = network.vertex()
            network.vertex()
            pending.append(value)
        return made[value] + 1

    for value in needed:
        network.connect(available(value), SINK)
    while pending:
        value = pending.pop()
        node, start = value.producer, made[value]
        network.connect(start, start + 1, 1 if value in free_inputs else _saving_cost(value))
        pinned = value in exact and node in computed_anyway
        if node is None or pinned or not _can_recompute(node, computed_anyway, fusible):
            network.connect(SOURCE, start)
            continue
        if node in computed_anyway and node.op.kind not in (Kind.VIEW, Kind.FACTORY):
            rate = _DEAR if node.op in _DEAR_OPERATORS or node.op.kind is Kind.MOVEMENT else _CHEAP
            network.connect(SOURCE, start, rate * value.tensor_type.nbytes)
        for argument in dict.fromkeys(node.inputs):
            network.connect(available(argument), start)

    backward = network.sink_side()
    return {v for v, start in made.items() if start not in backward and start + 1 in backward}


def compared_values(nodes: Iterable[Node]) -> set[Value]:
    """The floats that are tested for equality with another, as by the gradient of `amax`."""
    found = set()
    for node in nodes:
        if node.op in (ops.eq, ops.ne) and len(node.inputs) == 2:
            for value in node.inputs:
                while (p := value.producer) and (_is_plain_view(p) or p.op is ops.cast):
                    value = p.inputs[0]
                if value.dtype.is_floating_point and not (p and p.op.kind is Kind.FACTORY):
                    found.add(value)
    return found


def _saving_cost(value: Value) -> float:
    if value.producer is not None and _is_plain_view(value.producer):
        return math.inf  # it would keep its base alive, so that is what gets saved
    return _PER_TENSOR + (0 if value.type is None else _PER_BYTE * value.type.nbytes)


def _is_plain_view(node: Node) -> bool:
    return node.op.kind is Kind.VIEW and not node.op.effect


def _can_recompute(
    node: Node, computed_anyway: Container[Node], fusible: Callable[[Node], bool]
) -> bool:
    kind = node.op.kind
    if _is_plain_view(node) or kind is Kind.FACTORY or node not in computed_anyway:
        return True
    if node.op.effect or node.op.may_raise:
        return False
    return kind in (Kind.POINTWISE, Kind.MOVEMENT) and fusible(node)
