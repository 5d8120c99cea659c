"""Leaves only nodes with a known gradient between the differentiable inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlab import ops
from thunderlab.autodiff.segments import gradient_sources, spread_differentiability
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, rewired, values_in
from thunderlab.ops.autograd_operators import UnderAutograd, record
from thunderlab.ops.differentiation import REACHING
from thunderlab.ops.sdpa import without_flash
from thunderlab.ops.state import CHECK_SHAPE, CUSTOM_GRADIENT
from thunderlab.passes.functionalization.markers import OVERWRITING, WITH_GRADIENT_OF

_KNOWN_TO_THE_PASS = (CHECK_SHAPE, CUSTOM_GRADIENT, OVERWRITING, REACHING, WITH_GRADIENT_OF)


def prepare_gradients(trace: Trace, inputs: Sequence[int], outputs: Sequence[int]) -> Trace:
    """`inputs` and `outputs` are the positions of the differentiable ones."""
    useful = {trace.outputs[position] for position in outputs}
    for node in reversed(trace.nodes):
        if not useful.isdisjoint(node.outputs):
            useful.update(gradient_sources(node))

    with Preparer(trace, "prepare gradients", {trace.inputs[at] for at in inputs}) as rewriter:
        for old in trace.nodes:
            node = rewriter.rewired(old)
            rewriter.origins, start = node.origins, len(rewriter.nodes)
            if useful.isdisjoint(old.outputs):
                rewriter.adopt(old, node)
                continue
            for before, after in zip(old.outputs, rewriter.prepare(node), strict=True):
                rewriter.bind(before, after)
            if (added := rewriter.nodes[start:]) != [node]:
                rewriter.log([old], added, "made differentiable")

        results = [None if value is None else rewriter.lookup(value) for value in trace.outputs]
        taken: set[Value | None] = set(trace.inputs)
        for position in outputs:
            if results[position] in taken:
                with rewriter.replacing([], "an output needs a gradient of its own"):
                    results[position] = ops.clone(results[position])
            taken.add(results[position])
        return rewriter.finish(outputs=results)


class Preparer(Rewriter):
    """While `twice` is set, the nodes' gradients must have gradients of their own."""

    twice = False

    def __init__(self, trace: Trace, stage: str, differentiable: set[Value]) -> None:
        super().__init__(trace, stage)
        self.differentiable = differentiable

    def prepare(self, node: Node, *, may_replace: bool = True) -> Sequence[Value]:
        """Append the node, or what replaces it, and return the values for its outputs."""
        if not spread_differentiability(node, self.differentiable):
            self.nodes.append(node)
            return node.outputs
        op, start = node.op, len(self.nodes)
        is_attention = op is ops.attention or op is ops.attention_forward
        if self.twice and is_attention and node.inputs[0].device.type == "cpu":
            return self.prepare_since(start, without_flash(node), may_replace=True)
        if may_replace and (result := ops.for_training(node)) is not None:
            return self.prepare_since(start, result, may_replace=False)
        is_known = op in _KNOWN_TO_THE_PASS or ops.has_gradient(op) or type(op) is UnderAutograd
        if not is_known and op.kind is Kind.COMPOSITE:
            return self.prepare_since(start, ops.decompose(node), may_replace=True)
        if is_known or (self.twice and not op.effect):  # A `Pullback` runs the latter again.
            self.nodes.append(node)
            return node.outputs
        wanted = [value for value in dict.fromkeys(node.inputs) if value in self.differentiable]
        results = record(node, wanted)[:-1]
        spread_differentiability(self.nodes[-1], self.differentiable)
        return results

    def prepare_since(self, start: int, result: Any, *, may_replace: bool) -> Sequence[Value]:
        """Prepare the nodes from `start` on, and return what then stands for `result`."""
        parts = self.nodes[start:]
        del self.nodes[start:]
        replaced: dict[Value, Value] = {}
        for part in parts:
            node = rewired(part, lambda value: replaced.get(value, value))
            prepared = self.prepare(node, may_replace=may_replace)
            replaced.update(zip(part.outputs, prepared, strict=True))
        return [replaced.get(value, value) for value in values_in(result)]
