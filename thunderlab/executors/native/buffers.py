"""Reuses the memory of large results, as the page faults of fresh memory cost more than a kernel.

The pool keeps a reference to each storage that it hands out, and hands it out again only when that
is the last reference: no tensor, view, NumPy array or pending backward pass can see the reuse.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence

import torch

_SMALLEST_POOLED = 128 << 10  # below this, malloc reuses memory by itself
_HUGE_PAGE = 2 << 20
_SPARE_FRACTION = 0.25  # what the pool may hold beyond the most that was in use at once
_SHARE_OF_MEMORY = 8
_CPU = torch.device("cpu")

# Both are private. Without the first nothing is pooled; the second only skips the dispatcher.
_use_count = getattr(torch._C, "_storage_Use_Count", None)
_quick_empty = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cpu", None)


class _Buffer:
    __slots__ = ("address", "last_use", "nbytes", "references", "storage")

    def __init__(self, nbytes: int) -> None:
        self.storage = torch.UntypedStorage(nbytes, device=_CPU)
        self.nbytes = nbytes
        self.address = self.storage.data_ptr()
        self.references = self._count_references()
        self.last_use = 0
        _ask_for_huge_pages(self.address, nbytes)

    def _count_references(self) -> tuple[int, int]:
        assert _use_count is not None
        return _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._count_references() == self.references

    def is_unchanged(self) -> bool:
        """False once its user resized it, or lent it to NumPy or to another process."""
        storage = self.storage
        same_memory = storage.data_ptr() == self.address and storage.nbytes() == self.nbytes
        return same_memory and storage.resizable()


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_size: dict[int, list[_Buffer]] = {}
        self.peak_in_use = 0
        self.clock = itertools.count()

    def buffers(self) -> list[_Buffer]:
        return [buffer for same_size in self.by_size.values() for buffer in same_size]

    def take(self, nbytes: int) -> torch.UntypedStorage:
        with self.lock:
            buffer = self._reuse(nbytes)
            if buffer is None:
                self._make_room(nbytes)
                buffer = _Buffer(nbytes)
            if nbytes <= _limit():
                buffer.last_use = next(self.clock)
                self.by_size.setdefault(nbytes, []).append(buffer)
            return buffer.storage

    def _reuse(self, nbytes: int) -> _Buffer | None:
        same_size = self.by_size.get(nbytes, [])
        # The latest first: it is the likeliest to be in the CPU's cache.
        for position in range(len(same_size) - 1, -1, -1):
            if same_size[position].is_idle() and (buffer := same_size.pop(position)).is_unchanged():
                return buffer
        return None

    def _make_room(self, nbytes: int) -> None:
        buffers = sorted(self.buffers(), key=lambda buffer: (not buffer.is_idle(), buffer.last_use))
        in_use = nbytes + sum(buffer.nbytes for buffer in buffers if not buffer.is_idle())
        self.peak_in_use = max(self.peak_in_use, in_use)
        allowed = min(self.peak_in_use * (1 + _SPARE_FRACTION), _limit())
        held = nbytes + sum(buffer.nbytes for buffer in buffers)
        for buffer in buffers:
            if held <= allowed:
                break
            held -= buffer.nbytes
            self.by_size[buffer.nbytes].remove(buffer)
            if not self.by_size[buffer.nbytes]:
                del self.by_size[buffer.nbytes]


_pool = _Pool()


@functools.cache
def _limit() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // _SHARE_OF_MEMORY


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """One fault then maps 2 MiB, not 4 KiB. It is advice, for this range alone."""
    if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % _HUGE_PAGE
        length = (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """A function that returns an uninitialised CPU tensor. `strides` must leave no gaps."""
    shape, strides = tuple(shape), tuple(strides)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST_POOLED or _use_count is None or not hasattr(os, "sysconf"):
        return _unpooled(shape, strides, dtype)
    blank = _unpooled((0,), (1,), dtype)

    def allocate() -> torch.Tensor:
        return blank().set_(_pool.take(nbytes), 0, shape, strides)

    return allocate


def _unpooled(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    if _quick_empty is None:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=_CPU)
    return functools.partial(_quick_empty, shape, strides, dtype)


def held_bytes() -> int:
    """The memory that the pool refers to, in use or not."""
    with _pool.lock:
        return sum(buffer.nbytes for buffer in _pool.buffers())


def idle_bytes() -> int:
    """The memory that only the pool refers to."""
    with _pool.lock:
        return sum(buffer.nbytes for buffer in _pool.buffers() if buffer.is_idle())


def release() -> None:
    """Free the idle memory. What is in use is freed with its last tensor."""
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release)  # another thread may have held the lock
