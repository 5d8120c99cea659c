"""The rules for calls that are not simply interpreted. Each rule takes the capture first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

# rule(capture, function, *args, **kwargs), for a C function or a C class being called.
C_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
# rule(capture, descriptor, self, *args, **kwargs), by the C class that defines the method.
C_CLASSES: dict[type, Callable[..., Any]] = {}
# rule(capture, function, *args, **kwargs), by module and qualified name; "*" is any name.
PYTHON_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


def _registrar(table: dict[Any, Any], keys: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(keys, rule))
        return rule

    return register


def calls_of(*functions: Any) -> Callable[[Rule], Rule]:
    return _registrar(C_FUNCTIONS, functions)


def methods_of(*classes: type) -> Callable[[Rule], Rule]:
    return _registrar(C_CLASSES, classes)


def instead_of(module: str, *names: str) -> Callable[[Rule], Rule]:
    return _registrar(PYTHON_FUNCTIONS, [(module, name) for name in names])
