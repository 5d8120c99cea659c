"""What `jit` returns for anything but a module.

A plain function gives a function, as torch.export, torch.fx and TorchScript insist on one. Any
other callable gives an object, because `deepcopy` and `pickle` do not look into functions: the copy
of a module with a compiled method would go on running the original's weights.
"""

from __future__ import annotations

import copy
import functools
import pkgutil
import types
from typing import Any

from thunderlab.capture import is_capturing
from thunderlab.runtime.compiled import CompiledFunction, Options
from thunderlab.runtime.nesting import before_inlining


class FunctionWrapper:
    """Has the name, attributes and binding of `_function`, and is copied as that is."""

    __slots__ = ("__dict__", "__weakref__", "_function")
    _thunderlab: CompiledFunction

    def __init__(self, function: Any, compiled: CompiledFunction) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._thunderlab = function, compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _recipe(self) -> tuple[Any, ...]:
        """A function that makes another from a copy of `_function`, and its further arguments."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        function = self._function
        if type(function) is types.MethodType or not hasattr(type(function), "__get__"):
            return self
        if isinstance(function, FunctionWrapper) and function.__get__(instance) is function:
            return self
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self._thunderlab.name}>"  # A bound method's would print its owner.

    def _around(self, function: Any) -> Any:
        if function is self._function:
            return self
        make, *settings = self._recipe()
        return make(function, *settings)

    def __copy__(self) -> Any:
        return self._around(copy.copy(self._function))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function = copy.deepcopy(self._function, memo)
        # The function's owner may hold this wrapper, which has then been copied already.
        return memo[id(self)] if id(self) in memo else self._around(function)

    def __reduce__(self) -> Any:
        if _named_like(self) is self:  # It decorates a definition.
            return vars(self)["__qualname__"]
        make, *settings = self._recipe()
        return make, (_picklable(self._function), *settings)


class JittedFunction(FunctionWrapper):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            before_inlining(self._function, self._thunderlab)
            return self._function(*args, **kwargs)
        return self._thunderlab.call(self._function, args, kwargs)

    def _recipe(self) -> tuple[Any, ...]:
        return wrap_function, self._thunderlab.options


def _closure(function: Any, compiled: CompiledFunction) -> Any:
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            before_inlining(function, compiled)
            return function(*args, **kwargs)
        return compiled.call(function, args, kwargs)

    vars(jitted)["_thunderlab"] = compiled
    return functools.update_wrapper(jitted, function, updated=())


_CLOSURE_CODE = next(c for c in _closure.__code__.co_consts if type(c) is types.CodeType)


def wrap_function(function: Any, options: Options) -> Any:
    name = getattr(function, "__name__", None) or type(function).__name__
    make = _closure if type(function) is types.FunctionType else JittedFunction
    return make(function, CompiledFunction(str(name), options))


def is_jitted_function(value: Any) -> bool:
    """Whether `jit` returned it. A decorator around that copies its attributes, not its code."""
    if type(value) is types.FunctionType:
        return value.__code__ is _CLOSURE_CODE
    return isinstance(value, JittedFunction)


def _named_like(function: Any) -> Any:
    """What pickle finds under the function's name, if anything."""
    try:
        return pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}")
    except (AttributeError, ImportError, ValueError):
        return None


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _picklable(function: Any) -> Any:
    """Pickle goes by `__name__`, which misses a private, overridden or renamed method."""
    if type(function) is types.MethodType:
        owner = function.__self__
        for kind in owner.__class__.__mro__:
            for name, member in vars(kind).items():
                if member is function.__func__:
                    return _Call(_bound, kind, name, owner)
    named = _named_like(function)
    if named is function:
        return function
    if getattr(named, "__wrapped__", None) is function:  # `named` decorates its definition.
        return _Call(getattr, named, "__wrapped__")
    if type(function) is types.FunctionType and is_jitted_function(function):
        marks = vars(function)
        return _Call(wrap_function, _picklable(marks["__wrapped__"]), marks["_thunderlab"].options)
    return function


def _bound(kind: type, name: str, owner: Any) -> Any:
    return types.MethodType(vars(kind)[name], owner)
