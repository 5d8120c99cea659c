"""What a forward pass received from other ranks, kept in case autograd has to run it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from thunderlab.distributed.collectives import WAIT
from thunderlab.distributed.transfers import Transfer, ledger
from thunderlab.ir import Node, Trace, hint

# Eager would free these tensors, and few calls are ever run again.
MAX_BYTES = 16 * 2**20


class Received:
    """The `KeptEffects` of a trace that waits for collectives."""

    def __init__(self, waits: Sequence[Node]) -> None:
        size = sum(hint(value.tensor_type.nbytes) for node in waits for value in node.outputs)
        self._is_small = size <= MAX_BYTES

    @classmethod
    def of(cls, trace: Trace) -> Received | None:
        waits = [node for node in trace.nodes if node.op is WAIT]
        return cls(waits) if waits else None

    def keep(self) -> list[Transfer] | None:
        """To be taken before the forward pass, which fills it."""
        return ledger.made if self._is_small else None

    @contextmanager
    def again(self, kept: list[Transfer] | None) -> Iterator[None]:
        """The forward pass's collectives give what they gave before, and do not communicate."""
        if kept is None or any(each.is_overwritten() for each in kept):
            why = "were too large to keep" if kept is None else "have been overwritten"
            raise RuntimeError(
                "this gradient needs the compiled forward pass to run again, but the results of "
                f"its collectives {why}; call the function without thunderlab.jit"
            )
        before = ledger.owed.copy()
        ledger.owed.extendleft(reversed(kept))
        try:
            yield
        finally:
            ledger.owed = before
