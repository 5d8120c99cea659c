"""Pad large half-precision matmuls on a GPU, whose fast kernels need rows of whole 16 bytes.

GPT-2's vocabulary of 50,257 is the usual case. The pass runs before gradients are taken, so the
backward matmuls are aligned too.
"""

from __future__ import annotations

import torch

from thunderlab import ops
from thunderlab.ir import Node, Trace, Value, hint, is_symbolic, rewrite

_MULTIPLE = 8
# With every side this long, the copies cost little beside the matmul.
_SHORTEST_SIDE = 512


def _is_worth_padding(node: Node, device_type: str) -> bool:
    if node.op is not ops.linear:
        return False
    x, weight, _ = node.args
    return (
        x.device.type == device_type
        and x.dtype in (torch.float16, torch.bfloat16)
        and not any(map(is_symbolic, weight.shape))
        and min(weight.shape) >= _SHORTEST_SIDE
        and hint(x.numel // weight.shape[1]) >= _SHORTEST_SIDE
        and any(size % _MULTIPLE for size in weight.shape)
    )


def _padded(x: Value, *extra: int) -> Value:
    """With `extra` zeros at the end of its last dimensions."""
    if not any(extra):
        return x
    widths = ((0, 0),) * (x.ndim - len(extra)) + tuple((0, count) for count in extra)
    return ops.pad(x, widths, 0.0)  # type: ignore[no-any-return]


def pad_matmuls(trace: Trace, device_type: str = "cuda") -> Trace:
    """`trace` itself if no matmul needs it."""

    def pad_to_16_bytes(node: Node) -> Value | None:
        if not _is_worth_padding(node, device_type):
            return None
        x, weight, bias = node.args
        outputs, inputs = (-size % _MULTIPLE for size in weight.shape)
        bias = None if bias is None else _padded(bias, outputs)
        product: Value = ops.linear(_padded(x, inputs), _padded(weight, outputs, inputs), bias)
        return ops.slice(product, x.ndim - 1, 0, weight.shape[0]) if outputs else product

    if not any(_is_worth_padding(node, device_type) for node in trace.nodes):
        return trace
    return rewrite(trace, pad_to_16_bytes, name="align products")
