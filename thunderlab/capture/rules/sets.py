"""The C methods of sets. A set's order follows from its history, which no copy or undo brings back.

So capture never changes a set from outside: it works on a copy, and the epilogue makes the
program's own calls. Likewise it keeps the steps that built each set that the call makes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.rules.containers import guarded_key
from thunderlab.capture.vm import protocols
from thunderlab.capture.vm.atoms import is_constant
from thunderlab.capture.vm.rule_tables import methods_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_BY_KEY = ("add", "discard", "remove", "__contains__")
_MUTATING = {
    "add", "discard", "remove", "pop", "clear", "update", "difference_update",
    "intersection_update", "symmetric_difference_update",
    "__init__", "__iand__", "__ior__", "__isub__", "__ixor__",
}  # fmt: skip

# A method, and functions that make its arguments.
Step = tuple[Callable[..., Any], list[Callable[[], Any]]]


def _follow(steps: list[Step]) -> Any:
    (make, arguments), *changes = steps
    members = make(*(each() for each in arguments))
    for change, arguments in changes:
        change(members, *(each() for each in arguments))
    return members


class Sets:
    """One capture's copies of the outside sets that it changes, and the steps of its new sets."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.copies: dict[int, set[Any]] = {}
        self.iterators: list[Any] = []  # Over outside sets. They would not see a copy change.
        self._steps: dict[int, tuple[Any, list[Step]]] = {}

    def current(self, value: Any) -> Any:
        return self.copies.get(id(value), value)

    def copy_to_change(self, members: set[Any]) -> set[Any]:
        if id(members) not in self.copies:
            if any(each is members for each in gc.get_referents(*self.iterators)):
                raise GraphBreak("the program changes a set while it iterates over it")
            self.capture.side_effects.note_change(members)
            self.copies[id(members)] = _exact_copy(members) or set(contents(members))
        return self.copies[id(members)]

    def maker(self, value: Any) -> Callable[[], Any]:
        """A function that gives the argument as it is now."""
        if id(value) in self._steps:
            return functools.partial(_follow, list(self._steps[id(value)][1]))
        kept = (_exact_copy(value) or set(value)) if isinstance(value, set) else value
        return lambda: kept

    def note_made(self, members: Any, make: Any, makers: list[Any]) -> None:
        self._steps[id(members)] = members, [(make, makers)]

    def note_change(self, members: Any, method: Any, makers: list[Any]) -> None:
        """Call it before the change."""
        self.capture.side_effects.note_change(members)
        if id(members) not in self._steps:
            self.note_made(members, set, [self.maker(members)] if contents(members) else [])
        self._steps[id(members)][1].append((method, makers))

    def rebuilder(self, members: Any) -> Callable[[], Any] | None:
        """What makes a new set again, if adding its members one by one gives another order."""
        items = contents(members)
        if type(members) is not set or not all(map(is_constant, items)):
            return None  # The order of other objects depends on their addresses.
        if id(members) not in self._steps or list(set(items)) == items:
            return None
        rebuild = self.maker(members)
        with contextlib.suppress(KeyError, TypeError):  # The program has caught a step's error.
            if list(rebuild()) == items:
                return rebuild
        return None


def _exact_copy(members: set[Any]) -> set[Any] | None:
    """A copy with the same order, in a table of the same size."""
    items = contents(members)
    for copy in map(set, (members, items, items[::-1])) if type(members) is set else ():
        same_order = all(one is other for one, other in zip(copy, items, strict=True))
        if same_order and copy.__sizeof__() == members.__sizeof__():
            return copy
    return None


def in_any_order(capture: Capture, iterable: Any) -> list[Any]:
    """Its items, for a use to which their order makes no difference."""
    if type(iterable) is set:
        capture.sources.touch(iterable)
        return list(capture.sets.current(iterable))
    return protocols.collect(capture, iterable)


def _operand(capture: Capture, name: str, value: Any) -> Any:
    if isinstance(value, set | frozenset):
        capture.sources.touch(value)
        value = capture.sets.current(value)
    elif name in _BY_KEY:
        return guarded_key(capture, value)
    elif name == "__init__" or not name.startswith("__"):
        value = protocols.collect(capture, value)
    guard_deeply(capture, value, "compared")
    return value


@methods_of(set, frozenset)
def set_method(capture: Capture, method: Any, members: Any, *args: Any) -> Any:
    name, sources, sets = method.__name__, capture.sources, capture.sets
    is_source = isinstance(members, set) and sources.knows(members)
    operands = [_operand(capture, name, each) for each in args]
    if name == "__len__" and is_source:
        sources.length(members)
    elif name in _BY_KEY and is_source and args and not isinstance(args[0], set):
        if name in ("remove", "__contains__"):
            sources.contains(members, operands[0])
    elif name not in _BY_KEY or is_source:
        sources.touch(members)
        if args or name == "__repr__":
            guard_deeply(capture, sets.current(members), "compared" if args else "text")
    if is_source and name in _MUTATING:
        return _change_outside_set(capture, method, members, args, operands)
    if sets.current(members) is not members and name in ("__iter__", "__repr__", "__reduce__"):
        _require_known_order(capture, members)
    current = sets.current(members)
    if name in _MUTATING:
        sets.note_change(members, method, list(map(sets.maker, operands)))
    result = native(method, current, *operands)
    if type(result) is set and name not in _MUTATING:
        sets.note_made(result, method, list(map(sets.maker, (current, *operands))))
    elif name == "__iter__" and is_source and current is members:
        sets.iterators.append(result)
    return result


def _change_outside_set(
    capture: Capture, method: Any, members: set[Any], args: Any, operands: list[Any]
) -> Any:
    if method.__name__ == "pop":
        raise GraphBreak("the program pops from a set from outside, which may give any member")
    copy = capture.sets.copy_to_change(members)
    replayed = [
        given if isinstance(given, set) and capture.sources.knows(given) else _frozen(capture, used)
        for given, used in zip(args, operands, strict=True)
    ]
    result = native(method, copy, *operands)
    if method.__name__ in _BY_KEY and not isinstance(operands[0], set):
        capture.sources.by_id[id(members)].written.add(operands[0])
    capture.side_effects.defer(method, members, *replayed)
    return members if result is copy else result


def _frozen(capture: Capture, operand: Any) -> Any:
    """The operand as it is now, since the epilogue would see how it ended."""
    if type(operand) is not set:
        return operand
    make = capture.sets.maker(operand)
    capture.sets.note_made(twin := make(), make, [])
    return twin


def _require_known_order(capture: Capture, members: set[Any]) -> None:
    source = capture.sources.by_id[id(members)]
    if _exact_copy(members) is None:
        raise GraphBreak(
            f"the program changes the set `{source.label}`, and then depends on its order",
            "Iterate over `sorted(...)` of it.",
        )
    size = f"{source.name}.__sizeof__()"
    capture.guards.equals(size, members.__sizeof__(), f"the table of {source.label}")
