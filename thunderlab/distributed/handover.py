"""When a call restarts in eager, gives it the results of the collectives already started."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.distributed import transfers
from thunderlab.distributed.native_collectives import intercepting
from thunderlab.distributed.transfers import Signature, Transfer, ledger
from thunderlab.util.trees import tensors_in


def _owed_work(family: str, args: tuple[Any, ...]) -> Any:
    if not ledger.owed:
        return None
    boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
    group = torch.distributed.ProcessGroup.unbox(boxed)
    only_sends = family in ("send", "barrier") or (
        family == "broadcast" and args[2] == group.rank()
    )
    targets = [] if only_sends else tensors_in(args[0])
    received = tuple((each.numel(), each.dtype) for each in targets)
    return _work_for(transfers.take(Signature(family, group.group_name, received)), targets)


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
    c10d: Any = _torch.distributed_c10d
    return c10d._create_work_from_future(delivered).boxed()


@contextmanager
def handing_over() -> Iterator[None]:
    """For a native run. Its first collectives get the owed results, and do not communicate."""
    if not ledger.owed:
        yield
        return
    ledger.native_calls += 1
    try:
        with intercepting(_owed_work):
            yield
    finally:
        ledger.native_calls -= 1
