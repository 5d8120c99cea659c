"""Removes the work for cotangents that are absent.

The backward pass is linear in its cotangents, so a node that reads only absent ones is absent too.
That differs from passing zeros: 0 * inf is NaN, and a gradient of zeros triggers weight decay.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from thunderlab import ops
from thunderlab.autodiff.partitioner import BackwardPart, Split
from thunderlab.ir import Node, Rewriter, Trace, Value, emit, map_values
from thunderlab.ops.autograd_operators import TAKES_ABSENT_COTANGENTS

# Which of a segment's cotangents are present.
Pattern: TypeAlias = tuple[bool, ...]
# A pattern for each segment, or None for one that does not run.
Patterns: TypeAlias = tuple[Pattern | None, ...]


def absent_values(part: BackwardPart, pattern: Pattern) -> set[Value]:
    absent = {value for value, there in zip(part.cotangents, pattern, strict=True) if not there}
    present = set(part.cotangents) - absent
    for node in part.nodes if absent else ():
        if not present.isdisjoint(node.inputs):
            present.update(node.outputs)
        elif not absent.isdisjoint(node.inputs):
            absent.update(node.outputs)
    return absent


def prune_backward(split: Split, patterns: Patterns) -> Trace:
    """Inputs and outputs keep their positions. An absent gradient is None."""
    outputs: list[Value | None] = []
    with Rewriter(split.backward, "prune absent gradients") as rewriter:
        for part, pattern in zip(split.parts, patterns, strict=True):
            gradients = split.backward.outputs[part.outputs]
            if pattern is None:
                rewriter.log(part.nodes, [], "no gradient arrives")
                outputs += [None] * len(gradients)
                continue
            absent = absent_values(part, pattern)
            for node in part.nodes:
                if absent.isdisjoint(node.inputs):
                    rewriter.keep(node)
                    continue
                with rewriter.replacing([node], "a gradient is absent"):
                    if absent.isdisjoint(node.outputs):
                        results = _without(node, absent, rewriter)
                        for before, after in zip(node.outputs, results, strict=True):
                            rewriter.bind(before, after)
            outputs += [None if v is None or v in absent else rewriter.lookup(v) for v in gradients]
        return rewriter.finish(outputs=outputs, keep_raising=False)


def _without(node: Node, absent: set[Value], rewriter: Rewriter) -> Sequence[Value]:
    if node.op is ops.add:
        (other,) = (value for value in node.inputs if value not in absent)
        return [ops.expanded(rewriter.lookup(other), node.output.shape)]

    def substitute(value: Value) -> Value | None:
        if value not in absent:
            return rewriter.lookup(value)
        return None if node.op in TAKES_ABSENT_COTANGENTS else ops.zeros_like(value)

    args, kwargs = map_values(substitute, (node.args, node.kwargs))
    types = [output.type for output in node.outputs]
    result = emit(node.op, args, types if node.unpacks else types[0], kwargs)
    return result if node.unpacks else [result]  # type: ignore[no-any-return]
