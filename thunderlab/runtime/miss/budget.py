"""What a function has spent on compiling, which decides whether it is captured again."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from thunderlab.capture import EagerFallback
from thunderlab.runtime.cache_entry import Event

# A function always gets MIN_CACHE_ENTRIES compilations, and more while they stay small in total.
MIN_CACHE_ENTRIES, MAX_CACHE_ENTRIES, SMALL_TOTAL_NODES = 8, 64, 4000
MAX_FALLBACKS = 4
# A compilation adds 1 to a function's debt, or 2 if it is large, and so many hits repay 1.
# These are counts and not seconds, so that what is compiled never depends on the machine.
MAX_DEBT, LARGE_NODES, HITS_TO_REPAY = 12, 250, 16
# After so many compilations for other values in tensors, each read of a value ends a trace instead.
MAX_FAILED_CHECKS = 3


@dataclass
class Budget:
    compilations: int = 0
    total_nodes: int = 0
    failed_checks: int = 0
    fallbacks: list[EagerFallback] = field(default_factory=list)  # Each with its guards.
    gave_up: Event | None = None
    debt: float = 0.0
    counted_hits: int = 0  # Those that have been set against the debt.
    paused: Event | None = None  # What it said when its debt first stopped it.

    def charge(self, nodes: int) -> None:
        self.compilations += 1
        self.total_nodes += nodes
        self.debt += 1 + (nodes >= LARGE_NODES)

    def is_spent(self) -> bool:
        is_small = self.total_nodes < SMALL_TOTAL_NODES
        return self.compilations >= (MAX_CACHE_ENTRIES if is_small else MIN_CACHE_ENTRIES)

    def is_in_debt(self, hits: int) -> bool:
        """Unlike a spent budget, this ends once hits have repaid some of the debt."""
        self.debt = max(self.debt - (hits - self.counted_hits) / HITS_TO_REPAY, 0.0)
        self.counted_hits = hits
        return self.debt >= MAX_DEBT

    def spent_event(self, cause: Event) -> Event:
        message = f"it has been compiled {self.compilations} times, last because {cause.message}"
        advice = "Keep the values that Python reads, and the sizes that it pins, the same."
        return replace(cause, kind="limit", message=message, advice=advice)

    def debt_event(self, cause: Event, hits: int) -> Event:
        message = (
            f"compiling costs more than it saves. It has been compiled {self.compilations} times "
            f"for {hits} cache hits, last because {cause.message}"
        )
        advice = "New cases run natively until the compiled ones have been used more."
        return replace(cause, kind="limit", message=message, advice=advice)
