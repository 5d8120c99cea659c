"""Writes each region as a Triton kernel, from the same loop nest as the C executor."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings
from collections.abc import Sequence

import torch

from thunderlab.executors.base import Context
from thunderlab.executors.fusion import Region
from thunderlab.executors.kernel.executor import FusingExecutor, device_refusal
from thunderlab.executors.kernel.validation import Candidate, summary
from thunderlab.executors.triton.expressions import TYPES
from thunderlab.executors.updates.finding import find_updates
from thunderlab.executors.updates.replacing import as_one_stage
from thunderlab.ir import Kind, Node, Trace
from thunderlab.ops.state import WRITE

_FIRST_WITH_BFLOAT16 = (8, 0)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _is_too_old(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_BFLOAT16


@functools.cache
def _driver_failure() -> str | None:
    """Triton builds its driver from C at first use. Without it, nothing should be decomposed."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        reason = f"Triton's driver needs a C compiler, Python.h and libcuda ({summary(error)})"
        warnings.warn(f"thunderlab makes no Triton kernels: {reason}", stacklevel=2)
        return reason
    return None


class TritonExecutor(FusingExecutor):
    name = "triton"
    description = "Fuses regions into Triton kernels, with tuned launch settings"

    def unavailable_reason(self) -> str | None:
        if not is_interpreted() and not torch.cuda.is_available():
            return "there is no CUDA device (TRITON_INTERPRET=1 runs its kernels on the CPU)"
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        return None

    def tensors_refusal(self, node: Node) -> str | None:
        if reason := device_refusal(node, "cpu" if is_interpreted() else "cuda"):
            return reason
        for value in (*node.inputs, *node.outputs):
            if value.dtype not in TYPES:
                return f"there is no Triton code for {value.dtype}"
            if value.dtype is torch.bfloat16 and _is_too_old(value.device):
                return "this GPU has no bfloat16 instructions"
        return None if is_interpreted() else _driver_failure()

    def build(self, regions: Sequence[Region]) -> Sequence[Candidate | str]:
        from thunderlab.executors.triton.building import build  # imports Triton, which is slow

        return build(regions)

    def claim(self, trace: Trace, context: Context) -> Trace:
        updating = self.claim_updates(trace, context)
        fused = super().claim(updating, context)
        return fused if updating is trace else as_one_stage(updating, fused)

    def claim_updates(self, trace: Trace, context: Context) -> Trace:
        """`trace` itself if it has no elementwise updates in place that Triton can make."""
        writes = (node for node in trace.nodes if node.op is WRITE)
        for device in dict.fromkeys(node.args[0].device for node in writes):
            accepts = functools.partial(self._updates_with, device)
            if (updates := find_updates(trace, accepts, context.unfused)).parts:
                from thunderlab.executors.triton.updating import claim_updates

                earlier, trace = trace, claim_updates(trace, updates)
                trace = as_one_stage(earlier, trace) if earlier.stage == self.name else trace
        return trace

    def _updates_with(self, device: torch.device, node: Node) -> bool:
        """A kernel cannot hold back all its programs' writes for a check."""
        is_there = all(value.device == device for value in (*node.inputs, *node.outputs))
        return is_there and node.op.kind is not Kind.CHECK and self.tensors_refusal(node) is None


EXECUTOR = TritonExecutor()
