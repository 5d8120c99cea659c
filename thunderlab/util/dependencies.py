"""Lets a pass say what it has read beside its trace, for `runtime/store/`, which skips passes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Dependencies:
    """`answers` holds, by a module-level function and its argument, what that returned."""

    answers: dict[tuple[Callable[[Any], Any], Hashable], Any] = field(default_factory=dict)
    may_be_stored: bool = True


class _Thread(threading.local):
    current: Dependencies | None = None


_thread = _Thread()


@contextmanager
def collecting() -> Iterator[Dependencies]:
    outer = _thread.current
    try:
        _thread.current = found = Dependencies()
        yield found
    finally:
        _thread.current = outer


def depend_on(function: Callable[[Any], Any], argument: Hashable, answer: Any) -> None:
    """What is being compiled may be loaded only where `function(argument) == answer`."""
    if _thread.current is not None:
        _thread.current.answers[function, argument] = answer


def forbid_storing() -> None:
    """After a failure that may not recur, or a warning that each process has to give."""
    if _thread.current is not None:
        _thread.current.may_be_stored = False
