"""Compiles the methods of a jitted module other than `forward`, such as `training_step`.

Most methods of a model do no tensor work, and capturing `save` or a getter would only cost time.
So a call is captured if it looks like tensor work, and counts only once that has proved true.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture import is_capturing
from thunderlab.integrations.generation import is_generation_loop
from thunderlab.ir import Kind, hint
from thunderlab.runtime import fallback, hooks
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.compiled import CompiledFunction, family
from thunderlab.runtime.function_wrappers import is_jitted_function
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee
from thunderlab.runtime.nesting import before_inlining
from thunderlab.util.paths import LIBRARY_FOLDERS, TORCH_FOLDER

_ITEMS_SAMPLED, _DEPTH = 8, 3
# A method without tensor work may do some later: it is tried again after so many native calls.
_PAUSES = (2, 64, 4096)
_CAPTURES_TO_SETTLE = 3  # The first may only find out where the graph breaks are.
_NO_WORK = (Kind.VIEW, Kind.CHECK, Kind.FACTORY)


def holds_tensor(value: Any, depth: int = _DEPTH) -> bool:
    """Whether it is a tensor other than a parameter, or a batch of some kind with one in it."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return not issubclass(kind, torch.nn.Parameter)
    if issubclass(kind, dict):
        parts: Any = dict.values(value)
    elif issubclass(kind, tuple | list):
        parts = value
    elif kind.__dictoffset__ and not callable(value):
        parts = object.__getattribute__(value, "__dict__").values()
    else:
        return False
    sample = list(itertools.islice(parts, _ITEMS_SAMPLED)) if depth else ()
    return any(holds_tensor(part, depth - 1) for part in sample)


def _calls_one_of(code: types.CodeType, names: Container[str]) -> bool:
    """Whether it has a call such as `self.decoder(...)`."""
    return any(
        each.argval in names and (each.opname == "LOAD_METHOD" or "NULL" in each.argrepr)
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR")
    )


class _Method:
    """One method of one jitted module: whether its calls are worth capturing."""

    def __init__(self, name: str, function: types.FunctionType) -> None:
        self.name, self.phase = name, f"{name}()"
        self._code = code = inspect.unwrap(function).__code__
        self._is_loop = is_generation_loop(function)
        self._is_users = not code.co_filename.startswith(LIBRARY_FOLDERS)
        self._updates = any(n.endswith("_") and n in vars(_torch.TensorBase) for n in code.co_names)
        # Whether a call is tried even if it is given no tensor. The first call looks it up.
        self._needs_no_tensor: bool | None = None
        self._candidate: CompiledFunction | None = None  # Until it is known to have tensor work.
        self._pauses, self._pause = iter(_PAUSES), 0.0

    def call(self, wrapper: Any, args: Args, kwargs: Kwargs, own: Any = None) -> Any:
        """`own` is the module's attribute that hides the method of its class."""
        parent, module = wrapper._thunderlab, wrapper._original
        function = getattr(type(module), self.name) if own is None else _ignoring_self(own)
        if is_capturing():
            before_inlining(module, parent)
            result = function(module, *args, **kwargs)
            return wrapper if result is module else result
        if fallback.in_method_of.get() is parent:
            return function(wrapper, *args, **kwargs)
        if self._is_loop:
            return fallback.run_method(parent, function, (wrapper, *args), kwargs)
        if self._needs_no_tensor is None:
            self._needs_no_tensor = _calls_one_of(self._code, {*module._modules, "forward"})
        bound = types.MethodType(function, module) if own is None else own
        name = f"{parent.name}.{self.name}"
        if parent.child_table.get(module, self.phase) is not None:
            result = parent.call_child(Callee(module, bound, name, self.phase), args, kwargs)
        elif (is_given_tensors := self._is_worth_trying(args, kwargs)) is not None:
            if self._candidate is None:
                # Without a tensor it may well be `save`, which `fallback=False` is not meant for.
                is_lenient = parent.options.fallback or not is_given_tensors
                options = replace(parent.options, fallback=is_lenient)
                self._candidate = CompiledFunction(name, options, is_child=True)
            result = self._try(parent, self._candidate, bound, args, kwargs)
        else:
            result = function(wrapper, *args, **kwargs)
            if self._is_users and not self._needs_no_tensor:
                self._needs_no_tensor = self._updates or holds_tensor(result, 1)
        return wrapper if result is module else result

    def _is_worth_trying(self, args: Args, kwargs: Kwargs) -> bool | None:
        """None if it is not. Else whether the call is given a tensor."""
        if self._pause:
            self._pause -= 1
            return None
        is_given_tensors = any(map(holds_tensor, (*args, *kwargs.values())))
        return is_given_tensors if is_given_tensors or self._needs_no_tensor else None

    def _try(
        self, parent: CompiledFunction, child: CompiledFunction, bound: Any, args: Args, kw: Kwargs
    ) -> Any:
        child.phase = self.phase
        result = child.call(bound, args, kw)
        entries = [entry for member in family(child) for entry in member.cache_entries]
        if any(map(_has_work, entries)):
            child.is_child, self._candidate = False, None
            parent.child_table.put(bound.__self__, self.phase, child)
            parent.child_for(Callee(bound.__self__, bound, child.name, self.phase))  # The latest.
        elif child.hits or child.misses >= _CAPTURES_TO_SETTLE or _is_whole(child):
            self._pause, self._candidate = next(self._pauses, float("inf")), None
        return result


def _is_whole(function: CompiledFunction) -> bool:
    return function.last is not None and function.last.ends_at is None


def _ignoring_self(bound: Any) -> Any:
    return lambda _, /, *args, **kwargs: bound(*args, **kwargs)


def _has_work(entry: CacheEntry) -> bool:
    """Arithmetic on single numbers, as in a hook that notes the loss, is none."""
    nodes = (node for node in entry.program.shared.captured.nodes if node.op.kind not in _NO_WORK)
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    return any(value.type and hint(value.numel) > 1 for value in values)


def _may_compute(name: str, function: Any, module: torch.nn.Module) -> bool:
    """A library's method, such as `log` or `save_pretrained`, has to use a part of the module."""
    if type(function) is not types.FunctionType or is_jitted_function(function):
        return False
    if name.startswith("__") or name == "generate" or hasattr(torch.nn.Module, name):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return False
    if not code.co_filename.startswith(LIBRARY_FOLDERS):
        return True
    is_private = name.startswith("_") or code.co_filename.startswith(TORCH_FOLDER)
    parts = {*vars(module).get("_modules", ()), *vars(module).get("_parameters", ())}
    return not is_private and not parts.isdisjoint(code.co_names)


def _compiling(method: _Method, function: types.FunctionType) -> Any:
    @functools.wraps(function)
    def compiled_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method.call(self, args, kwargs)

    return compiled_method


class _Decorated:
    """For a method that the module has wrapped for itself, as in `self.step = wrap(self.step)`."""

    def __init__(self, method: _Method, function: types.FunctionType) -> None:
        self._method, self._of_the_class = method, _compiling(method, function)

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None or self._method.name not in vars(wrapper):
            return self._of_the_class.__get__(wrapper, owner)
        own = vars(wrapper)[self._method.name]
        if is_capturing() or not _is_method_of(own, wrapper._original):
            return own

        @functools.wraps(own)
        def compiled_method(*args: Any, **kwargs: Any) -> Any:
            return self._method.call(wrapper, args, kwargs, own)

        return compiled_method

    def __set__(self, wrapper: Any, value: Any) -> None:
        vars(wrapper)[self._method.name] = value

    def __delete__(self, wrapper: Any) -> None:
        delattr(wrapper._original, self._method.name)


def _is_method_of(value: Any, module: torch.nn.Module) -> bool:
    if not callable(value) or is_jitted_function(value):
        return False
    method = inspect.unwrap(value, stop=inspect.ismethod)
    return inspect.ismethod(method) and method.__self__ is module


def methods_for(module: torch.nn.Module) -> dict[str, Any]:
    """What the class of the jitted `module` overrides."""
    members = {k: v for kind in reversed(type(module).__mro__) for k, v in vars(kind).items()}
    return {
        name: (_Decorated if name in vars(module) else _compiling)(
            _Method(name, function), function
        )
        for name, function in members.items()
        if _may_compute(name, function, module)
    }


hooks.module_methods.append(methods_for)
