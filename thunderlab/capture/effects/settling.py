"""Takes the interpreter's own objects, such as varying numbers, out of what the call leaves."""

from __future__ import annotations

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from thunderlab.capture.effects.late_text import LateText
from thunderlab.capture.effects.side_effects import (
    Effect,
    put_cell,
    put_class_attribute,
    put_item,
    put_slot,
)
from thunderlab.capture.fallback import unmarked
from thunderlab.capture.guards.raw_reads import attribute_or_missing, cell_contents, contents
from thunderlab.capture.rules.autograd_rules import HookHandle
from thunderlab.capture.tracing.numbers import VARYING, plain
from thunderlab.capture.tracing.ranges import VaryingRange, real_range
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm.atoms import ATOMS, MISSING, c_base, declared_slots, has_stable_identity
from thunderlab.capture.vm.frames import Frame, Unread

# By the class of a stand-in: gives the object that eager would have in its place.
REAL_OBJECTS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys(VARYING, plain),
    VaryingShape: lambda shape: torch.Size(map(plain, shape)),
    VaryingRange: real_range,
    LateText: str,
    Unread: operator.attrgetter("value"),
    HookHandle: operator.attrgetter("real"),
}
# As that, for a tensor subclass. It is also given the function that settles the tensors inside.
WRAPPERS: dict[type, Callable[[Any, Callable[[Any], Any]], Any]] = {}


class Settler:
    """Changes mutable objects in place, and makes immutable ones anew.

    `outside` has the addresses of the objects that it need not enter. `replace` may give another
    value for a tensor or a varying number, or else None.
    """

    def __init__(self, outside: Container[int], replace: Callable[[Any], Any] | None) -> None:
        self._outside, self._replace = outside, replace
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._unvisited: list[Any] = []

    def settle(self, roots: Iterable[Any], effects: Iterable[Effect]) -> list[Any]:
        """Returns the roots. Of outside objects, it changes only what `effects` have stored."""
        effects = list(effects)
        settled = [self._settled(each) for each in roots]
        for effect in effects:
            self._settled(effect.args[1:])
        while self._unvisited:
            self._enter(self._unvisited.pop())
        self._stored(effects)
        return settled

    def _settled(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or id(value) in self._outside or has_stable_identity(value):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._remade(value)
        return self._seen[id(value)][1]

    def _remade(self, value: Any) -> Any:
        kind = type(value)
        if self._replace is not None and (found := self._replace(value)) is not None:
            return found
        if kind in REAL_OBJECTS:
            return REAL_OBJECTS[kind](value)
        if kind in WRAPPERS:
            return WRAPPERS[kind](value, self._settled)
        if issubclass(kind, tuple | frozenset):
            value = self._if_changed(value, contents(value), _immutable_like)
        elif kind is slice:
            parts = [value.start, value.stop, value.step]
            value = self._if_changed(value, parts, lambda _, new: slice(*new))
        elif kind is types.MethodType:
            parts = [value.__func__, value.__self__]
            value = self._if_changed(value, parts, lambda _, new: types.MethodType(*new))
        self._unvisited.append(value)
        return value

    def _if_changed(self, value: Any, parts: list[Any], make: Callable[[Any, Any], Any]) -> Any:
        new = [self._settled(each) for each in parts]
        return value if all(map(operator.is_, new, parts)) else make(value, new)

    def _enter(self, value: Any) -> None:
        kind, settled = type(value), self._settled
        if issubclass(kind, dict | list | deque):
            _replace_items(value, settled)
        elif kind is Frame:
            value.slots[:], value.stack[:] = map(settled, value.slots), map(settled, value.stack)
            settled(value.namespace)
            return
        elif kind is types.CellType:
            put_cell(value, settled(cell_contents(value)))
        elif kind is types.FunctionType:
            value.__defaults__ = settled(value.__defaults__)
            settled((value.__closure__, value.__kwdefaults__))
        elif kind is functools.partial:
            state = settled(value.func), settled(value.args), settled(value.keywords), vars(value)
            value.__setstate__(state)
        elif issubclass(kind, BaseException):
            BaseException.args.__set__(unmarked(value), settled(BaseException.args.__get__(value)))  # type: ignore[attr-defined]
        if kind.__dictoffset__:
            settled(c_base(kind).__getattribute__(value, "__dict__"))
        for slot in declared_slots(kind):
            if (item := attribute_or_missing(slot, value)) is not MISSING:
                slot.__set__(value, settled(item))

    def _stored(self, effects: list[Effect]) -> None:
        changed = {key: new for key, (old, new) in self._seen.items() if new is not old}
        if not changed:
            return

        def current(item: Any) -> Any:
            return changed.get(id(item), item)

        containers = {}
        for function, args, _ in effects:
            if function is put_cell and cell_contents(args[0]) is args[1]:
                put_cell(args[0], current(args[1]))
            elif function is put_slot and attribute_or_missing(args[1], args[0]) is args[2]:
                put_slot(args[0], args[1], current(args[2]))
            elif function is put_class_attribute and vars(args[0]).get(args[1]) is args[2]:
                put_class_attribute(args[0], args[1], current(args[2]))
            elif args and isinstance(args[0], dict | list | deque):
                containers[id(args[0])] = args[0]
        for container in containers.values():
            _replace_items(container, current)


def _immutable_like(value: Any, items: list[Any]) -> Any:
    made = c_base(type(value)).__new__(type(value), items)
    if type(value).__dictoffset__:
        vars(made).update(vars(value))
    return made


def _replace_items(container: Any, replacement: Callable[[Any], Any]) -> None:
    """One item at a time, since another thread may be using the container."""
    is_mapping, base = isinstance(container, dict), c_base(type(container))
    for key, item in contents(container) if is_mapping else enumerate(contents(container)):
        if (new := replacement(item)) is not item:
            if is_mapping:
                put_item(container, key, new)
            elif key < base.__len__(container) and base.__getitem__(container, key) is item:
                base.__setitem__(container, key, new)
