"""Attention as matmuls in torch, for what its flash kernels lack: dropout and a mask's gradient."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    sharing = query.shape[1] // x.shape[1]
    return _wide(x) if sharing == 1 else _wide(x).repeat_interleave(sharing, 1)


def _scores(query: Tensor, keys: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (_wide(query) * scale) @ keys.mT
    if causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    return scores if mask is None else scores.add_(mask)


def _dropped(x: Tensor, kept: Tensor | None, keep: float) -> Tensor:
    return x if kept is None else (x * kept).div_(keep)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    kept: Tensor | None,
    keep: float,
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, _for_each_head(key, query), mask, causal, scale)
    weights = _dropped(torch.ops.aten._safe_softmax(scores, -1), kept, keep)
    logsumexp = scores.logsumexp(-1).nan_to_num_(math.nan, math.inf, 0)
    return (weights @ _for_each_head(value, query)).to(query.dtype), logsumexp


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    kept: Tensor | None,
    keep: float,
) -> list[Tensor]:
    """The gradients of the query, the key, the value and the scores."""
    grad, keys, values = _wide(grad), _for_each_head(key, query), _for_each_head(value, query)
    weights = torch.ops.aten._safe_softmax(_scores(query, keys, mask, causal, scale), -1)
    weight_grads = _dropped(grad @ values.mT, kept, keep)
    scores = weight_grads.sub_((weight_grads * weights).sum(-1, keepdim=True)).mul_(weights)

    def like(x: Tensor, for_each_head: Tensor) -> Tensor:
        return for_each_head.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype)

    return [
        like(query, scores @ keys * scale),
        like(key, scores.mT @ _wide(query) * scale),
        like(value, _dropped(weights, kept, keep).mT @ grad),
        scores,
    ]
