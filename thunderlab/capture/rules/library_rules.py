"""The standard library's stateful corners: paths, versions, signatures and the like."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import bisect
import collections
import functools
import heapq
import inspect
import os
import sys
import threading
import types
import typing
import weakref
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native, program_error
from thunderlab.capture.guards.deep_guards import guard_deeply, referent
from thunderlab.capture.guards.native_arguments import guard_annotations, guard_by_value
from thunderlab.capture.guards.native_calls import (
    call_as_constant,
    call_guarded,
    call_untraced,
    try_call_guarded,
)
from thunderlab.capture.rules.builtin_rules import interpreted
from thunderlab.capture.rules.containers import ordering_options
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.atoms import BOUND_C_METHODS, C_METHODS, MISSING
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import calls_of, instead_of, methods_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@instead_of("json", "dumps", "loads")
def json_text(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    guard_deeply(capture, (args, kwargs), "data")
    if any(map(callable, kwargs.values())):
        raise calls.unknown_c_code(function)
    return native(function, *args, **kwargs)


@calls_of(heapq.heapify, heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop)
def change_heap(capture: Capture, function: Any, heap: Any, *args: Any) -> Any:
    guard_deeply(capture, (heap, args), "compared")
    return capture.side_effects.mutate(function, heap, *args)


@calls_of(bisect.bisect_left, bisect.bisect_right)
def search(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_short_form = len(args) == 2 and not kwargs
    if is_short_form and type(args[0]) in (list, tuple) and type(args[1]) in VARYING:
        capture.sources.touch(args[0])
        ordered = ordering_options(capture, {})["key"]  # It guards outcomes, and not the number.
        return native(function, args[0], ordered(args[1]), key=ordered)
    guard_deeply(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


@calls_of(os.getpid, threading.get_ident, sys.getrecursionlimit)
@instead_of("logging", "getLogger", "Logger.isEnabledFor")
def query(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    return call_guarded(capture, function, args, kwargs)


def _count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


@calls_of(collections._count_elements)  # type: ignore[attr-defined]
def count_elements(capture: Capture, _: Any, counts: Any, items: Any) -> None:
    capture.call(_count_elements, (counts, items))


# In C from some version of Python on, where they accept a path object too.
_PATH_PARSERS = (os.path.normpath, getattr(os.path, "splitroot", None))


@calls_of(*filter(inspect.isbuiltin, _PATH_PARSERS))
def parse_path(capture: Capture, function: Any, path: Any) -> Any:
    return native(function, path_text(capture, os.fspath, path))


@calls_of(os.fspath)
def path_text(capture: Capture, function: Any, path: Any) -> Any:
    if not isinstance(path, str | bytes):
        method = attributes.special_method(capture, path, "__fspath__")
        if method is MISSING or method is None:
            return native(function, path)  # It raises.
        path = capture.call(method, ())
        if not isinstance(path, str | bytes):
            raise program_error(TypeError("expected __fspath__() to return str or bytes"))
    return path


@calls_of(_abc._abc_init)
def define_abstract_class(capture: Capture, function: Any, kind: type) -> Any:
    return call_as_constant(capture, function, kind)


@instead_of("packaging.version", "*")
@instead_of("torch.torch_version", "*")
def on_values(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Natively, with its caches kept, if all arguments are values. Otherwise it is interpreted."""
    if guard_by_value(capture, (args, kwargs)):
        return call_untraced(capture, function, *args, **kwargs)
    return enter(capture, function, args, kwargs)


@instead_of("abc", "ABCMeta.__instancecheck__", "ABCMeta.__subclasscheck__")
def is_registered(capture: Capture, function: Any, abstract: type, subject: Any) -> Any:
    """A class may be registered later, so the prologue asks again where the answer is no."""
    is_instance = function.__name__ == "__instancecheck__"
    claimed = attributes.claimed_class(capture, subject) if is_instance else subject
    for kind in dict.fromkeys((claimed, type(subject) if is_instance else subject)):
        if call_as_constant(capture, _abc._abc_subclasscheck, abstract, kind):
            return True
        try_call_guarded(capture, _abc._abc_subclasscheck, (abstract, kind), {})
    return False


@instead_of("functools", "singledispatch.<locals>.dispatch")
def dispatch(capture: Capture, function: Any, kind: Any) -> Any:
    """The prologue asks again, and so notices what has been registered since."""
    if capture.sources.knows(function):
        return call_guarded(capture, function, (kind,), {})
    return enter(capture, function, (kind,), {})


@instead_of("functools", "singledispatch.<locals>.register")
def register(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if capture.sources.knows(function):
        raise GraphBreak("the program registers with a `singledispatch` function from outside")
    return enter(capture, function, args, kwargs)


def _guard_signature(capture: Capture, target: Any) -> None:
    """Guard all that `inspect` would read. Decorated functions share their code."""
    sources, kind = capture.sources, type(target)
    if target is MISSING or kind in (*C_METHODS, *BOUND_C_METHODS):
        return
    if kind in (types.MethodType, staticmethod, classmethod):
        _guard_signature(capture, sources.c_attribute(target, "__func__"))
        return
    stated = attributes.optional(capture, target, "__signature__")
    if source := sources.source(stated):
        capture.guards.is_object(source.name, sources.constant(stated), source.label, stated)
    inner = [attributes.optional(capture, target, "__wrapped__")]
    if kind is types.FunctionType:
        sources.c_attribute(target, "__defaults__")
        sources.touch(sources.c_attribute(target, "__kwdefaults__"))
        guard_annotations(capture, target)
    elif issubclass(kind, functools.partial):
        sources.c_attribute(target, "args")
        sources.touch(sources.c_attribute(target, "keywords"))
        inner.append(sources.c_attribute(target, "func"))
    else:
        inner.append(sources.lookup(kind, "__call__"))
        if issubclass(kind, type):
            inner += [sources.lookup(target, name) for name in ("__new__", "__init__")]
    for each in inner:
        _guard_signature(capture, each)


@instead_of("inspect", "signature", "getfullargspec")
def signature(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not guard_by_value(capture, kwargs):
        return enter(capture, function, args, kwargs)
    _guard_signature(capture, args[0])
    return call_untraced(capture, function, *args, **kwargs)


@instead_of("typing", "*")
def annotation(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if name in ("__call__", "_no_init_or_replace_init", "cast"):  # These take the user's objects.
        return enter(capture, function, args, kwargs)
    if name == "__instancecheck__":
        return _follows_protocol(capture, *args)
    if name == "get_type_hints" and len(args) == 1 and guard_by_value(capture, kwargs):
        target = args[0]
        if type(target) is types.MethodType:
            target = capture.sources.c_attribute(target, "__func__")
        if type(target) is types.FunctionType or isinstance(target, type):
            guard_annotations(capture, target)
            return call_untraced(capture, function, target, **kwargs)
    return on_values(capture, function, *args, **kwargs)


def _follows_protocol(capture: Capture, protocol: Any, subject: Any) -> Any:
    """A protocol looks at the object's attributes."""
    answer = try_call_guarded(capture, isinstance, (subject, protocol), {})
    if answer is not MISSING:
        return answer
    if isinstance(protocol, type):
        for name in typing._get_protocol_attrs(protocol):  # type: ignore[attr-defined]
            capture.sources.lookup(type(subject), name)
            if type(subject).__dictoffset__:
                capture.sources.item(capture.sources.namespace(subject), name)
    return call_untraced(capture, isinstance, subject, protocol)


@instead_of("re", "*")
def regular_expression(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ in ("sub", "subn") and len(args) > 1 and callable(args[1]):
        guard_deeply(capture, (args[0], args[2:], kwargs), "data")
        return native(function, args[0], interpreted(capture, args[1]), *args[2:], **kwargs)
    guard_deeply(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


@calls_of(weakref.ref)
def make_reference(capture: Capture, function: Any, target: Any, callback: Any = None) -> Any:
    if callback is not None:
        raise GraphBreak("the program makes a weak reference with a callback")
    return native(weakref.ref, target)


@methods_of(weakref.ref)
def reference_method(capture: Capture, method: Any, reference: Any, *args: Any) -> Any:
    if method.__name__ == "__call__":
        return referent(capture, reference)
    guard_deeply(capture, (reference, args), "compared")
    return native(method, reference, *args)


@calls_of(functools.cmp_to_key)
def comparison_as_key(capture: Capture, _: Any, mycmp: Any) -> Any:
    return types.MethodType(_Compared, mycmp)


class _Compared:
    """Stands for the C class behind `cmp_to_key`, and is interpreted like the user's own."""

    def __init__(self, compare: Any, value: Any) -> None:
        self.compare, self.value = compare, value

    def __lt__(self, other: _Compared) -> Any:
        return self.compare(self.value, other.value) < 0

    def __gt__(self, other: _Compared) -> Any:
        return self.compare(self.value, other.value) > 0


@calls_of(dir)
def list_attributes(capture: Capture, _: Any, owner: Any) -> Any:
    return capture.call(
        sorted, (capture.call(attributes.special_method(capture, owner, "__dir__"), ()),)
    )
