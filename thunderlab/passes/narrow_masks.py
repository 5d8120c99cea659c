"""Passes dropout's mask through bool, so that the backward pass can save one byte an element."""

from __future__ import annotations

from collections.abc import Callable

import torch

from thunderlab import ops
from thunderlab.ir import Node, Rewriter, Trace, Value


def narrow_masks(trace: Trace, fusible: Callable[[Node], bool]) -> Trace:
    """torch draws the mask as zeros and ones in the dtype of what it drops from."""
    if not any(map(_draws_mask, trace.nodes)):
        return trace
    users = trace.users()
    with Rewriter(trace, "narrow masks") as rewriter:
        for node in trace.nodes:
            kept = rewriter.keep(node)
            if _draws_mask(node) and all(map(fusible, users.get(node.output, ()))):
                with rewriter.replacing([], "holds only zeros and ones", node.origins):
                    mask: Value = ops.ne(kept.output, 0)
                    rewriter.bind(node.output, ops.cast(mask, node.output.dtype))
        return rewriter.finish()


def _draws_mask(node: Node) -> bool:
    packet = getattr(getattr(node.op, "overload", None), "overloadpacket", None)
    is_draw = packet in (torch.ops.aten.bernoulli, torch.ops.aten.bernoulli_)
    return is_draw and node.output.dtype.is_floating_point
