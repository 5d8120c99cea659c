"""Cheap ways to ask whether tensors are finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import _torch

MAX_SAMPLED_ELEMENTS = 2**12


def readable(item: Any) -> torch.Tensor | None:
    """Its numbers as a plain real tensor, if it has any. Reading a DTensor could communicate."""
    item = getattr(item, "_local_tensor", item)
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.is_meta or item.is_nested:
        return None
    if item.layout is not torch.strided:
        item = item.detach()._values() if item.is_sparse else item.detach().values()
    if item.is_complex():
        item = torch.view_as_real(item.detach().resolve_conj())
    return item if item.dtype.itemsize > 1 and item.is_floating_point() and item.numel() else None


def diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """A sample that crosses rows and columns, which is how NaN spreads through a matmul."""
    count = tensor.numel()
    if count <= MAX_SAMPLED_ELEMENTS or not tensor.is_contiguous():
        return tensor
    stride = min(count // tensor.shape[0], max(tensor.shape[-1], count // MAX_SAMPLED_ELEMENTS)) + 1
    return tensor.detach().as_strided(((count - 1) // stride + 1,), (stride,))


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.ndim:
        return math.isfinite(tensor.item())
    return all(math.isfinite(each.item()) for each in torch.aminmax(tensor.detach()))


def has_nan(tensor: torch.Tensor) -> bool:
    return math.isnan((tensor.detach().max() if tensor.ndim else tensor).item())


def are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """For tensors on one device. Small ones are joined first, as each operation costs a call."""
    if len(tensors) == 1 and not tensors[0].ndim:
        return is_finite(tensors[0])
    with torch.no_grad():
        parts = [each if each.numel() <= MAX_SAMPLED_ELEMENTS else each.sum() for each in tensors]
        total = _torch.flatten_dense_tensors(parts).sum()
    return is_finite(total) or all(map(is_finite, tensors))  # A sum alone can overflow.


def would_block(tensor: torch.Tensor) -> bool:
    """Whether reading it makes the host wait for a device."""
    return not tensor.is_cpu


def first_bad_step(
    known: torch.Tensor | None, step: int, tensors: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Without waiting for their device: `known`, else `step` if one is not finite, else -1."""
    with torch.no_grad():
        largest = torch.stack([each.float() for each in _torch.foreach_norm(tensors, math.inf)])
        first = torch.full((), -1, device=largest.device) if known is None else known
        return first.masked_fill(~largest.isfinite().all() & (first < 0), step)
