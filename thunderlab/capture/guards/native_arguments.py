"""Guards for the arguments of helpers that run natively. What is not listed here is denied."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.atoms import ATOMS, has_stable_identity

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_CONTAINERS = (tuple, list, dict, frozenset)


def guard_by_value(capture: Capture, value: Any, enclosing: tuple[int, ...] = ()) -> bool:
    """Guard all that native code could find in it, and say whether that is possible."""
    kind, sources = type(value), capture.sources
    if kind in VARYING:
        capture.numbers.specialize(value)
        return True
    if kind in ATOMS or has_stable_identity(value):
        return True
    if kind in _CONTAINERS:
        sources.touch(value)
        if id(value) in enclosing:
            return False
        parts = contents(value)
        if kind is dict:
            parts = [part for pair in parts for part in pair]
        return all(guard_by_value(capture, part, (*enclosing, id(value))) for part in parts)
    source = sources.source(value)
    if kind.__module__ in ("packaging.version", "torch.torch_version"):
        if source and not isinstance(value, str):  # A string's text is guarded when it is read.
            capture.guards.equals(f"str({source.name})", str(value), source.label)
        return True
    if kind.__module__ in ("typing", "typing_extensions"):
        if source:
            capture.guards.is_object(source.name, sources.constant(value), source.label, value)
        return True
    return False


def guard_annotations(capture: Capture, target: types.FunctionType | type) -> None:
    sources = capture.sources
    if isinstance(target, type):
        for base in target.__mro__[:-1]:
            found = sources.item(sources.namespace(base), "__annotations__")
            if type(found) is dict:
                sources.touch(found)
    elif source := sources.source(target):
        # One comparison: a guard for each annotation would slow every call of a large model.
        expected = sources.constant(dict(target.__annotations__), "annotations")
        subject = f"{source.label}.__annotations__"
        capture.guards.reject(
            f"{source.name}.__annotations__ != {expected}", subject, "as captured"
        )
