"""Changes to sets. A set's order follows from its history, which no copy or undo brings back.

So capture never changes a set from outside: it works on a copy, and the epilogue makes the
program's own calls. Likewise it keeps the steps that built each set that the call makes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.vm.atoms import is_constant

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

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
            self.copies[id(members)] = exact_copy(members) or set(contents(members))
        return self.copies[id(members)]

    def maker(self, value: Any) -> Callable[[], Any]:
        """A function that gives the argument as it is now."""
        if id(value) in self._steps:
            return functools.partial(_follow, list(self._steps[id(value)][1]))
        kept = (exact_copy(value) or set(value)) if isinstance(value, set) else value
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


def exact_copy(members: set[Any]) -> set[Any] | None:
    """A copy with the same order, in a table of the same size."""
    items = contents(members)
    for copy in map(set, (members, items, items[::-1])) if type(members) is set else ():
        same_order = all(one is other for one, other in zip(copy, items, strict=True))
        if same_order and copy.__sizeof__() == members.__sizeof__():
            return copy
    return None
