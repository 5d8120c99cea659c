"""Makes `x - x.mean()` zero for a constant row, as a norm that is written by hand needs it.

A rounded sum can miss the row's one value, and dividing by the deviation would blow that up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunderlab import ops
from thunderlab.ir import Node, Trace, Value, rewrite
from thunderlab.ops.pointwise import HALF_DTYPES
from thunderlab.ops.statistics import exact_mean


def centre_exactly(trace: Trace, fusible: Callable[[Node], bool]) -> Trace:
    """A mean that torch takes is eager's already, and rounding to a half type hides the error."""

    def own_mean(node: Node) -> Node | None:
        x, centre = node.args
        mean = centre.producer if type(centre) is Value else None
        if mean is None or mean.op is not ops.mean or mean.args[0] is not x:
            return None
        return mean if x.dtype not in HALF_DTYPES and fusible(mean) else None

    def exact_for_a_constant_row(node: Node) -> Any:
        mean = own_mean(node)
        return None if mean is None else node.args[0] - exact_mean(*mean.args)

    if not any(node.op is ops.sub and own_mean(node) for node in trace.nodes):
        return trace
    return rewrite(trace, {ops.sub: exact_for_a_constant_row}, name="centre exactly")
