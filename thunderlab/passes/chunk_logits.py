"""Computes large logits a chunk of rows at a time, where nothing but a cross-entropy reads them.

`join_loss` runs before gradients are taken, and `chunk_logits` once it is known which are wanted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from thunderlab import ops
from thunderlab.ir import (
    Kind,
    Node,
    Rewriter,
    Trace,
    Value,
    hint,
    map_values,
    rewrite,
    surely_equal,
)
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.ops.linear_loss import in_chunks, linear_cross_entropy
from thunderlab.ops.losses import cross_entropy
from thunderlab.ops.statistics import mean
from thunderlab.passes.aliasing import private_users

MIN_LOGITS_BYTES = 64 << 20
MIN_ROWS = 512  # in a chunk, as each reads the whole weight
_MAX_CHUNKS = 8


def join_loss(trace: Trace, *, trains: bool) -> Trace:
    """`trace` itself if it has no such logits."""
    losses = [node for node in trace.nodes if node.op is cross_entropy and _is_large(node.args[0])]
    if not losses or any(n.op is GRADIENTS and n.kwargs["create_graph"] for n in trace.nodes):
        return trace
    users = private_users(trace)
    paths = {
        loss: path
        for loss in losses
        if (path := _path_to(loss, trace, users))
        and _chunks(path, trains) > 1
        and not (trains and _is_weighted(loss, users))
    }
    if not paths:
        return trace
    with Rewriter(trace, "join loss") as rewriter:
        for node in trace.nodes:
            if node not in paths:
                rewriter.keep(node)
                continue
            linear, *views, _ = path = paths[node]
            x, weight, bias = map_values(rewriter.lookup, linear.args)
            with rewriter.replacing(path, "only the loss reads these logits"):
                for view in views:
                    x = _same_rows(view, x)
                labels = rewriter.lookup(node.args[1]), node.args[2]
                results = linear_cross_entropy(x, weight, bias, *labels, _chunks(path, trains))
            rewriter.bind(node.output, results[0])
        return rewriter.finish()


def chunk_logits(trace: Trace) -> Trace:
    if not any(node.op is linear_cross_entropy for node in trace.nodes):
        return trace
    return rewrite(trace, {linear_cross_entropy: in_chunks}, name="chunk logits")


def _is_large(logits: Value) -> bool:
    is_plain = logits.device.type == "cpu" and logits.dtype is torch.float32 and logits.ndim == 2
    return is_plain and hint(logits.tensor_type.nbytes) >= MIN_LOGITS_BYTES


def _path_to(loss: Node, trace: Trace, users: Mapping[Value, Sequence[Node]]) -> list[Node]:
    """From a `linear` to `loss`, by nodes that only select or arrange rows. Else it is empty."""
    path = [loss]
    while path[0].op is not ops.linear:
        logits = path[0].args[0]
        node = logits.producer
        if node is None or len(users.get(logits, ())) != 1:
            return []
        if node.op is not ops.linear and not _keeps_rows(node):
            return []
        path.insert(0, node)
    between = trace.nodes[trace.nodes.index(path[0]) : trace.nodes.index(loss)]
    return [] if any(n.op.effect and n.op.kind is not Kind.CHECK for n in between) else path


def _keeps_rows(node: Node) -> bool:
    if node.op is ops.slice:
        return bool(node.args[1] < node.output.ndim - 1) or _is_whole(node)
    is_same_elements = node.op in (ops.reshape, ops.clone) and node.args[0].ndim > 0
    return is_same_elements and surely_equal(node.args[0].shape[-1], node.output.shape[-1])


def _is_whole(slice: Node) -> bool:
    return all(map(surely_equal, slice.args[0].shape, slice.output.shape))


def _same_rows(view: Node, x: Value) -> Value:
    """What `view` does to the logits, done to the layer's input."""
    if view.op is ops.slice and not _is_whole(view):
        x = ops.slice(x, *view.args[1:])
    return ops.reshaped(x, (*view.output.shape[:-1], x.shape[-1]))


def _chunks(path: Sequence[Node], trains: bool) -> int:
    """In training, a chunk smaller than the weight's gradient would save nothing more."""
    rows, depth = hint(path[-1].output.numel), hint(path[0].args[0].shape[-1])
    return min(rows // max(MIN_ROWS, depth if trains else 0), _MAX_CHUNKS)


def _is_weighted(loss: Node, users: Mapping[Value, Sequence[Node]]) -> bool:
    """Whether its rows may get gradients that differ."""
    readers = users.get(loss.output, ())
    return len(readers) != 1 or readers[0].op not in (ops.sum, mean)
