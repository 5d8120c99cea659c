"""Python's attribute protocol, with each step guarded and each Python hook interpreted."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak, is_program_error, native, program_error
from thunderlab.capture.rules import tensor_attributes
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.atoms import ATOMS, C_METHODS, MISSING, has_stable_identity
from thunderlab.capture.vm.rule_tables import C_CLASSES

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_NO_DATA_DESCRIPTORS = frozenset((types.FunctionType, *C_METHODS))
_BIND_LIKE_FUNCTIONS = ("_lru_cache_wrapper", "instancemethod")
_BIND_NATIVELY = ("_tuplegetter", "classmethod_descriptor", "method", "partial")


def get(capture: Capture, owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind in VARYING:
        owner = capture.numbers.specialize(owner)
    if type(owner) in ATOMS:
        return native(getattr, owner, name)
    if kind is _torch.CudaDeviceProperties:  # Its properties are written in C.
        return native(capture.sources.c_attribute, owner, name)
    lookup = capture.sources.lookup
    try:
        hook = lookup(kind, "__getattribute__")
        if type(hook) is types.WrapperDescriptorType:
            return get_in_c(capture, owner, name)
        return capture.call(hook, (owner, name))
    except AttributeError as error:
        fallback = lookup(kind, "__getattr__")
        if fallback is MISSING or not is_program_error(error):
            raise
    if type(fallback) is types.FunctionType:
        return capture.call(fallback, (owner, name))
    return capture.call(bind(capture, fallback, owner, kind), (name,))


def optional(capture: Capture, owner: Any, name: str) -> Any:
    try:
        return get(capture, owner, name)
    except AttributeError as error:
        if not is_program_error(error):
            raise
        return MISSING


def claimed_class(capture: Capture, value: Any) -> Any:
    """Its type, unless it is a proxy with another `__class__`, which `isinstance` believes."""
    if any("__class__" in vars(base) for base in type(value).__mro__[:-1]):
        return get(capture, value, "__class__")
    return type(value)


def special_method(capture: Capture, owner: Any, name: str) -> Any:
    """A method looked up on the type alone, as operators do, and bound; or MISSING."""
    method = capture.sources.lookup(type(owner), name)
    if method is MISSING or owner is None:
        return method if method is MISSING else getattr(owner, name)
    return bind(capture, method, owner, type(owner))


def get_in_c(capture: Capture, owner: Any, name: str) -> Any:
    """What the `__getattribute__` of the object's C base does."""
    kind, sources = type(owner), capture.sources
    if kind is super and name != "__class__":
        return _get_from_super(capture, owner, name)
    if kind in weakref.ProxyTypes:
        raise GraphBreak("the program reads through a weak proxy")
    inherited = sources.lookup(kind, name)
    if type(inherited) in _SLOTS and owner is not MISSING:
        return _get_slot(capture, inherited, owner)
    if inherited is not MISSING and _is_data_descriptor(capture, inherited):
        return bind(capture, inherited, owner, kind)
    if issubclass(kind, type):
        if (own := sources.lookup(owner, name)) is not MISSING:
            return bind(capture, own, MISSING, owner)
    elif _has_namespace(kind):
        own = sources.own_attribute(owner, name)
        if own is not MISSING:
            return own
    if inherited is not MISSING:
        return bind(capture, inherited, owner, kind)
    if kind is types.MethodType:
        return get(capture, sources.c_attribute(owner, "__func__"), name)
    if issubclass(kind, types.ModuleType):
        hook = sources.item(sources.namespace(owner), "__getattr__")
        if hook is not MISSING:
            return capture.call(hook, (name,))
    elif kind in (types.GenericAlias, types.UnionType):
        return native(getattr, owner, name)
    raise _no_attribute(owner, name)


def _has_namespace(kind: type) -> bool:
    return bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def _no_attribute(owner: Any, name: str) -> AttributeError:
    subject = f"'{type(owner).__name__}' object"
    if issubclass(type(owner), type):
        subject = f"type object '{owner.__name__}'"
    elif issubclass(type(owner), types.ModuleType):
        subject = f"module '{owner.__name__}'"
    return program_error(AttributeError(f"{subject} has no attribute '{name}'", name=name))


def _get_from_super(capture: Capture, proxy: Any, name: str) -> Any:
    instance, kind = proxy.__self__, proxy.__self_class__
    found = capture.sources.lookup(kind, name, after=proxy.__thisclass__)
    if found is MISSING:
        raise _no_attribute(proxy, name)
    return bind(capture, found, MISSING if instance is kind else instance, kind)


def _is_data_descriptor(capture: Capture, attribute: Any) -> bool:
    kind, lookup = type(attribute), capture.sources.lookup
    if kind in _NO_DATA_DESCRIPTORS or kind in ATOMS or lookup(kind, "__get__") is MISSING:
        return False
    return lookup(kind, "__set__") is not MISSING or lookup(kind, "__delete__") is not MISSING


def bind(capture: Capture, attribute: Any, instance: Any, owner: type) -> Any:
    """Apply the descriptor protocol. `instance` is MISSING for access through the class."""
    kind, sources = type(attribute), capture.sources
    if instance is not MISSING and (kind is types.FunctionType or kind in C_METHODS):
        return types.MethodType(attribute, instance)
    getter = sources.lookup(kind, "__get__")
    if getter is MISSING:
        return attribute
    if type(getter) is not types.WrapperDescriptorType:
        return capture.call(getter, (attribute, None if instance is MISSING else instance, owner))
    return bind_in_c(capture, getter.__objclass__, attribute, instance, owner)


def bind_in_c(capture: Capture, base: type, attribute: Any, instance: Any, owner: type) -> Any:
    sources = capture.sources
    if base is staticmethod:
        return sources.c_attribute(attribute, "__func__")
    if base is classmethod:
        return types.MethodType(sources.c_attribute(attribute, "__func__"), owner)
    if base.__name__ in _BIND_NATIVELY:
        return native(attribute.__get__, None if instance is MISSING else instance, owner)
    if base in C_CLASSES and base.__module__ not in sys.stdlib_module_names:
        getter = vars(base)["__get__"]
        return capture.call(getter, (attribute, None if instance is MISSING else instance, owner))
    if instance is MISSING:
        return attribute
    if base is types.FunctionType or base in C_METHODS or base.__name__ in _BIND_LIKE_FUNCTIONS:
        return types.MethodType(attribute, instance)
    if base is property:
        return _call_accessor(capture, attribute, "fget", instance)
    if base in _SLOTS:
        return _get_slot(capture, attribute, instance)
    raise GraphBreak(f"the program uses a descriptor written in C, a {base.__name__}")


def _call_accessor(capture: Capture, descriptor: property, which: str, *args: Any) -> Any:
    accessor = capture.sources.c_attribute(descriptor, which)
    if accessor is None:  # CPython words the error.
        action = {"fget": "__get__", "fset": "__set__", "fdel": "__delete__"}[which]
        return native(getattr(property, action), descriptor, *args)
    return capture.call(accessor, args)


def _get_slot(capture: Capture, descriptor: Any, instance: Any) -> Any:
    name = descriptor.__name__
    if name == "__class__":
        return type(instance)
    if name == "__dict__":
        names = capture.sources.namespace(instance)
        return types.MappingProxyType(names) if issubclass(type(instance), type) else names
    if descriptor.__objclass__ is _torch.TensorBase:
        return tensor_attributes.get(capture, instance, name)
    value = capture.sources.slot(instance, descriptor)
    if value is MISSING:
        raise _no_attribute(instance, name)
    return value


def assign(capture: Capture, owner: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is MISSING."""
    hook, arguments = ("__delattr__", ()) if value is MISSING else ("__setattr__", (value,))
    capture.call(special_method(capture, owner, hook), (name, *arguments))


def assign_in_c(capture: Capture, owner: Any, name: str, value: Any) -> None:
    kind, sources, side_effects = type(owner), capture.sources, capture.side_effects
    inherited, deleting = sources.lookup(kind, name), value is MISSING
    if inherited is not MISSING and (
        sources.lookup(type(inherited), "__set__") is not MISSING
        or sources.lookup(type(inherited), "__delete__") is not MISSING
    ):
        method = special_method(capture, inherited, "__delete__" if deleting else "__set__")
        if method is MISSING:
            raise _no_attribute(owner, name)
        capture.call(method, (owner,) if deleting else (owner, value))
    elif kind in weakref.ProxyTypes:
        raise GraphBreak("the program writes through a weak proxy")
    elif not _has_namespace(kind) or (
        deleting and not sources.contains(sources.namespace(owner), name)
    ):
        raise _no_attribute(owner, name)
    elif issubclass(kind, type):
        side_effects.set_class_attribute(owner, name, value)
    else:
        side_effects.set_item(sources.namespace(owner), name, value)


def set_through_c_descriptor(capture: Capture, descriptor: Any, owner: Any, value: Any) -> None:
    if isinstance(descriptor, property):
        arguments = ("fdel", owner) if value is MISSING else ("fset", owner, value)
        _call_accessor(capture, descriptor, *arguments)
        return
    name, sources = descriptor.__name__, capture.sources
    existed = sources.knows(owner) or (
        has_stable_identity(owner) and not sources.is_local_class(owner)
    )
    if descriptor.__objclass__ is _torch.TensorBase:
        tensor_attributes.assign(capture, owner, descriptor, value)
    elif existed and (name in ("__class__", "__dict__") or has_stable_identity(owner)):
        raise GraphBreak(f"the program replaces `{name}` of an object that it did not create")
    else:
        if value is MISSING:
            _get_slot(capture, descriptor, owner)
        capture.side_effects.set_slot(owner, descriptor, value)
