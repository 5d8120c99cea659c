"""Executors that choose which of torch's GPU kernels runs attention: cuDNN, flash or efficient.

They change only torch's order of preference. So a kernel that the user has disabled stays so, and
one that cannot take the arguments gives way to the next. The backward pass follows the forward.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from thunderlab import _torch, ops
from thunderlab.executors.base import Context, Executor
from thunderlab.ir import Decision, Kernel, Node, Rewriter, Trace, emit
from thunderlab.ops.autograd_operators import UnderAutograd

# The order is process-wide, and two threads that overlapped would restore each other's.
_lock = threading.RLock()


class AttentionExecutor(Executor):
    device_type = "cuda"

    def __init__(self, name: str, backend: SDPBackend, label: str) -> None:
        self.name, self._backend = name, backend.value
        self.description = f"Has torch try {label} first for attention on a GPU"

    def unavailable_reason(self) -> str | None:
        is_missing = self.device_type == "cuda" and not torch.cuda.is_available()
        return "there is no CUDA device" if is_missing else None

    def _takes(self, node: Node, context: Context) -> bool:
        op = node.op.recorded if isinstance(node.op, UnderAutograd) else node.op
        if op is not ops.attention or node.id in context.unfused:
            return False
        return node.inputs[0].device.type == self.device_type

    def claim(self, trace: Trace, context: Context) -> Trace:
        taken = [node for node in trace.nodes if self._takes(node, context)]
        if not taken:
            return trace
        suffix = "_backward" if trace.name == "backward" else ""
        names = {node: f"{self.name}_{number}{suffix}" for number, node in enumerate(taken)}
        with Rewriter(trace, self.name) as rewriter:
            for node in trace.nodes:
                if node in names:
                    self._replace(rewriter, node, names[node])
                else:
                    rewriter.keep(node)
            return rewriter.finish()

    def _replace(self, rewriter: Rewriter, node: Node, name: str) -> None:
        region = Trace(name, tuple(dict.fromkeys(node.inputs)), (node,), node.outputs)
        attend, backend = region.to_callable(), self._backend

        def run(*inputs: Any) -> Any:
            with _lock:
                order = _torch.get_sdp_priority_order()
                try:
                    _torch.set_sdp_priority_order(sorted(order, key=lambda each: each != backend))
                    return attend(*inputs)
                finally:
                    _torch.set_sdp_priority_order(order)

        kernel, reason = Kernel(name, run, executor=self.name, region=region), f"runs as {name}"
        with rewriter.replacing([node], reason):
            inputs = [rewriter.lookup(value) for value in region.inputs]
            results = emit(kernel, inputs, [value.type for value in node.outputs])
        for old, new in zip(node.outputs, results, strict=True):
            rewriter.bind(old, new)
        rewriter.decisions.append(Decision(self.name, node.id, "claimed", reason))


sdpa_cudnn = AttentionExecutor("sdpa_cudnn", SDPBackend.CUDNN_ATTENTION, "cuDNN")
sdpa_flash = AttentionExecutor("sdpa_flash", SDPBackend.FLASH_ATTENTION, "FlashAttention")
sdpa_efficient = AttentionExecutor(
    "sdpa_efficient", SDPBackend.EFFICIENT_ATTENTION, "its memory-efficient kernel"
)
