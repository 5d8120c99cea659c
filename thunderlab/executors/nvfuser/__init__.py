"""Hands each region to NVIDIA's nvFuser, as a `FusionDefinition`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.executors import triton
from thunderlab.executors.base import Context
from thunderlab.executors.fusion import Region
from thunderlab.executors.kernel.buckets import BucketsByOnes
from thunderlab.executors.kernel.executor import FusingExecutor, device_refusal
from thunderlab.executors.kernel.launcher import conform
from thunderlab.executors.kernel.reference import Run, Tensors, as_results, result_types
from thunderlab.executors.kernel.validation import Candidate, summary
from thunderlab.executors.nvfuser import definition
from thunderlab.executors.updates.replacing import as_one_stage
from thunderlab.ir import Node, Trace, for_each_size

# The only torch that nvFuser's wheels are built for.
_TORCH_OF_THE_WHEELS = "2.10"


@functools.cache
def _unavailable_reason() -> str | None:
    version = ".".join(torch.__version__.split(".")[:2])
    wrong_torch = None
    if version != _TORCH_OF_THE_WHEELS:
        wrong_torch = (
            f"nvFuser's wheels need torch {_TORCH_OF_THE_WHEELS}, and this is torch {version}"
        )
    if importlib.util.find_spec("nvfuser_direct") is None:
        return wrong_torch or "nvFuser is not installed (the `nvfuser` extra installs it)"
    if not torch.cuda.is_available():
        return "there is no CUDA device"
    try:
        importlib.import_module("nvfuser_direct")
    except (ImportError, OSError) as error:
        return wrong_torch or f"nvFuser does not load ({summary(error)})"
    return None


class _Fusion(Candidate):
    samples_when_large = True

    def __init__(self, region: Trace, ones: frozenset[int] = frozenset()) -> None:
        super().__init__(region)
        self.ones = ones
        self.definition, self.numbers = definition.translate(region, ones)
        self.sources["nvfuser"] = repr(self.definition)
        wanted = [value.tensor_type for value in region.inputs], self.numbers
        self._in_this_call = for_each_size(wanted, lambda each: each)

    def arguments(self, tensors: Tensors) -> list[Any] | None:
        """The tensors in the layouts that the definition declares, and its numbers, if they fit."""
        expected, numbers = self._in_this_call()
        pairs = zip(tensors, expected, strict=True)
        laid_out = [t if t.stride() == e.strides else conform(t, e) for t, e in pairs]
        if any(tensor is None for tensor in laid_out) or any(abs(n) >= 2**63 for n in numbers):
            return None
        return [*laid_out, *numbers]

    def prepare(self, inputs: Tensors) -> Run:
        types = result_types(self.region)
        device = types()[0].device.index

        def run(*tensors: torch.Tensor) -> Tensors:
            if (given := self.arguments(tensors)) is None:
                return self.reference(*tensors)
            # With `x * s` fused into `x * s - max(x * s)`, a row's maximum would not give zero.
            outputs = self.definition.execute(given, device=device, _disable_options=["fma"])
            results = as_results(outputs, types(), tensors)
            if "cuda" not in self.sources:
                self.sources["cuda"] = self._cuda_source(given, device)
            return results

        return run

    def _cuda_source(self, inputs: Sequence[object], device: int) -> str:
        try:
            return str(self.definition.fec.get_cuda_kernel(inputs, device=device))
        except RuntimeError as error:
            return f"// nvFuser gave no source: {summary(error)}\n"


def _by_ones(region: Region) -> Candidate:
    """It is defined at once, so that a region which nvFuser rejects is not claimed."""
    buckets = BucketsByOnes(region, _Fusion)
    buckets.sources |= _Fusion(region.trace).sources
    return buckets


class NvFuserExecutor(FusingExecutor):
    name = "nvfuser"
    description = "Fuses regions into CUDA kernels with NVIDIA's nvFuser"

    def unavailable_reason(self) -> str | None:
        return _unavailable_reason()

    def tensors_refusal(self, node: Node) -> str | None:
        return device_refusal(node, "cuda") or definition.tensors_refusal(node)

    def operator_refusal(self, node: Node) -> str | None:
        return definition.operator_refusal(node)

    def claim(self, trace: Trace, context: Context) -> Trace:
        """Updates in place go to Triton first. Fused here, each would have to be copied back."""
        has_triton = any(each.name == triton.EXECUTOR.name for each in context.following)
        updating = triton.EXECUTOR.claim_updates(trace, context) if has_triton else trace
        fused = super().claim(updating, context)
        return fused if updating is trace else as_one_stage(updating, fused)

    def build(self, regions: Sequence[Region]) -> list[Candidate | str]:
        built: list[Candidate | str] = []
        for region in regions:
            try:
                built.append(_by_ones(region) if region.symbols else _Fusion(region.trace))
            except (RuntimeError, TypeError, ValueError) as error:
                built.append(f"nvFuser rejected its region ({summary(error)})")
        return built


EXECUTOR = NvFuserExecutor()
