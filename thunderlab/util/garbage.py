"""Makes Python's garbage collector run seldom while any thread compiles.

Compiling makes millions of objects, and keeps them. At Python's usual pace, searching those again
and again for cycles takes a quarter of its time. The collector stays on, for the user's own cycles.
"""

from __future__ import annotations

import gc
import threading

from thunderlab.util.locks import reentrant_lock

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _Pace:
    def __init__(self) -> None:
        self.lock = reentrant_lock()
        self.threads: set[int] = set()
        self.usual: int | None = None  # The threshold that ours has replaced.


_pace = _Pace()


def collect_seldom() -> None:
    with _pace.lock:
        _pace.threads.add(threading.get_ident())
        if 0 < (usual := gc.get_threshold()[0]) < _OBJECTS_BETWEEN_COLLECTIONS:
            _pace.usual = usual
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def collect_as_usual() -> None:
    """A threshold that somebody has set meanwhile stays."""
    with _pace.lock:
        _pace.threads.discard(threading.get_ident())
        if not _pace.threads and _pace.usual is not None:
            if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
                gc.set_threshold(_pace.usual)
            _pace.usual = None
