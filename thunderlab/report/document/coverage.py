"""What became of each captured operation, found by following the passes' edits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from thunderlab.ir import Kernel, Kind, Node, Trace
from thunderlab.ir.interpreter import is_graph_replay

# "free": a view, or an operation that the passes removed.
Fate: TypeAlias = Literal["fused", "library", "torch", "opaque", "free"]

_COMPOSITES_THAT_ONLY_COPY = frozenset(
    {"embedding", "slice_scatter", "repeat", "repeat_interleave", "upsample_nearest"}
)


@dataclass(frozen=True)
class Coverage:
    """`fusible` counts the pointwise, norm and reduction operations that are left to run."""

    fates: dict[Node, Fate]
    fusible: int
    fusible_fused: int

    @property
    def total(self) -> int:
        return len(self.fates)

    @property
    def counts(self) -> Counter[Fate]:
        return Counter(self.fates.values())

    @property
    def fused_share(self) -> float:
        return self.fusible_fused / self.fusible if self.fusible else 0.0


def _is_fusible(node: Node) -> bool:
    """Opaque operators count too, so that a missing definition cannot raise the share."""
    if node.op.kind is Kind.OPAQUE:
        overload = getattr(node.op, "overload", None)
        tags = {tag.name for tag in getattr(overload, "tags", ())}
        arithmetic = "norm" in node.op.name.split("_") or bool(tags & {"pointwise", "reduction"})
        return arithmetic and not node.op.random
    if node.op.kind is Kind.COMPOSITE:
        return node.op.name not in _COMPOSITES_THAT_ONLY_COPY
    return node.op.kind in (Kind.POINTWISE, Kind.REDUCTION)


def operations(trace: Trace) -> Iterator[tuple[Node, Node | None]]:
    """Each operation that runs, with the kernel that holds it."""
    for node in trace.nodes:
        if isinstance(node.op, Kernel):
            for inner, holder in operations(node.op.region):
                yield inner, holder or (None if is_graph_replay(node) else node)
        elif node.op.kind is not Kind.FREE:
            yield node, None


def coverage(forward_stages: Sequence[Trace]) -> Coverage:
    captured = forward_stages[0]
    roots = {node.id: frozenset([node.id]) for node in captured.nodes}
    for stage in forward_stages[1:]:
        for edit in stage.edits:
            inherited = frozenset[int]().union(*(roots.get(old, ()) for old in edit.removed))
            for new in edit.added:
                roots.setdefault(new, inherited)

    found: dict[int, set[Fate]] = defaultdict(set)
    for node, kernel in operations(forward_stages[-1]):
        if node.op.kind is Kind.VIEW:
            continue
        fate: Fate = "opaque" if node.op.kind is Kind.OPAQUE else "torch"
        if kernel is not None:
            fate = "library" if node.op.kind is Kind.LIBRARY else "fused"
        for root in roots.get(node.id, roots.get(kernel.id, ()) if kernel else ()):
            found[root].add(fate)
    # An operation is fused only if all of its parts are.
    worst_first: tuple[Fate, ...] = ("opaque", "torch", "library", "fused")
    fates: dict[Node, Fate] = {
        node: next((fate for fate in worst_first if fate in found[node.id]), "free")
        for node in captured.nodes
        if node.op.kind not in (Kind.CHECK, Kind.WRITE)
    }
    fusible = [fate for node, fate in fates.items() if fate != "free" and _is_fusible(node)]
    return Coverage(fates, len(fusible), fusible.count("fused"))
