"""Decorators made with `wrapt`. Its wrappers are written in C, so their Python twins are run."""

from __future__ import annotations

import sys
from typing import Any

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import native
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.rule_tables import methods_of

_FIELDS = ("__wrapped__", "_self_wrapper", "_self_enabled", "_self_binding", "_self_instance")


class Wrapt(RuleState):
    """Its classes get their rule once the program has imported them."""

    def on_call(self) -> None:
        bound = getattr(sys.modules.get("wrapt._wrappers"), "BoundFunctionWrapper", object)
        if hasattr(bound, "_self_owner"):  # From wrapt 1.17 on. Earlier ones bind otherwise.
            methods_of(*bound.__mro__[:-1])(wrapper_method)


def _guard(capture: Capture, wrapper: Any) -> None:
    """All that binding it copies into the bound wrapper, which is then an object of the call's."""
    sources = capture.sources
    if isinstance(wrapper, sys.modules["wrapt._wrappers"]._FunctionWrapperBase):
        fields = [sources.c_attribute(wrapper, name) for name in _FIELDS]
        _guard(capture, fields[0])
        if (parent := sources.c_attribute(wrapper, "_self_parent")) is not None:
            _guard(capture, parent)
    elif type(wrapper) in (staticmethod, classmethod):
        _guard(capture, sources.c_attribute(wrapper, "__func__"))


def _twin(name: str) -> Any:
    return vars(getattr(sys.modules["wrapt.wrappers"], name))["__call__"]


def _call_bound(twin: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Interpreted. For `Class.method(instance)` wrapt would make a proxy; binding does as well."""
    is_unbound = wrapper._self_instance is None and wrapper._self_binding == "function"
    if is_unbound and args and isinstance(args[0], wrapper._self_owner):
        wrapper, args = wrapper.__get__(args[0], wrapper._self_owner), args[1:]
    return twin(wrapper, *args, **kwargs)


def wrapper_method(capture: Capture, method: Any, wrapper: Any, /, *args: Any, **kw: Any) -> Any:
    name, owner = method.__name__, method.__objclass__.__name__
    if name == "__get__":
        _guard(capture, wrapper)
        return native(method, wrapper, *args)
    if name == "__getattr__" and not args[0].startswith("_self_"):
        return attributes.get(capture, attributes.get(capture, wrapper, "__wrapped__"), *args)
    if name == "__call__" and owner == "BoundFunctionWrapper":
        return calls.begin(capture, _call_bound, (_twin(owner), wrapper, args, kw), {})
    if name == "__call__" and owner == "_FunctionWrapperBase":
        return calls.begin(capture, _twin(owner), (wrapper, *args), kw)
    raise calls.unknown_c_code(method)
