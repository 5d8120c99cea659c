"""Lets a program that has communicated run again alone, on what it received the first time.

Only an explicit second run does so: for `create_graph`, `check=True`, or `transforms` on the first
call. A run that fails is never repeated, as the other ranks have moved on.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

# Eager would free these tensors, and few calls are ever run again.
MAX_BYTES = 16 * 2**20
_NOT_REPEATED = (
    "The compiled call had already communicated, so thunderlab has not run it again in eager. "
    "Its other side effects have not happened."
)


class Transfer(Protocol):
    """One started collective."""

    @property
    def nbytes(self) -> int: ...

    def is_overwritten(self) -> bool: ...


_Transfer = TypeVar("_Transfer", bound=Transfer)


class Received:
    """Follows one run of a program. If it `keeps` the transfers, the run can be replayed."""

    def __init__(self, *, keeps: bool = False) -> None:
        self.keeps, self.has_communicated = keeps, False
        self._transfers: list[Transfer] = []
        self._bytes = 0

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outer, _thread.run = _thread.run, self
        try:
            return function(*args)
        except Exception as error:
            if self.has_communicated:
                error.add_note(_NOT_REPEATED)
            raise
        finally:
            _thread.run = outer

    def add(self, transfer: Transfer) -> None:
        if self.keeps:
            self._bytes += transfer.nbytes
            self._transfers.append(transfer)
            if self._bytes > MAX_BYTES:
                self._transfers.clear()

    def again(self) -> AbstractContextManager[None]:
        is_large = self._bytes > MAX_BYTES
        if is_large or any(each.is_overwritten() for each in self._transfers):
            why = "were too large to keep" if is_large else "have been overwritten"
            raise RuntimeError(
                "this gradient needs the compiled forward pass to run again, but the results of "
                f"its collectives {why}; call the function without thunderlab.jit"
            )
        return replaying(self._transfers)


class _Thread(threading.local):
    run: Received | None = None
    replayed: Iterator[Any] | None = None


_thread = _Thread()


def transfer(start: Callable[[], _Transfer]) -> _Transfer:
    """What `start` gives; or, in a replay, what it gave before."""
    if (run := _thread.run) is not None:
        run.has_communicated = True  # Even a start that fails may have reached another rank.
    made: _Transfer = start() if _thread.replayed is None else next(_thread.replayed)
    if run is not None:
        run.add(made)
    return made


def keep() -> Received | None:
    """Ask the run in progress to keep its transfers, before it starts any."""
    if (run := _thread.run) is not None:
        run.keeps = True
    return run


@contextmanager
def replaying(transfers: Sequence[Transfer]) -> Iterator[None]:
    """Each run inside is given these transfers, in order."""
    outer, _thread.replayed = _thread.replayed, itertools.cycle(transfers) if transfers else None
    try:
        yield
    finally:
        _thread.replayed = outer


def follows_communication(error: BaseException) -> bool:
    """Whether a program raised it after it had communicated, and so must not run again."""
    return _NOT_REPEATED in getattr(error, "__notes__", ())
