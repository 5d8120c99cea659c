"""What `jit` returns: a wrapper that is used like the function or module, and calls its cache."""

from __future__ import annotations

import abc
import copy
import inspect
from typing import Any

import torch

from thunderlab.capture import is_capturing
from thunderlab.runtime import hooks
from thunderlab.runtime.compiled import CompiledFunction, Options
from thunderlab.runtime.fallback import in_method_of
from thunderlab.runtime.function_wrappers import JittedFunction, is_jitted_function, wrap_function
from thunderlab.runtime.nesting import before_inlining, combined


def wrap(function: Any, options: Options) -> Any:
    if isinstance(function, CompiledModule):
        function, options = function._original, combined(function._thunderlab.options, options)
    elif is_jitted_function(function):
        function, options = function.__wrapped__, combined(function._thunderlab.options, options)
    if isinstance(function, torch.nn.Module):
        return _wrap_module(function, options)
    return wrap_function(function, options)


class _Forward:
    """`fast.forward(x)` is compiled too. Not a property: `forward` stays assignable."""

    def __get__(self, module: Any, owner: Any) -> Any:
        if module is None:
            return owner.__mro__[2].forward
        original = module._original.forward
        if is_capturing():
            before_inlining(module._original, module._thunderlab)
            return original
        return JittedFunction(original, module._thunderlab)


class CompiledModule:
    """Mixed into a subclass of the module's own class, whose instance shares the module's
    `__dict__`. So parameters, attributes and modes are the same objects, `isinstance` holds, and
    methods such as `generate` reach the compiled call.
    """

    __slots__ = ()
    _original: Any
    _thunderlab: CompiledFunction
    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Hides the subclass from the hook of the module's class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `type(self)(...)`, as in slicing a Sequential, makes a plain module.
        return cls.__mro__[2](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self._thunderlab
        if is_capturing():
            before_inlining(self._original, compiled)
        elif in_method_of.get() is not compiled:
            return compiled.call(self._original, args, kwargs)
        return self._original(*args, **kwargs)

    # A parametrization registered later gives the module another class, with new properties.
    @property
    def __class__(self) -> Any:
        return type(self._original)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        self._original.__class__ = kind
        for hook in hooks.module_aliases:
            hook(self, self._original)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._original._apply(*args, **kwargs)  # The class that `fully_shard` gives overrides it.
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (self._original, self._thunderlab.options)

    def __copy__(self) -> Any:
        return wrap(copy.copy(self._original), self._thunderlab.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self._original, memo)
        # The module may hold a method of this wrapper, which has then been copied already.
        return memo[id(self)] if id(self) in memo else wrap(module, self._thunderlab.options)

    def _replicate_for_data_parallel(self) -> Any:
        """`DataParallel` makes new replicas on each call, so they share the compilations."""
        replica = self._original._replicate_for_data_parallel()
        return _instance(type(self), replica, self._thunderlab)


def _wrap_module(module: torch.nn.Module, options: Options) -> Any:
    base = type(module)
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for methods in hooks.module_methods:
        names |= methods(module)
    slots = {"__slots__": ("_original", "_thunderlab"), "__doc__": base.__doc__}
    # Not by calling the metaclass, which may keep a registry of the user's classes.
    kind = type.__new__(type(base), base.__name__, (CompiledModule, base), names | slots)
    if isinstance(kind, abc.ABCMeta):  # Or it would share the caches of `base`.
        abc._abc_init(kind)  # type: ignore[attr-defined]
    wrapper = _instance(kind, module, CompiledFunction(base.__name__, options))
    for alias in hooks.module_aliases:
        alias(module, wrapper)
    return wrapper


def _instance(kind: Any, module: torch.nn.Module, compiled: CompiledFunction) -> Any:
    wrapper = object.__new__(kind)
    object.__setattr__(wrapper, "__dict__", module.__dict__)
    object.__setattr__(wrapper, "_original", module)
    object.__setattr__(wrapper, "_thunderlab", compiled)
    return wrapper


def is_jitted(value: Any) -> bool:
    """By `thunderlab.jit` or `torch.compile`. Asking runs none of the value's code."""
    marks = "_thunderlab", "_torchdynamo_orig_callable"
    if issubclass(type(value), torch.nn.Module) and "_orig_mod" in vars(value).get("_modules", ()):
        return True
    return callable(value) and any(
        inspect.getattr_static(value, n, None) is not None for n in marks
    )
