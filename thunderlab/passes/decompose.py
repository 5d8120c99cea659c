"""Replaces composite nodes with their parts, where an executor would fuse those."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from thunderlab import ops
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, rewired, values_in


def decompose(trace: Trace, wanted: Callable[[Node], bool]) -> Trace:
    def splits(node: Node) -> bool:
        return node.op.kind is Kind.COMPOSITE and wanted(node)

    def emit_parts(node: Node) -> Sequence[Value]:
        start = len(rewriter.nodes)
        result = ops.decompose(node)
        parts = rewriter.nodes[start:]
        if not any(map(splits, parts)):
            return list(values_in(result))
        del rewriter.nodes[start:]
        replaced: dict[Value, Value] = {}
        for old in parts:
            part = rewired(old, lambda value: replaced.get(value, value))
            if splits(part):
                replaced.update(zip(old.outputs, emit_parts(part), strict=True))
            else:
                rewriter.nodes.append(part)
                replaced.update(zip(old.outputs, part.outputs, strict=True))
        return [replaced.get(value, value) for value in values_in(result)]

    with Rewriter(trace, "decompose") as rewriter:
        for old in trace.nodes:
            if not splits(old):
                rewriter.keep(old)
                continue
            with rewriter.replacing([old], f"parts of {old.op.name}"):
                results = emit_parts(rewriter.rewired(old))
            for before, after in zip(old.outputs, results, strict=True):
                rewriter.bind(before, after)
        return rewriter.finish()
