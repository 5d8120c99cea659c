"""Scaled dot-product attention.

On a CPU, training uses the forward and backward kernels that eager would. With dropout, the mask is
drawn first, as eager draws it, and the kernels are given it. On other devices the operator has no
gradient rule, so torch chooses the kernels and differentiates them.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunderlab import _torch, ops
from thunderlab.ir import Kind, Node, TensorType, Value, emit
from thunderlab.ops import sdpa_math
from thunderlab.ops.definition import Gradients, primitive, require, spelled
from thunderlab.ops.layout import agree, broadcast_shapes, dense_like, strides_in_format
from thunderlab.ops.movement import above_diagonal
from thunderlab.ops.opaque import opaque_call
from thunderlab.ops.pointwise import widened
from thunderlab.ops.repetition import repeat_interleave
from thunderlab.ops.softmaxes import safe_softmax


def _run_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float) -> Any:
    grouped = _is_grouped(q, k)
    return F.scaled_dot_product_attention(
        q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped
    )


def _is_grouped(query: Value | Tensor, key: Value | Tensor) -> bool:
    return query.ndim > 2 and query.shape[-3] != key.shape[-3]


@primitive(Kind.LIBRARY, _run_attention)
def attention(
    query: Value, key: Value, value: Value, mask: Value | None, causal: bool, scale: float
) -> TensorType:
    """All have the same batch dimensions, but a group of query heads may share a key head."""
    if _eager_takes_flash(query, key, value, mask):
        return _laid_out_like(query)
    return dense_like(query, (*query.shape[:-1], value.shape[-1]))


def _suits_flash(query: Value, value: Value) -> bool:
    return query.ndim == 4 and query.shape[-1] == value.shape[-1]


def _eager_takes_flash(query: Value, key: Value, value: Value, mask: Value | None) -> bool:
    unit_strides = all(x.strides[-1] == 1 for x in (query, key, value))
    return _suits_flash(query, value) and unit_strides and (mask is None or mask.ndim in (2, 4))


def _laid_out_like(x: Value) -> TensorType:
    return TensorType(x.shape, x.dtype, x.device, strides_in_format(x, None))


def is_math_on_cpu(device: torch.device) -> bool:
    """Whether the flags leave torch no kernel, so that it writes attention out as matmuls."""
    return device.type == "cpu" and not torch.backends.cuda.flash_sdp_enabled()


def _flags() -> tuple[bool, ...]:
    kernels = torch.backends.cuda
    on_cpu = kernels.flash_sdp_enabled(), kernels.math_sdp_enabled()
    is_rounded = kernels.fp16_bf16_reduction_math_sdp_allowed()
    return *on_cpu, is_rounded, kernels.mem_efficient_sdp_enabled(), kernels.cudnn_sdp_enabled()


@spelled("scaled_dot_product_attention", settings=_flags)
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    require(query.dtype.is_floating_point)
    # Where this declines, the parts that torch chooses are recorded. Capture guards the flags.
    kernels = torch.backends.cuda
    if query.device.type == "cpu":
        require(kernels.flash_sdp_enabled() and kernels.math_sdp_enabled())
    else:  # A GPU's fused kernels cannot be recorded as parts, as they return Python numbers.
        fused = kernels.flash_sdp_enabled(), kernels.mem_efficient_sdp_enabled()
        require(any(fused) or kernels.cudnn_sdp_enabled())
    require(query.ndim == key.ndim and query.shape[:-3] == key.shape[:-3])
    require(key.shape[:-1] == value.shape[:-1] and (enable_gqa or not _is_grouped(query, key)))
    agree(query.shape[-1:], key.shape[-1:])
    require(not _is_grouped(query, key) or query.shape[-3] % key.shape[-3] == 0)
    if mask is not None:
        scores = (*query.shape[:-1], key.shape[-2])
        require(broadcast_shapes(mask.shape, scores) == scores)
        if mask.dtype is torch.bool and mask.device.type == "cpu":
            # As eager does on each call. Here, layers that share a mask convert it once.
            mask = ops.where(mask, ops.full((), 0.0, query.dtype, mask.device), -math.inf)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if dropout_p and query.device.type == "cpu":
        return _with_dropout(query, key, value, mask, is_causal, scale, dropout_p)
    if dropout_p:
        whole = opaque_call(torch.ops.aten.scaled_dot_product_attention.default, None, random=True)
        form = dense_like(query, (*query.shape[:-1], value.shape[-1]))
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return emit(whole, (query, key, value, mask, dropout_p, is_causal), form, options)
    return attention(query, key, value, mask, is_causal, scale)


def _with_dropout(
    query: Value, key: Value, value: Value, mask: Any, causal: bool, scale: float, p: float
) -> Value:
    """Eager writes this out as matmuls in single precision, and draws for each score in turn."""
    require(type(p) is float and 0 < p < 1 and _suits_flash(query, value))
    require(not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
    scores = ops.full((*query.shape[:-1], key.shape[-2]), False, torch.bool, query.device)
    draw = opaque_call(torch.ops.aten.bernoulli.p, None, random=True)
    kept = emit(draw, (scores, 1 - p), scores.type)
    wide = map(widened, (query, key, value))
    result, _ = attention_forward(*wide, _in_four_dimensions(mask), causal, scale, kept, 1 - p)
    return ops.convert(result, query.dtype)


def _in_four_dimensions(mask: Value | None) -> Value | None:
    return None if mask is None else ops.reshaped(mask, (1,) * (4 - mask.ndim) + mask.shape)


def _for_each_head(x: Value, query: Value) -> Any:
    x = widened(x)
    if not _is_grouped(query, x):
        return x
    return repeat_interleave(x, query.shape[-3] // x.shape[-3], x.ndim - 3)


def _weights(query: Value, key: Value, mask: Value | None, causal: bool, scale: float) -> Any:
    """`query` and `key` are widened, and have the same heads."""
    scores = ops.matmul(query, ops.transpose(key, -1, -2)) * scale
    if mask is not None:
        scores = scores + ops.convert(mask, scores.dtype)
    if causal:
        future = above_diagonal(query.shape[-2], key.shape[-2], query.device) > 0
        scores = ops.where(future, -math.inf, scores)
    return safe_softmax(scores, scores.ndim - 1)


def attention_by_matmuls(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    kept: Value | None = None,
    keep: float = 1.0,
) -> Value:
    """What `attention` and `attention_forward` mean, for a mask that is added to the scores."""
    weights = _weights(widened(query), _for_each_head(key, query), mask, causal, scale)
    if kept is not None:
        weights = weights * (ops.convert(kept, weights.dtype) / keep)
    return ops.convert(ops.matmul(weights, _for_each_head(value, query)), query.dtype)


def without_flash(node: Node) -> list[Value]:
    """The results of `attention` or `attention_forward`, in a form that has second derivatives.

    Torch's flash kernel has none, and whether eager takes it can hang on a stride of size 1.
    Only `attention_backward` reads the logsumexp.
    """
    unread = [ops.full(each.shape, 0, each.dtype, each.device) for each in node.outputs[1:]]
    return [attention_by_matmuls(*node.args), *unread]


def _unit_stride(x: Any) -> Any:
    """The flash kernels assume this layout, and do not check it."""
    return x if x is None or x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _run_forward(*arguments: Any) -> Any:
    q, k, v, mask, causal, scale, kept, _ = arguments
    if kept is not None:
        return sdpa_math.forward(*arguments)
    q, k, v, mask = map(_unit_stride, (q, k, v, mask))
    return _torch.scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=mask, scale=scale
    )


@primitive(Kind.LIBRARY, _run_forward)
def attention_forward(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    kept: Value | None = None,
    keep: float = 1.0,
) -> list[TensorType]:
    """The result, and the logsumexp of each row of scores.

    `kept` says which weights dropout keeps, and `keep` is their expected share.
    """
    batch, heads, rows, _ = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    logsumexp = TensorType((batch, heads, rows), dtype, query.device, (rows * heads, 1, heads))
    return [_laid_out_like(query), logsumexp]


def _run_backward(grad: Tensor, *arguments: Any) -> Any:
    *tensors, logsumexp, mask, causal, scale, kept, keep, with_scores = arguments
    if kept is not None or with_scores:
        query, key, value, _ = tensors
        grads = sdpa_math.backward(grad, query, key, value, mask, causal, scale, kept, keep)
        return grads if with_scores else grads[:3]
    tensors = [*map(_unit_stride, (grad, *tensors))]
    logsumexp = logsumexp.transpose(1, 2).contiguous().transpose(1, 2)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *tensors, logsumexp, 0.0, causal, attn_mask=_unit_stride(mask), scale=scale
    )


@primitive(Kind.LIBRARY, _run_backward)
def attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logsumexp: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    kept: Value | None = None,
    keep: float = 1.0,
    with_scores: bool = False,
) -> list[TensorType]:
    """The gradients of `query`, `key` and `value`, each with its heads inside its rows.

    `with_scores` adds that of the scores, which is the mask's, as for a learnt position bias.
    """

    def gradient_type(x: Value) -> TensorType:
        _, heads, rows, width = x.shape
        strides = (rows * heads * width, width, heads * width, 1)
        return TensorType(x.shape, x.dtype, x.device, strides)

    scores = dense_like(logsumexp, (*logsumexp.shape, key.shape[2]))
    return [gradient_type(x) for x in (query, key, value)] + [scores] * with_scores


@attention.when_training
def _attention_for_training(
    query: Value, key: Value, value: Value, mask: Value | None, causal: bool, scale: float
) -> Any:
    if query.device.type != "cpu":
        return None
    if not _suits_flash(query, value):
        return attention_by_matmuls(query, key, value, mask, causal, scale)
    kept = None
    if mask is not None and not _eager_takes_flash(query, key, value, mask):
        # Flash's gradients are far off in a row that a mask such as -1e9 hides whole. Eager's
        # matmuls get them right, and so do the kernels for dropout, which here keeps everything.
        kept = ops.full((1, 1, 1, key.shape[-2]), True, torch.bool, query.device)
    return attention_forward(query, key, value, _in_four_dimensions(mask), causal, scale, kept)[0]


@attention_forward.joint_gradient
def _gradient(node: Node, grads: Sequence[Value], wanted: Container[Value]) -> Gradients:
    query, key, value, mask, *settings = node.args
    operands = (query, key, value, *node.outputs, mask, *settings)
    results = attention_backward(grads[0], *operands, mask is not None and mask in wanted)
    pairs = zip((query, key, value, mask), results, strict=False)
    return [(x, grad) for x, grad in pairs if x in wanted]
