"""A collective that a trace has started, and the mode in which none reaches another rank."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.distributed import activity


class Transfer:
    """One started collective. No program may write to its `results`, as a replay may need them."""

    def __init__(self, results: Sequence[torch.Tensor] = ()) -> None:
        self.results = tuple(results)
        self.work: Any = None
        self.exchange: activity.Exchange | None = None
        self._versions: list[int] | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.results)

    def start(self, launch: Callable[[], Any]) -> Transfer:
        """`launch` returns torch's `Work`, or None if the backend needs no wait."""
        activity.thread.latest = None
        self.work = launch()
        self.exchange = activity.thread.latest
        return self

    def wait(self) -> tuple[torch.Tensor, ...]:
        # Waiting twice for one of gloo's sends or receives would wait for a second message.
        work, self.work = self.work, None
        if work is not None and self.exchange is not None:
            self.exchange.wait_for(work)
        elif work is not None:
            work.wait()
        if self._versions is None:
            self._versions = self._present_versions()
        return self.results

    def is_overwritten(self) -> bool:
        """The user may be given a result, and write to it once the call is over."""
        return self._versions not in (None, self._present_versions())

    def _present_versions(self) -> list[int]:
        return [each._version for each in self.results if not each.is_inference()]


class _Thread(threading.local):
    is_silent = False


thread = _Thread()


@contextmanager
def silenced() -> Iterator[None]:
    """Collective nodes give placeholders of the right types, and no other rank is involved."""
    before, thread.is_silent = thread.is_silent, True
    try:
        yield
    finally:
        thread.is_silent = before


def started_so_far() -> int:
    """Grows with each collective of this process, whoever starts it."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    total = 0
    for group in list(_torch.world.pg_map):
        with suppress(RuntimeError):  # Not every backend counts.
            total += group._get_sequence_number_for_group()
    return total
