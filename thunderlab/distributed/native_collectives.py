"""Meets the collectives of code that runs natively. Every spelling ends in a `c10d` operator."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from thunderlab import _torch
from thunderlab.runtime import patches

Handler = Callable[[str], None]  # It is given the family, and may raise.
_Function = TypeVar("_Function", bound=Callable[..., Any])

_FAMILIES = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "reduce": ("reduce_",),
    "broadcast": ("broadcast_",),
    "all_gather": (
        "allgather_",
        "_allgather_base_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
    ),
    "reduce_scatter": (
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
    "barrier": ("barrier",),
}
# Every call passes this key, just above the backend's own kernel.
_KEY = _torch.DispatchKey.BackendSelect


class Started(NamedTuple):
    """A collective that the backend has just been given."""

    family: str
    args: tuple[Any, ...]
    group: Any
    peer: int | None  # Of a send or a receive, within the group.
    is_synchronous: bool
    work: Any  # Boxed.
    time: float
    caller: FrameType | None


class _ThreadState(threading.local):
    handler: Handler | None = None


_state = _ThreadState()
_witness: Callable[[Started], None] | None = None


def hidden_from_dynamo(function: _Function) -> _Function:
    """For what C++ calls back, maybe under `torch.compile`. This does not import Dynamo."""
    frames: Any = _torch.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@hidden_from_dynamo
def _kernel(op: Any, family: str, names: list[str], keys: Any, *args: Any) -> Any:
    if _state.handler is not None:
        _state.handler(family)
    began = time.perf_counter()
    returned = op.redispatch(keys.remove(_KEY), *args)
    if (witness := _witness) is not None:
        named = dict(zip(names, args, strict=False))  # Trailing defaults are left out.
        group = torch.distributed.ProcessGroup.unbox(named["process_group"])
        peer, waits = named.get("dst", named.get("src")), not named.get("async_op", True)
        work = returned[1] if type(returned) is tuple else returned
        witness(Started(family, args, group, peer, waits, work, began, sys._getframe().f_back))
    return returned


def _kernels() -> dict[str, Any]:
    kernels = {}
    for family, names in _FAMILIES.items():
        for name in names:
            op = getattr(torch.ops.c10d, name).default
            arguments = [each.name for each in op._schema.arguments]
            kernels[name] = functools.partial(_kernel, op, family, arguments)
    return kernels


# Held only while it is needed, as it slows every collective down.
patch = patches.c10d_operators(_kernels, _KEY)


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Tell `handler` of each collective that this thread is about to start."""
    patch.hold()
    before, _state.handler = _state.handler, handler
    try:
        yield
    finally:
        _state.handler = before
        patch.release()


def witness_with(witness: Callable[[Started], None] | None) -> None:
    """From now on, tell `witness` of each collective that any thread starts."""
    global _witness
    step, _witness = (witness is not None) - (_witness is not None), witness
    if step > 0:
        patch.hold()
    elif step < 0:
        patch.release()
