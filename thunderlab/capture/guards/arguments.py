"""The first guards of every prologue: on the function and on its arguments."""

from __future__ import annotations

import inspect
import types
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.tracing.origins import MODULE_CALL
from thunderlab.ir import SourceLine

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def guard_call(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments as the interpreter holds them, in which numbers may be varying."""
    described, read = function, capture.sources.read
    if type(function) is types.MethodType:
        read(function.__self__, "function.__self__", "self")
        if getattr(function, "__code__", None) is MODULE_CALL:
            described = function.__self__.forward  # type: ignore[attr-defined]
    if isinstance(function, torch.nn.Module):
        described = function.forward
    code = getattr(inspect.unwrap(described), "__code__", None)
    if isinstance(code, types.CodeType):
        capture.stack.definition = SourceLine(code.co_filename, code.co_firstlineno, code.co_name)
    read(function, "function", "self" if isinstance(function, torch.nn.Module) else "function")
    capture.guards.equals("len(args)", len(args), "the number of positional arguments")
    capture.guards.reject(
        f"(found := tuple(kwargs)) != {capture.sources.constant(tuple(kwargs), 'keywords')}"
        if kwargs
        else "found := tuple(kwargs)",
        "the keyword arguments",
        repr(tuple(kwargs)),
        "found",
    )
    labels = _parameter_names(described, len(args))
    declared = _parameters(described) if kwargs else {}
    named = {
        key: key if key in declared else "kwargs" + capture.guards.keys.subscript(key)
        for key in kwargs
    }
    stems = (label.partition("[")[0] for label in (*labels, *named.values()))
    capture.sizes.arguments = {*stems, *named.values()}
    args = tuple(read(a, f"args[{at}]", labels[at], may_vary=True) for at, a in enumerate(args))
    kwargs = {
        key: read(a, f"kwargs[{key!r}]", named[key], may_vary=True) for key, a in kwargs.items()
    }
    return args, kwargs


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _parameter_names(function: Any, count: int) -> list[str]:
    parameters = _parameters(function).values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"args[{at}]" for at in range(len(names), count)]
