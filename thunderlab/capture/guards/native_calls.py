"""Calls that capture makes natively, and the guards that make their results safe to reuse."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_arguments import guard_by_value
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.util.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def call_untraced(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call it natively, on this call only. The caller guards all that it reads."""
    with capture.tensors.paused():
        return native(function, *args, **kwargs)


def call_as_constant(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call natively something whose answer depends only on the values of its arguments."""
    if not guard_by_value(capture, (args, kwargs)):
        raise GraphBreak(f"`{function.__name__}` is given an object that cannot be guarded")
    return call_untraced(capture, function, *args, **kwargs)


def specialized(capture: Capture, value: Any) -> Any:
    """The argument as eager has it: with plain numbers, and a real `torch.Size` for a shape."""
    if type(value) not in (tuple, VaryingShape):
        return capture.numbers.specialize(value)
    items = [specialized(capture, each) for each in value]
    if type(value) is VaryingShape:
        return torch.Size(items)
    return value if all(map(operator.is_, items, value)) else tuple(items)


def spell_arguments(capture: Capture, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The arguments as the prologue would pass them, unless the call has made one of them."""
    values = (*args, *kwargs.values())
    guard_deeply(capture, values, "compared", asked_again=True)
    names = [capture.sources.expression(each) for each in values]
    if None in names or not all(map(str.isidentifier, kwargs)):
        return None
    keywords = [""] * len(args) + [f"{key}=" for key in kwargs]
    return ", ".join(f"{key}{name}" for key, name in zip(keywords, names, strict=True))


def try_call_guarded(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call natively something without effects. The prologue calls it too, and guards the outcome.

    Returns MISSING, without calling, if the prologue could not repeat it: the captured
    call has made or changed an argument.
    """
    sources = capture.sources
    args = tuple(specialized(capture, each) for each in args)
    kwargs = {key: specialized(capture, each) for key, each in kwargs.items()}
    arguments = spell_arguments(capture, args, kwargs)
    if arguments is None or any(map(sources.has_changed, (*args, *kwargs.values()))):
        return MISSING
    callee = sources.expression(function) or sources.constant(function)
    label = f"{function.__name__}()"
    try:
        result = call_untraced(capture, function, *args, **kwargs)
    except Exception as error:  # The program may catch it.
        attempt = f"{sources.constant(error_of)}({callee}, {arguments})"
        sources.read(type(error), attempt, f"the error of {label}")
        raise
    return sources.read(result, f"{callee}({arguments})", label)


def call_guarded(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """As `try_call_guarded`, but a call that the prologue could not repeat is a graph break."""
    if (answer := try_call_guarded(capture, function, args, kwargs)) is MISSING:
        name = function.__name__
        raise GraphBreak(f"`{name}` is given an object that the call has made or changed")
    return answer


def error_of(function: Any, /, *args: Any, **kwargs: Any) -> type | None:
    try:
        function(*args, **kwargs)
    except Exception as error:
        pass_on_interrupt(error)
        return type(error)
    return None
