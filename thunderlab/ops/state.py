"""Operators that tie a trace to the world around it: writes, value checks and autograd's hooks.

Only capture emits them, and the passes that they concern know them by name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.ir import CheckFailed, Kind, Operator, Trace, Unknown, Value, current_sizes, emit


def _write(target: torch.Tensor, source: torch.Tensor, tracked: bool) -> None:
    (target if tracked else target.detach()).copy_(source)


def _check_value(tensor: torch.Tensor, expected: object, label: str) -> None:
    found = tensor.tolist()
    # repr tells -0.0 from 0.0, and finds NaN equal to itself.
    exact = not (tensor.is_floating_point() or tensor.is_complex())
    if found != expected if exact else repr(found) != repr(expected):
        raise CheckFailed(label, expected, found)


def _check_shape(tensor: torch.Tensor, expected: tuple[Any, ...], label: str) -> torch.Tensor:
    found = tuple(tensor.shape)
    if found != expected:
        pairs = list(zip(expected, found, strict=False))
        known = tuple(size if type(wanted) is Unknown else wanted for wanted, size in pairs)
        if found != known or len(found) != len(expected):
            raise CheckFailed(label, known + expected[len(known) :], found)
        for wanted, size in pairs:
            if type(wanted) is Unknown:
                wanted.take(size, label)
    return tensor


def _read_size(tensor: torch.Tensor, size: Unknown, label: str) -> None:
    size.take(int(tensor), label)


class Box:
    """Holds a Python object that only the epilogue can build, for the backward pass to use."""

    __slots__ = ("content",)
    content: Any


def _gradient_hook(tensor: torch.Tensor, hook: Box) -> None:
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: hook.content(grad))


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Box, results: Any, saved: Any, *inputs: torch.Tensor) -> Any:
        ctx.backward_of_user, ctx.sizes = backward, current_sizes()
        outputs = tuple(result.clone() for result in results)
        # A saved result has to be the differentiable copy, or a second derivative would miss it.
        copies = {id(result): output for result, output in zip(results, outputs, strict=True)}
        ctx.save_for_backward(*(copies.get(id(tensor), tensor) for tensor in saved))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        with ctx.sizes:
            return None, None, None, *ctx.backward_of_user.content(ctx.saved_tensors, grads)


def _custom_gradient(
    backward: Box,
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    saved: Sequence[torch.Tensor],
    **notes: Any,
) -> Sequence[torch.Tensor]:
    if not torch.is_grad_enabled():
        return results
    return _CustomGradient.apply(backward, results, saved, *inputs)  # type: ignore[no-any-return]


WRITE = Operator("write", Kind.WRITE, _write)
CHECK_VALUE = Operator("check_value", Kind.CHECK, _check_value)
CHECK_SHAPE = Operator("check_shape", Kind.CHECK, _check_shape)
READ_SIZE = Operator("read_size", Kind.CHECK, _read_size)
GRADIENT_HOOK = Operator("gradient_hook", Kind.OPAQUE, _gradient_hook, effect=True)
CUSTOM_GRADIENT = Operator("custom_gradient", Kind.OPAQUE, _custom_gradient)


def write(target: Value, source: Value, tracked: bool) -> None:
    """Overwrite `target`, and so all that aliases it, with `source` of the same shape and dtype.

    The only mutation in a trace: `x.add_(y)` is captured as `write(x, add(x, y))`. Autograd does
    not see a write that is not `tracked`: gradients still reach what the target held before.
    """
    emit(WRITE, (target, source, tracked), None)


def check_value(tensor: Value, expected: object, label: str) -> None:
    """Raise `CheckFailed` unless `tensor.tolist()` is `expected`."""
    emit(CHECK_VALUE, (tensor, expected, label), None)


def read_size(tensor: Value, symbol: int, label: str) -> None:
    """Give `symbol` the value of a tensor without dimensions."""
    emit(READ_SIZE, (tensor, Unknown(symbol), label), None)


def check_shape(tensor: Value, expected: tuple[int | Unknown, ...], label: str) -> Value:
    """`tensor` itself, whose shape depends on data. Nothing else may read the unchecked value."""
    return emit(CHECK_SHAPE, (tensor, expected, label), tensor.type)  # type: ignore[no-any-return]


def gradient_hook(tensor: Value, hook: Value) -> None:
    """Pass the whole gradient of `tensor` through `hook.content`, which returns a gradient."""
    emit(GRADIENT_HOOK, (tensor, hook), None)


def custom_gradient(
    backward: Value,
    inputs: Sequence[Value],
    results: Sequence[Value],
    saved: Sequence[Value],
    traced: Trace | str = "it was not traced",
    *,
    only_once: bool = False,
) -> tuple[Value, ...]:
    """`results` again, but differentiated with respect to `inputs` by a user's own backward.

    `backward.content(saved, grads)` takes a gradient or None for each result, and returns a
    gradient or None for each input. `traced` does the same, or says why it has to run as Python.
    With `only_once`, it does not stand for the backward under `create_graph`.
    """
    args = (backward, tuple(inputs), tuple(results), tuple(saved))
    note: dict[str, Any] = {"as_python" if isinstance(traced, str) else "traced": traced}
    if only_once:
        note["only_once"] = True
    return emit(CUSTOM_GRADIENT, args, [result.type for result in results], note)  # type: ignore[no-any-return]
