"""The order of sets, which follows from their history and not from their members alone.

So the epilogue repeats the program's own calls on a set from outside, and the steps that built each
set that the call makes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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
    """The steps that built one capture's new sets, and how the sets that it changes began."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        # The size of its table, or None if its members and their order do not tell its history.
        self.tables_before: dict[int, int | None] = {}
        self._steps: dict[int, tuple[Any, list[Step]]] = {}

    def before_outside_change(self, members: set[Any]) -> None:
        if id(members) not in self.tables_before:
            is_regular = exact_copy(members) is not None
            self.tables_before[id(members)] = members.__sizeof__() if is_regular else None
        self.capture.side_effects.before_change(members)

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
        self.capture.side_effects.before_change(members)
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
