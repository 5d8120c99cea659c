"""Cheap ways to ask whether tensors are finite."""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.executors.native import toolchain

MAX_SAMPLED_ELEMENTS = 2**12

# Each row of the table is the address of some floats, their count and the stride to read them at.
_SCAN = """
int are_finite(const long *table, int rows) {
  int is_bad = 0;
  for (const long *row = table; row < table + 3 * rows; row += 3) {
    const unsigned *bits = (const unsigned *)row[0], exponent = 0x7f800000;
    if (row[2] == 1) /* apart, so that it is vectorised */
      for (long at = 0; at < row[1]; at++) is_bad |= !(~bits[at] & exponent);
    else
      for (long at = 0; at < row[1]; at += row[2]) is_bad |= !(~bits[at] & exponent);
  }
  return !is_bad;
}
"""


def readable(item: Any) -> torch.Tensor | None:
    """Its numbers as a plain real tensor, if it has any. Reading a DTensor could communicate."""
    if type(item) is not torch.Tensor:
        item = getattr(item, "_local_tensor", item)
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.is_meta or item.is_nested:
        return None
    if item.layout is not torch.strided:
        item = item.detach()._values() if item.is_sparse else item.detach().values()
    if item.is_complex():
        item = torch.view_as_real(item.detach().resolve_conj())
    return item if item.dtype.itemsize > 1 and item.is_floating_point() and item.numel() else None


def _diagonal_stride(count: int, shape: Sequence[int]) -> int:
    if count <= MAX_SAMPLED_ELEMENTS:
        return 1
    return min(count // shape[0], max(shape[-1], count // MAX_SAMPLED_ELEMENTS)) + 1


def diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """A sample that crosses rows and columns, which is how NaN spreads through a matmul."""
    count = tensor.numel()
    if not tensor.is_contiguous() or (stride := _diagonal_stride(count, tensor.shape)) == 1:
        return tensor
    return tensor.detach().as_strided(((count - 1) // stride + 1,), (stride,))


@functools.cache
def scanner() -> Callable[[bytes, int], int] | None:
    (library,) = toolchain.build_all([_SCAN])
    return library.are_finite if isinstance(library, ctypes.CDLL) else None


def are_plainly_finite(whole: Sequence[torch.Tensor], sampled: Sequence[torch.Tensor]) -> bool:
    """One C call settles the usual case, where torch would take several. False leaves it open."""
    table = array("l")
    for at, each in enumerate((*whole, *sampled)):
        if each.dtype is not torch.float32 or would_block(each) or not each.is_contiguous():
            return False
        if not (address := each.data_ptr()):
            return False
        count = each.numel()
        stride = 1 if at < len(whole) else _diagonal_stride(count, each.shape)
        table.extend((address, count, stride))
    return (scan := scanner()) is not None and bool(scan(table.tobytes(), len(table) // 3))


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
