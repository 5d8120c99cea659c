"""The one way in which a pass changes a trace: it carries origins and logs every edit."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from thunderlab.ir.building import Builder
from thunderlab.ir.nodes import Node, Operator
from thunderlab.ir.origins import Origin, merge_origins
from thunderlab.ir.trace import Decision, Edit, Trace
from thunderlab.ir.validation import is_validating, validate
from thunderlab.ir.values import Value, map_values

Rule: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]
_ID = operator.attrgetter("id")


def live_nodes(
    nodes: Sequence[Node], outputs: Iterable[Value | None], *, keep_raising: bool = True
) -> list[Node]:
    """The nodes that the outputs or an effect need, and by default those that may raise."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        op = node.op
        if not needed.isdisjoint(node.outputs) or op.effect or (keep_raising and op.may_raise):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def rewired(node: Node, lookup: Callable[[Value], Value]) -> Node:
    """`node` reading other values: a copy with the same id, or `node` itself if none differs."""
    inputs = tuple(map(lookup, node.inputs))
    return node if inputs == node.inputs else node.reading(inputs)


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

    def rewired(self, node: Node) -> Node:
        """`node` as it reads the new trace's values."""
        old = node.inputs
        inputs = tuple(map(self._replacements.get, old, old))
        return node if inputs == old else node.reading(inputs)

    def keep(self, node: Node) -> Node:
        kept = self.rewired(node)
        self.adopt(node, kept)
        return kept

    def adopt(self, old: Node, new: Node) -> None:
        """Append `new`, a rewired form of `old`."""
        self.nodes.append(new)
        if len(old.outputs) == 1 == len(new.outputs):
            self._replacements[old.outputs[0]] = new.outputs[0]
        else:
            self._replacements.update(zip(old.outputs, new.outputs, strict=True))

    def replacing(
        self, removed: Sequence[Node], reason: str, origins: tuple[Origin, ...] | None = None
    ) -> AbstractContextManager[None]:
        """Log the nodes emitted inside as replacing `removed`, whose origins they inherit."""
        if origins is None:
            origins = merge_origins([node.origins for node in removed])
        return _Replacing(self, removed, reason, origins)

    def log(self, removed: Sequence[Node], added: Sequence[Node], reason: str) -> None:
        if removed or added:
            self._edits.append(Edit(tuple(map(_ID, removed)), tuple(map(_ID, added)), reason))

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
        present = set(map(_ID, nodes))
        edits = []
        for edit in self._edits:
            if not present.issuperset(edit.added):
                edit = edit._replace(added=tuple(filter(present.__contains__, edit.added)))
            if edit.added or edit.removed:
                edits.append(edit)
        accounted = present.union(*[edit.removed for edit in edits])
        edits += [Edit((n.id,), (), "unused") for n in self.trace.nodes if n.id not in accounted]
        return tuple(edits)


class _Replacing:
    __slots__ = ("_origins", "_outer", "_reason", "_removed", "_rewriter", "_start")

    def __init__(
        self, rewriter: Rewriter, removed: Sequence[Node], reason: str, origins: tuple[Origin, ...]
    ) -> None:
        self._rewriter, self._removed = rewriter, removed
        self._reason, self._origins = reason, origins

    def __enter__(self) -> None:
        rewriter = self._rewriter
        self._start, self._outer = len(rewriter.nodes), rewriter.origins
        rewriter.origins = self._origins

    def __exit__(self, error: object, *details: object) -> None:
        rewriter = self._rewriter
        rewriter.origins = self._outer
        if error is None:
            rewriter.log(self._removed, rewriter.nodes[self._start :], self._reason)


def rewrite(
    trace: Trace, rules: Mapping[Operator, Rule] | Rule, *, name: str, drop_dead: bool = True
) -> Trace:
    """Offer each node to its rule, which returns a replacement for its result or None to keep it.

    The node that a rule sees already reads the new trace's values.
    """
    with Rewriter(trace, name) as rewriter:
        for old in trace.nodes:
            node = rewriter.rewired(old)
            if (rule := rules if callable(rules) else rules.get(node.op)) is None:
                rewriter.adopt(old, node)
                continue
            start, rewriter.origins = len(rewriter.nodes), node.origins
            result: Any = rule(node)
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
