"""Operators that say where gradients go after a write. Each returns its first argument."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Operator, Value, emit


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, elements: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return elements.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        return None, grad


def _with_gradient_of(elements: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
    if not (path.requires_grad and torch.is_grad_enabled()):
        return elements.detach()
    return _WithGradientOf.apply(elements.detach(), path)  # type: ignore[no-any-return]


WITH_GRADIENT_OF = Operator("with_gradient_of", Kind.OPAQUE, _with_gradient_of)
OVERWRITING = Operator("overwriting", Kind.OPAQUE, lambda new, old: old.clone().copy_(new))

# How many values `overwriting` looks through to find that it is not needed.
_SEARCH_LIMIT = 32


def with_gradient_of(elements: Value, path: Value) -> Value:
    """`elements`, but its gradient goes to `path`, as after a write that autograd did not see."""
    if not carries_gradient(elements):
        return elements
    return emit(WITH_GRADIENT_OF, (elements, path), elements.type)  # type: ignore[no-any-return]


def as_autograd_sees(value: Value) -> Value:
    """What a tensor held before any writes that autograd did not see: to it, they are one value."""
    while (node := value.producer) and node.op is WITH_GRADIENT_OF and node.args[1].producer:
        value = node.args[1]
    return value


def overwriting(new: Value, old: Value) -> Value:
    """`new`, but `old` gets a gradient of zeros, as from `fill_` or `copy_`, rather than none."""
    if not carries_gradient(new):
        return new
    behind = [new]
    for value in behind:
        if value is old:
            return new
        if len(behind) < _SEARCH_LIMIT and (node := value.producer) and node.op is not ops.detach:
            behind += filter(carries_gradient, node.inputs)
    return emit(OVERWRITING, (new, old), new.type)  # type: ignore[no-any-return]


def carries_gradient(value: Value) -> bool:
    return value.type is not None and (value.dtype.is_floating_point or value.dtype.is_complex)
