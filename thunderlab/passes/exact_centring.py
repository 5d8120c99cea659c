"""Makes a constant row equal to its own mean, as a norm that is written by hand needs it.

A rounded sum can miss the row's one value, and dividing by the deviation would blow that up. An
exact mean costs a wider sum or a second one, so only centres get it: the means and sums that are
added to, subtracted from or compared with something larger, whatever lies between.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Trace, Value, hint, rewrite
from thunderlab.ops.pointwise import HALF_DTYPES
from thunderlab.ops.statistics import exact_mean

_CENTRING = frozenset((ops.add, ops.sub, ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge))
# These pass a centre on. A root or a logarithm makes a scale of it, which need not be exact.
_LINEAR = frozenset((ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.cast, ops.clone, ops.where))
_MAY_BE_LINEAR = (Kind.VIEW, Kind.MOVEMENT, Kind.REDUCTION, Kind.COMPOSITE)


def centre_exactly(trace: Trace, fusible: Callable[[Node], bool]) -> Trace:
    """A mean that torch takes is eager's already, and rounding to a half type hides the error."""
    if not any(map(_can_be_inexact, trace.nodes)):
        return trace
    centres = {node.id for node in _centres(trace) if fusible(node)}

    def exact_for_a_constant_row(node: Node) -> Any:
        if node.id not in centres:
            return None
        if node.op is ops.mean:
            return exact_mean(*node.args)
        # The nearest float32 to the sum: if any gives the row's value when divided, this one does.
        x, *options = node.args
        return ops.cast(ops.sum(ops.cast(x, torch.float64), *options), x.dtype)

    return rewrite(trace, exact_for_a_constant_row, name="centre exactly") if centres else trace


def _centres(trace: Trace) -> list[Node]:
    # For each value, the most elements of any centring operation that it reaches linearly.
    reach: dict[Value, int] = {}
    centres = []
    for node in reversed(trace.nodes):
        op = node.op
        may_centre = op in _CENTRING or op.kind is Kind.COMPOSITE
        if not may_centre and reach.keys().isdisjoint(node.outputs):
            continue
        if any(origin.forward_node is not None for origin in node.origins):
            continue  # A gradient's sums are ours, and centre nothing.
        is_linear = op in _LINEAR or (op.kind in _MAY_BE_LINEAR and op is not ops.power)
        size = max((reach.get(v, 0) for v in node.outputs), default=0) if is_linear else 0
        if _can_be_inexact(node) and size > hint(node.output.numel):
            centres.append(node)
        if op in _CENTRING or (op.kind is Kind.COMPOSITE and len(node.inputs) > 1):
            size = max(size, hint(node.outputs[0].numel))
        for value in node.inputs if size else ():
            reach[value] = max(reach.get(value, 0), size)
    return centres


def _can_be_inexact(node: Node) -> bool:
    if node.op is ops.sum:
        return node.output.dtype is torch.float32
    return node.op is ops.mean and node.output.dtype not in HALF_DTYPES
