"""Divides the differentiable nodes into segments, each of which becomes one autograd node.

With a single node for the whole trace, an output computed from another would not be
differentiable with respect to it, and the backward pass of one output would free what another
needs. So nodes share a segment only if their gradients come from the same outputs. Then autograd
runs a node's gradient exactly when eager would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from thunderlab import ops
from thunderlab.autodiff.traced_backward import may_communicate, may_give_none
from thunderlab.ir import Node, Trace, Value
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.ops.state import CUSTOM_GRADIENT
from thunderlab.passes.functionalization.markers import WITH_GRADIENT_OF, carries_gradient

SegmentCut = Callable[[list[Node], set[Value]], list[list[Node]]]

_cuts: list[SegmentCut] = []


def register_segment_cut(cut: SegmentCut) -> None:
    """`cut(nodes, differentiable_inputs)` may divide each segment into consecutive runs."""
    _cuts.append(cut)


@dataclass(eq=False)
class Segment:
    """Takes a cotangent for each of its `exits`, and gives a gradient for each of its `entries`."""

    nodes: list[Node] = field(default_factory=list)
    entries: list[Value] = field(default_factory=list)
    exits: list[Value] = field(default_factory=list)


def gradient_sources(node: Node) -> Sequence[Value]:
    """The arguments to which the node can pass a gradient."""
    if node.op is ops.detach or (node.op is GRADIENTS and not node.kwargs["create_graph"]):
        return ()
    if node.op is WITH_GRADIENT_OF:
        return node.args[1:]
    if node.op is CUSTOM_GRADIENT:
        return node.args[1]  # type: ignore[no-any-return]
    return node.inputs


def spread_differentiability(node: Node, differentiable: set[Value]) -> bool:
    """Add the node's results if they depend differentiably on the set, and say whether they do."""
    if differentiable.isdisjoint(gradient_sources(node)):
        return False
    results = [output for output in node.outputs if carries_gradient(output)]
    differentiable.update(results)
    return bool(results)


def find_segments(trace: Trace, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Segment]:
    """The segments between differentiable `inputs` and `outputs`, producers first."""
    differentiable, results = set(inputs), set(outputs)
    nodes = [node for node in trace.nodes if spread_differentiability(node, differentiable)]

    # A value's signature has a bit for each output that it reaches without passing another.
    # Earlier outputs get higher bits, which makes a producer's signature the larger number.
    signatures: dict[Value, int] = {}
    members: dict[int, list[Node]] = {}
    next_bit, communicating = 1, 0
    for node in reversed(nodes):
        signature = 0
        for value in node.outputs:
            if value in results:
                signatures[value], next_bit = next_bit, next_bit << 1
            signature |= signatures.get(value, 0)
        if not signature:
            continue
        if node.op is CUSTOM_GRADIENT and may_communicate(node):
            # Collectives must run in eager's order, whichever outputs this rank has.
            if signature < communicating:
                signature, next_bit = signature | next_bit, next_bit << 1
            communicating = signature
        if node.op is CUSTOM_GRADIENT and "as_python" in node.kwargs:
            # It may have effects, so it must not run for a gradient that only later nodes need.
            signature, next_bit = signature | next_bit, next_bit << 1
        members.setdefault(signature, []).append(node)
        if node.op is CUSTOM_GRADIENT and may_give_none(node):
            # The user's backward may return None, and then what lies before it must not run.
            signature, next_bit = signature | next_bit, next_bit << 1
        for value in gradient_sources(node):
            signatures[value] = signatures.get(value, 0) | signature

    groups = [members[signature][::-1] for signature in sorted(members, reverse=True)]
    for cut in _cuts:
        groups = [piece for group in groups for piece in cut(group, set(inputs))]
    segments = [Segment(group) for group in groups]
    crossing = set(results)
    for segment in segments:
        own = {value for node in segment.nodes for value in node.outputs}
        read = dict.fromkeys(value for node in segment.nodes for value in gradient_sources(node))
        segment.entries = [value for value in read if value in differentiable and value not in own]
        crossing.update(segment.entries)
    for segment in segments:
        segment.exits = [
            value
            for node in segment.nodes
            for value in node.outputs
            if value in crossing and value in differentiable
        ]
    return segments
