"""What a kernel does about an input that is not laid out as it was built for."""

from __future__ import annotations

import torch

from thunderlab.ir import TensorType


def _overlaps(expected: TensorType) -> bool:
    reach = 1
    for stride, size in sorted(zip(expected.strides, expected.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def conform(tensor: torch.Tensor, expected: TensorType) -> torch.Tensor | None:
    """`tensor`, or a copy of it with the expected strides.

    None if there can be none: the shape, dtype or device differs, or the expected layout overlaps
    itself, as a broadcast does. Torch then has to run the region.
    """
    if tensor.layout is not torch.strided or not expected.agrees_with(TensorType.of(tensor)):
        return None
    layout = zip(expected.shape, expected.strides, tensor.stride(), strict=True)
    if all(size == 1 or wanted == found for size, wanted, found in layout) and not tensor.is_neg():
        return tensor
    if _overlaps(expected):
        return None
    return tensor.new_empty_strided(expected.shape, expected.strides).copy_(tensor.detach())
