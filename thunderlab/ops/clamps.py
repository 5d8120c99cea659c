"""`clamp`, whose gradient at a bound is whichever the installed torch gives."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Value
from thunderlab.ops.definition import composite, require, spelled
from thunderlab.ops.pointwise import Operand, convert, where
from thunderlab.ops.promotion import in_dtype, result_dtype


@torch.inference_mode(False)
@torch.enable_grad()
def _gradient_at(bound: Any) -> float:
    """What eager passes to a zero that is clamped at `bound`, which is zero too."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    # Calling the node itself spares autograd's engine, which would start a thread for each GPU.
    grads = x.clamp(bound, None).grad_fn(torch.ones_like(x))  # type: ignore[misc, operator]
    return (grads[0] if isinstance(grads, tuple) else grads).item()  # type: ignore[no-any-return]


# torch 2.13 passes all of it. 2.14 passes none at a number, and shares it with a tensor.
_PASSES_AT_A_NUMBER = _gradient_at(0.0) == 1
_SHARES_WITH_A_TENSOR = _gradient_at(torch.zeros((), device="cpu")) == 0.5


@composite(torch.clamp)
def clamp(x: Value, low: Operand | None, high: Operand | None) -> Any:
    """The bounds are both values or both numbers."""
    if low is not None:
        x = ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


def _within(x: Value, low: Any, high: Any, *, inclusive: bool) -> Any:
    below = ops.le if inclusive else ops.lt
    if low is None or high is None:
        return below(x, high) if low is None else below(low, x)
    return below(low, x) & below(x, high)


def _halved_where(tie: Value, grad: Value) -> Any:
    return where(tie, grad * 0.5, grad)


@clamp.gradient("x")
def _input_gradient(grad: Value, y: Value, x: Value, low: Any, high: Any) -> Any:
    if Value not in (type(low), type(high)):
        return where(_within(x, low, high, inclusive=_PASSES_AT_A_NUMBER), grad, 0)
    if not _SHARES_WITH_A_TENSOR:
        return where(_within(x, low, high, inclusive=True), grad, 0)
    if low is None or high is None:
        bound, outside = (high, x > high) if low is None else (low, x < low)
        return where(outside, 0, _halved_where(ops.eq(x, bound), grad))
    tie = (ops.eq(x, low) | ops.eq(x, high)) & (low < high)
    return where((x < low) | (x > high), 0, _halved_where(tie, grad))


@clamp.gradient("low")
def _low_gradient(grad: Value, y: Value, x: Value, low: Value, high: Value | None) -> Any:
    if not _SHARES_WITH_A_TENSOR:
        return where(x < low if high is None else (x < low) & (low < high), grad, 0)
    tie = ops.eq(x, low)
    holds = ~(x > low) if high is None else ((x < low) & (low <= high)) | (tie & (low < high))
    return where(holds, _halved_where(tie, grad), 0)


@clamp.gradient("high")
def _high_gradient(grad: Value, y: Value, x: Value, low: Value | None, high: Value) -> Any:
    if not _SHARES_WITH_A_TENSOR:
        return where(x > high if low is None else (x > high) | (high < low), grad, 0)
    if low is None:
        return where(x < high, 0, _halved_where(ops.eq(x, high), grad))
    tie = ops.eq(x, high) & (low < high)
    return where(((x > high) & (low <= high)) | (high < low) | tie, _halved_where(tie, grad), 0)


@spelled("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Any:
    dtype = result_dtype(x, *(bound for bound in (low, high) if bound is not None))
    require(dtype is not torch.bool)
    bounds = [None if bound is None else in_dtype(dtype, bound)[0] for bound in (low, high)]
    return clamp(convert(x, dtype), *bounds)


@spelled("clamp_max", "clamp_max.Tensor")
def _clamp_max(x: Value, high: Operand) -> Any:
    return _clamp(x, None, high)
