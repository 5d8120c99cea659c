"""Operators that repeat elements, each as a copy of a broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunderlab import ops
from thunderlab.ir import Shape, Value, dense_strides, hint
from thunderlab.ops.definition import composite, require, spelled
from thunderlab.ops.layout import axis_of, with_size
from thunderlab.ops.reductions import require_elements


def _tiled(x: Value, outer: Sequence[int], inner: Sequence[int]) -> Any:
    """Each axis is repeated `outer` times, and each element along it `inner` times."""
    factors = list(zip(outer, x.shape, inner, strict=True))
    sizes = [(n, place == 1) for triple in factors for place, n in enumerate(triple) if n != 1]
    source = ops.reshaped(x, [n if is_own else 1 for n, is_own in sizes])
    repeated = ops.expanded(source, [n for n, _ in sizes])
    copy = ops.clone(repeated, dense_strides(repeated.shape))
    return ops.reshaped(copy, [a * size * b for a, size, b in factors])


@composite(torch.Tensor.repeat, contiguous=True)
def repeat(x: Value, repeats: Shape) -> Any:
    ones = (1,) * len(repeats)
    return _tiled(ops.reshaped(x, ones[x.ndim :] + x.shape), repeats, ones)


@spelled("repeat")
def _repeat(x: Value, repeats: Sequence[int]) -> Any:
    require(repeats and all(repeats))
    return repeat(x, tuple(repeats))


@composite(torch.repeat_interleave, contiguous=True)
def repeat_interleave(x: Value, repeats: int, dim: int) -> Any:
    ones = (1,) * x.ndim
    return _tiled(x, ones, with_size(ones, dim, repeats))


@spelled("repeat_interleave.self_int")
def _repeat_interleave(
    x: Value, repeats: int, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    require(repeats)
    if dim is None or not x.ndim:
        x, dim = ops.reshaped(x, (x.numel,)), 0
    return repeat_interleave(x, repeats, axis_of(dim, x.ndim))


@composite(lambda x, factors: F.interpolate(x, scale_factor=factors))
def upsample_nearest(x: Value, factors: Shape) -> Any:
    return _tiled(x, (1,) * x.ndim, (1, 1, *factors))


@spelled("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def _upsample_nearest(x: Value, size: Sequence[int], *scales: float | None) -> Any:
    """Only by small whole factors: eager's float arithmetic misses by one for some, such as 41."""
    require_elements(x, tuple(range(1, x.ndim)))
    pairs = list(zip(size, x.shape[2:], strict=True))
    factors = [hint(new) // hint(old) for new, old in pairs]
    require(all(n <= 8 and new == n * old for n, (new, old) in zip(factors, pairs, strict=True)))
    require(all(scale in (None, factor) for scale, factor in zip(scales, factors, strict=False)))
    return upsample_nearest(x, tuple(factors))


@spelled("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def _upsample_by_size_or_scale(
    x: Value, size: Sequence[int] | None, scales: Sequence[float] | None
) -> Any:
    scales = scales or ()
    size = size or [
        old * int(scale) if scale == int(scale) else int(old * scale)
        for old, scale in zip(x.shape[2:], scales, strict=True)
    ]
    return _upsample_nearest(x, size, *scales)
