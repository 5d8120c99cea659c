"""Decides how a loop nest meets the CPU: which loop is vectorised, and how threads share rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from thunderlab.executors.fusion.loops import Axis, LoopNest
from thunderlab.executors.fusion.ordering import accesses

# Where torch starts to use threads too. A forked child hangs on them no sooner than in eager.
_WORTH_THREADS = 1 << 15
_BLOCK = 2048  # keeps staged values in the L1 cache, and float sums short
_LANES = 16
_ENOUGH_UNITS = 16
_MOST_TASKS = 64
_ROWS_PER_TASK = 32
_MOST_PARTIALS = 1 << 18


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@dataclass(frozen=True)
class Schedule:
    """`vector` is the innermost loop, which runs `block` points at a time.

    It is the last inner axis, or, if `across_rows`, the last outer one: a block is then of many rows
    that advance together. A unit of work is one row, or one such block. Totals have a partial sum
    for each task, so their `tasks` are fixed and results do not depend on the number of threads.
    """

    vector: Axis
    across_rows: bool
    block: int
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    units: int
    tasks: int | None

    @property
    def blocks(self) -> int:
        return -(-self.vector.size // self.block)


def schedule(nest: LoopNest) -> Schedule:
    outer, inner = nest.outer, nest.inner
    across_rows = not inner or (bool(outer) and _is_better(nest, outer[-1], inner[-1]))
    if across_rows:
        vector, outer = (outer[-1], outer[:-1]) if outer else (Axis(torch.int64, 1), ())
    else:
        vector, inner = inner[-1], inner[:-1]
    is_large = points(nest.outer + nest.inner) > _WORTH_THREADS
    block = min(vector.size, _BLOCK)
    if across_rows and is_large and nest.inner:
        wanted = -(-_ENOUGH_UNITS // points(outer))
        block = min(block, max(vector.size // wanted // _LANES, 2) * _LANES, _BLOCK // 2)
    units = points(outer) * (-(-vector.size // block) if across_rows else 1)
    tasks = None if is_large and units > 1 else 1
    if tasks is None and any(store.total for store in nest.stores):
        columns = sum(1 if s.per_row else points(nest.inner) for s in nest.stores if s.total)
        wanted = min(points(nest.outer) // _ROWS_PER_TASK, _MOST_PARTIALS // columns, _MOST_TASKS)
        tasks = min(units, 1 << max(wanted, 4).bit_length() - 1)
    return Schedule(vector, across_rows, block, outer, inner, units, tasks)


def _is_better(nest: LoopNest, candidate: Axis, usual: Axis) -> bool:
    def strided_bytes(axis: Axis) -> int:
        return sum(size for index, size in accesses(nest) if abs(index.factor(axis)) > 1)

    if usual.size < _LANES // 2 <= candidate.size:
        return True
    return candidate.size >= _LANES // 2 and strided_bytes(candidate) < strided_bytes(usual)
