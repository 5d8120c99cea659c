"""A non-reentrant checkpoint around a call that communicates repeats it alike on every rank.

A checkpoint recomputes when backward first needs a saved tensor, and stops at the last one. A
program saves other tensors than eager, so a compiled rank and a native one would repeat different
collectives, at different times. So such a call, however it ran, saves one more tensor as it ends,
and asks for that as its backward pass begins.

That needs every rank to make the call. One in an *inner* checkpoint, which another compiled call
has opened, may be made by some only. It communicates natively, as eager does; or, with DTensors,
the ranks compare notes before the backward pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from thunderlab import _torch
from thunderlab.capture.rules.checkpoint_rules import enclosing_checkpoint
from thunderlab.distributed import agreement, transfers
from thunderlab.runtime.autograd.checkpoints import Call, Checkpoint
from thunderlab.runtime.interception import compiling_modules
from thunderlab.util.backward_hooks import CheckpointToken, before_backward


@dataclass
class Forward:
    """How a call ran in a checkpoint's forward pass."""

    frame: Any = None  # The checkpoint's, while the call lasts.
    is_inner: bool = False
    has_token: bool = False
    # Capture saves the local tensors of DTensors, which no native recomputation gives. So it keeps
    # them itself, and the checkpoint has only the `native_saves` made after tracing stopped.
    has_traced_dtensors: bool = False
    native_saves: int | None = None


class _Thread(threading.local):
    forward: Forward | None = None  # Of the innermost call in progress.
    is_in_call = False


thread = _Thread()


def is_in_inner_checkpoint() -> bool:
    return thread.forward is not None and thread.forward.is_inner


def around_call(name: str, run: Callable[[], Any], call: Call) -> Any:
    checkpoint = Checkpoint.around(f"{name}, among ranks")
    outer, is_nested = thread.forward, thread.is_in_call
    try:
        thread.forward, thread.is_in_call = None, True
        if checkpoint is None:
            return run()
        if checkpoint.is_recomputing:
            with agreement.recomputing():
                return _recompute(checkpoint.take() or Forward(), run, call)
        frame, _ = enclosing_checkpoint()
        is_inner = outer.is_inner if outer is not None and outer.frame is frame else is_nested
        thread.forward = forward = Forward(frame, is_inner)
        try:
            return _forward(checkpoint, forward, name, run)
        finally:
            forward.frame = None
    finally:
        thread.forward, thread.is_in_call = outer, is_nested


def _forward(checkpoint: Checkpoint, forward: Forward, name: str, run: Callable[[], Any]) -> Any:
    checkpoint.note(forward)
    own, plans = Checkpoint.around(name), len(agreement.plans_so_far())
    saved, started = checkpoint.saved_so_far(), transfers.started_so_far()
    result = run()
    if forward.has_traced_dtensors and own is not None and not own.ran_compiled():
        forward.native_saves = checkpoint.saved_so_far() - saved
    forward.has_token = transfers.started_so_far() > started
    if forward.has_token and forward.is_inner:
        meshes = {mesh for each in agreement.plans_so_far()[plans:] for mesh in each.steps}
        forward.has_token, plan = bool(meshes), agreement.Plan()
        plan.unlike_eager |= meshes
        plan.join()
    results = agreement.differentiable_results(result) if forward.has_token else ()
    forward.has_token = bool(results)
    if results:
        before_backward(results, agreement.comparison())
        before_backward(results, CheckpointToken().unpack)
    return result


def _recompute(forward: Forward, run: Callable[[], Any], call: Call) -> Any:
    result = run() if forward.native_saves is None else _natively(call, forward.native_saves)
    if forward.has_token:
        CheckpointToken()
    return result


def _natively(call: Call, count: int) -> Any:
    """The checkpoint is given only the last `count` tensors that the call saves."""
    function, args, kwargs = call
    saved: list[torch.Tensor] = []
    noting = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: _)
    with compiling_modules(None), noting:
        result = function(*args, **kwargs)
    pack, _ = _torch.top_saved_tensors_default_hooks(False)
    with torch.no_grad():
        for tensor in saved[len(saved) - count :]:
            pack(tensor)
    saved.clear()
    return result
