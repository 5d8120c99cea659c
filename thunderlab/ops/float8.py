"""A matmul whose operands are rounded to 8-bit floats. Only the `fp8` transform emits it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunderlab import _torch, ops
from thunderlab.ir import Kind, TensorType, Value
from thunderlab.ops.definition import primitive
from thunderlab.ops.layout import dense_like

MULTIPLE = 16  # cuBLAS needs it of a weight's sides
# Gradients get the wider range, and all else the finer steps.
PRECISE, WIDE = torch.float8_e4m3fn, torch.float8_e5m2
_LEAST_MAGNITUDE = 1e-12  # so that zeros are not divided by zero


def scale_of(x: Value, dtype: torch.dtype) -> Value:
    """What `x` is divided by, so that its largest element becomes the largest of `dtype`."""
    largest = ops.amax(ops.abs(ops.detach(x)), tuple(range(x.ndim)))
    floored = ops.maximum(ops.convert(largest, torch.float32), _LEAST_MAGNITUDE)
    return floored / torch.finfo(dtype).max  # type: ignore[no-any-return]


def _rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, with zeros to fill each row. With a dimension, the scale keeps it in f32."""
    rows, terms = x.shape
    make = torch.zeros if terms % MULTIPLE else torch.empty
    rounded = make(rows, terms + -terms % MULTIPLE, dtype=dtype, device=x.device)
    torch.div(x.detach(), scale.detach().view(1), out=rounded[:, :terms])
    return rounded


def _run_linear(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, x_dtype: torch.dtype
) -> Tensor:
    left, right = _rounded(x, x_scale, x_dtype), _rounded(weight, weight_scale, PRECISE)
    product: Tensor = _torch.scaled_mm(left, right.T, x_scale, weight_scale, out_dtype=x.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        exact = x @ weight.T  # For `create_graph`: its gradients pass through the rounding.
        return product + (exact - exact.detach())
    return product


@primitive(Kind.LIBRARY, _run_linear)
def fp8_linear(
    x: Value, weight: Value, x_scale: Value, weight_scale: Value, x_dtype: torch.dtype
) -> TensorType:
    """`x @ weight.T` for matrices, each divided by its scale and rounded, with sums in f32."""
    return dense_like(x, (x.shape[0], weight.shape[0]))


@fp8_linear.gradient("x")
def _input_gradient(
    grad: Value, result: Value, x: Value, weight: Value, x_scale: Value, scale: Value, _: object
) -> Any:
    return fp8_linear(grad, ops.transpose(weight, 0, 1), scale_of(grad, WIDE), scale, WIDE)


@fp8_linear.gradient("weight")
def _weight_gradient(
    grad: Value, result: Value, x: Value, weight: Value, x_scale: Value, *_: object
) -> Any:
    columns = ops.transpose(grad, 0, 1), ops.transpose(x, 0, 1)
    return fp8_linear(*columns, scale_of(grad, WIDE), x_scale, WIDE)
