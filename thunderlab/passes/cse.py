"""Common subexpression elimination: computes each value once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from thunderlab.ir import Node, Rewriter, SymExpr, Trace, Value, map_values, merge_origins
from thunderlab.passes.liveness import Liveness

_BY_VALUE = (int, SymExpr, bool, str, type(None), torch.dtype, torch.device, torch.Size)


def common_subexpressions(trace: Trace, *, is_joint: bool = False) -> Trace:
    """A second pass over a loop's chunks computes them again, rather than keep them all.

    In a joint trace all is merged, as the partitioner decides what is kept.
    """
    merged = _merged(trace, lambda first, repeat: True)
    if is_joint or len(merged.nodes) == len(trace.nodes):
        return merged
    if (liveness := Liveness(trace)).is_negligible:
        return merged
    offsets = liveness.offsets(liveness.sizes)

    def limited(reach: int) -> Trace:
        return _merged(trace, lambda first, repeat: offsets[repeat] - offsets[first] <= reach)

    return liveness.within_budget(_peak(liveness), merged, limited, lambda t: _peak(Liveness(t)))


def _peak(liveness: Liveness) -> int:
    return max(liveness.live_bytes(liveness.in_program_order()))


def _merged(trace: Trace, is_near: Callable[[Node, Node], bool]) -> Trace:
    first_of: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}
    repeats: dict[Node, list[Node]] = {}

    def key(item: Any) -> Hashable:
        kind = type(item)
        if kind is Value:
            return first_of.get(item, item)
        if kind is tuple or kind is list:
            return tuple([each if type(each) is int else key(each) for each in item])
        if kind in _BY_VALUE:
            return kind.__name__, item
        if kind is float or kind is complex:
            return repr(item)  # tells -0.0 from 0.0
        if kind is dict:
            return tuple([(name, key(each)) for name, each in item.items()])
        if kind is torch.Tensor and item.is_cpu and not item.is_complex():
            return item.dtype, item.shape, item.stride(), repr(item.tolist())
        return "object", id(item)

    for node in trace.nodes:
        if node.op.effect or not node.outputs:
            continue
        call = node.op, key(node.args), key(node.kwargs) if node.kwargs else ()
        if (first := seen.setdefault(call, node)) is node:
            continue
        if not is_near(first, node):
            seen[call] = node
        else:
            first_of.update(zip(node.outputs, first.outputs, strict=True))
            repeats.setdefault(first, []).append(node)

    with Rewriter(trace, "common subexpressions") as rewriter:
        for node in trace.nodes:
            if node.outputs and node.outputs[0] in first_of:
                for value in node.outputs:
                    rewriter.bind(value, rewriter.lookup(first_of[value]))
                rewriter.log([node], [], "computed already")
            elif node in repeats:
                rewriter.adopt(node, _standing_for(node, repeats[node], rewriter))
            else:
                rewriter.keep(node)
        return rewriter.finish()


def _standing_for(node: Node, repeats: list[Node], rewriter: Rewriter) -> Node:
    """`node` with the origins of its repeats too, except gradients that repeat a forward node."""

    def is_gradient(each: Node) -> bool:
        return any(origin.forward_node for origin in each.origins)

    alike = [each for each in (node, *repeats) if is_gradient(each) == is_gradient(node)]
    return Node(
        node.op,
        map_values(rewriter.lookup, node.args),
        map_values(rewriter.lookup, node.kwargs),
        [Value(output.type, output.name) for output in node.outputs],
        unpacks=node.unpacks,
        origins=merge_origins(each.origins for each in alike),
        id=node.id,
    )
