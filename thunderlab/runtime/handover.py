"""Hands the transfers that an abandoned attempt owes to the native run that replaces it.

Every spelling of a collective ends in one of the `c10d` operators, so that is where they are met.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from thunderlab.ops import transfers
from thunderlab.ops.opaque import tensors_in
from thunderlab.ops.transfers import Signature, Transfer, ledger

_FAMILIES = {
    "allreduce_": "all_reduce",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "gather_": "gather",
    "scatter_": "scatter",
    "send": "send",
    "recv_": "recv",
    "barrier": "barrier",
}
# Every call passes this key, just above the backend's own kernel.
_KEY = torch._C.DispatchKey.BackendSelect

_lock = threading.Lock()
_users = 0
_registrations = ExitStack()


def _intercept(op: Any, family: str, keys: Any, *args: Any) -> Any:
    if not (ledger.native_calls and ledger.owed):
        return op.redispatch(keys.remove(_KEY), *args)
    boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
    group = torch.distributed.ProcessGroup.unbox(boxed)
    only_sends = family in ("send", "barrier") or (
        family == "broadcast" and args[2] == group.rank()
    )
    targets = [] if only_sends else tensors_in(args[0])
    received = tuple((each.numel(), each.dtype) for each in targets)
    work = _work_for(transfers.take(Signature(family, group.group_name, received)), targets)
    return (args[0], work) if len(op._schema.returns) == 2 else work


def _work_for(transfer: Transfer, targets: Sequence[torch.Tensor]) -> Any:
    is_inference = torch.is_inference_mode_enabled()

    def deliver(_: object) -> list[torch.Tensor]:
        with torch.inference_mode(is_inference):
            for target, result in zip(targets, transfer.wait(), strict=True):
                target.data.copy_(result.view(target.shape))
        return list(targets)

    trigger: torch.futures.Future[Any] = torch.futures.Future()
    if transfer.error is not None:
        raise transfer.error
    delivered = trigger.then(deliver)
    if transfer.work is None or any(each.is_cuda for each in targets):  # A GPU's wait only queues.
        trigger.set_result(None)
    else:  # The other rank may be waiting for something that this one has yet to start.
        threading.Thread(target=trigger.set_result, args=(None,), daemon=True).start()
    return torch._C._distributed_c10d._create_work_from_future(delivered).boxed()


def _count_user(step: int) -> None:
    global _users
    with _lock:
        _users += step
        if not _users:
            _registrations.close()
        elif _users == step:
            library = _registrations.enter_context(torch.library._scoped_library("c10d", "IMPL"))
            for name, family in _FAMILIES.items():
                op = getattr(torch.ops.c10d, name).default
                kernel = functools.partial(_intercept, op, family)
                library.impl(name, kernel, _KEY.name, with_keyset=True)


@contextmanager
def handing_over() -> Iterator[None]:
    """For a native run. Its first collectives get the owed results, and do not communicate."""
    if not ledger.owed:
        yield
        return
    _count_user(+1)
    ledger.native_calls += 1
    try:
        yield
    finally:
        ledger.native_calls -= 1
        _count_user(-1)
