"""Replaces each `backward()` or `autograd.grad` in a trace with the gradient formulas.

The trace is walked once. Formulas that a later call differentiates are prepared like any other
node, which gives derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from thunderlab import ops
from thunderlab.autodiff.joint_graph import backward_origins, differentiate
from thunderlab.autodiff.prepare_gradients import Preparer
from thunderlab.autodiff.segments import Segment, gradient_sources, spread_differentiability
from thunderlab.ir import Kind, Node, Trace, Value, emit, rewired
from thunderlab.ops.autograd_operators import OR_ZEROS, or_zeros
from thunderlab.ops.differentiation import GRADIENTS, REACHING, UNSHARED, Pullback
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.functionalization.markers import WITH_GRADIENT_OF


def inline_gradients(trace: Trace, inputs: Sequence[int], *, has_outer_graph: bool) -> Trace:
    """`inputs` are the positions of those that require a gradient.

    With `has_outer_graph`, the caller can differentiate some of the results in turn.
    """
    calls = [node for node in trace.nodes if node.op is GRADIENTS]
    if not calls:
        return trace
    once = values_behind(trace, calls)
    twice = values_behind(trace, [call for call in calls if call.kwargs["create_graph"]])
    targets = {_as_first_seen(value) for call in calls for value in call.args[2]}
    freed = {value for call in calls for value in call.kwargs.get("frees", ())}
    differentiable = {trace.inputs[at] for at in inputs} | targets.intersection(trace.inputs)
    with _Inliner(trace, differentiable, has_outer_graph) as rewriter:
        for old in trace.nodes:
            node, start = rewired(old, rewriter.lookup), len(rewriter.nodes)
            rewriter.origins, rewriter.twice = node.origins, not twice.isdisjoint(old.outputs)
            is_useful = not once.isdisjoint(old.outputs)
            if node.op is GRADIENTS:
                results = rewriter.inline(node)
                if is_useful:
                    results = rewriter.prepare_since(start, results, may_replace=True)
            elif is_useful:
                results = rewriter.prepare(node)
            else:
                rewriter.nodes.append(node)
                results = node.outputs
            for before, after in zip(old.outputs, results, strict=True):
                if before in targets:
                    # A decomposition may give back its argument, whose other uses must not count.
                    after = ops.clone(after) if after in node.inputs else after
                    differentiable.add(after)
                rewriter.bind(before, after)
            if (added := rewriter.nodes[start:]) != [node]:
                reason = "its formulas" if old.op is GRADIENTS else "made differentiable"
                rewriter.log([old], added, reason)
        if has_outer_graph:
            return rewriter.finish_without_graph_of({rewriter.lookup(value) for value in freed})
        return rewriter.finish()


def values_behind(trace: Trace, calls: Iterable[Node]) -> set[Value]:
    """The values through which the gradients of these calls can flow."""
    found = {root for call in calls for root in call.args[0]}
    for node in reversed(trace.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(gradient_sources(node))
    return found


def _as_first_seen(value: Value) -> Value:
    """To autograd, a tensor stays the same through writes that it does not see."""
    while (node := value.producer) is not None and node.op is WITH_GRADIENT_OF:
        value = node.args[1]
    return value


def _comes_from_autograd(value: Value) -> bool:
    """Whether it may be, or become after simplification, what torch's autograd returned."""
    while (node := value.producer) and (node.op.kind is Kind.VIEW or node.op is ops.clone):
        value = node.inputs[0]
    return node is not None and (node.op is OR_ZEROS or isinstance(node.op, Pullback))


class _Inliner(Preparer):
    def __init__(self, trace: Trace, differentiable: set[Value], has_outer_graph: bool) -> None:
        super().__init__(trace, "inline gradients", differentiable)
        self._has_outer_graph = has_outer_graph
        self._order: dict[Node, int] = {}
        self._logged: set[int] = set()

    def log(self, removed: Sequence[Node], added: Sequence[Node], reason: str) -> None:
        """A formula keeps its own entry, inside that of the call."""
        super().log(removed, [node for node in added if node.id not in self._logged], reason)
        self._logged.update(node.id for node in added)

    def inline(self, call: Node) -> Sequence[Value]:
        """Emit the formulas, and return the values for the call's results."""
        roots, seeds, given = call.args
        targets, create_graph = list(map(_as_first_seen, given)), call.kwargs["create_graph"]
        pairs = list(zip(targets, call.outputs, strict=True))
        dtypes = {target: out.dtype for target, out in pairs if out.dtype is not target.dtype}
        self.origins = backward_origins(call)
        segment = Segment(self._between(targets, roots), targets, list(roots))
        found = differentiate(self, segment, seeds, {}, dtypes, order=1 + create_graph + self.twice)
        reaches = call.kwargs.get("reaches", [()] * len(targets))
        results = []
        for grad, (target, like), leaves in zip(found, pairs, reaches, strict=True):
            source = call if grad is None or grad.producer is None else grad.producer
            self.origins = backward_origins(source)
            result = self._laid_out(grad, target, like)
            if not leaves:
                result = ops.detach(result)
            elif self._has_outer_graph:
                result = emit(REACHING, (result, leaves), result.type)
            else:
                result = ops.reshape(result, result.shape)  # Each result is a value of its own.
            result.name = like.name or (target.name and f"grad_{target.name}")
            results.append(result)
        return results

    def _laid_out(self, grad: Value | None, target: Value, like: Value) -> Value:
        if grad is None:  # Eager has a formula here that gives zeros.
            grad = ops.full(like.shape, 0.0, like.dtype, like.device)
        grad = ops.convert(or_zeros(grad, target), like.dtype)
        if _comes_from_autograd(grad):
            grad = emit(UNSHARED, (grad,), grad.type)
        if not same_layout(like.shape, grad.strides, like.strides):
            grad = ops.clone(grad, like.strides)
        return grad

    def _between(self, targets: Sequence[Value], roots: Sequence[Value]) -> list[Node]:
        """The nodes that lie on a path from a target to a root, in order."""
        known = len(self._order)
        self._order.update((node, at) for at, node in enumerate(self.nodes[known:], known))
        behind: set[Node] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value in self.differentiable and (node := value.producer) and node not in behind:
                behind.add(node)
                pending += gradient_sources(node)
        reached = set(targets)
        in_order = sorted(behind, key=self._order.__getitem__)
        return [node for node in in_order if spread_differentiability(node, reached)]

    def finish_without_graph_of(self, freed: set[Value]) -> Trace:
        """Detach what nobody can differentiate through, so that nothing is saved for it."""
        nodes, self.nodes = self.nodes, []
        new: dict[Value, Value] = {}

        def read(value: Value) -> Value:
            return new.get(value, value)

        for old in nodes:
            self.nodes.append(node := rewired(old, read))
            new.update(zip(old.outputs, node.outputs, strict=True))
            for value in freed.intersection(old.outputs):
                with self.replacing([], "its graph has been freed", node.origins):
                    new[value] = ops.detach(new[value])
        outputs = [None if v is None else read(self.lookup(v)) for v in self.trace.outputs]
        return self.finish(outputs=outputs)
