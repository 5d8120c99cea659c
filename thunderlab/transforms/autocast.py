"""Runs matmuls and convolutions in bf16, and leaves everything between them in f32."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Node, Value, map_values
from thunderlab.ir.symbolic.expressions import hint
from thunderlab.transforms.rules import NodeRule

# Shorter sums gain nothing, and are often exact by design: rotary embeddings multiply positions so.
_SHORTEST_SUM = 16


class Autocast(NodeRule):
    """Rounds the operands of f32 matmuls to bf16. Every result keeps its dtype."""

    rounds = True

    def __init__(self) -> None:
        super().__init__("autocast", _in_bf16, "Runs matmuls and convolutions in bf16")


def _in_bf16(node: Node) -> Any:
    if not _gains(node) or node.output.dtype is not torch.float32:
        return None
    if any(origin.in_autocast_block for origin in node.origins):  # The user chose f32 there.
        return None
    return ops.cast(node.op(*map_values(_rounded, node.args)), torch.float32)  # type: ignore[operator]


def _gains(node: Node) -> bool:
    if node.op in (ops.linear, ops.matmul):
        return hint(node.args[0].shape[-1]) >= _SHORTEST_SUM
    if node.op is ops.convolution:
        return hint(node.args[1].numel) >= _SHORTEST_SUM * hint(node.output.shape[1])
    # The CPU's attention kernels compute in f32 whatever they are given.
    return node.op is ops.attention and node.output.device.type != "cpu"


def _rounded(value: Value) -> Value:
    return ops.convert(value, torch.bfloat16) if value.dtype is torch.float32 else value


TRANSFORM = Autocast()
