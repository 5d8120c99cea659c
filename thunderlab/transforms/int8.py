"""Rounds the weights of linear layers to eight bits."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Node, Value
from thunderlab.ops.quantised import int8_linear
from thunderlab.transforms.linear_layers import linear_operands
from thunderlab.transforms.rules import NodeRule

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_VIEWS = (ops.permute, ops.slice, ops.detach)
# A smaller weight stays in the cache, so rounding it would gain nothing.
_MIN_ELEMENTS = 4096


class Int8(NodeRule):
    """Multiplies by int8 copies of the parameters. The parameters themselves never change."""

    rounds = True

    def __init__(self) -> None:
        description = "Rounds the weights of linear layers to 8 bits, so decoding reads less"
        super().__init__("int8", _with_int8_weight, description)


def _with_int8_weight(node: Node) -> Any:
    if (operands := linear_operands(node)) is None:
        return None
    x, matrix, bias = operands
    weight = as_stored(matrix)
    if weight is None or x.dtype not in _FLOATS or weight.numel < _MIN_ELEMENTS:
        return None
    return int8_linear(x, weight, bias)


def as_stored(value: Value) -> Value | None:
    """`value` without autocast's rounding, if it is then a parameter or a view of one."""
    node = value.producer
    if node is None:
        return value if value.is_parameter and value.dtype in _FLOATS else None
    is_rounding = node.op is ops.cast and value.dtype in _FLOATS
    if not (is_rounding or node.op in _VIEWS):
        return None
    source = as_stored(node.args[0])
    if is_rounding or source is None:
        return source
    return value if source is node.args[0] else node.op(source, *node.args[1:])  # type: ignore[operator]


TRANSFORM = Int8()
