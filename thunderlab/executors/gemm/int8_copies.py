"""The int8 copies of weights: shared between kernels, and made again when a weight changes.

Unless a `WriteWatch` proves a weight unchanged, all of it is compared with its copy's checksums.
"""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch

from thunderlab.executors.gemm.launching import workers_for
from thunderlab.executors.gemm.write_watch import WriteWatch
from thunderlab.ops.quantised import quantise
from thunderlab.util import phases
from thunderlab.util.extents import span

_STRIP, _BLOCKS = 16, 256  # as in int8.c
_ELEMENTS_AT_ONCE = 1 << 18  # so that quantising needs no memory the size of the weight


class Packed(NamedTuple):
    """A quantised weight, and what shows whether it is still current."""

    levels: torch.Tensor
    scales: torch.Tensor
    checksums: bytes
    token: Hashable | None  # of the watch, from before the weight was last read


class _Copy:
    """The int8 copy of one view of a storage, which it must not keep alive."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.size = span(weight)
        self.end = int(weight.storage_offset()) * weight.itemsize + self.size
        self.watch: WriteWatch | None = None
        self.packed: Packed | None = None

    def token(self, weight: torch.Tensor) -> Hashable | None:
        watch, address = self.watch, weight.data_ptr()
        if watch is None or watch.address != address:
            watch = self.watch = WriteWatch(address, self.size)
        # A GPU writes to pinned memory without the page table.
        return None if weight.is_pinned() else watch.token()


_copies: weakref.WeakValueDictionary[Hashable, _Copy] = weakref.WeakValueDictionary()


def _key(weight: torch.Tensor) -> Hashable:
    view = weight.storage_offset(), weight.shape, weight.stride()
    return id(weight.untyped_storage()), view, weight.dtype


def copy_held_for(weight: torch.Tensor) -> Packed | None:
    """The copy that some kernel has made of it, if any. It is neither made nor checked here."""
    copy = _copies.get(_key(weight))
    return None if copy is None else copy.packed


class Copies:
    """The copies that one kernel has used. Each lasts as long as its weight and any such kernel."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self._take_checksums, self._name = library.take_checksums, name
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Copy]]
        self._held = weakref.WeakKeyDictionary()

    def of(self, weight: torch.Tensor) -> Packed:
        storage = weight.untyped_storage()
        view = weight.storage_offset(), weight.shape, weight.stride()
        try:
            copy = self._held[storage][view]
        except KeyError:
            copy = _copies.setdefault(_key(weight), _Copy(weight))
            self._held.setdefault(storage, {})[view] = copy
        if storage.nbytes() < copy.end:
            raise RuntimeError(f"the storage of the weight `{self._name}` was freed or shrunk")
        if (packed := copy.packed) is None:
            with phases.compiling():
                return self._renewed(copy, weight, copy.token(weight))
        token = copy.token(weight)
        if token is not None and token == packed.token:
            return packed
        return self._renewed(copy, weight, token)

    def _renewed(self, copy: _Copy, weight: torch.Tensor, token: Hashable | None) -> Packed:
        packed, checksums = copy.packed, self._checksums(weight, copy.size)
        if packed is not None and packed.checksums == checksums:
            copy.packed = packed = packed._replace(token=token)
        else:
            copy.packed = packed = Packed(*_in_strips(weight), checksums, token)
        return packed

    def _checksums(self, weight: torch.Tensor, size: int) -> bytes:
        sums = (ctypes.c_uint64 * _BLOCKS)()
        plan = struct.pack("2q", workers_for(weight.numel()), size)
        addresses = struct.pack("2P", weight.data_ptr(), ctypes.addressof(sums))
        self._take_checksums(plan, addresses, torch.get_num_threads())
        return bytes(sums)


def _in_strips(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels and the scales as the kernel reads them, filled up with rows of zeros."""
    outputs, depth = weight.shape
    count = -(-outputs // _STRIP)
    strips = weight.new_zeros((count, depth, _STRIP), dtype=torch.int8)
    scales = weight.new_zeros(count * _STRIP, dtype=torch.float32)
    step = max(1, _ELEMENTS_AT_ONCE // (_STRIP * depth)) * _STRIP
    for start in range(0, outputs, step):
        levels, column = quantise(weight[start : start + step])
        scales[start : start + len(column)] = column[:, 0]
        rows = torch.nn.functional.pad(levels.to(torch.int8), (0, 0, 0, -len(levels) % _STRIP))
        strips[start // _STRIP : (start + step) // _STRIP] = rows.unflatten(0, (-1, _STRIP)).mT
    return strips, scales
