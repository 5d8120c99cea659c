"""Loads `distributed/dtensor/` once the program has imported DTensor, which takes a second."""

from __future__ import annotations

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.vm.rule_tables import TensorSubclassRules, tensor_subclasses_of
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


@tensor_subclasses_of("torch.distributed.tensor")
def dtensor_rules(capture: Capture) -> TensorSubclassRules:
    from thunderlab.distributed.dtensor import DTensors

    return DTensors(capture)
