"""DDP and FSDP2 swap parameters and queue communication, so capture stops where they take over."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import SourceLine

_ADVICE = "Nothing need change: the modules inside are compiled."
_DEFAULT_BUCKET_BYTES = 25 * 2**20


@instead_of("torch.nn.parallel.distributed", "DistributedDataParallel.forward")
def enters_ddp(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise GraphBreak("`DistributedDataParallel` runs natively", _ADVICE, kind="wrapper")


@instead_of("torch.distributed.fsdp._fully_shard._fsdp_common", "_dynamo_disable.<locals>.wrapper")
@instead_of("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState._pre_forward")
def enters_fsdp(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise _meets_fsdp()


def _meets_fsdp() -> GraphBreak:
    return GraphBreak("the hooks of `fully_shard` run natively", _ADVICE, kind="wrapper")


def is_sharded(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


class ShardedLayers(RuleState):
    """A module with sharded layers stops at once, while its call can still be made again.

    Once it had had an effect, the first of those layers would have to finish natively.
    """

    def on_call(self) -> None:
        function = self.capture.function
        module = function.__self__ if inspect.ismethod(function) else function
        if not isinstance(module, torch.nn.Module) or "torch.distributed.fsdp" not in sys.modules:
            return
        is_its_forward = function is module or function in (module.forward, module._call_impl)
        if is_its_forward and any(is_sharded(m) for m in module.modules() if m is not module):
            graph_break = _meets_fsdp()
            if code := getattr(inspect.unwrap(module.forward), "__code__", None):
                graph_break.line = SourceLine(code.co_filename, code.co_firstlineno, code.co_name)
            raise graph_break


def gradient_bucket_bytes() -> int | None:
    """How many bytes of gradients are worth sending at once, or None without other processes."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return None
    if (wrapper := DistributedDataParallel._active_ddp_module) is None:
        return _DEFAULT_BUCKET_BYTES  # Other wrappers hook the parameters too, and say nothing.
    # DDP's first bucket holds 1 MiB, and the cuts do not line up with the later ones.
    return min(wrapper.bucket_bytes_cap, 2**20)


class GradientBuckets(RuleState):
    """A backward pass that was compiled outside DDP would hand over its gradients too late."""

    def on_call(self) -> None:
        if torch.is_grad_enabled() and (size := gradient_bucket_bytes()) is not None:
            guards, subject = self.capture.guards, "the size of a gradient bucket"
            ask = guards.scope.constant(gradient_bucket_bytes)
            # A larger one will do: a checkpoint runs the call again after DDP's `forward` is over.
            guards.reject(f"(found := {ask}() or {size}) < {size}", subject, str(size), "found")
