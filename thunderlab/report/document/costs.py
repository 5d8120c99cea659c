"""Reads the times that `profile/charging.py` charged, and words them with their estimates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, get_args

from thunderlab.report import schema
from thunderlab.report.document import wording

PHASES: tuple[schema.FlowPhase, ...] = get_args(schema.FlowPhase)
ESTIMATE_NOTE = "≈ marks an estimate: a part of a kernel that was timed as a whole."


class Cost(NamedTuple):
    """`estimated` is the part of `seconds` that comes from dividing a kernel."""

    seconds: float
    estimated: float

    @property
    def mark(self) -> str:
        return "≈" if self.estimated else ""

    @property
    def text(self) -> str:
        return self.mark + wording.duration(self.seconds)


def cost_of(share: schema.Share, phases: Iterable[schema.FlowPhase] = PHASES) -> Cost:
    """An older report does not say which part is an estimate, so all of it counts as one."""
    estimated = share.get("estimated", share)
    return total(Cost(share.get(phase, 0.0), estimated.get(phase, 0.0)) for phase in phases)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(0.0, 0.0), *costs, strict=True)))
