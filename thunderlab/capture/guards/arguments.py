"""The first guards of every prologue: on the function and on its arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.breaks.liveness import live_slots
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.tracing.origins import MODULE_CALL
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm.frames import Frame, Unread, held_in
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
    count, subject = len(args), "the number of positional arguments"
    capture.guards.reject(f"len(args) != {count}", subject, str(count), "len(args)")
    capture.guards.reject(
        f"tuple(kwargs) != {capture.sources.constant(tuple(kwargs), 'keywords')}"
        if kwargs
        else "kwargs",
        "the keyword arguments",
        repr(tuple(kwargs)),
        "tuple(kwargs)",
    )
    labels = _parameter_names(described, len(args))
    declared = _parameters(described) if kwargs else {}
    named = {
        key: key if key in declared else "kwargs" + capture.guards.keys.subscript(key)
        for key in kwargs
    }
    stems = (label.partition("[")[0] for label in (*labels, *named.values()))
    capture.sizes.arguments = {*stems, *named.values()}
    if isinstance(code, types.CodeType):
        capture.sizes.automatic_dynamic.numbers.update(_unused_parameters(code))
    args = tuple(read(a, f"args[{at}]", labels[at], may_vary=True) for at, a in enumerate(args))
    kwargs = {
        key: read(a, f"kwargs[{key!r}]", named[key], may_vary=True) for key, a in kwargs.items()
    }
    return args, kwargs


def guard_resumed(capture: Capture, point: ResumePoint, values: tuple[Any, ...]) -> list[Frame]:
    """The frames after a graph break. Their variables are guarded as they are read."""
    capture.stack.definition, sources, positions = point.line, capture.sources, itertools.count()
    capture.origins.inherited = {id(held_in(values[at])): name for at, name in point.labels.items()}

    def take(frame: Frame, slot: int | None, value: Any) -> Any:
        position = next(positions)
        own = f"result{position}" if slot is None else frame.slot_names[slot]
        expression, label = f"args[{position}]", point.labels.get(position, own)
        read = functools.partial(_read_resumed, capture, value, expression, label, slot is None)
        return read() if slot is None else Unread(value, expression, read)

    def prepare(frame: Frame) -> None:
        frame.capture = capture
        sources.add_namespace(frame.globals, "")
        sources.add_namespace(frame.builtins, "")

    return point.frames(iter(values), prepare, take)


def _read_resumed(capture: Capture, value: Any, expression: str, label: str, is_new: bool) -> Any:
    """What native code returns, such as a time or a random number, is seldom the same twice."""
    sizes, read = capture.sizes, capture.sources.read
    if not isinstance(value, torch.nn.Module | types.CellType):
        sizes.arguments.add(label)
    if type(value) is float or (type(value) is int and (is_new or value in sizes.carried)):
        sizes.automatic_dynamic.numbers.add(label)
    if type(value) is not torch.Size or not value:
        return read(value, expression, label, may_vary=True)
    name = capture.guards.fetch(expression, label)
    capture.guards.has_type(name, torch.Size, label)
    capture.guards.equals(f"len({name})", len(value), f"len({label})")
    sizes.automatic_dynamic.numbers.update(
        f"{label}[{at}]" for at, n in enumerate(value) if n in sizes.carried
    )
    items = [
        read(n, f"{name}[{at}]", f"{label}[{at}]", may_vary=True) for at, n in enumerate(value)
    ]
    return value if all(type(each) is int for each in items) else VaryingShape(items)


def _unused_parameters(code: types.CodeType) -> list[str]:
    """A number given for one, as for a step's `batch_idx`, is worth no second compilation."""
    names, live = code.co_varnames[: code.co_argcount], live_slots(code, 0)
    return [name for at, name in enumerate(names) if not live >> at & 1]


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _parameter_names(function: Any, count: int) -> list[str]:
    parameters = _parameters(function).values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"args[{at}]" for at in range(len(names), count)]
