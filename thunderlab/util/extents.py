"""Which bytes tensors cover, and where they overlap."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch

Overlaps = tuple[tuple[tuple[int, int], ...], ...]


def element_span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last of a tensor that has any. Sizes may be symbolic."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return element_span(tensor.shape, tensor.stride()) * tensor.itemsize if tensor.numel() else 0


def windows_overlap(tensor: torch.Tensor) -> bool:
    """As after `unfold`. Eager then updates an element once for each window that holds it."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and 0 < stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def overlapping(
    tensors: Sequence[torch.Tensor], spans: Sequence[int], written: frozenset[int]
) -> Overlaps:
    """The groups of tensors that share memory with a written one, as (position, byte offset)."""
    return _overlapping(tuple(map(torch.Tensor.data_ptr, tensors)), tuple(spans), written)


@functools.lru_cache(maxsize=64)
def _overlapping(starts: Sequence[int], spans: Sequence[int], written: frozenset[int]) -> Overlaps:
    """An optimizer asks at every step, about hundreds of tensors that seldom move or overlap."""
    if all(map(operator.le, sorted(map(operator.add, starts, spans)), sorted(starts)[1:])):
        return ()
    groups: list[list[tuple[int, int]]] = []
    first = end = 0
    for start, position in sorted((start, at) for at, start in enumerate(starts)):
        if spans[position]:
            if start >= end:
                groups.append([])
                first = start
            groups[-1].append((position, start - first))
            end = max(end, start + spans[position])
    shared = (group for group in groups if len(group) > 1)
    return tuple(sorted(tuple(g) for g in shared if any(at in written for at, _ in g)))
