"""Operators that make a tensor from nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import _torch, ops
from thunderlab.ir import Kind, Scalar, Shape, TensorType, Value, dense_strides
from thunderlab.ops.definition import DTYPES, primitive, require, spelled
from thunderlab.ops.layout import strides_in_format, with_size
from thunderlab.ops.pointwise import rounded_to
from thunderlab.ops.promotion import dtype_of_number, stored_in


def _run_full(shape: Shape, value: Scalar, dtype: torch.dtype, device: torch.device) -> Any:
    return torch.full(shape, value, dtype=dtype, device=device)


@primitive(Kind.FACTORY, _run_full)
def full(shape: Shape, value: Scalar, dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType.dense(shape, dtype, device)


def zeros_like(x: Value) -> Value:
    return full(x.shape, rounded_to(x.dtype, 0), x.dtype, x.device)  # type: ignore[no-any-return]


@primitive(Kind.FACTORY, lambda n, dtype, device: torch.arange(n, dtype=dtype, device=device))
def iota(length: int, dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType((length,), dtype, device, (1,))


def positions_along(x: Value, axis: int) -> Value:
    """Each element's position along `axis`, in a shape that broadcasts against `x`."""
    size = x.shape[axis]
    return ops.reshaped(iota(size, torch.int64, x.device), with_size((1,) * x.ndim, axis, size))


@primitive(Kind.FACTORY, torch.clone)
def constant(tensor: torch.Tensor) -> TensorType:
    return TensorType.of(tensor)


def resolved_device(device: torch.device | None) -> torch.device:
    """The device as a tensor made on it would report it."""
    if device is None or device.type == "cpu":
        return torch.device("cpu")
    require(device.type == "cuda")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def placement(
    like: Value | None,
    default_dtype: torch.dtype,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> tuple[torch.dtype, torch.device]:
    require(layout in (None, torch.strided) and not pin_memory)
    dtype = dtype or default_dtype
    require(dtype in DTYPES)
    return dtype, like.device if like is not None and device is None else resolved_device(device)


def _filled(
    like: Value | None, size: Sequence[int], value: Scalar, default: torch.dtype, **options: Any
) -> Any:
    dtype, device = placement(like, default, **options)
    return full(tuple(size), stored_in(dtype, value), dtype, device)


@spelled("full")
def _full(size: Sequence[int], value: Scalar, **options: Any) -> Any:
    return _filled(None, size, value, dtype_of_number(value), **options)


@spelled("scalar_tensor")
def _scalar_tensor(value: Scalar, **options: Any) -> Any:
    return _filled(None, (), value, torch.get_default_dtype(), **options)


@spelled("new_full")
def _new_full(x: Value, size: Sequence[int], value: Scalar, **options: Any) -> Any:
    return _filled(x, size, value, x.dtype, **options)


@spelled("full_like", "fill.Scalar")
def _full_like(
    x: Value, value: Scalar, *, memory_format: torch.memory_format | None = None, **options: Any
) -> Any:
    result = _new_full(x, x.shape, value, **options)
    strides = strides_in_format(x, memory_format)
    return result if strides == dense_strides(x.shape) else ops.clone(result, strides)


def _uninitialised(dtype: torch.dtype) -> Scalar:
    """What `empty` holds. Eager fills it only under deterministic algorithms, which are guarded."""
    fills = _torch.get_deterministic_fill_uninitialized_memory
    if not (_torch.get_deterministic_algorithms() and fills()):
        return 0
    if dtype.is_floating_point:
        return math.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max


def _spell_filling(
    name: str, value_in: Callable[[torch.dtype], Scalar], *, overload: str = "default"
) -> None:
    def value(default: torch.dtype, options: dict[str, Any]) -> Scalar:
        dtype = options.get("dtype") or default
        require(dtype in DTYPES)
        return value_in(dtype)

    @spelled(f"{name}.{overload}")
    def from_size(size: Sequence[int], *, memory_format: object = None, **options: Any) -> Any:
        require(memory_format in (None, torch.contiguous_format))
        default = torch.get_default_dtype()
        return _filled(None, size, value(default, options), default, **options)

    @spelled(f"new_{name}")
    def new(x: Value, size: Sequence[int], **options: Any) -> Any:
        return _new_full(x, size, value(x.dtype, options), **options)

    @spelled(f"{name}_like")
    def like(x: Value, **options: Any) -> Any:
        return _full_like(x, value(x.dtype, options), **options)


spelled("zero")(lambda x: _full_like(x, 0))
_spell_filling("zeros", lambda dtype: 0)
_spell_filling("ones", lambda dtype: 1)
_spell_filling("empty", _uninitialised, overload="memory_format")


@spelled("arange.start", "arange.start_step")
def _arange(start: Scalar, end: Scalar, step: Scalar = 1, **options: Any) -> Any:
    whole = not any(isinstance(number, float) for number in (start, end, step))
    default = torch.int64 if whole else torch.get_default_dtype()
    dtype, device = placement(None, default, **options)
    require((whole or dtype.is_floating_point) and dtype not in (torch.float16, torch.bfloat16))
    length: Any = -((start - end) // step) if whole else math.ceil((end - start) / step)
    positions = iota(length, torch.int64 if whole else torch.float64, device)
    if step != 1:
        positions = positions * step
    return ops.convert(positions + start if start else positions, dtype)


@spelled("arange")
def _arange_from_zero(end: Scalar, **options: Any) -> Any:
    return _arange(0, end, **options)
