"""Loads `distributed/dtensor/` once the program has imported DTensor, which takes a second."""

from __future__ import annotations

from thunderlab.capture.context import Capture
from thunderlab.capture.vm.rule_tables import TensorSubclassRules, tensor_subclasses_of


@tensor_subclasses_of("torch.distributed.tensor")
def dtensor_rules(capture: Capture) -> TensorSubclassRules:
    from thunderlab.distributed.dtensor import DTensors

    return DTensors(capture)
