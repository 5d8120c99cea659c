"""Copies and conversions as torch spells them."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Value
from thunderlab.ops.definition import require, spelled
from thunderlab.ops.factories import placement
from thunderlab.ops.layout import is_contiguous, strides_in_format


def _copy_as(x: Value, dtype: torch.dtype, strides: tuple[int, ...]) -> Any:
    if dtype is not x.dtype:
        x = ops.cast(x, dtype)
        if x.strides == strides:
            return x
    return ops.clone(x, None if strides == strides_in_format(x, None) else strides)


@spelled("clone", "_to_copy")
def _to_copy(
    x: Value,
    *,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> Any:
    dtype, device = placement(x, x.dtype, **options)
    require(device == x.device)
    return _copy_as(x, dtype, strides_in_format(x, memory_format))


@spelled("to.dtype")
def _to(
    x: Value,
    dtype: torch.dtype,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Any:
    require(copy or dtype is not x.dtype)
    return _to_copy(x, dtype=dtype, memory_format=memory_format)


@spelled("contiguous")
def _contiguous(x: Value, *, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    require(memory_format is torch.contiguous_format and not is_contiguous(x.shape, x.strides))
    return _to_copy(x, memory_format=memory_format)


@spelled("copy", "fill.Tensor")
def _copy(target: Value, source: Value, non_blocking: bool = False) -> Any:
    require(source.ndim <= target.ndim)
    source = ops.expanded(source, target.shape)
    return _copy_as(source, target.dtype, strides_in_format(target, None))
