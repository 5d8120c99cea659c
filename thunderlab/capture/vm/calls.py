"""Calls: Python functions get a frame, and C code runs only where a rule says what it does."""

from __future__ import annotations

import copy
import itertools
import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import FunctionMeta

from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.fallback import GraphBreak, native, program_error
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import specialized
from thunderlab.capture.rules import torch_calls
from thunderlab.capture.rules.autograd_rules import apply_function
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.ranges import VaryingRange
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm import attributes, protocols
from thunderlab.capture.vm.atoms import ATOMS, BOUND_C_METHODS, C_METHODS, MISSING, is_free_function
from thunderlab.capture.vm.execution import run
from thunderlab.capture.vm.frames import Frame, enter
from thunderlab.capture.vm.rule_tables import (
    C_CLASSES,
    C_FUNCTIONS,
    PYTHON_FUNCTIONS,
    calls_of,
    methods_of,
)

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

# Their `__new__` makes an empty object, and the epilogue knows how to fill one.
FILLED_LATER = (object, dict, OrderedDict, defaultdict, list, set, deque, types.SimpleNamespace)
_DESCRIPTOR_CLASSES = (
    property, staticmethod, classmethod, types.FunctionType, *C_METHODS,
    types.GetSetDescriptorType, types.MemberDescriptorType,
)  # fmt: skip
_PREDICTABLE_ITERATORS: tuple[type, ...] = (
    type(iter([])), type(iter(())), type(iter(range(0))), itertools.count,
)  # fmt: skip


def begin(capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call's result, or the frame that will give it."""
    if capture.is_live:
        progress = capture.stack.progress
        try:
            return _begin(capture, function, args, kwargs)
        except GraphBreak as graph_break:
            if not capture.breaks.takes_over(graph_break, progress):
                raise
    return capture.call_natively(function, args, kwargs)


def _begin(capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind, sources = type(function), capture.sources
    if kind is types.FunctionType:
        module = function.__globals__.get("__name__")
        rule = PYTHON_FUNCTIONS.get((module, function.__code__.co_qualname))
        rule = rule or PYTHON_FUNCTIONS.get((module, "*"))
        if rule is not None:
            return rule(capture, function, *args, **kwargs)
        return enter(capture, function, args, kwargs)
    if kind is types.MethodType and not sources.knows(function):
        return begin(capture, function.__func__, (function.__self__, *args), kwargs)
    if kind is types.MethodType:
        owner = sources.c_attribute(function, "__self__")
        return begin(capture, sources.c_attribute(function, "__func__"), (owner, *args), kwargs)
    if kind in C_METHODS:
        return _call_c_method(capture, function, args, kwargs)
    if kind is types.BuiltinFunctionType and is_free_function(function):
        return _call_c_function(capture, function, args, kwargs)
    if kind in BOUND_C_METHODS:
        owner = sources.c_attribute(function, "__self__")
        return _call_c_method(capture, _unbound(capture, function, owner), (owner, *args), kwargs)
    method = attributes.special_method(capture, function, "__call__")
    if method is MISSING:
        raise program_error(TypeError(f"'{kind.__name__}' object is not callable"))
    return begin(capture, method, args, kwargs)


def _unbound(capture: Capture, method: Any, owner: Any) -> Any:
    name = capture.sources.c_attribute(method, "__name__")
    for base in type(owner).__mro__:
        descriptor: Any = vars(base).get(name)
        if type(descriptor) in C_METHODS and (owner is None or descriptor.__get__(owner) == method):
            return descriptor
    raise unknown_c_code(method)


def unknown_c_code(function: Any) -> GraphBreak:
    name = getattr(function, "__qualname__", None) or type(function).__name__
    module = getattr(function, "__module__", None)
    name = f"{module}.{name}" if module and module != "builtins" else name
    graph_break = GraphBreak(f"the program calls `{name}`, C code whose effects are not known")
    graph_break.names_internals = True
    return graph_break


def _call_c_function(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if rule := C_FUNCTIONS.get(function):
        return rule(capture, function, *args, **kwargs)
    if function.__name__ == "__new__" and isinstance(function.__self__, type):
        return _allocate(capture, function.__self__, *args, **kwargs)
    if function.__name__ == "apply" and isinstance(function.__self__, FunctionMeta):
        return apply_function(capture, function, function.__self__, *args, **kwargs)
    if function.__name__ in ("__init_subclass__", "__subclasshook__"):
        return native(function, *args, **kwargs)
    if function.__name__ == "fromkeys" and function.__self__ in (dict, OrderedDict):
        keys = protocols.collect(capture, args[0])
        guard_deeply(capture, keys, "compared")
        return native(function, [specialized(capture, each) for each in keys], *args[1:])
    if torch_calls.is_torch_function(function):
        return torch_calls.call_function(capture, function, args, kwargs)
    raise unknown_c_code(function)


def _call_c_method(
    capture: Capture, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name, owner = method.__name__, method.__objclass__
    if not args or not issubclass(type(args[0]), owner):
        return native(method, *args, **kwargs)  # It raises.
    match name:
        case "__getattribute__":
            return attributes.get_in_c(capture, *args)
        case "__setattr__" | "__delattr__":
            return attributes.assign_in_c(capture, *(*args, MISSING)[:3])
        case "__set__" | "__delete__" if owner in _DESCRIPTOR_CLASSES:
            return attributes.set_through_c_descriptor(capture, *(*args, MISSING)[:3])
        case "__get__" if owner in _DESCRIPTOR_CLASSES:
            descriptor, instance, kind = (*args, type(args[1]))[:3]
            instance = MISSING if instance is None else instance
            return attributes.bind_in_c(capture, owner, descriptor, instance, kind)
        case "__call__" if issubclass(owner, type):
            return type_method(capture, method, *args, **kwargs)
        case "__call__" if owner in (types.FunctionType, types.MethodType, *BOUND_C_METHODS):
            return begin(capture, args[0], args[1:], kwargs)
    rule = C_CLASSES.get(BaseException if issubclass(owner, BaseException) else owner)
    if rule is not None:
        return rule(capture, method, *args, **kwargs)
    if name in ("__iter__", "__next__") and owner.__module__ in ("builtins", "itertools"):
        return iterator_method(capture, method, *args)
    raise unknown_c_code(method)


@methods_of(types.GeneratorType, type(iter(deque())), type(reversed(deque())))
def iterator_method(capture: Capture, method: Any, source: Any, *args: Any) -> Any:
    if capture.sources.knows(source):
        if type(source) in _PREDICTABLE_ITERATORS and method.__name__ in ("__iter__", "__next__"):
            return source if method.__name__ == "__iter__" else _take_ahead(capture, source)
        raise GraphBreak(
            "the program advances an iterator that it did not create",
            "Take the item outside the compiled function, and pass it in.",
            # After a break, the iterators of the call's own loops are from outside too.
            kind="exit" if type(capture.function) is ResumePoint else "fallback",
        )
    capture.stack.progress += method.__name__ != "__iter__"
    return native(method, source, *args)


def item_ahead(iterator: Any, steps: int) -> Any:
    """What the iterator will give after so many steps, or MISSING. It is not advanced."""
    if type(iterator) is not itertools.count:
        return next(itertools.islice(copy.copy(iterator), steps, None), MISSING)
    # It cannot be copied in every Python, but it prints as `count(start, step)`.
    try:
        start, step, *_ = *map(int, repr(iterator)[len("count(") : -1].split(",")), 1
    except ValueError:
        return NotImplemented
    return start + steps * step


def _take_ahead(capture: Capture, iterator: Any) -> Any:
    """The prologue only looks ahead, and the epilogue does the advancing."""
    source = capture.sources.by_id[id(iterator)]
    steps = len(source.written)
    expression = f"{capture.sources.constant(item_ahead)}({source.name}, {steps})"
    item = item_ahead(iterator, 0)
    if item is NotImplemented:
        raise GraphBreak("the program advances a counter whose numbers are not ints")
    item = capture.sources.read(item, expression, f"next({source.label})", may_vary=True)
    source.written.add(steps)
    capture.side_effects.perform(next, iterator, None)
    if item is MISSING:
        raise program_error(StopIteration())
    return item


@methods_of(type)
def type_method(capture: Capture, method: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        if method.__name__ == "__subclasses__":
            raise unknown_c_code(method)
        return native(method, kind, *args, **kwargs)
    if rule := C_FUNCTIONS.get(kind):
        return rule(capture, kind, *args, **kwargs)
    if issubclass(kind, torch.Tensor) and kind is not torch.nn.Parameter:
        raise GraphBreak(f"the program makes a `{kind.__name__}`, a tensor subclass")
    allocate = attributes.get(capture, kind, "__new__")
    instance = capture.call(allocate, (kind, *args), kwargs)
    if issubclass(type(instance), kind):
        initialise = attributes.special_method(capture, instance, "__init__")
        if capture.call(initialise, args, kwargs) is not None:
            raise program_error(TypeError("__init__() should return None"))
    return instance


def _allocate(capture: Capture, base: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if base is type:
        return _make_class(capture, kind, *args, **kwargs)
    if type(capture.sources.lookup(kind, "__del__")) is types.FunctionType:
        raise GraphBreak(f"the program makes a `{kind.__name__}`, which has a `__del__` method")
    if base in (tuple, frozenset):
        args = tuple(protocols.collect(capture, each) for each in args)
        if base is frozenset:
            guard_deeply(capture, args, "compared")
    elif base in ATOMS:
        args, kwargs = (capture.numbers.specialize(capture.call(base, args, kwargs)),), {}
    elif base not in FILLED_LATER and not issubclass(base, (BaseException, *_DESCRIPTOR_CLASSES)):
        raise unknown_c_code(kind)
    return native(base.__new__, kind, *args, **kwargs)


@calls_of(type)
def type_of(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return _make_class(capture, type, *args, **kwargs)
    kind = type(args[0])
    if kind is VaryingShape or kind is VaryingRange:
        return args[0].__class__
    return (int if issubclass(kind, int) else float) if kind in VARYING else kind


def _make_class(
    capture: Capture, metaclass: Any, name: str, bases: Any, namespace: Any, /, **kwargs: Any
) -> type:
    lookup = capture.sources.lookup
    hooks = [lookup(base, "__init_subclass__") for base in bases]
    hooks += [lookup(type(value), "__set_name__") for value in namespace.values()]
    if any(isinstance(hook, classmethod | types.FunctionType) for hook in hooks):
        capture.breaks.stop(GraphBreak(f"defining the class `{name}` runs hooks of other classes"))
    capture.sources.touch(namespace)
    kind: type = native(type.__new__, metaclass, name, bases, namespace, **kwargs)
    capture.sources.local_classes.add(kind)
    return kind


@calls_of(__build_class__)  # type: ignore[name-defined]
def define_class(
    capture: Capture, _: Any, body: Any, name: str, /, *bases: Any, **kwargs: Any
) -> Any:
    bases = native(types.resolve_bases, bases)
    metaclass, namespace, kwargs = native(types.prepare_class, name, bases, kwargs)
    if type(namespace) is not dict:
        raise GraphBreak(f"the class `{name}` has a metaclass with a namespace of its own")
    frame = Frame.of(capture, body)
    frame.namespace = namespace
    run(frame)
    return capture.call(metaclass, (name, bases, namespace), kwargs)


@calls_of(super)
def make_super(capture: Capture, function: Any, *args: Any) -> Any:
    if not args:
        frame: Any = capture.stack.frames[-1]
        if "__class__" not in frame.code.co_freevars or not frame.code.co_argcount:
            raise program_error(RuntimeError("super(): __class__ cell not found"))
        cell, instance = frame.local(frame.slot_names.index("__class__")), frame.local(0)
        if frame.slot_names[0] in frame.code.co_cellvars:
            instance = capture.sources.cell_contents(instance)
        args = capture.sources.cell_contents(cell), instance
    return native(super, *args)
