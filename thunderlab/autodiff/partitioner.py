"""The min-cut partitioner: splits the joint trace into a forward and a backward trace.

The forward returns its outputs and then what it saves. The backward holds the segments side by
side: each has its own inputs (saved values, then cotangents), nodes and outputs, so that each can
run by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from thunderlab import ops
from thunderlab.autodiff.joint_graph import backward_origins
from thunderlab.autodiff.rematerialization import Costs, values_to_save
from thunderlab.autodiff.segments import Segment
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, live_nodes
from thunderlab.ir.nodes import new_node_id


@dataclass(frozen=True)
class BackwardPart:
    """One segment's share of the backward trace. `saved` holds positions in the forward's outputs,
    and `outputs` positions in the backward's.
    """

    saved: tuple[int, ...]
    saved_inputs: tuple[Value, ...]
    cotangents: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: slice


@dataclass(frozen=True)
class Split:
    """The partitioner's result. `parts` has an entry for each segment."""

    forward: Trace
    backward: Trace
    parts: tuple[BackwardPart, ...]
    snapshots: frozenset[int]  # The positions in the forward's outputs that have to be copies.


# A value as the backward pass reads it, and whether that is a snapshot. A gradient formula reads a
# parameter as it is by then, like eager's. But where eager saved an intermediate, recomputing that
# needs a snapshot, in case of a write through `.data`.
_Read: TypeAlias = tuple[Value, bool]


def partition(
    joint: Trace,
    segments: Sequence[Segment],
    copied: Container[Value],
    fusible: Callable[[Node], bool],
    choose: Callable[[Iterable[Value], Costs], set[Value]] = values_to_save,
) -> Split:
    """Saving one of the `copied` values takes a copy. Only `fusible` nodes are recomputed."""
    input_count = len(joint.inputs) - sum(len(segment.exits) for segment in segments)
    output_count = len(joint.outputs) - sum(len(segment.entries) for segment in segments)
    inputs, outputs = joint.inputs[:input_count], joint.outputs[:output_count]
    gradients = joint.outputs[output_count:]
    remaining = iter(gradients)
    wanted = [[next(remaining) for _ in segment.entries] for segment in segments]

    late = set(joint.inputs[input_count:])
    early_nodes = [node for node in joint.nodes if not _spreads(node, late)]
    own_nodes = live_nodes(early_nodes, outputs)
    computed_anyway = set(own_nodes)
    for node in early_nodes:
        # The forward pass takes on work for the backward pass only inside a kernel.
        may_move = node.op.kind in (Kind.VIEW, Kind.FACTORY) or fusible(node)
        if node not in computed_anyway and not (may_move and late.isdisjoint(node.inputs)):
            late.update(node.outputs)
    late_nodes = [node for node in joint.nodes if not late.isdisjoint(node.outputs)]
    read = [*(value for node in late_nodes for value in node.inputs), *gradients]
    needed = dict.fromkeys(value for value in read if value is not None and value not in late)
    others = [node for node in joint.nodes if node not in computed_anyway]
    readers = _reader_counts(joint, wanted, late)
    saved = choose(needed, Costs(own_nodes, outputs, others, readers, copied, fusible))

    with _BackwardBuilder(joint, saved, late, computed_anyway, output_count) as builder:
        cotangents = iter(joint.inputs[input_count:])
        for segment, own in zip(segments, wanted, strict=True):
            builder.add_part([next(cotangents) for _ in segment.exits], own)
        backward = builder.finish(
            inputs=[v for part in builder.parts for v in (*part.saved_inputs, *part.cotangents)],
            outputs=builder.gradients,
            name="backward",
            keep_raising=False,
        )
    with Rewriter(joint, "forward") as rewriter:
        rewriter.nodes += [node for node in early_nodes if late.isdisjoint(node.outputs)]
        rewriter.log(late_nodes, [], "runs in the backward pass")
        kept = [value for value, _ in builder.positions]
        forward = rewriter.finish(inputs=inputs, outputs=[*outputs, *kept])
    snapshots = frozenset(at for (_, is_snapshot), at in builder.positions.items() if is_snapshot)
    return Split(forward, backward, tuple(builder.parts), snapshots)


def _reader_counts(
    joint: Trace, gradients: Sequence[Sequence[Value | None]], late: set[Value]
) -> dict[Value, int]:
    """How many segments could come to need each value, if all that can be were recomputed."""
    if len(gradients) == 1:
        return {}
    bits: dict[Value, int] = {}
    for index, group in enumerate(gradients):
        bits.update((value, 1 << index) for value in group if value is not None)
    for node in reversed(joint.nodes):
        cheap = node.op.kind in (Kind.VIEW, Kind.POINTWISE, Kind.MOVEMENT)
        for output in node.outputs:
            if output in bits and (cheap or output in late):
                for value in node.inputs:
                    bits[value] = bits.get(value, 0) | bits[output]
    return {value: mask.bit_count() for value, mask in bits.items()}


def _spreads(node: Node, late: set[Value]) -> bool:
    if late.isdisjoint(node.inputs):
        return False
    late.update(node.outputs)
    return True


def _passes_on(node: Node) -> bool:
    return node.op.kind is Kind.VIEW or node.op is ops.cast


class _BackwardBuilder(Rewriter):
    def __init__(
        self,
        joint: Trace,
        saved: set[Value],
        late: set[Value],
        forward_nodes: set[Node],
        output_count: int,
    ) -> None:
        super().__init__(joint, "backward")
        self.parts: list[BackwardPart] = []
        self.gradients: list[Value | None] = []
        self.positions: dict[_Read, int] = {}
        self._saved, self._late, self._output_count = saved, late, output_count
        self._forward_nodes = forward_nodes
        self._order = {node: position for position, node in enumerate(joint.nodes)}
        self._copied: set[Node] = set()
        self.log([n for n in joint.nodes if n in forward_nodes], [], "runs in the forward pass")

    def add_part(self, cotangents: Sequence[Value], gradients: Sequence[Value | None]) -> None:
        own = {(value, False): value for value in cotangents}
        taken: list[_Read] = []
        first_node, first_output = len(self.nodes), len(self.gradients)
        wanted = [value for value in gradients if value is not None]
        # Recomputed values are made just before their first reader, so that they die young.
        for value in [*self._late_values_behind(wanted), *wanted]:
            self._provide((value, False), own, taken)
        self.gradients += [None if value is None else own[value, False] for value in gradients]
        for read in taken:
            self.positions.setdefault(read, self._output_count + len(self.positions))
        self.parts.append(
            BackwardPart(
                tuple(self.positions[read] for read in taken),
                tuple(own[read] for read in taken),
                tuple(cotangents),
                tuple(self.nodes[first_node:]),
                slice(first_output, len(self.gradients)),
            )
        )

    def _late_values_behind(self, values: Iterable[Value]) -> list[Value]:
        found: dict[Node, Value] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in self._late and value.producer is not None and value.producer not in found:
                found[value.producer] = value
                pending += value.producer.inputs
        return [found[node] for node in sorted(found, key=self._order.__getitem__)]

    def _provide(self, target: _Read, own: dict[_Read, Value], taken: list[_Read]) -> None:
        pending = [target]
        while pending:
            value, is_snapshot = read = pending[-1]
            if read in own:
                pending.pop()
            elif value in self._saved:
                own[read] = Value(value.type, value.name)
                taken.append(read)
            else:
                node = value.producer
                assert node is not None
                reads = self._reads_of(node, is_snapshot)
                if missing := [each for each in reads if each not in own]:
                    pending += reversed(missing)
                    continue
                copy = self._copy(node, tuple(map(own.__getitem__, reads)))
                for before, after in zip(node.outputs, copy.outputs, strict=True):
                    if before not in self._saved:
                        own[before, is_snapshot] = after

    def _reads_of(self, node: Node, is_snapshot: bool) -> list[_Read]:
        if not _passes_on(node):
            # Checkpoints and budgets recompute matmuls, from weights too large to copy.
            is_snapshot = (
                node in self._forward_nodes
                and node.op.kind is Kind.POINTWISE
                and not any(origin.checkpoint for origin in node.origins)
            )
        return [(value, is_snapshot and self._is_parameter(value)) for value in node.inputs]

    def _is_parameter(self, value: Value) -> bool:
        while value not in self._saved and value.producer and _passes_on(value.producer):
            value = value.producer.inputs[0]
        return value.is_parameter

    def _copy(self, node: Node, inputs: tuple[Value, ...]) -> Node:
        again = node in self._copied or self._late.isdisjoint(node.outputs)
        copy = node.reading(inputs)
        if again:
            copy.id, copy.origins = new_node_id(), backward_origins(node)
        self._copied.add(node)
        self.nodes.append(copy)
        if again and node in self._forward_nodes:
            self.log([], [copy], "recomputed rather than saved")
        elif again:
            self.log([], [copy], "placed before its first reader")
        return copy
