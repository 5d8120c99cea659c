"""Matmuls, which are left to a library."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Scalar, TensorType, Value, hint
from thunderlab.ops.definition import primitive, require, spelled
from thunderlab.ops.layout import agree, broadcast_shapes, dense_like, with_size
from thunderlab.ops.pointwise import in_single_precision


def _transposed(x: Value) -> Any:
    return ops.transpose(x, -1, -2)


def _as_rows(x: Value) -> Value:
    return ops.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _product_laid_out_like(target: Value, a: Value, b: Value) -> Any:
    """`a.mT @ b`. Autograd would copy a gradient whose layout is not its tensor's."""
    if hint(target.strides[-2]) < hint(target.strides[-1]):
        return _transposed(matmul(_transposed(b), a))
    return matmul(_transposed(a), b)


@primitive(Kind.LIBRARY, torch.nn.functional.linear)
def linear(x: Value, weight: Value, bias: Value | None = None) -> TensorType:
    """`weight` is a matrix, and `bias` has one element for each of its rows."""
    agree(x.shape[-1:], weight.shape[1:])
    return dense_like(x, (*x.shape[:-1], weight.shape[0]))


@linear.gradient("x")
def _input_gradient(grad: Value, result: Value, x: Value, weight: Value, bias: object) -> Any:
    return linear(grad, _transposed(weight))


@linear.gradient("weight")
def _weight_gradient(grad: Value, result: Value, x: Value, weight: Value, bias: object) -> Any:
    return _product_laid_out_like(weight, _as_rows(grad), _as_rows(x))


linear.gradient("bias")(lambda grad, result, x, weight, bias: grad)


@spelled("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Any:
    require(weight.ndim == 2 and weight.dtype is x.dtype)
    require(bias is None or (bias.shape == weight.shape[:1] and bias.dtype is x.dtype))
    return linear(x, weight, bias)


@primitive(Kind.LIBRARY, torch.matmul)
def matmul(a: Value, b: Value) -> TensorType:
    """Both have at least two dimensions. Those before the last two broadcast."""
    agree(a.shape[-1:], b.shape[-2:])
    return dense_like(a, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@matmul.gradient("a")
def _left_gradient(grad: Value, result: Value, a: Value, b: Value) -> Any:
    return matmul(grad, _transposed(b))


@matmul.gradient("b")
def _right_gradient(grad: Value, result: Value, a: Value, b: Value) -> Any:
    if b.ndim == 2:  # one matmul over all rows, not one for each batch and a sum
        a, grad = _as_rows(a), _as_rows(grad)
    return _product_laid_out_like(b, a, grad)


@spelled("matmul", "mm", "bmm", "mv", "linalg_matmul")
def _matmul(a: Value, b: Value) -> Any:
    require(a.dtype is b.dtype and max(a.ndim, b.ndim) > 1)
    if a.ndim == 1:
        product = matmul(ops.unsqueeze(a, 0), b)
        return ops.reshape(product, with_size(product.shape, product.ndim - 2))
    if b.ndim == 1:
        return ops.reshape(matmul(a, ops.unsqueeze(b, 1)), a.shape[:-1])
    return matmul(a, b)


@spelled("dot")
def _dot(a: Value, b: Value) -> Value:
    require(a.dtype.is_floating_point)
    return ops.convert(ops.sum(ops.widened(a) * ops.widened(b), (0,)), a.dtype)


@spelled("addmm", "baddbmm")
def _add_matmul(addend: Value, a: Value, b: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Any:
    require(a.dtype.is_floating_point and addend.dtype is a.dtype is b.dtype)
    if beta == alpha == 1 and b.ndim == 2 and addend.shape == b.shape[1:]:
        return linear(a, _transposed(b), addend)
    # Eager scales before a float16 matmul can overflow, and a factor of zero hides NaN.
    require(a.dtype is not torch.float16 and alpha != 0)
    # It also scales before it rounds, and takes a factor that underflows for zero.
    require(a.dtype is not torch.bfloat16 or (alpha == 1 and beta in (0, 1)))
    require(all(not factor or in_single_precision(factor) for factor in (alpha, beta)))
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    if beta == 0:
        return product
    return product + (addend if beta == 1 else addend * beta)
