"""Rematerialization for the backward passes that lie inside a trace.

The same minimum cut as the partitioner's says what stays alive until a backward pass. The rest is
computed again just before its first reader.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from thunderlab.autodiff.joint_graph import backward_origins
from thunderlab.autodiff.rematerialization import Costs
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, map_values, rewired

Choice = Callable[[Iterable[Value], Costs], set[Value]]


class _CostsInStep(Costs):
    """What is read after the backward pass anyway costs nothing to keep until then."""

    alive: set[Value]

    def of_saving(self, value: Value) -> float:
        cost = super().of_saving(value)
        return 1 if value in self.alive and cost != float("inf") else cost


def recompute_in_step(trace: Trace, fusible: Callable[[Node], bool], choose: Choice) -> Trace:
    nodes = trace.nodes
    plans: list[tuple[range, set[Value]]] = []
    alive, end = {value for value in trace.outputs if value is not None}, len(nodes)
    for span in reversed(_backward_passes(nodes)):
        alive.update(value for node in nodes[span.stop : end] for value in node.inputs)
        own = nodes[span.start : span.stop]
        made = {value for node in own for value in node.outputs}
        needed = dict.fromkeys(v for node in own for v in node.inputs if v not in made)
        costs = _CostsInStep(nodes[: span.start], list(alive), own, {}, (), fusible)
        costs.alive = alive
        plans.append((span, saved := choose(needed, costs)))
        alive, end = alive | saved, span.start
    with _Recomputer(trace, "recompute") as rewriter:
        done = 0
        for span, saved in reversed(plans):
            for node in nodes[done : span.start]:
                rewriter.keep(node)
            rewriter.add_backward_pass(nodes[span.start : span.stop], saved)
            done = span.stop
        for node in nodes[done:]:
            rewriter.keep(node)
        return rewriter.finish()


def _backward_passes(nodes: Sequence[Node]) -> list[range]:
    """The positions of each run of gradient nodes."""

    def is_gradient(at: int) -> bool:
        node = nodes[at]
        return node.op.kind is not Kind.WRITE and any(o.forward_node for o in node.origins)

    placed = (at for at, node in enumerate(nodes) if node.origins)
    runs = (list(run) for inside, run in itertools.groupby(placed, is_gradient) if inside)
    return [range(run[0], run[-1] + 1) for run in runs]


class _Recomputer(Rewriter):
    def add_backward_pass(self, nodes: Sequence[Node], saved: set[Value]) -> None:
        at_hand = {value: self.lookup(value) for value in saved}
        for node in nodes:
            for value in node.inputs:
                self._provide(value, at_hand)
            self.adopt(node, kept := rewired(node, at_hand.__getitem__))
            at_hand.update(zip(node.outputs, kept.outputs, strict=True))

    def _provide(self, target: Value, at_hand: dict[Value, Value]) -> None:
        pending = [target]
        while pending:
            if pending[-1] in at_hand:
                pending.pop()
                continue
            node = pending[-1].producer
            assert node is not None
            if missing := [value for value in node.inputs if value not in at_hand]:
                pending += reversed(missing)
                continue
            args, kwargs = map_values(at_hand.__getitem__, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            origins = backward_origins(node)
            copy = Node(node.op, args, kwargs, outputs, unpacks=node.unpacks, origins=origins)
            self.nodes.append(copy)
            self.log([], [copy], "recomputed rather than kept")
            for before, after in zip(node.outputs, outputs, strict=True):
                at_hand.setdefault(before, after)
