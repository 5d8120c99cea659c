"""Runs linear layers, and their gradients, on 8-bit floats."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Node, Value, is_symbolic, surely_at_most
from thunderlab.ops.float8 import MULTIPLE, PRECISE, fp8_linear, scale_of
from thunderlab.transforms.int8 import as_stored
from thunderlab.transforms.linear_layers import linear_operands
from thunderlab.transforms.rules import NodeRule

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MIN_ELEMENTS = 4096
_FIRST_WITH_FP8 = (8, 9)


class Fp8(NodeRule):
    """Rounds both operands of a layer's three matmuls. Parameters and results keep their dtype."""

    rounds = True

    def __init__(self) -> None:
        description = "Multiplies linear layers in 8-bit floats, which recent GPUs do faster"
        super().__init__("fp8", _in_fp8, description)


def _in_fp8(node: Node) -> Any:
    if (operands := linear_operands(node)) is None:
        return None
    x, weight, bias = operands
    if x.dtype is torch.float32 and any(origin.in_autocast_block for origin in node.origins):
        return None  # The user chose f32 there.
    count = math.prod(x.shape[:-1])
    # Rows whose number depends on data may be none, and then have no largest element.
    if x.dtype not in _FLOATS or not surely_at_most(1, count) or not _suits(weight):
        return None
    rows = ops.reshaped(x, (count, x.shape[-1]))
    product = fp8_linear(rows, weight, scale_of(x, PRECISE), scale_of(weight, PRECISE), PRECISE)
    product = ops.reshaped(product, node.output.shape)
    return product if bias is None else product + bias


def _suits(weight: Value) -> bool:
    if any(is_symbolic(side) or side % MULTIPLE for side in weight.shape):
        return False
    if weight.numel < _MIN_ELEMENTS or as_stored(weight) is None:
        return False
    device = weight.device
    if device.type == "cpu":
        return True
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8:
        return True
    message = f"the transform fp8 does nothing on {device}: it needs compute capability 8.9"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return False


TRANSFORM = Fp8()
