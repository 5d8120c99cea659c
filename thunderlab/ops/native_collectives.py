"""Meets the collectives of code that runs natively. Every spelling ends in a `c10d` operator."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Takes the family and the operator's arguments. It returns a boxed `Work`, or None to let it run.
Handler = Callable[[str, tuple[Any, ...]], Any]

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
_KEY = torch._C.DispatchKey.BackendSelect


class _ThreadState(threading.local):
    handler: Handler | None = None


_state = _ThreadState()
_lock = threading.Lock()
_users = 0
_registrations = ExitStack()


def _kernel(op: Any, family: str, keys: Any, *args: Any) -> Any:
    work = None if _state.handler is None else _state.handler(family, args)
    if work is None:
        return op.redispatch(keys.remove(_KEY), *args)
    return (args[0], work) if len(op._schema.returns) == 2 else work


def _count_user(step: int) -> None:
    """The kernels are there only while they are needed, as they slow every collective down."""
    global _users
    with _lock:
        _users += step
        if not _users:
            _registrations.close()
        elif _users == step:
            library = _registrations.enter_context(torch.library._scoped_library("c10d", "IMPL"))
            for family, names in _FAMILIES.items():
                for name in names:
                    kernel = functools.partial(
                        _kernel, getattr(torch.ops.c10d, name).default, family
                    )
                    library.impl(name, kernel, _KEY.name, with_keyset=True)


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Offer `handler` each collective that this thread starts."""
    _count_user(+1)
    before, _state.handler = _state.handler, handler
    try:
        yield
    finally:
        _state.handler = before
        _count_user(-1)
