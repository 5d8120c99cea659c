"""Cheap ways to ask whether tensors are finite."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.executors.native import toolchain

MAX_SAMPLED_ELEMENTS = 2**12

_traits = operator.attrgetter("dtype", "layout", "is_cpu", "is_nested")
_shape = operator.attrgetter("shape")
_SCANNABLE = torch.float32, torch.strided, True, False

# The table has three columns: addresses of floats, their counts, and the strides to read them at.
_SCAN = """
int are_finite(const long *table, int rows) {
  int is_bad = 0;
  for (const long *row = table; row < table + rows; row++) {
    const long count = row[rows], stride = row[2 * rows];
    const unsigned *bits = (const unsigned *)row[0], exponent = 0x7f800000;
    if (stride == 1) /* apart, so that it is vectorised */
      for (long at = 0; at < count; at++) is_bad |= !(~bits[at] & exponent);
    else
      for (long at = 0; at < count; at += stride) is_bad |= !(~bits[at] & exponent);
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


@functools.lru_cache(maxsize=1024)
def _diagonal_stride(shape: torch.Size) -> int:
    if (count := shape.numel()) <= MAX_SAMPLED_ELEMENTS:
        return 1
    return min(count // shape[0], max(shape[-1], count // MAX_SAMPLED_ELEMENTS)) + 1


def diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """A sample that crosses rows and columns, which is how NaN spreads through a matmul."""
    count = tensor.numel()
    if not tensor.is_contiguous() or (stride := _diagonal_stride(tensor.shape)) == 1:
        return tensor
    return tensor.detach().as_strided(((count - 1) // stride + 1,), (stride,))


@functools.cache
def scanner() -> Callable[[bytes, int], int] | None:
    (library,) = toolchain.build_all([_SCAN])
    return library.are_finite if isinstance(library, ctypes.CDLL) else None


def can_scan(items: Sequence[Any]) -> bool:
    """Whether all are contiguous, non-empty float32 on the CPU. `map` keeps this loop in C."""
    return (
        all(map(operator.is_, map(type, items), itertools.repeat(torch.Tensor)))
        and all(map(_SCANNABLE.__eq__, map(_traits, items)))
        and all(map(torch.Tensor.is_contiguous, items))
        and all(map(torch.Tensor.numel, items))
    )


def scans_as_finite(whole: Sequence[torch.Tensor], sampled: Sequence[torch.Tensor]) -> bool:
    """One C call, where torch would take several, if `can_scan`. False leaves the answer open."""
    tensors = [*whole, *sampled]
    table = array("l", map(torch.Tensor.data_ptr, tensors))
    if 0 in table or (scan := scanner()) is None:
        return False
    table.extend(map(torch.Tensor.numel, tensors))
    table.extend(itertools.repeat(1, len(whole)))
    table.extend(map(_diagonal_stride, map(_shape, sampled)))
    return bool(scan(table.tobytes(), len(tensors)))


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
