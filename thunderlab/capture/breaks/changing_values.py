"""Leaves to Python a step that needs a value which is new on every call.

Such are a NumPy scalar, a shuffled list, a time stamp, or a random rate given to `dropout`. A guard
on that value would miss each time, and all the work around the step would be compiled again.
"""

from __future__ import annotations

from typing import Any

from thunderlab.capture.breaks.planned_exits import plan_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import Site
from thunderlab.capture.training.backward_passes import BackwardPasses

MAX_VALUES = 3  # That a step is compiled for, after its value has first changed.


class ChangingValues(RuleState):
    """By site, the values that this capture has pinned and that have changed before."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._pinned: dict[Site, list[Any]] = {}
        self._passes_before: dict[Site, int] = {}
        capture.guards.on_value, capture.numbers.on_pin = self._note_guard, self._note

    def _note_guard(self, value: Any, subject: str) -> None:
        if subject in self.capture.sizes.automatic_dynamic.numbers:
            self._note(value)

    def _note(self, value: Any) -> None:
        breaks = self.capture.breaks
        if not breaks.is_speculative and (site := breaks.best_site()):
            self._pinned.setdefault(site, []).append(repr(value))
            self._passes_before.setdefault(site, self.capture.state(BackwardPasses).count)

    def before_epilogue(self) -> None:
        capture, passes = self.capture, self.capture.state(BackwardPasses).count
        if (known := capture.breaks.known) is None:
            return
        for site, values in self._pinned.items():
            seen = known.values_seen.setdefault(site, set())
            seen.add(hash(tuple(values)))
            # The engine would have to run the backward pass, which a strict function refuses.
            would_raise = capture.options.is_strict and passes > self._passes_before[site]
            if len(seen) >= MAX_VALUES and not would_raise:
                plan_exit(capture, site, "it needs a value that keeps changing")
