"""The time that a tuning may take, and the points at which it can be stopped."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from thunderlab.ir import Node
from thunderlab.ir.interpreter import Observer
from thunderlab.report.profile.profiling_run import Progress


class OutOfTime(BaseException):
    """Not an Exception, so that it is not taken for a candidate's failure."""


class Stopped(BaseException):
    """Carries what `progress` raised past the handlers for a candidate's failure."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Budget:
    """Work may go on until `share` of the seconds are spent, so later phases get their turn."""

    def __init__(self, seconds: float, progress: Progress) -> None:
        self.seconds, self.share, self.label = seconds, 1.0, "Tuning"
        self._progress, self._started = progress, time.perf_counter()

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._started

    def poll(self) -> None:
        """Report progress, which may raise to cancel."""
        try:
            self._progress(self.label, min(self.spent / self.seconds, 1.0))
        except Exception as error:
            raise Stopped(error) from None

    def check(self) -> None:
        self.poll()
        if self.spent > self.share * self.seconds:
            raise OutOfTime


class Checking(Observer):
    """Checks the budget before each node, as a kernel may be built at its first run."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.budget.check()
        return node.op.run(*args, **kwargs)
