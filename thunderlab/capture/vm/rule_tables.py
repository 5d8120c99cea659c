"""The rules for calls that are not simply interpreted. Each rule takes the capture first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

# rule(capture, function, *args, **kwargs), for a C function or a C class being called.
C_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
# rule(capture, descriptor, self, *args, **kwargs), by the C class that defines the method.
C_CLASSES: dict[type, Callable[..., Any]] = {}
# rule(capture, function, *args, **kwargs), by module and qualified name; "*" is any name.
PYTHON_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}
# rule(capture, operator, args, kwargs), by the namespace of a dispatched operator.
OPERATOR_NAMESPACES: dict[str, Callable[..., Any]] = {}
# make(capture) gives the `TensorSubclassRules`, by the module that defines the subclasses.
TENSOR_SUBCLASSES: dict[str, Callable[..., Any]] = {}


class TensorSubclassRules(Protocol):
    """Traces a tensor subclass down to plain tensors, during one capture."""

    def is_its_class(self, kind: type) -> bool: ...

    def admit(self, tensor: Any, name: str, label: str) -> None:
        """Guard an instance from outside, which the prologue knows as `name`."""

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on instances, as operators on plain tensors."""

    def rebuilding(self, tensor: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The call by which the epilogue makes an instance."""


def _registrar(table: dict[Any, Any], keys: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(keys, rule))
        return rule

    return register


def calls_of(*functions: Any) -> Callable[[Rule], Rule]:
    """Register a rule for these C functions or C classes."""
    return _registrar(C_FUNCTIONS, functions)


def methods_of(*classes: type) -> Callable[[Rule], Rule]:
    """Register a rule for all the methods that these C classes define."""
    return _registrar(C_CLASSES, classes)


def instead_of(module: str, *names: str) -> Callable[[Rule], Rule]:
    """Register a rule that runs in place of these Python functions."""
    return _registrar(PYTHON_FUNCTIONS, [(module, name) for name in names])


def operators_of(*namespaces: str) -> Callable[[Rule], Rule]:
    return _registrar(OPERATOR_NAMESPACES, namespaces)


def tensor_subclasses_of(module: str) -> Callable[[Rule], Rule]:
    """The function is called only once the program has imported the module."""
    return _registrar(TENSOR_SUBCLASSES, [module])
