"""Writes each region as a Triton kernel, from the same loop nest as the C executor."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings
from collections.abc import Sequence

import torch

from thunderlab.executors.fusion import Region
from thunderlab.executors.kernel.executor import FusingExecutor, device_refusal
from thunderlab.executors.kernel.validation import Candidate, summary
from thunderlab.executors.triton.expressions import TYPES
from thunderlab.ir import Node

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


EXECUTOR = TritonExecutor()
