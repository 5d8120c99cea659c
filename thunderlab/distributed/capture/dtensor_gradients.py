"""What a capture tells the other ranks of its DTensors. See `distributed/agreement.py`."""

from __future__ import annotations

from thunderlab.capture.context import Capture, RuleState
from thunderlab.distributed.agreement import Plan


class DTensorGradients(RuleState):
    """Makes the trace's plan a part of this call, and of each that its program serves."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.plan = Plan()

    def on_call(self) -> None:
        self.plan.join()

    def before_epilogue(self) -> None:
        if self.plan.steps or self.plan.entered:
            self.capture.side_effects.defer(self.plan.join)

    def discard(self) -> None:
        self.plan.leave()
