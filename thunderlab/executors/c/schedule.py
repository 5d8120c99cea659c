"""Decides how a loop nest meets the CPU: which loop is vectorised, and how threads share rows."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from thunderlab.executors.c.size_expressions import SizeVariables, blocks_in
from thunderlab.executors.c.unrolling import unrolled
from thunderlab.executors.fusion.indices import StepBuilder, index_of
from thunderlab.executors.fusion.loops import Axis, Divide, Index, LoopNest, Reduce, Step, points
from thunderlab.executors.fusion.ordering import accesses
from thunderlab.executors.fusion.size_symbols import may_exceed, typical
from thunderlab.executors.fusion.substitution import Substitution
from thunderlab.ir import is_symbolic

# Where torch starts to use threads too. A forked child hangs on them no sooner than in eager.
_WORTH_THREADS = 1 << 15
_BLOCK = 2048  # keeps staged values in the L1 cache, and float sums short
_LANES = 16
_SHORTEST_OPEN_BLOCK = 64  # a loop of unknown length costs more to enter
_PAGE = 1024  # floats
_ENOUGH_UNITS = 8
_MIN_TASKS = 4
_MAX_TASKS = 64
_ROWS_PER_TASK = 32
_MAX_PARTIALS = 1 << 18


@dataclass(frozen=True)
class Schedule:
    """`vector` is the innermost loop, which runs `block` points at a time.

    It is the last inner axis or, if `across_rows`, the last outer one: a block is then of many
    rows that advance together, and each `group` of them shares its reductions. `outer` and `inner`
    are the other axes. A unit of work is one row, or one such block. Totals have a partial sum for
    each task, so their `tasks` are fixed, and results do not depend on the number of threads.

    With symbolic sizes the call may decide `block`, which is then at most `longest_block`, and
    may use fewer than `tasks`.
    """

    nest: LoopNest
    vector: Axis
    across_rows: bool
    block: int
    longest_block: int
    group: int
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    units: int
    tasks: int | None

    @property
    def blocks(self) -> int:
        return blocks_in(self.vector.size, self.block)


def schedule(nest: LoopNest, sizes: SizeVariables) -> Schedule:
    if _has_short_groups(nest):
        return _across_rows(_with_groups_as_rows(nest), sizes, group=nest.inner[-1].size)
    nest = unrolled(nest)
    if (tiled := _with_transposed_axis_inside(nest)) is not None:
        return _across_rows(tiled, sizes, block=_LANES)
    if not nest.inner or (nest.outer and _is_better(nest, nest.outer[-1], nest.inner[-1])):
        work = typical(points(nest.outer + nest.inner))
        transposes = nest.inner and _strided_bytes(nest, nest.outer[-1]) > work
        return _across_rows(nest, sizes, 2 * _LANES if transposes else _BLOCK)
    *inner, vector = nest.inner
    block, rows = _at_most(vector, _BLOCK), points(nest.outer)
    tasks = _tasks(nest, rows)
    return Schedule(nest, vector, False, block, block, 1, nest.outer, (*inner,), rows, tasks)


def _at_most(vector: Axis, block: int) -> int:
    return block if may_exceed(vector.size, block) else vector.size


def _is_large(nest: LoopNest) -> bool:
    return may_exceed(points(nest.outer + nest.inner), _WORTH_THREADS)


def _across_rows(
    nest: LoopNest, sizes: SizeVariables, block: int = _BLOCK, group: int = 1
) -> Schedule:
    *outer, vector = nest.outer or (Axis(torch.int64, 1),)
    is_open = is_symbolic(points(nest.outer))
    if nest.inner:
        block = min(block, _BLOCK // 2)
    if nest.inner and not is_open:
        blocks = blocks_in(_ENOUGH_UNITS, points(outer)) if _is_large(nest) else 1
        block = min(block, max(blocks_in(vector.size, blocks), 2 * _LANES))
    step = math.lcm(_LANES, group)
    block = longest = _at_most(vector, block + -block % step)
    if nest.inner and is_open and longest > max(_SHORTEST_OPEN_BLOCK, step):
        share = sizes.text(blocks_in(vector.size, blocks_in(_ENOUGH_UNITS, points(outer))))
        wanted = f"(larger({share}, {_SHORTEST_OPEN_BLOCK}) + {step - 1}) / {step} * {step}"
        shared = f"smaller({wanted}, {longest})"
        block = sizes.define("block", f"{_worth_threads(nest, sizes)} ? {shared} : {longest}")
    units = points(outer) * blocks_in(vector.size, block)
    tasks = _tasks(nest, units)
    return Schedule(nest, vector, True, block, longest, group, (*outer,), nest.inner, units, tasks)


def _tasks(nest: LoopNest, units: int) -> int | None:
    """None for one to each thread."""
    if units == 1 or not _is_large(nest):
        return 1
    columns = sum(1 if s.per_row else points(nest.inner) for s in nest.stores if s.total)
    if not columns:
        return None
    wanted = min(_MAX_PARTIALS // columns, _MAX_TASKS)
    if not is_symbolic(rows := points(nest.outer)):
        wanted = min(wanted, rows // _ROWS_PER_TASK)
    tasks = 1 << (max(wanted, _MIN_TASKS).bit_length() - 1)
    return tasks if may_exceed(units, tasks) else units


def _worth_threads(nest: LoopNest, sizes: SizeVariables) -> str:
    return f"{sizes.text(points(nest.outer + nest.inner))} > {_WORTH_THREADS}"


def tasks_in_c(plan: Schedule, sizes: SizeVariables) -> str:
    """How many tasks a call makes, given its `threads`."""
    nest, tasks = plan.nest, str(plan.tasks or "threads")
    if plan.tasks == 1 or not is_symbolic(points(nest.outer + nest.inner)):
        return tasks
    if plan.tasks:
        wanted = f"larger({sizes.text(points(nest.outer))} / {_ROWS_PER_TASK}, {_MIN_TASKS})"
        tasks = f"smaller(power_of_two_in({wanted}), {tasks})"
    return f"{_worth_threads(nest, sizes)} ? smaller({tasks}, {sizes.text(plan.units)}) : 1"


def _strided_bytes(nest: LoopNest, axis: Axis) -> int:
    """Strides of whole pages count for more: they all fall into one set of the cache."""
    strides = [(typical(index.factor(axis)), size) for index, size in accesses(nest)]
    return sum(size * (4 if stride % _PAGE == 0 else 1) for stride, size in strides if stride > 1)


def _is_better(nest: LoopNest, candidate: Axis, usual: Axis) -> bool:
    if typical(candidate.size) < _LANES // 2:
        return False
    is_short = typical(usual.size) < _LANES // 2
    return is_short or _strided_bytes(nest, candidate) < _strided_bytes(nest, usual)


def _with_transposed_axis_inside(nest: LoopNest) -> LoopNest | None:
    """Walks a pointwise transposition in narrow strips, so that it uses all of each cache line."""
    if nest.inner or not _is_large(nest) or any(store.total for store in nest.stores):
        return None
    for index, size in accesses(nest):
        if typical(index.factor(nest.outer[-1])) < _LANES or size < typical(points(nest.outer)):
            continue
        for axis in nest.outer[:-1]:
            if index.factor(axis) in (1, -1) and typical(axis.size) >= _LANES:
                outer = tuple([other for other in nest.outer if other is not axis])
                stores = tuple([dataclasses.replace(s, per_row=False) for s in nest.stores])
                return dataclasses.replace(nest, outer=outer, inner=(axis,), stores=stores)
    return None


def _has_short_groups(nest: LoopNest) -> bool:
    """Whether rows lie interleaved in short runs, as in a channels-last group norm."""
    if len(nest.inner) < 2 or not nest.outer or any(store.total for store in nest.stores):
        return False
    rows, run = nest.outer[-1], nest.inner[-1]
    varying = [index for index, _ in accesses(nest) if index.factor(run)]
    return (
        not may_exceed(run.size, 4 * _LANES - 1)
        and all(index.factor(rows) == index.factor(run) * run.size for index in varying)
        and all(run in step.operand.axes for step in nest.steps if isinstance(step, Reduce))
    )


def _with_groups_as_rows(nest: LoopNest) -> LoopNest:
    """Joins the last outer axis and the last inner one into an outer axis."""
    steps = StepBuilder()
    (*slower, rows), (*rest, run) = nest.outer, nest.inner
    kept = {axis: steps.axis(axis.size) for axis in slower + rest}
    joined = steps.axis(rows.size * run.size)
    indices: dict[Step, Index] = {old: index_of(new) for old, new in kept.items()}
    for axis in (rows, run):
        digit = steps.make(Divide, torch.int64, index_of(joined), run.size, axis is run)
        indices[axis] = index_of(digit)
    inner = tuple([kept[axis] for axis in rest])
    outer = (*[kept[axis] for axis in slower], joined)
    return Substitution(steps, indices, inner).applied_to(nest, outer)
