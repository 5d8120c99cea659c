"""The int8 copies of weights: shared between kernels, and made again when a weight changes.

Unless a `WriteWatch` proves a weight unchanged, all of it is compared with its copy's checksums.
"""

from __future__ import annotations

import ctypes
import struct
import warnings
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch

from thunderlab.executors.gemm.launching import workers_for
from thunderlab.executors.gemm.write_watch import WriteWatch
from thunderlab.executors.kernel.launcher import READ_ADDRESS
from thunderlab.ops.quantised import quantise
from thunderlab.util.extents import span

# As in int8.c.
_STRIP, _PROBES = 16, 16
PROBE_CHANGED, PAGE_CHANGED = 4, 8

# No watch sees a write through a raw address that was taken earlier. So each use of a weight also
# sums one page of it, and all of it is seen within this many uses.
MAX_PAGES = 256
_SMALLEST_PAGE = 4096
_ELEMENTS_AT_ONCE = 1 << 18  # so that quantising needs no memory the size of the weight


class Packed(NamedTuple):
    """The addresses that the kernel reads, and the `memory` behind them."""

    levels: int
    scales: int
    fingerprint: int
    version: int | None
    token: Hashable | None  # of the watch, from before the weight was last read
    memory: tuple[object, ...]


class _Copy:
    """Of one window on a storage, which it must not keep alive."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.watch = WriteWatch(storage)
        self.packed: Packed | None = None


_copies: weakref.WeakValueDictionary[Hashable, _Copy] = weakref.WeakValueDictionary()


class Copies:
    """Those that one kernel has used. Each lasts as long as its weight and any such kernel."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self._take, self._name = library["take_fingerprint"], name
        self._differs = library.compare_fingerprint
        self._take.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Copy]]
        self._held = weakref.WeakKeyDictionary()

    def of(self, weight: torch.Tensor, is_suspect: bool) -> Packed:
        """Say `is_suspect` once the kernel has noted a change in some fingerprint."""
        storage = weight.untyped_storage()
        window = weight.storage_offset(), weight.shape, weight.stride()
        try:
            copy = self._held[storage][window]
        except KeyError:
            copy = _copies.setdefault((id(storage), window, weight.dtype), _Copy(storage))
            self._held.setdefault(storage, {})[window] = copy
        packed, version = copy.packed, None if weight.is_inference() else weight._version
        changes = (
            ctypes.c_int64.from_address(packed.fingerprint).value if is_suspect and packed else 0
        )
        token = copy.watch.token(weight)
        if packed is not None and packed.version == version and not changes:
            if token is not None and token == packed.token:
                return packed
            if self._matches(weight, packed):
                copy.packed = packed = packed._replace(token=token)
                return packed
        fingerprint = self._fingerprint(weight)
        levels, scales = _in_strips(weight)
        addresses = levels.data_ptr(), scales.data_ptr(), ctypes.addressof(fingerprint)
        copy.packed = packed = Packed(*addresses, version, token, (levels, scales, fingerprint))
        if changes == PAGE_CHANGED:
            self._warn_of_late_notice()
        return packed

    def _matches(self, weight: torch.Tensor, packed: Packed) -> bool:
        plan = struct.pack("q", workers_for(weight.numel()))
        addresses = struct.pack("2P", packed.fingerprint, getattr(weight, READ_ADDRESS)())
        return not self._differs(plan, addresses, torch.get_num_threads())

    def _fingerprint(self, weight: torch.Tensor) -> ctypes.Array[ctypes.c_char]:
        size = span(weight)
        page_size = -(-size // (MAX_PAGES * _SMALLEST_PAGE)) * _SMALLEST_PAGE
        header = struct.pack("5q", 0, size, weight.element_size(), page_size, 0)
        room = ctypes.create_string_buffer(header, len(header) + 4 * _PROBES + 8 * MAX_PAGES)
        self._take(room, getattr(weight, READ_ADDRESS)())
        return room

    def _warn_of_late_notice(self) -> None:
        warnings.warn(
            f"part of the weight `{self._name}` was changed through a raw address that was taken "
            f"earlier. Its int8 copy is renewed now, but up to {MAX_PAGES - 1} earlier uses may "
            "have read the old one. Call `data_ptr()` anew for each such write.",
            RuntimeWarning,
            stacklevel=2,
        )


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
