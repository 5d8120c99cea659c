"""Leaves only nodes with a known gradient between the differentiable inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlab import ops
from thunderlab.autodiff.segments import gradient_sources, spread_differentiability
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, rewired, values_in
from thunderlab.ops.autograd_operators import record
from thunderlab.ops.state import CHECK_SHAPE, CUSTOM_GRADIENT
from thunderlab.passes.functionalization.markers import OVERWRITING, WITH_GRADIENT_OF

_KNOWN_TO_THE_PASS = (CHECK_SHAPE, CUSTOM_GRADIENT, OVERWRITING, WITH_GRADIENT_OF)


def prepare_gradients(trace: Trace, inputs: Sequence[int], outputs: Sequence[int]) -> Trace:
    """`inputs` and `outputs` are the positions of the differentiable ones."""
    useful = {trace.outputs[position] for position in outputs}
    for node in reversed(trace.nodes):
        if not useful.isdisjoint(node.outputs):
            useful.update(gradient_sources(node))

    with _Preparer(trace, {trace.inputs[position] for position in inputs}) as rewriter:
        for old in trace.nodes:
            node = rewired(old, rewriter.lookup)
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


class _Preparer(Rewriter):
    def __init__(self, trace: Trace, differentiable: set[Value]) -> None:
        super().__init__(trace, "prepare gradients")
        self._differentiable = differentiable

    def prepare(self, node: Node, *, may_replace: bool = True) -> Sequence[Value]:
        """Append the node, or what replaces it, and return the values for its outputs."""
        if not spread_differentiability(node, self._differentiable):
            self.nodes.append(node)
            return node.outputs
        start = len(self.nodes)
        if may_replace and (result := ops.for_training(node)) is not None:
            return self._prepare_since(start, result, may_replace=False)
        if node.op in _KNOWN_TO_THE_PASS or ops.has_gradient(node.op):
            self.nodes.append(node)
            return node.outputs
        if node.op.kind is Kind.COMPOSITE:
            return self._prepare_since(start, ops.decompose(node), may_replace=True)
        wanted = [value for value in dict.fromkeys(node.inputs) if value in self._differentiable]
        results = record(node, wanted)[:-1]
        spread_differentiability(self.nodes[-1], self._differentiable)
        return results

    def _prepare_since(self, start: int, result: Any, *, may_replace: bool) -> Sequence[Value]:
        parts = self.nodes[start:]
        del self.nodes[start:]
        replaced: dict[Value, Value] = {}
        for part in parts:
            node = rewired(part, lambda value: replaced.get(value, value))
            prepared = self.prepare(node, may_replace=may_replace)
            replaced.update(zip(part.outputs, prepared, strict=True))
        return [replaced.get(value, value) for value in values_in(result)]
