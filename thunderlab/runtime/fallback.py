"""Eager fallback: a function runs natively, and the modules that it calls become its children."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.runtime import hooks
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee, Handler, compiling_modules

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction

# The jitted module, by its function, one of whose methods `run_method` is running.
in_method_of: contextvars.ContextVar[object] = contextvars.ContextVar("in_method_of", default=None)


class ChildTable:
    """One function's children, by a tag and the object that each serves, which is held weakly."""

    def __init__(self) -> None:
        self._functions: dict[tuple[int, object], CompiledFunction] = {}

    def functions(self) -> list[CompiledFunction]:
        return list(dict.fromkeys(list(self._functions.values())))

    def get(self, owner: object, tag: object) -> CompiledFunction | None:
        return self._functions.get((id(owner), tag))

    def put(self, owner: object, tag: object, function: CompiledFunction) -> None:
        if (key := (id(owner), tag)) not in self._functions:
            weakref.finalize(owner, ChildTable._forget, weakref.ref(self), key)
        self._functions[key] = function

    @staticmethod
    def _forget(table: Callable[[], ChildTable | None], key: tuple[int, object]) -> None:
        if (alive := table()) is not None:
            alive._functions.pop(key, None)


def run_natively(handler: Handler | None, function: Any, args: Args, kwargs: Kwargs) -> Any:
    with compiling_modules(handler, exempt=function):
        return function(*args, **kwargs)


def run_method(parent: CompiledFunction, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a jitted module's method natively. Its calls of the module itself are children too."""
    token = in_method_of.set(parent)
    try:
        with compiling_modules(parent.call_child):
            return method(*args, **kwargs)
    finally:
        in_method_of.reset(token)


def run_around_wrapper(parent: CompiledFunction, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """For a call that is native by design, as DDP's is. It is a hit if no child misses."""
    misses = _misses_inside(parent)
    result = _run_with_runners(parent, function, args, kwargs)
    if parent.children and _misses_inside(parent) == misses:
        parent.hits, parent.misses = parent.hits + 1, max(parent.misses - 1, 1)
    return result


def _misses_inside(function: CompiledFunction) -> int:
    return sum(child.misses for child in function.children)


def _run_with_runners(parent: CompiledFunction, function: Any, args: Args, kwargs: Kwargs) -> Any:
    def call_child(callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        if (run := hooks.first_answer(hooks.module_runners, callee.owner)) is None:
            return parent.call_child(callee, args, kwargs)
        return run(parent, callee.owner, args, kwargs)

    is_call_impl = getattr(function, "__func__", None) is _torch.call_impl
    module = function.__self__ if is_call_impl else function
    run = hooks.first_answer(hooks.module_runners, module)
    if run is not None and (is_call_impl or type(module).__call__ is torch.nn.Module.__call__):
        with compiling_modules(None):
            return run(parent, module, args, kwargs)
    exempt = function if run is None else None
    with compiling_modules(call_child, exempt=exempt, through_checkpoints=True):
        return function(*args, **kwargs)
