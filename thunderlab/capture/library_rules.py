"""The standard library's stateful corners: output, caches, imports, locks and context variables."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _warnings
import bisect
import builtins
import collections
import contextvars
import functools
import heapq
import io
import os
import sys
import threading
import types
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture import attributes, calls
from thunderlab.capture.atoms import MISSING
from thunderlab.capture.builtin_rules import interpreted, structural
from thunderlab.capture.ending import CaptureEnded, native
from thunderlab.capture.frames import enter
from thunderlab.capture.numbers import VARYING
from thunderlab.capture.settling import referent, settle
from thunderlab.capture.tables import calls_of, instead_of, methods_of

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture

_LOCKS = type(threading.Lock()), type(threading.RLock())


def _printable(capture: Capture, value: Any) -> Any:
    """Text as of now, since the object may change before the epilogue prints it."""
    if type(value) is torch.Tensor and not value.requires_grad:  # Else it shows its `grad_fn`.
        return value.clone()
    return value if type(value) in VARYING else capture.call(str, (value,))


@calls_of(print)
def print_later(capture: Capture, function: Any, /, *values: Any, **options: Any) -> None:
    file = options.get("file")
    if not (isinstance(file, io.IOBase) or any(file is s for s in (None, sys.stdout, sys.stderr))):
        raise CaptureEnded(f"the program prints to a `{type(file).__name__}`, which it may read")
    capture.journal.defer(print, *(_printable(capture, value) for value in values), **options)


@instead_of("logging", "Logger._log")
def log_later(
    capture: Capture,
    function: Any,
    logger: Any,
    level: int,
    message: Any,
    args: Any,
    **options: Any,
) -> None:
    settle(capture, [each for each in (message, *args) if type(each) not in VARYING], "text")
    if options.get("exc_info"):
        raise CaptureEnded("the program logs an exception")
    capture.journal.defer(function, logger, level, message, args, **options)


def warn_from(
    namespace: dict[str, Any], filename: str, line: int, message: Any, category: Any
) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, namespace.get("__name__"), registry)


def _watches_warnings(capture: Capture) -> bool:
    """Whether the call has arranged to see a warning at once, so that it cannot wait."""
    names = vars(warnings)
    source = capture.outside.source(names)
    if source is None or source.original is None:
        return False
    before = dict(source.original)
    return names["_showwarnmsg_impl"] is not before["_showwarnmsg_impl"] or any(
        each[0] == "error" and each not in before["filters"] for each in names["filters"]
    )


@calls_of(warnings.warn)
def warn_later(
    capture: Capture,
    _: Any,
    message: Any,
    category: Any = None,
    stacklevel: int = 1,
    **ignored: Any,
) -> None:
    if _watches_warnings(capture):
        raise CaptureEnded("the program records its own warnings, or turns them into errors")
    frame = capture.frames[max(len(capture.frames) - max(stacklevel, 1), 0)]
    where = frame.globals, frame.code.co_filename, frame.instruction.line
    capture.journal.defer(warn_from, *where, message, category or UserWarning)


@calls_of(*(getattr(_warnings, name) for name in dir(_warnings) if "filters_mutated" in name))
def filters_changed(capture: Capture, function: Any) -> None:
    capture.journal.defer(warnings._filters_mutated)  # type: ignore[attr-defined]


@calls_of(*(getattr(_warnings, name) for name in dir(_warnings) if name.endswith("e_lock")))
def lock_filters(capture: Capture, function: Any) -> None:
    """Python 3.14 takes and releases this lock around writes that the epilogue replays."""


@instead_of("json", "dumps", "loads")
def json_text(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    settle(capture, (args, kwargs), "data")
    if any(map(callable, kwargs.values())):
        raise calls.unknown_c_code(function)
    return native(function, *args, **kwargs)


@calls_of(heapq.heapify, heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop)
def change_heap(capture: Capture, function: Any, heap: Any, *args: Any) -> Any:
    settle(capture, (heap, args), "compared")
    return capture.journal.mutate(function, heap, *args)


@calls_of(bisect.bisect_left, bisect.bisect_right)
def search(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    settle(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


@methods_of(type(functools.cache(print)))
def call_cached(capture: Capture, method: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        raise calls.unknown_c_code(method)
    result = capture.ask_again(cached, args, kwargs) if capture.outside.knows(cached) else MISSING
    if result is MISSING:
        raise CaptureEnded(f"the cached function `{cached.__name__}` is given a new object")
    return result


@calls_of(os.getpid, threading.get_ident)
@instead_of("logging", "getLogger", "Logger.isEnabledFor")
def query(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    result = capture.ask_again(function, args, kwargs)
    if result is MISSING:
        raise calls.unknown_c_code(function)
    return result


def _count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


@calls_of(collections._count_elements)  # type: ignore[attr-defined]
def count_elements(capture: Capture, _: Any, counts: Any, items: Any) -> None:
    capture.call(_count_elements, (counts, items))


@calls_of(builtins.__import__, _abc._abc_init, os.fspath)
@instead_of("importlib", "import_module")
@instead_of("importlib.util", "find_spec")
@instead_of("importlib.metadata", "version")
@instead_of("packaging.version", "*")
@instead_of("torch.torch_version", "*")
def run_for_good(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its answer does not change while the process lives, and its caches must not be undone."""
    for argument in args:
        if type(argument) in (list, dict):
            capture.outside.touch(argument)
    return capture.run_for_good(function, *args, **kwargs)


@instead_of("abc", "ABCMeta.__instancecheck__", "ABCMeta.__subclasscheck__")
def is_registered(capture: Capture, function: Any, abstract: type, subject: Any) -> Any:
    """A class may be registered later, so the prologue asks again where the answer is no."""
    answer = capture.run_for_good(function, abstract, subject)
    if not answer:
        kind = type(subject) if function.__name__ == "__instancecheck__" else subject
        capture.ask_again(_abc._abc_subclasscheck, (abstract, kind), {})
    return answer


@instead_of("inspect", "signature", "getfullargspec")
def signature(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Decorated functions share their code, so what they wrap is guarded too."""
    target = args[0] if args else MISSING
    if type(target) is types.MethodType:
        target = capture.outside.c_attribute(target, "__func__")
    while type(target) is types.FunctionType:
        capture.outside.c_attribute(target, "__defaults__")
        capture.outside.touch(capture.outside.c_attribute(target, "__kwdefaults__"))
        target = attributes.optional(capture, target, "__wrapped__")
    return capture.run_for_good(function, *args, **kwargs)


@instead_of("typing", "*")
def annotation(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ in ("__call__", "_no_init_or_replace_init"):  # These run the user's code.
        return enter(capture, function, args, kwargs)
    if function.__name__ == "__instancecheck__":  # A protocol looks at the object's attributes.
        answer = capture.ask_again(isinstance, args[::-1], {})
        if answer is not MISSING:
            return answer
    return run_for_good(capture, function, *args, **kwargs)


@instead_of("re", "*")
def regular_expression(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ in ("sub", "subn") and len(args) > 1 and callable(args[1]):
        settle(capture, (args[0], args[2:], kwargs), "data")
        return native(function, args[0], interpreted(capture, args[1]), *args[2:], **kwargs)
    settle(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


calls_of(threading.Lock, _LOCKS[1], contextvars.ContextVar)(structural)


@methods_of(*_LOCKS)
def lock_method(capture: Capture, method: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    held = capture.held_locks
    if method.__name__ in ("acquire", "__enter__"):
        # Waiting could deadlock: its holder may be waiting to capture.
        if not lock.acquire(False):
            raise CaptureEnded("the program waits for a lock")
        held.append(lock)
        capture.took_a_lock = True
        return True
    if method.__name__ not in ("release", "__exit__") or lock not in held:
        raise calls.unknown_c_code(method)
    held.remove(lock)
    return native(method, lock, *args)


def context_value(variable: contextvars.ContextVar[Any], with_default: bool) -> Any:
    try:
        return variable.get() if with_default else variable.get(MISSING)
    except LookupError:
        return MISSING


@methods_of(contextvars.ContextVar)
def context_variable(capture: Capture, method: Any, variable: Any, *args: Any) -> Any:
    """Capture runs in a copy of the context, so its writes need no undoing."""
    if method.__name__ == "get" and not capture.context_depth.get(variable):
        outside, with_default = capture.outside, not args
        arguments = f"{outside.constant(variable)}, {with_default}"
        expression = f"{outside.constant(context_value)}({arguments})"
        outside.read(context_value(variable, with_default), expression, variable.name)
    result = native(method, variable, *args)
    step = {"set": 1, "reset": -1}.get(method.__name__, 0)
    capture.context_depth[variable] = capture.context_depth.get(variable, 0) + step
    return result


@calls_of(weakref.ref)
def make_reference(capture: Capture, function: Any, target: Any, callback: Any = None) -> Any:
    if callback is not None:
        raise CaptureEnded("the program makes a weak reference with a callback")
    return native(weakref.ref, target)


@methods_of(weakref.ref)
def reference_method(capture: Capture, method: Any, reference: Any, *args: Any) -> Any:
    if method.__name__ == "__call__":
        return referent(capture, reference)
    settle(capture, (reference, args), "compared")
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
