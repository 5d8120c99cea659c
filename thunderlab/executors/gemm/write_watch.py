"""Proves, without reading a weight, that nothing has written to it.

A tensor's version misses `.data`, NumPy and fused optimizers. Two things do not:

- Torch's copy-on-write mark, which a storage loses whenever its address is given out for writing.
- For a checkpoint that is mapped from its file, the page table: a written page leaves the file.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Hashable

import torch

from thunderlab import _torch
from thunderlab.executors.kernel.launcher import READ_ADDRESS
from thunderlab.util.extents import span

# The top byte of an entry in /proc/self/pagemap, for a page that is present and is a file's.
_FILE_PAGE = 0xA0
_FILE_PAGES = bytes(byte for byte in range(256) if byte & _FILE_PAGE == _FILE_PAGE)

_is_marked = _torch.is_cow_tensor


class _Mark:
    """A storage's. All windows on it share this, as renewing the mark for one hides a write."""

    token: object | None = None
    is_refused = False  # Torch marks only memory that it allocated itself.


_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Mark] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class WriteWatch:
    """For one window on `storage`, which it does not keep alive."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._mark = _marks.setdefault(storage, _Mark())
        self._mapped: tuple[int, str | None] = 0, None  # an address, and the file that it shows

    def token(self, weight: torch.Tensor) -> Hashable | None:
        """If it equals an earlier one, the weight has not changed since. None proves nothing."""
        mark = self._mark
        if mark.is_refused:
            return self._file_token(weight)
        with _lock:
            if mark.token is None or not _is_marked(weight):
                mark.token = None
                if _is_sole_holder(weight):
                    try:
                        _torch.lazy_clone(weight)  # The clone dies at once, and the mark stays.
                        mark.token = object()
                    except RuntimeError:
                        mark.is_refused = True
            return mark.token

    def _file_token(self, weight: torch.Tensor) -> Hashable | None:
        start, size = getattr(weight, READ_ADDRESS)(), span(weight)
        with contextlib.suppress(OSError):  # Only Linux has these files.
            if self._mapped[0] != start:
                self._mapped = start, None
                self._mapped = start, _privately_mapped_file(start, start + size)
            if (path := self._mapped[1]) is not None and _shows_its_file(start, size):
                status = os.stat(path)
                return start, status.st_ino, status.st_size, status.st_ctime_ns
        return None


def _is_sole_holder(weight: torch.Tensor) -> bool:
    """Another tensor on its storage may be behind an array, which has its address already."""
    base = weight if weight._base is None else weight._base
    views, storage = int(base is not weight), weight.untyped_storage()
    tensors = _torch.storage_Use_Count(storage._cdata) - 1
    return bool(tensors == base._use_count() == 1 + views)  # type: ignore[attr-defined]


def _privately_mapped_file(start: int, end: int) -> str | None:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            addresses, permissions, _, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            low, high = (int(each, 16) for each in addresses.split("-"))
            if low <= start and end <= high and permissions.endswith("p") and path and int(inode):
                return path[0] if os.stat(path[0]).st_ino == int(inode) else None
    return None


def _shows_its_file(start: int, size: int) -> bool:
    first, last = start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE
    table = os.open("/proc/self/pagemap", os.O_RDONLY)  # Not kept: a fork would read the parent's.
    try:
        entries = os.pread(table, 8 * (last - first + 1), 8 * first)
    finally:
        os.close(table)
    return len(entries) == 8 * (last - first + 1) and not entries[7::8].translate(None, _FILE_PAGES)
