"""The real calls that a compilation has served, and who is watching them."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from thunderlab.ir import Sizes

if TYPE_CHECKING:
    from thunderlab.runtime.cache_entry import CacheEntry, Event
    from thunderlab.runtime.compiled import CompiledFunction
    from thunderlab.runtime.example_inputs import ExampleInputs
    from thunderlab.util.phases import Phase

MAX_COUNTED_SIZES = 256
# Other sizes must be this much more common before the inputs are copied again.
_MARGIN = 1.25

SizeKey = tuple[int, ...]


class CallObserver(Protocol):
    """Sees the calls of compiled functions on one thread."""

    def around_call(self, function: CompiledFunction, call: Callable[..., Any], *args: Any) -> Any:
        """Returns `call(*args)`."""

    def around_module(self, module: Any, method: Any, args: Any, kwargs: Any) -> Any:
        """Calls the bound method of a module that is left native."""

    def served(
        self,
        function: CompiledFunction,
        cache_entry: CacheEntry,
        inputs: Any,
        outputs: Any,
        seconds: float,
    ) -> None: ...

    def phase_starts(self, phase: Phase) -> None:
        """Inside a call that holds its own backward pass."""

    def update_starts(self, losses: Sequence[Any], gradients: Sequence[Any], written: Any) -> None:
        """Such a call is about to overwrite tensors in `written`. It may do so in several goes."""

    def compiled(self, function: CompiledFunction, cause: Event | None) -> None:
        """`cause` is None for the function's first compilation."""

    def fell_back(self, function: CompiledFunction, event: Event, target: Any) -> None:
        """`target` is about to run natively."""


class _Thread(threading.local):
    observer: CallObserver | None = None


thread = _Thread()
if hasattr(os, "register_at_fork"):  # A data loader's worker is no part of the run.
    os.register_at_fork(after_in_child=lambda: setattr(thread, "observer", None))

_ids = itertools.count()
_CLOSED = object()  # Stands for the observer once its run has ended.


def size_key(inputs: Sequence[Any]) -> SizeKey:
    """Take it before the call runs, which adds the sizes that depend on data."""
    return tuple(inputs[-1].values()) if inputs and type(inputs[-1]) is Sizes else ()


class Usage:
    """A cache entry's calls within one recorded run, or else since the last such run.

    `example_inputs` are those of a call at the most common sizes. Seconds leave out compiling.
    """

    def __init__(self, example_inputs: ExampleInputs, sizes: SizeKey) -> None:
        self.id = next(_ids)
        self.observer: object = thread.observer
        self.has_symbols = bool(sizes)
        self.example_inputs, self._example_sizes = example_inputs, sizes
        self.calls = 0
        self.forward_seconds = self.first_seconds = self.backward_seconds = 0.0
        self._counts: dict[SizeKey, int] = {}

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def calls_at_sizes(self) -> int:
        return self._counts.get(self._example_sizes, 0) if self._example_sizes else self.calls

    def _is_over(self) -> bool:
        observer = thread.observer
        return self.observer is _CLOSED or (observer is not None and observer is not self.observer)

    def close(self) -> None:
        self.observer = _CLOSED

    def wants_inputs(self, sizes: SizeKey) -> bool:
        """Whether a call starts a new usage, or makes `sizes` the usual ones. Larger win a tie."""
        if self._is_over():
            return True
        if sizes == self._example_sizes or self.example_inputs.is_freed:
            return False
        count, kept = self._counts.get(sizes, 0) + 1, self.calls_at_sizes
        if count == kept:
            return math.prod(sizes) >= 2 * math.prod(self._example_sizes) > 0
        return count > kept * _MARGIN

    def with_inputs(self, example_inputs: ExampleInputs, sizes: SizeKey) -> Usage:
        """The usage that the call counts for whose inputs were wanted."""
        if self._is_over():
            return Usage(example_inputs, sizes)
        self.example_inputs, self._example_sizes = example_inputs, sizes
        return self

    def note_sizes(self, sizes: SizeKey, seconds: float) -> None:
        """After the first call, and after each call with symbols."""
        if self.calls == 1:
            self.first_seconds = seconds
        if sizes:
            counts = self._counts
            counts[sizes] = counts.get(sizes, 0) + 1
            if len(counts) > MAX_COUNTED_SIZES:
                common = sorted(counts, key=counts.__getitem__)[-MAX_COUNTED_SIZES // 2 :]
                kept = (*common, self._example_sizes)
                self._counts = {key: counts[key] for key in kept if key in counts}
