"""The one way in which a pass changes a trace: it carries origins and logs every edit."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from thunderlab.ir.building import Builder
from thunderlab.ir.nodes import Node, Operator
from thunderlab.ir.origins import Origin, merge_origins
from thunderlab.ir.trace import Decision, Edit, Trace
from thunderlab.ir.validation import is_validating, validate
from thunderlab.ir.values import Value, map_values

Rule: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]


def live_nodes(
    nodes: Sequence[Node], outputs: Iterable[Value | None], *, keep_raising: bool = True
) -> list[Node]:
    """The nodes that the outputs or an effect need, and by default those that may raise."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        stays = node.op.effect or (keep_raising and node.op.may_raise)
        if stays or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def rewired(node: Node, lookup: Callable[[Value], Value]) -> Node:
    """`node` reading other values: a copy with the same id, or `node` itself if none differs."""
    if all(map(operator.is_, map(lookup, node.inputs), node.inputs)):
        return node
    return Node(
        node.op,
        map_values(lookup, node.args),
        map_values(lookup, node.kwargs) if node.kwargs else {},
        [Value(output.type, output.name) for output in node.outputs],
        unpacks=node.unpacks,
        origins=node.origins,
        id=node.id,
    )


class Rewriter(Builder):
    """Builds the next stage of `trace`. Enter it, then `keep` or replace each node in any order
    that defines values before their use. A node that is neither is logged as dropped.
    """

    def __init__(self, trace: Trace, stage: str) -> None:
        super().__init__()
        self.trace = trace
        self.stage = stage
        self.decisions: list[Decision] = []
        self._edits: list[Edit] = []
        self._replacements: dict[Value, Value] = {}
        self._started = time.perf_counter()

    def lookup(self, value: Value) -> Value:
        """What stands for an old value in the new trace."""
        return self._replacements.get(value, value)

    def bind(self, old: Value, new: Value) -> None:
        self._replacements[old] = new
        if not new.name and new.producer is not None:
            new.name = old.name

    def keep(self, node: Node) -> Node:
        kept = rewired(node, self.lookup)
        self.adopt(node, kept)
        return kept

    def adopt(self, old: Node, new: Node) -> None:
        """Append `new`, a rewired form of `old`."""
        self.nodes.append(new)
        self._replacements.update(zip(old.outputs, new.outputs, strict=True))

    @contextmanager
    def replacing(
        self, removed: Sequence[Node], reason: str, origins: tuple[Origin, ...] | None = None
    ) -> Iterator[None]:
        """Log the nodes emitted inside as replacing `removed`, whose origins they inherit."""
        start, outer = len(self.nodes), self.origins
        self.origins = merge_origins(n.origins for n in removed) if origins is None else origins
        try:
            yield
        finally:
            self.origins = outer
        self.log(removed, self.nodes[start:], reason)

    def log(self, removed: Sequence[Node], added: Sequence[Node], reason: str) -> None:
        if removed or added:
            ids = tuple(node.id for node in removed), tuple(node.id for node in added)
            self._edits.append(Edit(*ids, reason))

    def finish(
        self,
        *,
        inputs: Sequence[Value] | None = None,
        outputs: Sequence[Value | None] | None = None,
        name: str | None = None,
        drop_dead: bool = True,
        keep_raising: bool = True,
    ) -> Trace:
        """`inputs` and `outputs` are values of the new trace. They default to the old ones'."""
        if outputs is None:
            outputs = map_values(self.lookup, self.trace.outputs)
        nodes = self.nodes
        if drop_dead:
            nodes = live_nodes(nodes, outputs, keep_raising=keep_raising)
        trace = Trace(
            name or self.trace.name,
            self.trace.inputs if inputs is None else tuple(inputs),
            tuple(nodes),
            tuple(outputs),
            self.stage,
            self._settled_edits(nodes),
            tuple(self.decisions),
            time.perf_counter() - self._started,
        )
        if is_validating():
            validate(trace)
        return trace

    def _settled_edits(self, nodes: Sequence[Node]) -> tuple[Edit, ...]:
        """The log without nodes that died within the pass, and with old ones that vanished."""
        present = {node.id for node in nodes}
        edits = [
            Edit(edit.removed, added, edit.reason)
            for edit in self._edits
            if (added := tuple(filter(present.__contains__, edit.added))) or edit.removed
        ]
        accounted = present.union(*(edit.removed for edit in edits))
        edits += [Edit((n.id,), (), "unused") for n in self.trace.nodes if n.id not in accounted]
        return tuple(edits)


def rewrite(
    trace: Trace, rules: Mapping[Operator, Rule] | Rule, *, name: str, drop_dead: bool = True
) -> Trace:
    """Offer each node to its rule, which returns a replacement for its result or None to keep it.

    The node that a rule sees already reads the new trace's values.
    """
    with Rewriter(trace, name) as rewriter:
        for old in trace.nodes:
            node = rewired(old, rewriter.lookup)
            rule = rules if callable(rules) else rules.get(node.op)
            start, rewriter.origins = len(rewriter.nodes), node.origins
            result: Any = None if rule is None else rule(node)
            if result is None:
                del rewriter.nodes[start:]
                rewriter.adopt(old, node)
                continue
            results = (result,) if type(result) is Value else result
            for before, after in zip(old.outputs, results, strict=True):
                rewriter.bind(before, after)
            reason = getattr(rule, "__name__", name).strip("_").replace("_", " ")
            rewriter.log([old], rewriter.nodes[start:], reason)
        return rewriter.finish(drop_dead=drop_dead)
