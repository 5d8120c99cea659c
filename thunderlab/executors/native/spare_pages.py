"""Moves huge pages from buffers that are dropped to new ones, so that Linux need not zero others.

A training step needs buffers of one set of sizes in its forward pass and of another in its backward
pass. Keeping both sets would raise its peak, and faulting each in again costs it several percent.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref

HUGE_PAGE = 2 << 20
_MAY_MOVE, _FIXED, _DONT_UNMAP = 1, 2, 4  # from linux/mman.h; the last needs Linux 5.7
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.madvise.argtypes = [address, size, ctypes.c_int]
    libc.munmap.argtypes = [address, size]
    libc.mremap.argtypes = [address, size, size, ctypes.c_int, address]
    libc.mremap.restype = address
    return libc


def _huge_pages_in(address: int, nbytes: int) -> range:
    if sys.platform != "linux" or nbytes < 2 * HUGE_PAGE:
        return range(0)
    return range(address + -address % HUGE_PAGE, address + nbytes - HUGE_PAGE + 1, HUGE_PAGE)


def _unmap(pages: list[int], keep: int = 0) -> None:
    while len(pages) > keep:
        _libc().munmap(pages.pop(), HUGE_PAGE)


class SparePages:
    """Each is a mapping of its own, so moving it over a part of a buffer cannot fail halfway."""

    def __init__(self) -> None:
        self._pages: list[int] = []
        weakref.finalize(self, _unmap, self._pages).atexit = False

    @property
    def nbytes(self) -> int:
        return len(self._pages) * HUGE_PAGE

    def take_from(self, address: int, nbytes: int) -> None:
        """That memory stays mapped, and reads as zeros."""
        for page in _huge_pages_in(address, nbytes):
            moved = _libc().mremap(page, HUGE_PAGE, HUGE_PAGE, _MAY_MOVE | _DONT_UNMAP, None)
            if moved != _FAILED:
                self._pages.append(moved)

    def give_to(self, address: int, nbytes: int) -> None:
        """Where the spare pages run out, a fault is to map 2 MiB too, not 4 KiB."""
        if not (pages := _huge_pages_in(address, nbytes)):
            return
        _libc().madvise(pages.start, len(pages) * HUGE_PAGE, mmap.MADV_HUGEPAGE)
        for page in pages[: len(self._pages)]:
            spare = self._pages.pop()
            if _libc().mremap(spare, HUGE_PAGE, HUGE_PAGE, _MAY_MOVE | _FIXED, page) == _FAILED:
                _unmap([spare])

    def trim(self, nbytes: int) -> None:
        _unmap(self._pages, max(nbytes, 0) // HUGE_PAGE)
