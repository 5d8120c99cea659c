"""Checks that can move ahead of a trace's first collective, where they may still fail safely.

So a model that tests its mask after a sharded embedding stays one trace.
"""

from __future__ import annotations

from collections.abc import Iterable

from thunderlab.capture.tracing.tensors import Tensors, view_chain
from thunderlab.ir import Kind, Node, Value
from thunderlab.ops.state import CUSTOM_GRADIENT


class EarlyChecks:
    """Which of the nodes so far could run before the first collective."""

    def __init__(self, tensors: Tensors) -> None:
        self._nodes = nodes = tensors.builder.nodes
        self._first = next((at for at, n in enumerate(nodes) if n.op.communicates), len(nodes))
        self._late: set[Value] = set()
        self._movable: set[Node] = set()
        for node in nodes[self._first :]:
            op = node.op
            if op.kind is Kind.WRITE:
                base = view_chain(node.args[0])[-1]
                self._late.update(tensors.inputs if base in tensors.inputs else [base])  # Aliases.
            # A custom gradient's place is that of its collectives in the backward pass.
            is_fixed = (op.effect and op.kind is not Kind.CHECK) or op is CUSTOM_GRADIENT
            if is_fixed or not self.can_read(node.inputs):
                self._late.update(node.outputs)
            else:
                self._movable.add(node)

    def can_read(self, values: Iterable[Value]) -> bool:
        return all(self._late.isdisjoint(view_chain(each)) for each in values)

    def move(self) -> bool:
        """Move the checks, with all that they need. Returns whether every one could be."""
        later, moved, needed = self._nodes[self._first :], set(), set[Value]()
        for node in reversed(later):
            if node.op.kind is Kind.CHECK or not needed.isdisjoint(node.outputs):
                moved.add(node)
                needed.update(node.inputs)
        if can_move := moved <= self._movable:
            self._nodes[self._first :] = sorted(later, key=lambda node: node not in moved)
        return can_move
