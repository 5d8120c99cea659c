"""What Triton's interpreter lacks or gets wrong, done on the NumPy arrays inside its tensors."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _tensor(array: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


def integer(value: int, type: str) -> Any:
    """An argument of the type that a compiled kernel has, whatever its value."""
    array, dtype = (np.int32, tl.int32) if type == "i32" else (np.int64, tl.int64)
    return tl.tensor(TensorHandle(np.array([value], dtype=array), dtype), dtype)


def _pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: _tensor(function(*(x.handle.data for x in xs)), xs[0].dtype)


libdevice = SimpleNamespace(
    expm1=_pointwise(np.expm1),
    log1p=_pointwise(np.log1p),
    pow=_pointwise(np.power),
    rint=_pointwise(np.rint),
    tanh=_pointwise(np.tanh),
    trunc=_pointwise(np.trunc),
)


def loop_range(*bounds: Any) -> range:
    """Triton 3.6 cannot turn a program's number into an int with NumPy 2.4."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


def max_along(x: Any, axis: int) -> Any:
    return _tensor(x.handle.data.max(axis, keepdims=True), x.dtype)


def min_along(x: Any, axis: int) -> Any:
    return _tensor(x.handle.data.min(axis, keepdims=True), x.dtype)


def bfloat16(x: Any) -> Any:
    """The interpreter's own conversion does not round to the nearest value."""
    rounded = torch.from_numpy(x.handle.data.copy()).to(torch.bfloat16)
    return _tensor(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def check_index(is_bad: Any) -> None:
    if is_bad.handle.data.any():
        raise IndexError("index out of range")
