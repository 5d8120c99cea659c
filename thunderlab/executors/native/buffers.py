"""Reuses the memory of large results, as the page faults of fresh memory cost more than a kernel.

Each result gets a storage of its own, of exactly its size, which borrows the start of a buffer and
holds a reference to it. A buffer is lent again only when the pool's reference is the last: no
tensor, view, NumPy array or pending backward pass can see the reuse, or the rest of the buffer.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import math
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

import torch

from thunderlab import _torch
from thunderlab.executors.native.memory import memory_limit
from thunderlab.executors.native.spare_pages import SparePages

_SMALLEST_POOLED = 128 << 10  # below this, malloc reuses memory by itself
_PROBES = 32
_SPARE_FRACTION = 0.05  # what the pool may hold beyond the most that was in use at once
_SHARE_OF_MEMORY = 8
_SIZES_PER_DOUBLING = 8
# A page that was moved is a mapping of its own, and Linux allows a process about 65,000.
_MAX_HELD_TO_MOVE_PAGES = 16 << 30
_SMALLEST_TO_GIVE_PAGES = 16 << 20  # malloc mostly keeps a smaller buffer's pages for the next
_LOOSEST_FIT = 2  # a result that is kept pins at most this many times its size
# A buffer is freed once it has been idle for so long, and a second more for each 512 MiB in the
# pool: then faulting it in again is cheap beside the pause. A small pool is not worth a thread.
_IDLE_SECONDS, _BYTES_PER_IDLE_SECOND, _WORTH_SWEEPING = 2.0, 512 << 20, 16 << 20
_CPU = torch.device("cpu")
_HEAD_WORDS = 8  # of a `c10::StorageImpl`, within which its size and flags lie
_TRIAL_BYTES = 1234

_use_count = _torch.storage_Use_Count
_slice_of = _torch.StorageBase.__getitem__  # type: ignore[misc]
# Inductor's allocation call, which skips the dispatcher.
_unpooled: Callable[..., torch.Tensor] = _torch.empty_strided_cpu


def _find_resizable_flag() -> int | None:
    """The offset of `resizable_` in a `c10::StorageImpl`. Nothing is pooled unless it is found.

    Torch makes the slice of a storage not resizable, and has no call to undo that. Setting the flag
    is safe: a slice has its base's allocator, so a resize copies it to new memory and lets go of
    the base. The flag is the second byte after the size, which a trial slice has to confirm.
    """
    base = torch.UntypedStorage(_TRIAL_BYTES + 1, device=_CPU)
    part = _slice_of(base, slice(_TRIAL_BYTES))
    ours, theirs = ((ctypes.c_int64 * _HEAD_WORDS).from_address(s._cdata) for s in (part, base))
    sizes = [at for at in range(_HEAD_WORDS - 1) if ours[at] == _TRIAL_BYTES == theirs[at] - 1]
    if len(sizes) != 1:
        return None
    offset = 8 * (sizes[0] + 1) + 1
    flag, of_base = (ctypes.c_uint8.from_address(s._cdata + offset) for s in (part, base))
    if (flag.value, of_base.value, part.resizable()) != (0, 1, False):
        return None
    flag.value = 1
    is_confirmed = part.resizable()
    flag.value = 0
    return offset if is_confirmed else None


_RESIZABLE_AT = _find_resizable_flag()
_flag_at = ctypes.c_bool.from_address


class _Buffer:
    __slots__ = ("handle", "is_recent", "nbytes", "storage")

    def __init__(self, nbytes: int, spare: SparePages) -> None:
        self.storage = torch.UntypedStorage(nbytes, device=_CPU)
        self.nbytes, self.handle = nbytes, self.storage._cdata
        self.is_recent = True  # It has been in use since the last sweep.
        spare.give_to(self.storage.data_ptr(), nbytes)

    def is_idle(self) -> bool:
        return _use_count(self.handle) == 1


class _Pool:
    """No call costs more, on average, for the number of results that the user keeps."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.buffers: OrderedDict[_Buffer, None] = OrderedDict()  # the last seen in use comes last
        self.by_size: dict[int, deque[_Buffer]] = {}
        self.sizes: list[int] = []  # the keys of `by_size`, in order
        self.held = self.budget = 0
        self.spare = SparePages()  # They fill no more than what `held` leaves of the budget.
        self.is_swept = False

    def take(self, nbytes: int, capacity: int, most: int = 0) -> torch.UntypedStorage:
        """`nbytes` in a buffer of `capacity`, or in the smallest that is idle up to `most`.

        Resizing or sharing the storage moves it to other memory, and gives the buffer back.
        """
        with self.lock:
            same_size = self.by_size.get(capacity)
            if same_size and _use_count(same_size[-1].handle) == 1:  # the usual case, inlined
                buffer: _Buffer | None = same_size[-1]
            else:
                buffer = _pick_idle(same_size)
            if buffer is None and most:
                buffer = self._pick_larger(capacity, most)
            if buffer is not None:
                self.buffers.move_to_end(buffer)
                buffer.is_recent = True
            elif capacity > _limit():
                return _Buffer(nbytes, self.spare).storage
            else:
                if self.held + capacity > self.budget:
                    self._make_room(capacity)
                self._keep(buffer := _Buffer(capacity, self.spare))
                self.spare.trim(self.budget - self.held)
            storage: torch.UntypedStorage = _slice_of(buffer.storage, slice(nbytes))
        _flag_at(storage._cdata + _RESIZABLE_AT).value = True
        return storage

    def _pick_larger(self, nbytes: int, most: int) -> _Buffer | None:
        first = bisect.bisect(self.sizes, nbytes)
        for size in self.sizes[first : first + _PROBES]:
            if size > most:
                break
            if (buffer := _pick_idle(self.by_size[size])) is not None:
                return buffer
        return None

    def _make_room(self, nbytes: int) -> None:
        """Let go of idle buffers, the oldest first. The budget grows only once there are none."""
        buffers = self.buffers
        for _ in range(len(buffers)):
            if (oldest := next(iter(buffers))).is_idle():
                if oldest.nbytes >= _SMALLEST_TO_GIVE_PAGES and self.held < _MAX_HELD_TO_MOVE_PAGES:
                    self.spare.take_from(oldest.storage.data_ptr(), oldest.nbytes)
                self._drop(oldest)
                if self.held + nbytes <= self.budget:
                    return
            else:
                buffers.move_to_end(oldest)
        self.budget = min(int((self.held + nbytes) * (1 + _SPARE_FRACTION)), _limit())
        while buffers and self.held + nbytes > _limit() / (1 + _SPARE_FRACTION):
            self._drop(next(iter(buffers)))

    def _keep(self, buffer: _Buffer) -> None:
        if buffer.nbytes not in self.by_size:
            self.by_size[buffer.nbytes] = deque()
            bisect.insort(self.sizes, buffer.nbytes)
        self.by_size[buffer.nbytes].append(buffer)
        self.buffers[buffer] = None
        self.held += buffer.nbytes
        if self.held >= _WORTH_SWEEPING and not self.is_swept:
            self.is_swept = True
            sweeper = threading.Thread(
                target=_sweep_from_time_to_time,
                args=(weakref.ref(self),),
                name="thunderlab buffer pool",
                daemon=True,
            )
            with contextlib.suppress(RuntimeError):  # Python is exiting, or is out of threads.
                sweeper.start()

    def sweep(self) -> None:
        """Free the buffers that nobody has used since the last sweep."""
        with self.lock:
            before = self.held
            for buffer in list(self.buffers):
                was_recent, buffer.is_recent = buffer.is_recent, not buffer.is_idle()
                if not (was_recent or buffer.is_recent):
                    self._drop(buffer)
            self.spare.trim(0)
            self.budget -= before - self.held
            self.is_swept = self.held >= _WORTH_SWEEPING

    def _drop(self, buffer: _Buffer) -> None:
        del self.buffers[buffer]
        self.held -= buffer.nbytes
        self.by_size[buffer.nbytes].remove(buffer)
        if not self.by_size[buffer.nbytes]:
            del (
                self.by_size[buffer.nbytes],
                self.sizes[bisect.bisect_left(self.sizes, buffer.nbytes)],
            )


def _sweep_from_time_to_time(reference: weakref.ref[_Pool]) -> None:
    while (pool := reference()) is not None:
        with pool.lock:
            pool.sweep()
            if not pool.is_swept:
                return
        seconds = _IDLE_SECONDS + pool.held / _BYTES_PER_IDLE_SECOND
        del pool  # `release` has to free it at once.
        time.sleep(seconds)


def _pick_idle(same_size: deque[_Buffer] | None) -> _Buffer | None:
    """Tries the latest buffers, which may be in the CPU's cache, and then the oldest in turn."""
    if not same_size:
        return None
    for age in range(1, min(len(same_size), _PROBES) + 1):
        if _use_count((buffer := same_size[-age]).handle) == 1:
            del same_size[-age]
            same_size.append(buffer)
            return buffer
    for _ in range(min(len(same_size) - _PROBES, _PROBES)):
        if (buffer := same_size.popleft()).is_idle():
            same_size.append(buffer)
            return buffer
        same_size.insert(len(same_size) - _PROBES, buffer)
    return None


_pool = _Pool()


@functools.cache
def _limit() -> int:
    return memory_limit() // _SHARE_OF_MEMORY


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """A function that returns an uninitialised CPU tensor. `strides` must leave no gaps."""
    shape, strides = tuple(shape), tuple(strides)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST_POOLED or _RESIZABLE_AT is None:
        return functools.partial(_unpooled, shape, strides, dtype)
    blank = functools.partial(_unpooled, (0,), (1,), dtype)

    def allocate() -> torch.Tensor:
        return blank().set_(_pool.take(nbytes, nbytes), 0, shape, strides)

    return allocate


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor whose size only the call knows. `strides` must leave no gaps.

    Nearby sizes share buffers.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST_POOLED or _RESIZABLE_AT is None:
        return _unpooled(shape, strides, dtype)
    step = (1 << nbytes.bit_length() - 1) // _SIZES_PER_DOUBLING
    storage = _pool.take(nbytes, nbytes + -nbytes % step, nbytes * _LOOSEST_FIT)
    return _unpooled((0,), (1,), dtype).set_(storage, 0, shape, strides)


def held_bytes() -> int:
    """The memory that the pool refers to, in use or not."""
    return _pool.held + _pool.spare.nbytes


def idle_bytes() -> int:
    """The memory that only the pool refers to."""
    with _pool.lock:
        idle = sum(buffer.nbytes for buffer in _pool.buffers if buffer.is_idle())
        return idle + _pool.spare.nbytes


def release() -> None:
    """Free the idle memory. What is in use is freed with its last tensor."""
    global _pool
    _pool = _Pool()


def release_with(owner: object) -> None:
    """`release` when `owner` is gone. Other functions take what they need again."""
    weakref.finalize(owner, release).atexit = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release)  # another thread may have held the lock
