"""Before C code may look inside an object, everything that it could find there is guarded."""

from __future__ import annotations

import enum
import re
import types
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, Literal

import torch

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.atoms import ATOMS, MISSING, c_base, declared_slots, has_stable_identity
from thunderlab.ir import SymExpr

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

# "data": only numbers, text, tensors and containers of them are allowed.
# "compared": it may be hashed or compared. "text": it may be printed.
Use = Literal["data", "compared", "text"]

TENSOR_AS_TEXT = "the program turns a tensor into text"

_HOOKS = {
    "data": ("__index__", "__float__", "__int__", "__iter__", "__getitem__", "__torch_function__"),
    "compared": ("__eq__", "__hash__", "__lt__", "__gt__", "__le__", "__ge__"),
    "text": ("__repr__", "__str__", "__format__"),
}
_CONTAINERS = (tuple, list, dict, set, frozenset, deque)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def formats_only_numbers(template: str) -> bool:
    """Whether `template % values` turns each value into a number, which a trace can check."""
    return not re.search(r"%(\(|[^a-zA-Z]*[hlL]?[sra])", template)


def guard_deeply(capture: Capture, value: Any, use: Use, *, asked_again: bool = False) -> None:
    """With `asked_again`, the prologue repeats the native call, special methods and all."""
    if type(value) in ATOMS or not capture.is_live:
        return
    try:
        _guard(capture, value, use, asked_again)
    except GraphBreak as graph_break:  # The caller goes on to run C code, as eager does.
        capture.breaks.stop(graph_break)


def _guard(capture: Capture, value: Any, use: Use, asked_again: bool) -> None:
    seen: dict[int, Any] = {}
    _visit(capture, value, use, seen)
    # Their state comes last: interpreting a special method may fill a cache in it.
    done: set[int] = set()
    while capture.is_live and (
        objects := [
            each
            for key, each in list(seen.items())
            if key not in done and _has_special_methods(capture, each, use)
        ]
    ):
        others = [each for each in seen.values() if type(each) in ATOMS]
        done.update(seen)
        if use == "text":
            for each in objects:
                capture.special_methods.guard_text(each)
        elif use == "compared" and not asked_again:
            capture.special_methods.guard_comparisons(objects, others)
        _visit(capture, [_own_state(capture, each) for each in objects], use, seen)


def _visit(capture: Capture, value: Any, use: Use, seen: dict[int, Any]) -> None:
    kind, sources = type(value), capture.sources
    if kind is SymExpr or id(value) in seen:
        return
    if kind in VARYING:
        capture.numbers.specialize(value)
    elif issubclass(kind, torch.Tensor):
        if use == "text":
            capture.breaks.at_return(TENSOR_AS_TEXT)
        if use == "compared":
            sources.identity.note_identity_matters(value)
    elif not has_stable_identity(value) or issubclass(kind, enum.Enum):
        seen[id(value)] = value
        for part in () if kind in ATOMS else _parts(capture, value, use):
            _visit(capture, part, use, seen)


def _has_special_methods(capture: Capture, value: Any, use: Use) -> bool:
    kind, lookup = type(value), capture.sources.lookup
    if kind in ATOMS or kind in _CONTAINERS:
        return False
    return any(type(lookup(kind, hook)) is types.FunctionType for hook in _HOOKS[use])


def _parts(capture: Capture, value: Any, use: Use) -> list[Any]:
    kind, sources = type(value), capture.sources
    parts = []
    if issubclass(kind, _CONTAINERS):
        sources.touch(value)
        if use == "text" and id(value) in capture.sets.tables_before:
            raise GraphBreak("C code would print a set that the call has changed")
        parts = contents(value)
        if issubclass(kind, dict):
            parts = [part for pair in parts for part in pair]
    elif kind is slice:
        return [value.start, value.stop, value.step]
    elif issubclass(kind, _VIEWS) and not sources.knows(value):
        return list(value)
    elif kind is types.MethodType:
        parts = [sources.c_attribute(value, "__func__"), sources.c_attribute(value, "__self__")]
    elif issubclass(kind, weakref.ref):
        parts = [referent(capture, value)]
    elif issubclass(kind, BaseException):
        parts = [sources.c_attribute(value, "args")]
    elif kind is types.SimpleNamespace:
        parts = [sources.namespace(value)]
    elif c_base(kind) not in (int, float, str, bytes):
        if use == "data" and kind is not torch.Generator and not has_stable_identity(value):
            raise GraphBreak(f"the program passes a `{kind.__name__}` object to C code")
        if c_base(kind).__eq__ is not object.__eq__ or (use == "text" and sources.knows(value)):
            _require_python_class(kind)
        sources.identity.note_identity_matters(value)
    return parts


def _require_python_class(kind: type) -> None:
    if c_base(kind) not in (object, types.FunctionType):
        raise GraphBreak(f"C code would look inside a `{kind.__name__}` object")


def _own_state(capture: Capture, value: Any) -> list[Any]:
    """C code is about to call one of this object's Python methods, which then runs natively."""
    if isinstance(value, enum.Enum):
        return []
    sources, kind = capture.sources, type(value)
    state = [sources.namespace(value)] if kind.__dictoffset__ else []
    state += [sources.slot(value, slot) for slot in declared_slots(kind)]
    return [part for part in state if part is not MISSING]


def referent(capture: Capture, reference: weakref.ref[Any]) -> Any:
    target = weakref.ref.__call__(reference)
    if source := capture.sources.source(reference):
        follow = capture.sources.constant(weakref.ref.__call__, "follow")
        capture.sources.read(target, f"{follow}({source.name})", f"{source.label}()")
    return target
