"""Hands each region to `torch.compile`, to set Inductor's kernel beside ours."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunderlab.executors.fusion import Region
from thunderlab.executors.fusion.launching import conform
from thunderlab.executors.probation import (
    Candidate,
    ProbationExecutor,
    Run,
    Tensors,
    as_results,
    device_refusal,
    result_types,
)
from thunderlab.ir import Node


class _Compiled(Candidate):
    def prepare(self, inputs: Tensors) -> Run:
        from unittest import mock

        from torch._inductor.graph import GraphLowering

        compiled = torch.compile(self.region.to_callable(), fullgraph=True, dynamic=False)
        expected = [value.tensor_type for value in self.region.inputs]
        types = result_types(self.region)

        def run(*tensors: torch.Tensor) -> Tensors:
            laid_out = [conform(t.detach(), e) for t, e in zip(tensors, expected, strict=True)]
            if any(tensor is None for tensor in laid_out):
                return self.reference(*tensors)
            # Dynamo would compile again for each grad mode.
            with torch.no_grad():
                return as_results(compiled(*laid_out), types, tensors)

        sources: list[str] = []
        # Torch's own helper for this, `run_and_get_code`, drops all that Dynamo has compiled.
        with mock.patch.object(GraphLowering, "save_output_code", sources.append):
            run(*inputs)
        self.sources["inductor"] = "\n".join(sources)
        return run


class InductorExecutor(ProbationExecutor):
    name = "inductor"
    description = "Compiles the same regions with torch.compile, for comparison"

    def tensors_refusal(self, node: Node) -> str | None:
        return device_refusal(node, "cpu", "cuda")

    def operator_refusal(self, node: Node) -> str | None:
        if node.op.may_raise:
            return "Inductor does not raise torch's error for an index out of range"
        return None

    def build(self, regions: Sequence[Region]) -> list[Candidate | str]:
        return [_Compiled(region.trace) for region in regions]


EXECUTOR = InductorExecutor()
