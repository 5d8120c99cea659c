"""What a capture remembers of the backward passes that the call has run."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.training.eager_graph import GraphNode, leaf_of
from thunderlab.capture.training.freed_graphs import FreedNodes
from thunderlab.capture.training.leaf_guards import PlainLeaves
from thunderlab.ir import Kind, Value


class BackwardPasses(RuleState):
    """The leaves that they have reached, and the nodes that they have freed."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.count = 0
        self.freed = FreedNodes(capture.tensors.outside_nodes)
        self._reached: dict[Value, bool] = {}  # By input: whether it gets a gradient.

    def note_leaves(self, inputs: Iterable[Value], *, are_targets: bool) -> None:
        for value in inputs:
            self._reached[value] = are_targets or self._reached.get(value, False)

    def before_epilogue(self) -> None:
        if not self._reached:
            return
        tensors, guards = self.capture.tensors, self.capture.guards
        values = sorted(self._reached, key=self._reached.__getitem__, reverse=True)
        check = PlainLeaves([tensors.inputs[v] for v in values], sum(self._reached.values()))
        names = dict(zip(tensors.inputs, tensors.input_names, strict=True))
        arguments = ", ".join(names[value] for value in values)
        guards.reject(
            f"not {guards.scope.constant(check, 'are_plain_leaves')}({arguments})",
            "what the backward pass reaches",
            "leaves without hooks",
            "'a hook, or a graph from before the call'",
        )

    def with_graphs(self) -> list[torch.Tensor]:
        """The tensors that the call has made and still holds, and that have a graph."""
        alive, is_known = self.capture.tensors.alive(), self.capture.sources.knows
        return [each for each in alive if each.grad_fn is not None and not is_known(each)]

    def _with_live_graphs(self) -> list[torch.Tensor]:
        tensors = self.capture.tensors
        held = (*self.with_graphs(), *(tensors.inputs[value] for value in tensors.rewritten))
        return [each for each in held if not self.freed.is_wholly_freed(each)]

    def have_freed_all(self) -> bool:
        return self.count > 0 and not self._with_live_graphs()

    def may_follow(self) -> bool:
        """Whether a backward pass could still come. An exit would part it from its forward pass."""
        return bool(self.capture.tensors.differentiable) and not self.have_freed_all()

    def behind_live_graphs(self) -> set[Value]:
        """The bases that a later backward pass could read: all that its roots were made from."""
        tensors = self.capture.tensors
        found = {view_chain(tensors.value(each))[-1] for each in self._with_live_graphs()}
        for node in reversed(tensors.builder.nodes) if found else ():
            made = node.args[:1] if node.op.kind is Kind.WRITE else node.outputs
            if any(view_chain(each)[-1] in found for each in made):
                found.update(view_chain(each)[-1] for each in node.inputs)
        return found

    def outside_tensors(self, ends: Iterable[GraphNode]) -> list[torch.Tensor]:
        """The caller's tensors at which the graph ends."""
        tensors = self.capture.tensors
        found = (tensors.outside_nodes.get(end) for end in ends if leaf_of(end) is None)
        leaves = (leaf for end in ends if (leaf := leaf_of(end)) is not None)
        inputs = [tensors.inputs[value] for value in found if value is not None]
        return [each for each in (*leaves, *inputs) if self.capture.sources.knows(each)]
