"""Operators without an entry of their own: torch runs them and autograd differentiates them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.ir import CheckFailed, Kind, Operator, dense_strides
from thunderlab.util.trees import leaves, tensors_in


class Opaque(Operator):
    """Stands for `overload`, a torch operator. Its `run` is pure even if the overload writes."""

    def __init__(
        self, overload: Any, run: Callable[..., Any], kind: Kind = Kind.OPAQUE, **traits: bool
    ) -> None:
        name = f"{overload.namespace}_{overload.overloadpacket.__name__}"
        super().__init__(name, kind, run, **traits)
        self.overload = overload


def _copied(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return [_copied(item) for item in tree]
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


def in_layout(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`tensor`, or a copy of it whose dimensions lie in memory in the order of `strides`."""
    if tensor.stride() == strides:
        return tensor
    dense = dense_strides(tensor.shape, strides)
    if tensor.stride() == dense:
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense).copy_(tensor)


def _with_layout(run: Callable[..., Any], strides: tuple[int, ...] | None) -> Callable[..., Any]:
    if strides is None:
        return run
    return lambda first, *args, **kwargs: run(in_layout(first, strides), *args, **kwargs)


@functools.cache
def opaque_call(
    overload: Any,
    kept: tuple[int, ...] | None,
    written: tuple[int | str, ...] = (),
    *,
    layout: tuple[int, ...] | None = None,
    random: bool = False,
    effect: bool = False,
) -> Opaque:
    """Calls `overload` on copies of its `written` arguments (positions or keywords).

    It returns those copies, then the leaves of the result at the positions in `kept`; or, if
    `kept` is None, the result as it is. `layout` is for an operator whose result depends on its
    first argument's strides, as the order of random draws does.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments, copies = list(args), []
        for where in written:
            holder: Any = arguments if isinstance(where, int) else kwargs
            holder[where] = _copied(holder[where])
            copies += tensors_in(holder[where])
        results = leaves(overload(*arguments, **kwargs))
        return (*copies, *(results[position] for position in kept or ()))

    pure = _with_layout(overload if kept is None else run, layout)
    return Opaque(overload, pure, random=random, effect=effect, may_raise=True)


@functools.cache
def under_autocast(op: Opaque, device_type: str, dtype: torch.dtype) -> Opaque:
    """For an operator whose parts autocast reaches. A trace itself runs without it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype, cache_enabled=False):
            return op.run(*args, **kwargs)

    return Opaque(op.overload, run, random=op.random, effect=op.effect, may_raise=op.may_raise)


@functools.cache
def opaque_view(overload: Any, position: int, layout: tuple[int, ...]) -> Opaque:
    """The result at `position` of an operator that returns views of its first argument."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return leaves(overload(*args, **kwargs))[position]
        except RuntimeError:  # Some views, such as those that change the dtype, need a layout.
            return leaves(overload(in_layout(args[0], layout), *args[1:], **kwargs))[position]

    return Opaque(overload, run, Kind.VIEW)


@functools.cache
def strided_window(layout: tuple[int, ...]) -> Opaque:
    """`as_strided` within a dense tensor, with the offset counted from that tensor's start."""

    def run(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return x.as_strided(shape, strides, x.storage_offset() + offset)

    return Opaque(torch.ops.aten.as_strided.default, _with_layout(run, layout), Kind.VIEW)


@functools.cache
def opaque_answer(overload: Any) -> Opaque:
    """An operator that returns a Python number, with that number as a tensor."""

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        answer = overload(*args, **kwargs)
        dtype = torch.float64 if isinstance(answer, float) else None
        return torch.tensor(answer, dtype=dtype, device="cpu")

    return Opaque(overload, run)


@functools.cache
def check_raises(overload: Any, error: Any) -> Operator:
    """Holds a trace to the path on which the program caught this operator's error."""

    def run(*args: Any, **kwargs: Any) -> None:
        try:
            overload(*args, **kwargs)
        except error:
            return
        raise CheckFailed(f"the outcome of {overload}", error.__name__, "no error")

    return Operator(f"check_raises_{overload.overloadpacket.__name__}", Kind.CHECK, run)


@functools.cache
def generator_call(function: Callable[..., Any], name: str) -> Operator:
    """Makes, seeds, reads or sets a random number generator, in order with the draws."""
    return Operator(name, Kind.OPAQUE, function, random=True)
