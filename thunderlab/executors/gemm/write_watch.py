"""Proves, without reading a weight, that nothing has written to it: Linux's page table says so.

A tensor's version misses `.data`, NumPy and fused optimizers. Torch's copy-on-write mark misses raw
addresses, and a storage that is resized while it has the mark fails an assertion of torch's. The
page table sees every write of this process, and the tensor stays as it was.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Hashable

from thunderlab.executors.native import page_table

_watches: weakref.WeakSet[WriteWatch] = weakref.WeakSet()
_lock = threading.Lock()


class WriteWatch:
    """Watches `size` bytes at `address`, which must be valid whenever `token` is called."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        # The first and last page may hold other data too, so our bytes there are compared.
        self._start = address + min(-address % mmap.PAGESIZE, size)
        self._end = max((address + size) // mmap.PAGESIZE * mmap.PAGESIZE, self._start)
        self._epoch: object | None = None  # replaced whenever the record of writes is cleared
        self._files: list[str] | None = []  # None if the memory is shared
        self._is_tracked = True
        weakref.finalize(self, page_table.stop_tracking, self._start, self._end).atexit = False

    def token(self) -> Hashable | None:
        """If it equals an earlier one, the bytes have not changed since. None proves nothing."""
        with _lock, contextlib.suppress(OSError):
            if self._files is not None and self._start < self._end and self._pages_are_clean():
                head = ctypes.string_at(self.address, self._start - self.address)
                tail = ctypes.string_at(self._end, self.address + self.size - self._end)
                return self._epoch, head, tail, *map(_file_state, self._files)
        return None

    def _pages_are_clean(self) -> bool:
        pages = self._start, self._end
        if self._epoch is None or (self._is_tracked and not page_table.is_unwritten(*pages)):
            self._start_epoch()
        if self._files is None:
            return False
        return self._is_tracked or (bool(self._files) and page_table.shows_its_file(*pages))

    def _start_epoch(self) -> None:
        pages = self._start, self._end
        self._files = None  # It stays so if the next line raises.
        self._files = page_table.files_mapped_privately(*pages)
        if self._files is not None and not page_table.is_unwritten(*pages):
            for other in _watches:  # Clearing the record would hide a write from them.
                if other._is_tracked and other._start < self._end and self._start < other._end:
                    other._epoch = None
            self._is_tracked = page_table.track_writes(*pages)
        self._epoch = object()
        _watches.add(self)


def _file_state(path: str) -> tuple[int, int, int]:
    """A change of the file shows through in the pages that this process has not written."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_ctime_ns


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # Another thread may have held it.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
