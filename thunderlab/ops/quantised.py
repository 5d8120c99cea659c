"""A matmul whose weight is rounded to eight bits. Only the `int8_weights` transform emits it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunderlab import ops
from thunderlab.ir import Kind, TensorType, Value, dense_strides
from thunderlab.ops.definition import primitive
from thunderlab.ops.layout import dense_like
from thunderlab.ops.matmuls import linear


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, as floats, and a column with the scale of each row.

    A row that is not finite gets a scale that is not, so its outputs are NaN.
    """
    wide = weight.detach().float()
    scales = wide.abs().amax(1, keepdim=True) / 127
    return (wide / scales).round_().nan_to_num_(0.0).clamp_(-127, 127), scales


def _run_rounded(weight: Tensor) -> Tensor:
    levels, scales = quantise(weight)
    rounded = levels.mul_(scales)
    if weight.requires_grad and torch.is_grad_enabled():
        return rounded + (weight - weight.detach())
    return rounded


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide_bias = None if bias is None else bias.float()
    return torch.nn.functional.linear(x.float(), _run_rounded(weight), wide_bias).to(x.dtype)


@primitive(Kind.LIBRARY, _run_rounded)
def int8_rounded(weight: Value) -> TensorType:
    """The f32 matrix that `int8_linear` multiplies by."""
    strides = dense_strides(weight.shape, weight.strides)
    return TensorType(weight.shape, torch.float32, weight.device, strides)


@primitive(Kind.LIBRARY, _run_linear)
def int8_linear(x: Value, weight: Value, bias: Value | None = None) -> TensorType:
    """`linear`, summed in f32, with each row of `weight` rounded to 255 even steps."""
    return dense_like(x, (*x.shape[:-1], weight.shape[0]))


@int8_linear.gradient("x")
def _input_gradient(grad: Value, result: Value, x: Value, weight: Value, bias: object) -> Any:
    rounded = ops.convert(int8_rounded(weight), grad.dtype)
    return linear.rules[0](grad, result, x, rounded, bias)


# Rounding has no useful derivative, so the weight's gradient passes straight through it.
int8_linear.gradient("weight")(linear.rules[1])
int8_linear.gradient("bias")(linear.rules[2])
