"""Estimates the memory that a trace holds, so that no optimisation needs much more than eager."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

from thunderlab.ir import Node, Trace, Value, hint, is_symbolic
from thunderlab.passes.aliasing import Owners

Result = TypeVar("Result")

# What an optimisation may add to a trace's peak.
_SPARE_FRACTION, _SPARE_BYTES = 0.1, 16 << 20
_ATTEMPTS = 4
_WORTH_A_SPLIT = 0.85  # of the peak without it


def bytes_of(value: Value) -> int:
    """At the sizes of the call that was captured."""
    return 0 if value.type is None else hint(value.type.nbytes)


class Liveness:
    """Counts the tensors that a trace makes. A view counts as its owner, an input not at all."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.owners = trace, Owners(trace.nodes)
        results = [x for node in trace.nodes for x in node.outputs]
        made = [x for x, owner in zip(results, self.owners.of(results), strict=True) if owner is x]
        forms = {x.type: x for x in made}
        sizes = {form: bytes_of(x) for form, x in forms.items()}
        self.sizes = {x: sizes[x.type] for x in made}
        self._may_grow = any(form is not None and is_symbolic(form.numel) for form in forms)

    @property
    def is_negligible(self) -> bool:
        return not self._may_grow and sum(self.sizes.values()) <= _SPARE_BYTES

    def in_program_order(self) -> list[tuple[Value | None, ...]]:
        """The steps of the trace as it stands. The last returns its outputs."""
        return [*[node.inputs + node.outputs for node in self.trace.nodes], self.trace.outputs]

    def live_bytes(self, steps: Sequence[Iterable[Value | None]]) -> list[int]:
        """At each step, given the values that it reads and makes."""
        first: dict[Value, int] = {}
        last: dict[Value, int] = {}
        for at, values in enumerate(steps):
            for owner in self.owners.of(values):
                if owner not in last:
                    first[owner] = at
                last[owner] = at
        changes = [0] * (len(steps) + 1)
        for owner, at in first.items():
            if size := self.sizes.get(owner):
                changes[at] += size
                changes[last[owner] + 1] -= size
        return list(itertools.accumulate(changes[:-1]))

    def offsets(self, stored: Container[Value]) -> dict[Node, int]:
        """For each node, the bytes of the `stored` values that the nodes before it have made."""
        offsets, total = {}, 0
        for node in self.trace.nodes:
            offsets[node] = total
            for value in node.outputs:
                if value in stored:
                    total += self.sizes.get(value, 0)
        return offsets

    def within_budget(
        self,
        unoptimised_peak: int,
        unlimited: Result,
        limited: Callable[[int], Result],
        peak_of: Callable[[Result], int],
    ) -> Result:
        """The `unlimited` result if it fits. Else one with a shorter reach, if that helps.

        `limited(reach)` must not bring together nodes whose `offsets` differ by more than `reach`.
        """
        # Symbolic sizes may be far larger later, so there a small peak may only double.
        spare = min(_SPARE_BYTES, unoptimised_peak) if self._may_grow else _SPARE_BYTES
        budget = int(unoptimised_peak * (1 + _SPARE_FRACTION)) + spare
        best, lowest = unlimited, peak_of(unlimited)
        for attempt in range(1, _ATTEMPTS + 1):
            if lowest <= budget:
                break
            peak = peak_of(result := limited(budget >> attempt))
            if peak <= max(budget, lowest * _WORTH_A_SPLIT):
                best, lowest = result, peak
        return best
