"""Tells the forward pass, the backward pass and the optimizer of a whole step apart."""

from __future__ import annotations

from typing import Literal, TypeAlias

from thunderlab.autodiff.inline_gradients import values_behind
from thunderlab.ir import Kind, Node, Origin, Trace, Value
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.passes.functionalization.markers import WITH_GRADIENT_OF

StepPart: TypeAlias = Literal["forward", "backward", "optimizer"]


def is_gradient(node: Node) -> bool:
    return any(origin.forward_node is not None for origin in node.origins)


class StepParts:
    """The optimizer is what leads from gradients to a write, other than through a later loss.

    Origins last through all stages, so they are what it goes by.
    """

    def __init__(self, functionalized: Trace) -> None:
        nodes = functionalized.nodes
        calls = [node for node in nodes if node.op is GRADIENTS]
        self._is_whole_step = bool(calls)
        behind = values_behind(functionalized, calls) if calls else set()

        def is_in_a_pass(node: Node) -> bool:
            is_behind = node.op is not WITH_GRADIENT_OF and not behind.isdisjoint(node.outputs)
            return is_behind or is_gradient(node)

        late: set[Value] = set()
        for node in nodes if calls else ():
            if is_gradient(node) or not (late.isdisjoint(node.inputs) or is_in_a_pass(node)):
                late.update(node.outputs)
        needed: set[Value] = set()
        self._optimizer: set[Origin] = set()
        for node in reversed(nodes) if calls else ():
            writes = node.op.kind is Kind.WRITE and not late.isdisjoint(node.inputs)
            if (writes or not needed.isdisjoint(node.outputs)) and not is_in_a_pass(node):
                needed.update(node.inputs)
                self._optimizer.update(node.origins)

    def of(self, origin: Origin) -> StepPart:
        if self._is_whole_step and origin.forward_node is not None:
            return "backward"
        return "optimizer" if origin in self._optimizer else "forward"

    def of_node(self, node: Node) -> set[StepPart]:
        return set(map(self.of, node.origins))
