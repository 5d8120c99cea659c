"""Reuses the memory of large results, as the page faults of fresh memory cost more than a kernel.

The pool keeps a reference to each storage that it hands out, and hands it out again only when that
is the last reference: no tensor, view, NumPy array or pending backward pass can see the reuse.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import itertools
import math
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

_SMALLEST_POOLED = 128 << 10  # below this, malloc reuses memory by itself
_HUGE_PAGE = 2 << 20
_PROBES = 32
_SWEEPS_PER_DOUBLING = 32
_SPARE_FRACTION = 0.2  # what the pool may hold beyond the most that was in use at once
_SHARE_OF_MEMORY = 8
_SIZES_PER_DOUBLING = 8
_LOOSEST_FIT = 2  # a result that is kept pins at most this many times its size
_CPU = torch.device("cpu")

# Both are private. Without the first nothing is pooled; the second only skips the dispatcher.
_use_count = getattr(torch._C, "_storage_Use_Count", None)
_quick_empty = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cpu", None)
_CAN_POOL = _use_count is not None and hasattr(os, "sysconf")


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
    """No call costs more for the number of results that the user keeps."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_size: dict[int, deque[_Buffer]] = {}
        self.sizes: list[int] = []  # the keys of `by_size`, in order
        self.peak_in_use = 0
        self.growth_until_sweep = 0
        self.clock = itertools.count()

    def buffers(self) -> list[_Buffer]:
        return [buffer for same_size in self.by_size.values() for buffer in same_size]

    def take(self, nbytes: int, most: int = 0) -> torch.UntypedStorage:
        """Memory of `nbytes`, or the smallest that is idle up to `most`."""
        with self.lock:
            buffer = _pop_idle(self.by_size.get(nbytes))
            if buffer is None and most:
                buffer = self._pop_larger(nbytes, most)
            if buffer is None or not buffer.is_unchanged():
                self.growth_until_sweep -= nbytes
                if self.growth_until_sweep < 0:
                    self._sweep(nbytes)
                buffer = _Buffer(nbytes)
            if nbytes <= _limit():
                buffer.last_use = next(self.clock)
                self._keep(buffer)
            return buffer.storage

    def _pop_larger(self, nbytes: int, most: int) -> _Buffer | None:
        first = bisect.bisect(self.sizes, nbytes)
        for size in self.sizes[first : first + _PROBES]:
            if size > most:
                break
            if (buffer := _pop_idle(self.by_size[size])) is not None:
                return buffer
        return None

    def _keep(self, buffer: _Buffer) -> None:
        if buffer.nbytes not in self.by_size:
            self.by_size[buffer.nbytes] = deque()
            bisect.insort(self.sizes, buffer.nbytes)
        self.by_size[buffer.nbytes].append(buffer)

    def _sweep(self, nbytes: int) -> None:
        """Make room for `nbytes` by letting go of buffers: idle ones first, the oldest first."""
        buffers = sorted(self.buffers(), key=lambda buffer: (buffer.is_idle(), -buffer.last_use))
        held = nbytes + sum(buffer.nbytes for buffer in buffers)
        in_use = held - sum(buffer.nbytes for buffer in buffers if buffer.is_idle())
        self.peak_in_use = max(self.peak_in_use, in_use)
        while buffers and held > min(self.peak_in_use * (1 + _SPARE_FRACTION), _limit()):
            held -= buffers.pop().nbytes
        self.by_size, self.sizes = {}, []
        for buffer in sorted(buffers, key=lambda buffer: buffer.last_use):
            self._keep(buffer)
        self.growth_until_sweep = held // _SWEEPS_PER_DOUBLING


def _pop_idle(same_size: deque[_Buffer] | None) -> _Buffer | None:
    """Tries the latest buffers, which may be in the CPU's cache, and then the oldest in turn."""
    if not same_size:
        return None
    for age in range(1, min(len(same_size), _PROBES) + 1):
        if (buffer := same_size[-age]).is_idle():
            del same_size[-age]
            return buffer
    for _ in range(min(len(same_size) - _PROBES, _PROBES)):
        if (buffer := same_size.popleft()).is_idle():
            return buffer
        same_size.insert(len(same_size) - _PROBES, buffer)
    return None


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
    if nbytes < _SMALLEST_POOLED or not _CAN_POOL:
        return functools.partial(_unpooled, shape, strides, dtype)
    blank = functools.partial(_unpooled, (0,), (1,), dtype)

    def allocate() -> torch.Tensor:
        return blank().set_(_pool.take(nbytes), 0, shape, strides)

    return allocate


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor whose size only the call knows. `strides` must leave no gaps.

    Its storage may be larger than it is, so that nearby sizes share memory.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST_POOLED or not _CAN_POOL:
        return _unpooled(shape, strides, dtype)
    step = (1 << nbytes.bit_length() - 1) // _SIZES_PER_DOUBLING
    storage = _pool.take(nbytes + -nbytes % step, nbytes * _LOOSEST_FIT)
    return _unpooled((0,), (1,), dtype).set_(storage, 0, shape, strides)


def _dispatched_empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)


_unpooled: Callable[..., torch.Tensor] = _quick_empty or _dispatched_empty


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
