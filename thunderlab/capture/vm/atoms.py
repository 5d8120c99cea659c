"""The kinds of object that capture tells apart, and how it compares values."""

from __future__ import annotations

import contextvars
import enum
import math
import re
import types
import typing
from typing import Any

import numpy
import torch

from thunderlab import _torch


class _Missing:
    def __repr__(self) -> str:
        return "absent"


MISSING: Any = _Missing()

SINGLETONS = frozenset({
    type(None), bool, type(...), type(NotImplemented), _Missing,
    torch.dtype, torch.layout, torch.memory_format,
})  # fmt: skip
_NUMPY_NUMBERS = {kind for kind in numpy.sctypeDict.values() if issubclass(kind, numpy.number)}
# Immutable, and holding no other object: equal ones are interchangeable.
# DTensor adds its placements.
ATOMS = {
    *SINGLETONS, *_NUMPY_NUMBERS, numpy.bool_, int, float, complex, str, bytes, range,
    torch.device, torch.Size, torch.finfo, torch.iinfo,
}  # fmt: skip
TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})

C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
BOUND_C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)

# Long-lived objects that a guard can simply compare by identity.
_STABLE_IDENTITY = (
    type, types.ModuleType, types.CodeType, enum.Enum, re.Pattern, contextvars.ContextVar,
    *C_METHODS, types.ClassMethodDescriptorType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.GenericAlias, types.UnionType, type(typing.List[int]),  # noqa: UP006
    type(typing.List), type(typing.Optional[int]), numpy.ufunc, type(numpy.prod),  # noqa: UP006, UP045
    _torch.OpOverload, _torch.OpOverloadPacket,
)  # fmt: skip
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or not kind.__flags__ & _HEAP_TYPE


def has_stable_identity(value: object) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return is_free_function(value)
    return issubclass(type(value), _STABLE_IDENTITY) or type(value) is _torch.SDPBackend


def is_free_function(function: Any) -> bool:
    """Whether a C function stands alone, rather than being a method bound to an object."""
    owner = function.__self__
    if owner is None or isinstance(owner, types.ModuleType | type):
        return True
    kind = type(owner)
    return kind.__name__ == "PyCapsule" or kind.__module__ == "pybind11_builtins"


def is_constant(value: object) -> bool:
    """Whether it is an atom, or an immutable container of them."""
    kind = type(value)
    if kind in ATOMS:
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))  # type: ignore[attr-defined]
    return (kind is tuple or kind is frozenset) and all(map(is_constant, value))  # type: ignore[call-overload]


def same(found: Any, expected: Any) -> bool:
    """Whether no program could tell two constants apart. 1, 1.0 and True differ; so do ±0.0."""
    kind = type(expected)
    if type(found) is not kind:
        return False
    if kind is tuple or kind is list:
        return len(found) == len(expected) and all(map(same, found, expected))
    if kind is float:
        if found != expected:
            return found != found and expected != expected  # type: ignore[no-any-return]
        return found != 0 or math.copysign(1, found) == math.copysign(1, expected)
    if kind is int or kind is str:
        return found == expected  # type: ignore[no-any-return]
    return found is expected or repr(found) == repr(expected)


def declared_slots(kind: type) -> list[Any]:
    """The descriptors of all that the class and its bases name in `__slots__`."""
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def c_base(kind: type) -> Any:
    """The nearest class that is written in C, whose memory layout instances of `kind` have."""
    for base in kind.__mro__:
        allocate = vars(base).get("__new__")
        if is_immutable_class(base) or type(allocate) is types.BuiltinFunctionType:
            return base
        if type(base).__name__ == "pybind11_type" and base.__base__.__name__ == "pybind11_object":  # type: ignore[union-attr]
            return base
    return object
