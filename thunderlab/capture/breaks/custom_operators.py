"""Runs a custom operator natively if its Python code has effects, or shares state with the call.

In a trace it would run after the prologue's reads and before the epilogue's writes, whatever the
order of the program. It would also run again if the trace raised, or for `create_graph`.
"""

from __future__ import annotations

import contextlib
import operator
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from thunderlab import _torch
from thunderlab.capture.breaks.planned_exits import plan_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import Site
from thunderlab.capture.guards.raw_reads import cell_contents, contents
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.training.backward_passes import BackwardPasses
from thunderlab.capture.vm.atoms import has_stable_identity

_CONTAINERS = list | dict | set | deque


class _Place(NamedTuple):
    """A cell or a container; or, with `names`, those attributes or globals."""

    holder: Any
    names: tuple[str, ...] | None = None

    def items(self) -> list[Any]:
        if self.names is not None:
            return list(map(self.holder.get, self.names))
        if type(self.holder) is types.CellType:
            return [cell_contents(self.holder)]
        found = contents(self.holder)
        return [each for pair in found for each in pair] if isinstance(self.holder, dict) else found

    def is_written(self, source: Source) -> bool:
        if self.names is not None:
            return not source.written.isdisjoint(self.names)
        return bool(source.written) or source.original is not None

    def is_read(self, source: Source, changed: list[bool]) -> bool:
        if self.names is not None:
            return any(n in source.reads for n, c in zip(self.names, changed, strict=True) if c)
        return bool(source.reads) or source.length_seen or source.seen_whole


def _places_of(function: types.FunctionType) -> list[_Place]:
    """Its globals and cells, and the containers and attributes that it names from there."""
    names = function.__code__.co_names
    places = [_Place(function.__globals__, names), *map(_Place, function.__closure__ or ())]
    seen = set()
    for place in places:
        if place.names is None and type(place.holder) is not types.CellType:
            continue
        for item in place.items():
            if id(item) in seen or has_stable_identity(item):
                continue
            seen.add(id(item))
            if isinstance(item, _CONTAINERS):
                places.append(_Place(item))
            elif type(item).__dictoffset__:
                places.append(_Place(object.__getattribute__(item, "__dict__"), names))
    return places


class SharedState(RuleState):
    """For each run of a custom operator: a place that it names, and which items it changed."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._uses: list[tuple[Site, _Place, list[bool]]] = []
        self._with_effects: dict[Site, int] = {}  # With the number of backward passes before it.
        self._runs_natively = False

    @contextlib.contextmanager
    def in_custom_operator(self, overload: Any) -> Iterator[None]:
        function = getattr(_torch.OPDEFS.get(overload.name()), "_init_fn", None)
        places = _places_of(function) if type(function) is types.FunctionType else []
        before, site = [place.items() for place in places], self.capture.breaks.best_site()
        yield
        has_effects = bool(places) and "print" in (places[0].names or ())
        for place, old in zip(places, before, strict=True):
            new = place.items()
            changed = list(map(operator.is_not, old, new)) if len(old) == len(new) else [True]
            self._uses.append((site, place, changed))
            has_effects |= any(changed)
        if has_effects:
            self._with_effects.setdefault(site, self.capture.state(BackwardPasses).count)

    def before_epilogue(self) -> None:
        for site, place, changed in self._uses:
            if (source := self.capture.sources.source(place.holder)) and (
                place.is_written(source) or (any(changed) and place.is_read(source, changed))
            ):
                self._runs_natively = True
                plan_exit(self.capture, site, "a custom operator shares Python state with the call")
        for site, passes_before in self._with_effects.items():
            # An exit would part a backward pass from its forward pass.
            if passes_before == self.capture.state(BackwardPasses).count:
                reason = "a custom operator has side effects"
                self._runs_natively |= plan_exit(self.capture, site, reason)

    def is_reusable(self) -> bool:
        return not self._runs_natively
