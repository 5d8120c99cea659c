"""Recognises a linear layer, for the transforms that round one."""

from __future__ import annotations

from typing import Any

from thunderlab import ops
from thunderlab.ir import Node


def linear_operands(node: Node) -> tuple[Any, ...] | None:
    """Its input, weight and bias as `linear` takes them, also where it is spelled as a matmul."""
    if node.op is ops.linear:
        return node.args
    if node.op is ops.matmul and node.args[1].ndim == 2:
        return node.args[0], ops.transpose(node.args[1], 0, 1), None
    return None
