"""The user's `__hash__`, `__eq__`, `__repr__` and the like, when C code is about to call them.

They then run natively, so they are interpreted first, which guards all that they read. One that has
effects would have them too often, so it is a graph break.
"""

from __future__ import annotations

import itertools
import types
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import BACKWARD_HAS_EFFECTS, GraphBreak, is_program_error

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

# Their methods read only the object's own state, or pass the question on to its parts.
_TRUSTED = {"torch", "enum", "typing", "packaging", "dataclasses", "reprlib"}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__gt__", "__le__", "__ge__")
_MAX_PARTNERS = 8


class SpecialMethods:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._running: set[tuple[int, str]] = set()
        self._by_hash: dict[Any, dict[int, Any]] = {}  # The keys that a dict or set may compare.

    def guard_text(self, value: Any) -> None:
        for name in ("__repr__", "__str__"):
            self._interpret(name, value)

    def guard_comparisons(self, objects: list[Any], others: list[Any]) -> None:
        """`objects` have special methods, and may meet each other or any of `others`."""
        kinds = list({type(each): each for each in (*others, *objects)}.values())
        for at, value in enumerate(objects):
            number = self._interpret("__hash__", value)
            alike = self._by_hash.setdefault(number, {}) if type(number) is int else {}
            alike[id(value)] = value
            near = objects[max(at - _MAX_PARTNERS, 0) : at + _MAX_PARTNERS]
            partners = {id(each): each for each in (*near, *kinds, *others[:_MAX_PARTNERS])}
            for name, other in itertools.product(_COMPARISONS, partners.values()):
                self._interpret(name, value, other)
            for other in [each for key, each in alike.items() if key not in partners]:
                self._interpret("__eq__", other, value)

    def _interpret(self, name: str, value: Any, *args: Any) -> Any:
        method, key = self.capture.sources.lookup(type(value), name), (id(value), name)
        if type(method) is not types.FunctionType or key in self._running:
            return None
        if str(method.__globals__.get("__name__")).partition(".")[0] in _TRUSTED:
            return None
        self._running.add(key)
        try:
            result, written = self._call(method, (value, *args))
            if written:  # A method that only fills a cache is quiet the second time.
                result, again = self._call(method, (value, *args))
                if not written.keys().isdisjoint(again):
                    raise GraphBreak(BACKWARD_HAS_EFFECTS)
        except GraphBreak as graph_break:
            if graph_break.reason == BACKWARD_HAS_EFFECTS:
                kind = type(value).__name__
                graph_break.reason = f"C code would call `{kind}.{name}`, which has effects"
            raise
        finally:
            self._running.discard(key)
        return self.capture.numbers.specialize(result)

    def _call(self, method: Any, args: tuple[Any, ...]) -> tuple[Any, dict[int, Any]]:
        side_effects, result = self.capture.side_effects, None
        outer, progress = (side_effects.watched, side_effects.allowed), self.capture.stack.progress
        written = side_effects.watched = {}
        side_effects.allowed = "fills" if side_effects.allowed == "all" else side_effects.allowed
        try:
            with self.capture.breaks.speculating():
                result = self.capture.call(method, args)
        except Exception as error:  # If C code gets to call it with these, it raises again.
            if not is_program_error(error):
                raise
        finally:
            (side_effects.watched, side_effects.allowed), self.capture.stack.progress = (
                outer,
                progress,
            )
        return result, written
