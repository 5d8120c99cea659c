"""Rematerialization: chooses what the forward pass saves and what the backward pass recomputes.

Each value is an edge whose capacity is the cost of saving it, and the source reaches it at the cost
of recomputing it. A minimum cut between the source and what the backward pass reads is then the
cheapest choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol

from thunderlab import ops
from thunderlab.autodiff.minimum_cut import SINK, SOURCE, Network
from thunderlab.ir import Kind, Node, Value
from thunderlab.ir.symbolic.expressions import hint
from thunderlab.passes.aliasing import Owners

# Costs for each byte of a value: to keep it; to write it, if a kernel would otherwise hold it in
# registers only; and to compute it again.
_KEEP, _WRITE, _CHEAP, _EXPENSIVE = 64, 32, 1, 8
_PER_TENSOR = 64 * _KEEP
# Inside a checkpoint the user has asked to trade time for memory.
_KEEP_CHECKPOINTED = 1000 * _KEEP
_EXPENSIVE_OPERATORS = frozenset(
    (ops.exp, ops.expm1, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh, ops.erf, ops.pow)
)


class Pricing(Protocol):
    """The capacities of the flow network: what it costs to save or to recompute a value."""

    def of_saving(self, value: Value) -> float: ...

    def of_recomputing(self, value: Value) -> float: ...


class Costs:
    """`forward` holds the nodes that the forward pass runs for the sake of its own `outputs`.

    `readers` says how many segments might each recompute a value. To save one of the `copied`
    values, the forward pass has to write a copy of it. Any other input is free.
    """

    def __init__(
        self,
        forward: Sequence[Node],
        outputs: Sequence[Value | None],
        backward: Sequence[Node],
        readers: Mapping[Value, int],
        copied: Container[Value],
        fusible: Callable[[Node], bool],
    ) -> None:
        self.forward, self._forward, self._readers = forward, set(forward), readers
        self.outputs = outputs
        self.copied, self._fusible = copied, fusible
        self._in_memory = _in_memory_anyway(forward, outputs, fusible)
        # Another kernel might round these otherwise, and then no element would be equal.
        self._exact = _compared_values(backward)
        # Recomputing a checkpoint's results too would bring all layers' values back at once.
        self._checkpointed, self._checkpoint_results = _checkpoints(forward, outputs, backward)

    def of_saving(self, value: Value) -> float:
        if value.producer is None and value not in self.copied:
            return 1
        if value.producer is not None and _is_plain_view(value.producer):
            return math.inf  # it would keep its base alive, so that is what gets saved
        if value.type is None:
            return _PER_TENSOR
        if value in self._checkpointed:
            return hint(value.type.nbytes) * _KEEP_CHECKPOINTED + _PER_TENSOR
        exists = value in self._in_memory and value not in self.copied
        return _PER_TENSOR + hint(value.type.nbytes) * (_KEEP if exists else _KEEP + _WRITE)

    def may_recompute(self, value: Value) -> bool:
        node = value.producer
        if node is None or node.op.effect or node.op.kind is Kind.OPAQUE:
            return False
        return value not in self._exact and value not in self._checkpoint_results

    def of_recomputing(self, value: Value) -> float:
        node = value.producer
        if node is None:
            return math.inf
        kind = node.op.kind
        if _is_plain_view(node) or kind is Kind.FACTORY or node not in self._forward:
            return 0
        if not self.may_recompute(value):
            return math.inf
        if value in self._checkpointed:
            return 0
        if kind not in (Kind.POINTWISE, Kind.MOVEMENT) or node.op.may_raise:
            return math.inf
        if not self._fusible(node):
            return math.inf
        rate = _EXPENSIVE if node.op in _EXPENSIVE_OPERATORS or kind is Kind.MOVEMENT else _CHEAP
        return rate * hint(value.tensor_type.nbytes) * self._readers.get(value, 1)


def values_to_save(needed: Iterable[Value], costs: Pricing) -> set[Value]:
    """Values from which all that is `needed` can be computed again."""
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
        start, recomputing = made[value], costs.of_recomputing(value)
        network.connect(start, start + 1, costs.of_saving(value))
        network.connect(SOURCE, start, recomputing)
        if value.producer is not None and recomputing < math.inf:
            for argument in dict.fromkeys(value.producer.inputs):
                network.connect(available(argument), start)

    backward = network.sink_side()
    return {v for v, start in made.items() if start not in backward and start + 1 in backward}


def _is_plain_view(node: Node) -> bool:
    return node.op.kind is Kind.VIEW and not node.op.effect


def _in_memory_anyway(
    nodes: Sequence[Node], outputs: Iterable[Value | None], fusible: Callable[[Node], bool]
) -> set[Value]:
    """An estimate: what an unfused node reads or makes, and what is alive across a library call."""
    owners = Owners(nodes)
    found = {owners[value] for value in outputs if value is not None}
    calls, calls_before = 0, dict[Value, int]()
    for node in nodes:
        if node.op.kind is Kind.VIEW:
            continue
        read = [owners[value] for value in node.inputs]
        found.update(value for value in read if calls_before.get(value, calls) < calls)
        if node.op.kind in (Kind.LIBRARY, Kind.OPAQUE) or not fusible(node):
            found.update(read, node.outputs)
            calls += node.op.kind is Kind.LIBRARY
        calls_before.update(dict.fromkeys(node.outputs, calls))
    return found


def _checkpoints(
    forward: Sequence[Node], outputs: Iterable[Value | None], backward: Sequence[Node]
) -> tuple[set[Value], set[Value]]:
    """What calls of `checkpoint` make: those that the forward reads only there, and the rest."""
    regions: dict[Node, int] = {}
    for node in (*forward, *backward):
        number = node.origins[0].checkpoint if node.origins else 0
        if number and all(origin.checkpoint == number for origin in node.origins):
            regions[node] = number
    if not regions:
        return set(), set()
    owners = Owners(forward)
    inside = {value: region for node, region in regions.items() for value in node.outputs}
    escaping = {owners[value] for value in outputs if value is not None}
    for node in forward:
        read = (owners[value] for value in node.inputs)
        escaping.update(value for value in read if inside.get(value) != regions.get(node))
    return inside.keys() - escaping, inside.keys() & escaping


def _compared_values(nodes: Iterable[Node]) -> set[Value]:
    """The floats that are tested for equality with another, as by the gradient of `amax`."""
    found = set()
    for node in nodes:
        if node.op in (ops.eq, ops.ne) and len(node.inputs) == 2:
            for value in node.inputs:
                while (p := value.producer) and (_is_plain_view(p) or p.op is ops.cast):
                    if not p.inputs[0].dtype.is_floating_point:
                        break
                    value = p.inputs[0]
                if value.dtype.is_floating_point:
                    found.add(value)
    return found
