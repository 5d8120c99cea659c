"""How a loop nest is shared among a GPU's programs, and the tilings worth timing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from thunderlab.executors.fusion.loops import Axis, Load, LoopNest, Reduce, Step, Store, points
from thunderlab.ir import is_symbolic

# The widest row that is kept in registers: always, and as an option that has to win on time.
_RESIDENT = 8192
_RESIDENT_AT_MOST = 32768
# Below this many points, a second launch costs more than idle processors do.
_SPLIT_POINTS_PER_PROCESSOR = 512
# A symbolic size is tiled as a large one: masked lanes cost a small call little.
_SYMBOLIC_SIZE = 1 << 20
ONE_BLOCK_EACH = 2**31 - 1


@dataclass(frozen=True)
class Workload:
    """What one kernel computes: a loop nest whose tensors are named.

    `partial_results` gives what a `Reduce` combines in place of its operand, in the kernel that
    finishes a split reduction. `part` is an axis that counts the programs sharing a reduction.
    With symbolic sizes, no call has more than `most_columns` inner points, and `splits_rows` says
    whether the calls have few, long rows.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    checks: tuple[Step, ...] = ()
    partial_results: Mapping[Step, Step] = field(default_factory=dict)
    part: Axis | None = None
    most_columns: int | None = None
    splits_rows: bool = False

    def reads(self, step: Step) -> tuple[Step, ...]:
        return (self.partial_results[step],) if step in self.partial_results else step.reads

    def steps(self) -> list[Step]:
        """All that the stores and checks need, each after what it reads."""
        roots = [step for store in self.stores for step in (*store.index.steps, store.value)]
        return self.needed_for([*roots, *self.checks], ())

    def needed_for(self, roots: Iterable[Step], known: Iterable[Step]) -> list[Step]:
        order, seen = [], set(known)
        stack = [(root, False) for root in reversed(list(roots))]
        while stack:
            step, is_ready = stack.pop()
            if is_ready:
                order.append(step)
            elif step not in seen:
                seen.add(step)
                stack += [(step, True), *((read, False) for read in reversed(self.reads(step)))]
        return order

    def reductions(self) -> list[Reduce]:
        return [step for step in self.steps() if isinstance(step, Reduce)] if self.inner else []


def work_of(nest: LoopNest, most_columns: int | None = None, splits_rows: bool = False) -> Workload:
    """Its tensors are `in0`, ... and `out0`, ..."""
    inputs = tuple(f"in{number}" for number in range(len(nest.inputs)))
    outputs = tuple(f"out{number}" for number in range(len(nest.outputs)))
    loops = nest.outer, nest.inner, nest.stores, nest.checks
    return Workload(inputs, outputs, *loops, most_columns=most_columns, splits_rows=splits_rows)


@dataclass(frozen=True)
class BlockRange:
    """Axes taken as one range, in blocks. Each of `programs` loops over its share of the blocks.

    If the size is symbolic, `programs` is a limit or `ONE_BLOCK_EACH`, and `is_one_block` promises
    that every call fits a block.
    """

    axes: tuple[Axis, ...]
    block: int
    programs: int
    is_one_block: bool = False

    @property
    def size(self) -> int:
        return points(self.axes)

    @property
    def loops(self) -> bool:
        if is_symbolic(self.size):
            return self.programs != ONE_BLOCK_EACH and not self.is_one_block
        return self.programs * self.block < self.size


@dataclass(frozen=True)
class Tiling:
    rows: BlockRange
    columns: BlockRange
    warps: int


def _size(axes: Iterable[Axis]) -> int:
    """A magnitude, which is exact unless an axis is symbolic."""
    return math.prod(_SYMBOLIC_SIZE if is_symbolic(axis.size) else axis.size for axis in axes)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _span(
    axes: tuple[Axis, ...], block: int, programs: int | None = None, most: int | None = None
) -> BlockRange:
    """Without a limit on `programs`, each takes one block. `most` bounds a symbolic size."""
    if is_symbolic(points(axes)):
        if most is not None and most <= block:
            return BlockRange(axes, _power_of_two(most), 1, is_one_block=True)
        return BlockRange(
            axes, max(block, 1), ONE_BLOCK_EACH if programs is None else max(programs, 1)
        )
    block = min(max(block, 1), _power_of_two(_size(axes)))
    blocks = -(-_size(axes) // block)
    if programs is None:
        return BlockRange(axes, block, blocks)
    rounds = -(-blocks // max(programs, 1))
    return BlockRange(axes, block, -(-blocks // rounds))


def _tiling(rows: BlockRange, columns: BlockRange, per_thread: int) -> Tiling:
    return Tiling(rows, columns, min(max(rows.block * columns.block // (32 * per_thread), 1), 32))


def _fastest_axes(work: Workload) -> list[Axis]:
    """For each of the largest loads, the axis along which it reads neighbouring elements."""
    loads = [step for step in work.steps() if isinstance(step, Load)]
    largest = max((_size(load.axes) for load in loads), default=0)
    return [
        step
        for load in loads
        for step, factor in load.index.terms
        if isinstance(step, Axis) and factor in (1, -1) and 8 * _size(load.axes) >= largest
    ]


def _pointwise(work: Workload, processors: int) -> Iterator[Tiling]:
    axes = work.outer + work.inner
    transposed = [axis for axis in _fastest_axes(work) if axis is not axes[-1]]
    if transposed or (work.outer and work.inner):
        cut = len(work.outer) if work.inner else axes.index(transposed[0]) + 1
        for width, area in ((64, 4096), (32, 1024)) if transposed else ((1024, 1024), (256, 2048)):
            columns = _span(axes[cut:], max(width, area // _power_of_two(_size(axes[:cut]))))
            yield _tiling(
                _span(axes[:cut], area // columns.block), columns, 8 if area < 4096 else 16
            )
    elif _size(axes) < 1024 * processors:
        yield _tiling(_span(axes, 256), _span((), 1), 2)
    else:
        for block, per_thread in ((1024, 8), (2048, 16), (1024, 4)):
            yield _tiling(_span(axes, block), _span((), 1), per_thread)
        if len(axes) > 1 and _size(axes[-1:]) >= 64:
            # In two dimensions, what is the same along a row is loaded and computed once.
            columns = _span(axes[-1:], 2048)
            yield _tiling(_span(axes[:-1], 2048 // columns.block), columns, 16)


def _column_totals(work: Workload, processors: int) -> Iterator[Tiling]:
    """No row is reduced, so programs may share a row as well as the rows."""
    for width, area, waves in ((128, 4096, 4), (512, 2048, 4), (64, 8192, 2)):
        columns = _span(work.inner, width)
        programs = waves * processors // columns.programs
        if _size(work.outer) * columns.block <= 4 * area:
            programs = 1
        yield _tiling(_span(work.outer, area // columns.block, programs), columns, 16)


def can_split(work: Workload) -> bool:
    """Whether programs may share a row: nothing at a point waits for the row's reductions."""
    at_points = [store for store in work.stores if not store.per_row]
    return (
        not work.partial_results
        and all(reduction.depth == 1 for reduction in work.reductions())
        and not any(store.total or store.value.depth for store in at_points)
        and not any(check.depth for check in work.checks)
    )


def gains_by_split(unsplit: Tiling, height: int, width: int, processors: int) -> bool:
    """Whether rows of these sizes are too few to fill the device, and long enough to share."""
    is_large = height * width >= _SPLIT_POINTS_PER_PROCESSOR * processors
    is_few = -(-height // unsplit.rows.block) < processors
    return is_few and is_large and width > unsplit.columns.block


def _reductions(work: Workload, processors: int) -> Iterator[Tiling]:
    height, length = _size(work.outer), work.most_columns or _size(work.inner)
    width, is_static = _power_of_two(length), not is_symbolic(points(work.outer + work.inner))
    totals = [store for store in work.stores if store.total]
    keeps_columns = any(not store.per_row for store in totals)
    fastest = _fastest_axes(work)
    is_strided = bool(fastest) and not set(fastest).intersection(work.inner)

    def tiled(row_block: int, column_block: int, per_thread: int, waves: int = 4) -> Tiling:
        rows = _span(work.outer, row_block)
        columns = _span(work.inner, column_block, 1, work.most_columns)
        gains = is_static and gains_by_split(Tiling(rows, columns, 1), height, length, processors)
        if (gains or work.splits_rows) and can_split(work):
            row_programs = 1 if rows.programs == ONE_BLOCK_EACH else rows.programs
            sharers = waves * processors // row_programs
            if not is_symbolic(columns.size):
                sharers = min(sharers, columns.size // (2 * columns.block))
            columns = _span(work.inner, column_block, sharers)
        elif totals and not (keeps_columns and columns.loops):
            is_small = rows.programs <= 4
            rows = _span(work.outer, row_block, 1 if is_small else waves * processors)
        return _tiling(rows, columns, per_thread)

    if is_strided:
        for row_block, area in ((64, 4096), (16, 4096), (128, 2048)):
            if height < 16 * processors and work.partial_results:
                row_block //= 4
            row_block = min(row_block, _power_of_two(height))
            yield tiled(max(row_block, 256 // width), area // row_block, 16)
    elif width <= _RESIDENT:
        # Enough programs to fill the device come before large tiles.
        most_rows = _power_of_two(-(-height // (2 * processors)))
        options = [(2048, 16, 4), (1024, 8, 2), (4096, 32, 4)]
        if keeps_columns:
            options = [(2048, 16, 2), (2048, 8, 2), (4096, 16, 4), (2 * width, 16, 1)]
        for area, per_thread, waves in options:
            yield tiled(min(area // width, most_rows), width, per_thread, waves)
    elif keeps_columns:
        yield tiled(8, 512, 16)
    else:
        yield tiled(1, 4096, 8)
        yield tiled(1, 2048, 16)
        yield tiled(1, 8192, 16)
        if height >= processors:
            # With one program on each processor, a row's second pass still finds it in the cache.
            yield tiled(1, width, 32) if width <= _RESIDENT_AT_MOST else tiled(1, 16384, 16)


def tilings(work: Workload, processors: int) -> list[Tiling]:
    """The likeliest first. `processors` is the device's number of multiprocessors."""
    if work.reductions():
        found = _reductions(work, processors)
    elif any(store.total for store in work.stores):
        found = _column_totals(work, processors)
    else:
        found = _pointwise(work, processors)
    return list(dict.fromkeys(found))
