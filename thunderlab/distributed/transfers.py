"""Makes each collective run once for each call, however often the call is started again.

Capture is undone, and a compiled program may fail a check or raise, but other ranks have already
taken part. So an abandoned attempt *owes* its transfers to the next one, which takes them in order
instead of communicating.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from thunderlab.distributed import activity


class Signature(NamedTuple):
    kind: str
    group: str
    received: tuple[tuple[int, torch.dtype], ...]  # The number of elements of each tensor.

    def __str__(self) -> str:
        sizes = ", ".join(f"{count} of {dtype}" for count, dtype in self.received) or "nothing"
        return f"{self.kind} on group {self.group!r}, receiving {sizes}"


class Transfer:
    """One started collective. Nothing may write to its `results`, as a rerun may need them."""

    def __init__(self, signature: Signature, results: Sequence[torch.Tensor]) -> None:
        self.signature, self.results = signature, tuple(results)
        self.work: Any = None
        self.error: Exception | None = None
        self.exchange: activity.Exchange | None = None
        self._versions: list[int] | None = None

    def wait(self) -> tuple[torch.Tensor, ...]:
        # Waiting twice for one of gloo's sends or receives would wait for a second message.
        work, self.work = self.work, None
        if work is not None:
            try:
                if self.exchange is None:
                    work.wait()
                else:
                    self.exchange.wait_for(work)
            except Exception as error:
                self.error = error
        if self.error is not None:
            raise self.error
        if self._versions is None:
            self._versions = self._present_versions()
        return self.results

    def is_overwritten(self) -> bool:
        """The user may be given a result, and write to it once the call is over."""
        return self._versions != self._present_versions()

    def _present_versions(self) -> list[int]:
        return [each._version for each in self.results if not each.is_inference()]


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.owed: deque[Transfer] = deque()
        self.made: list[Transfer] | None = None
        self.is_silent = False
        self.native_calls = 0  # Those under way to which the owed transfers belong.


ledger = _Ledger()


def begin(
    signature: Signature, launch: Callable[[Transfer], Any], buffers: Callable[[], Sequence[Any]]
) -> Transfer:
    """The owed transfer, or a new one: `launch` starts to fill its results and returns the work."""
    if ledger.is_silent:
        return Transfer(signature, buffers())
    if ledger.owed:
        transfer = take(signature)
    else:
        transfer = Transfer(signature, buffers())
        activity.thread.latest = None
        try:
            transfer.work = launch(transfer)
            transfer.exchange = activity.thread.latest
        except Exception as error:
            transfer.error = error
    if ledger.made is not None:
        ledger.made.append(transfer)
    return transfer


def take(signature: Signature) -> Transfer:
    if (first := ledger.owed[0].signature) != signature:
        raise _diverged(first, str(signature))
    return ledger.owed.popleft()


def _diverged(first: Signature, second: str) -> RuntimeError:
    return RuntimeError(
        f"thunderlab had to start this call again after it had communicated, and it took another "
        f"path: first {first}, but then {second}. Make the collectives depend only on the call's "
        "inputs, or move them out of the compiled function."
    )


def give_back(transfer: Transfer) -> None:
    """Latest first. Doing it twice does no harm, as capture's undo log requires."""
    if not ledger.owed or ledger.owed[0] is not transfer:
        ledger.owed.appendleft(transfer)


@contextmanager
def attempt(*, is_trial: bool = False) -> Iterator[None]:
    """What is transferred inside is owed to the next attempt, if this one raises or is a trial."""
    outer, made = ledger.made, list[Transfer]()
    ledger.made = made
    try:
        yield
    except Exception:
        is_trial = True
        raise
    finally:
        ledger.made = outer
        if is_trial:
            ledger.owed.extendleft(reversed(made))
        elif outer is not None:
            outer += made


def settle(*, succeeded: bool) -> None:
    """The call is over, so no later one may be handed what it has left."""
    if ledger.native_calls or not ledger.owed:
        return
    first = ledger.owed[0].signature
    ledger.owed.clear()
    if succeeded:
        raise _diverged(first, "no collective")


@contextmanager
def silenced() -> Iterator[None]:
    """Collective nodes give placeholders of the right types, and no other rank is involved."""
    before, ledger.is_silent = ledger.is_silent, True
    try:
        yield
    finally:
        ledger.is_silent = before
