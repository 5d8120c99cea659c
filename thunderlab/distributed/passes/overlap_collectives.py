"""Starts each collective as early as it can, and waits for it as late as it can.

The starts keep their order, so ranks agree on it even if their traces differ. Nor does one pass a
node that may raise or fail a check, after which eager would never have started it.
"""

from __future__ import annotations

from collections.abc import Sequence

from thunderlab.distributed.collectives import (
    WAIT,
    Collective,
    barrier,
    communicates,
    communication,
)
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value


def overlap_collectives(trace: Trace) -> Trace:
    if not communicates(trace):
        return trace
    order: list[Node] = []
    held: list[Node] = []
    for node in trace.nodes:
        if _is_fence(node):
            order += (*_waits_last(held), node)
            held = []
        elif isinstance(node.op, Collective):
            due = _due_before(node, held)
            if any(each.op is WAIT for each in due):  # Whatever is ready fills that time.
                due.update(_split_at_waits(held)[0])
            order += (*_waits_last([each for each in held if each in due]), node)
            held = [each for each in held if each not in due]
        else:
            held.append(node)
    order += _waits_last(held)
    with Rewriter(trace, "overlap collectives") as rewriter:
        rewriter.nodes += order
        for before, after in zip(_places(trace.nodes), _places(order), strict=True):
            if before != after:
                node = after[0]
                rewriter.log([node], [node], "waits later" if node.op is WAIT else "starts earlier")
        return rewriter.finish(drop_dead=False)


def _places(nodes: Sequence[Node]) -> list[tuple[Node, int]]:
    """Each start and wait with the number of other nodes before it, in an order that they keep."""
    places, others = [], 0
    for node in nodes:
        if communication(node):
            places.append((node, others))
        else:
            others += 1
    return sorted(places, key=lambda place: place[0].id)


def _is_fence(node: Node) -> bool:
    """Whether all that came before has to finish first."""
    if found := communication(node):
        return found.start.op is barrier
    return node.op.effect and not node.op.random


def _keeps_its_turn(node: Node) -> bool:
    """An opaque node may be the user's own backward, which may communicate too."""
    op = node.op
    return op is not WAIT and (op.effect or op.may_raise or op.kind is Kind.OPAQUE)


def _due_before(start: Node, held: Sequence[Node]) -> set[Node]:
    needed, due = set(start.inputs), set()
    own = communication(start)
    for node in reversed(held):
        # Collectives that run at once on two groups of GPUs can deadlock.
        found = communication(node)
        elsewhere = found and own and found.group is not own.group
        if elsewhere or _keeps_its_turn(node) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            due.add(node)
    return due


def _split_at_waits(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that can run before any of the waits, and the rest."""
    ready: list[Node] = []
    blocked: list[Node] = []
    missing: set[Value] = set()
    turn_is_taken = False
    for node in nodes:
        in_turn = _keeps_its_turn(node)
        if node.op is WAIT or not missing.isdisjoint(node.inputs) or (in_turn and turn_is_taken):
            blocked.append(node)
            missing.update(node.outputs)
            turn_is_taken |= in_turn
        else:
            ready.append(node)
    return ready, blocked


def _waits_last(nodes: Sequence[Node]) -> list[Node]:
    order: list[Node] = []
    while nodes:
        ready, blocked = _split_at_waits(nodes)
        order += ready + blocked[:1]
        nodes = blocked[1:]
    return order
