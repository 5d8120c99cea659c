"""Writes the passes that a kernel makes over each row.

Every loop that computes is elementwise. What a reduction folds is staged in a small array and
combined afterwards, so the order of a sum is ours and not the compiler's.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from thunderlab.executors.c import expressions
from thunderlab.executors.c.carrying import SHORT_SUM, Carry, carry_back, carry_over
from thunderlab.executors.c.expressions import MEMORY_TYPES, POLYNOMIALS, VALUE_TYPES
from thunderlab.executors.c.inner_loops import InnerLoops, Result, never_overlaps
from thunderlab.executors.c.schedule import Schedule
from thunderlab.executors.c.size_expressions import blocks_in
from thunderlab.executors.fusion.loops import (
    Apply,
    Axis,
    Combine,
    Divide,
    Index,
    Load,
    Reduce,
    Step,
    Store,
    points,
)
from thunderlab.executors.fusion.size_symbols import may_exceed, typical
from thunderlab.ir import dense_strides, divides, is_symbolic

CACHE_LINE = 64
_MAX_KEPT_BYTES = 256 << 10  # on a thread's stack

_Form: TypeAlias = Literal["lanes", "folded", "single"]


@dataclass(frozen=True)
class Total:
    """A task's part of a store that combines rows: the C array `name`, over `axes`."""

    store: Store
    op: Combine
    name: str
    dtype: torch.dtype
    axes: tuple[Axis, ...]
    carry: Carry | None = None


@dataclass(frozen=True)
class _Sum:
    """A running reduction of `value`, into the C variable `target`, which is of `dtype`.

    Along the vector axis, values go to a target for each of the "lanes", or are "folded" into one;
    or there is only a "single" value.
    """

    value: Step
    op: Combine
    target: str
    dtype: torch.dtype
    form: _Form
    carry: Carry | None = None
    is_wide: bool = False  # `value` is a float, and each addition is of doubles


def row_major(axes: Sequence[Axis]) -> Index:
    return Index(tuple(zip(axes, dense_strides([axis.size for axis in axes]), strict=True)))


def running_dtype(op: Combine, dtype: torch.dtype, terms: int) -> torch.dtype:
    is_long = op == "sum" and dtype is torch.float32 and may_exceed(terms, SHORT_SUM)
    return torch.float64 if is_long else dtype


class Passes:
    def __init__(self, plan: Schedule, inner_loops: InnerLoops, totals: Sequence[Total]) -> None:
        self.plan, self.nest, self.totals = plan, plan.nest, totals
        self.inner_loops, self.code, self.size = inner_loops, inner_loops.code, inner_loops.size
        self.counter = inner_loops.names[plan.vector]
        self.blocked = may_exceed(plan.blocks, 1)
        self.lane = f"{self.counter} - start" if self.blocked else self.counter
        self.start, self.count = (
            ("start", "stop - start") if self.blocked else ("0", str(plan.block))
        )
        self.numbers = itertools.count()
        self.kept_bytes = 0
        self.room = 0  # the bytes of `room` in use: a task's memory for rows of symbolic length

    def units(self) -> None:
        """The loop over a task's units, from `first` to `last`."""
        head = "for (unsigned long unit = first; unit < last; unit++)"
        if is_symbolic(self.plan.units):
            self.counted_units(head)
            return
        with self.code.block(head):
            self.locate_unit()
            self.row()

    def counted_units(self, head: str) -> None:
        """Dividing by a size that is no constant would cost more than a short row does."""
        plan, code = self.plan, self.code
        counters = {self.inner_loops.names[axis]: self.size(axis.size) for axis in plan.outer}
        has_blocks = plan.across_rows and self.blocked
        counters |= {"piece": self.size(plan.blocks)} if has_blocks else {}
        slowest, *others = counters
        code.line(f"long {slowest} = first;")
        for name in reversed(others):
            code.line(f"long {name} = {slowest} % {counters[name]};")
            code.line(f"{slowest} /= {counters[name]};")
        carries = [total.carry for total in self.totals if total.carry]
        with code.block(head):
            carry_over(code, carries, "(unit - first)")
            if has_blocks:
                code.line(f"long start = piece * {self.size(plan.block)};")
                self.end_block()
            self.row()
            for name in reversed(others):
                code.line(f"if (++{name} < {counters[name]}) continue;")
                code.line(f"{name} = 0;")
            code.line(f"{slowest}++;")
        carry_back(code, carries, "last - first")

    def locate_unit(self) -> None:
        plan, faster = self.plan, self.plan.units
        for axis in plan.outer:
            wrap = "" if axis is plan.outer[0] else f" % {axis.size}"
            faster //= axis.size
            position = f"unit / {faster}" if faster > 1 else "unit"
            self.code.line(f"long {self.inner_loops.names[axis]} = {position}{wrap};")
        if plan.across_rows and self.blocked:
            self.code.line(f"long start = unit % {plan.blocks} * {plan.block};")
            self.end_block()

    def end_block(self) -> None:
        is_even = divides(self.plan.block, self.plan.vector.size)
        block, size = self.size(self.plan.block), self.size(self.plan.vector.size)
        shortened = "" if is_even else f" < {size} ? start + {block} : {size}"
        self.code.line(f"long stop = start + {block}{shortened};")

    def is_per_row(self, step: Step) -> bool:
        return step.axes.isdisjoint(self.nest.inner)

    def row(self) -> None:
        nest = self.nest
        reductions = [step for step in nest.steps if isinstance(step, Reduce)]
        stores = [store for store in nest.stores if not store.per_row]
        checks = [check for check in nest.checks if not self.is_per_row(check)]
        pending = [r.operand for r in reductions] + [store.value for store in stores] + checks
        for depth in sorted({step.depth for step in pending}):
            self.row_pass(
                [step for step in reductions if step.operand.depth == depth],
                [store for store in stores if store.value.depth == depth],
                [check for check in checks if check.depth == depth],
                [step for step in pending if step.depth > depth],
            )
        stores = [store for store in nest.stores if store.per_row]
        results, sums = self.outcomes(stores, [c for c in nest.checks if self.is_per_row(c)])
        if self.plan.across_rows:
            self.inner_loop(results, sums, {})
        else:
            self.inner_loops.once(results + [self.adding(each) for each in sums])

    def row_pass(
        self, reductions: list[Reduce], stores: list[Store], checks: list[Step], later: list[Step]
    ) -> None:
        code, plan = self.code, self.plan
        results, sums = self.outcomes(stores, checks)
        running = {step: self.start_reduction(step) for step in reductions}
        sums += running.values()
        roots = [each.value for each in results] + [each.value for each in sums]
        kept = {} if plan.across_rows else self.keep_for_later(roots, later)
        if plan.across_rows:
            self.keep_row_values(roots)
        carries = [each.carry for each in running.values() if each.carry]
        terms = f"terms{next(self.numbers)}" if carries else ""
        if carries:
            code.line(f"long {terms} = 0;")
        with self.inner_loops.loops(plan.inner), contextlib.ExitStack() as stack:
            if carries:
                carry_over(code, carries, terms)
                code.line(f"{terms}++;")
            if self.blocked and not plan.across_rows:
                size = self.size(plan.vector.size)
                head = f"for (long start = 0; start < {size}; start += {plan.block})"
                stack.enter_context(code.block(head))
                self.end_block()
            staged = self.inner_loop(
                results + [_assigning(*item) for item in kept.items()], sums, kept
            )
        carry_back(code, carries, terms)
        holds_whole_row = not (plan.across_rows or plan.inner or self.blocked)
        if holds_whole_row:
            kept |= {step: element for step, element in staged.items() if plan.vector in step.axes}
        self.inner_loops.held |= kept
        for step, each in running.items():
            if plan.group > 1:
                self.share_within_groups(each)
            narrowing = "" if each.dtype is step.dtype else "(float)"
            self.inner_loops.held[step] = narrowing + each.target

    def share_within_groups(self, each: _Sum) -> None:
        name, group = each.target.partition("[")[0], self.plan.group
        with self.code.block(f"for (long first = 0; first < {self.count}; first += {group})"):
            add = expressions.combined(each.op, each.dtype, f"{name}[first]", f"{name}[first + k]")
            self.code.line(f"for (long k = 1; k < {group}; k++) {add}")
            self.code.line(f"for (long k = 1; k < {group}; k++) {name}[first + k] = {name}[first];")

    def array(self, stem: str, dtype: torch.dtype, length: int) -> str:
        name = f"{stem}{next(self.numbers)}"
        self.code.line(f"_Alignas({CACHE_LINE}) {VALUE_TYPES[dtype]} {name}[{length}];")
        return name

    def start_reduction(self, step: Reduce) -> _Sum:
        plan = self.plan
        terms = points(plan.inner) * (1 if plan.across_rows else plan.blocks)
        dtype = running_dtype(step.op, step.dtype, terms)
        empty = expressions.identity(step.op, dtype)
        if plan.across_rows and plan.vector in step.axes:
            if is_carried := is_symbolic(terms) and dtype is not step.dtype:
                dtype = step.dtype
            name = self.array(step.op, dtype, plan.longest_block)
            length = self.count if is_symbolic(plan.units) else plan.block
            self.code.line(f"for (long k = 0; k < {length}; k++) {name}[k] = {empty};")
            doubles = self.array("carry", torch.float64, plan.longest_block) if is_carried else ""
            carry = Carry(name, doubles, self.count) if is_carried else None
            return _Sum(step.operand, step.op, f"{name}[{self.lane}]", dtype, "lanes", carry)
        name = f"{step.op}{next(self.numbers)}"
        self.code.line(f"{VALUE_TYPES[dtype]} {name} = {empty};")
        if not plan.across_rows and (narrow := _float_in_wide_sum(step)):
            return _Sum(narrow, step.op, name, dtype, "folded", is_wide=True)
        return _Sum(step.operand, step.op, name, dtype, "single" if plan.across_rows else "folded")

    def outcomes(self, stores: list[Store], checks: list[Step]) -> tuple[list[Result], list[_Sum]]:
        results = [self.inner_loops.storing(store) for store in stores if not store.total]
        sums = []
        for check in checks:
            varies = self.plan.vector in check.axes
            sums.append(_Sum(check, "amax", "failed", torch.bool, "folded" if varies else "single"))
        for total in self.totals:
            if total.store in stores:
                target = f"{total.name}[{self.inner_loops.index(row_major(total.axes))}]"
                form: _Form = "folded" if self.plan.across_rows else "lanes"
                sums.append(_Sum(total.store.value, total.op, target, total.dtype, form))
        return results, sums

    def adding(self, each: _Sum) -> Result:
        return Result(
            each.value, lambda x: expressions.combined(each.op, each.dtype, each.target, x)
        )

    def is_costly(self, step: Step) -> bool:
        if isinstance(step, Load):
            return typical(step.index.factor(self.plan.vector)) > 2  # fetched one by one
        return isinstance(step, Apply) and step.op in POLYNOMIALS

    def keep_for_later(self, roots: list[Step], later: list[Step]) -> dict[Step, str]:
        """Make room for this pass's costly results that a later pass would compute again."""
        costly: set[Step] = set()
        for step in self.inner_loops.needed(roots):
            if self.plan.vector in step.axes and (self.is_costly(step) or costly & set(step.reads)):
                costly.add(step)
        wanted, pending, seen = [], list(later), set(self.inner_loops.held)
        while pending:
            if (step := pending.pop()) not in seen:
                seen.add(step)
                if step in costly:
                    wanted.append(step)
                elif not isinstance(step, Reduce):
                    pending += step.reads
        kept, length = {}, points(self.nest.inner)
        for step in wanted:
            size = length * max(step.dtype.itemsize, 4)
            if is_symbolic(length):
                name = self.array_in_room(step.dtype, size)
            elif self.kept_bytes + size <= _MAX_KEPT_BYTES:
                self.kept_bytes += size
                name = self.array("kept", step.dtype, length)
            else:
                continue
            kept[step] = f"{name}[{self.inner_loops.index(row_major(self.nest.inner))}]"
        return kept

    def array_in_room(self, dtype: torch.dtype, nbytes: int) -> str:
        name, kind = f"kept{next(self.numbers)}", VALUE_TYPES[dtype]
        self.code.line(f"{kind} *restrict {name} = ({kind} *)(room + {self.size(self.room)});")
        self.room += blocks_in(nbytes, CACHE_LINE) * CACHE_LINE
        return name

    def keep_row_values(self, roots: list[Step]) -> None:
        """Compute once, for each row of the block, what this pass would compute at each point."""
        steps = self.inner_loops.needed(roots)
        costly: set[Step] = set()
        for step in filter(self.is_per_row, steps):
            if (
                step.depth
                or isinstance(step, Divide)
                or self.is_costly(step)
                or costly & {*step.reads}
            ):
                costly.add(step)
        read = {x for step in steps if not self.is_per_row(step) for x in step.reads}
        kept = {
            step: f"{self.array('row', step.dtype, self.plan.longest_block)}[{self.lane}]"
            for step in steps
            if step in read and step in costly and self.plan.vector in step.axes
        }
        self.inner_loops.inner_loop([_assigning(*item) for item in kept.items()], self.blocked)
        self.inner_loops.held |= kept

    def inner_loop(
        self, results: list[Result], sums: list[_Sum], kept: dict[Step, str]
    ) -> dict[Step, str]:
        """One block of the vector axis: compute, then add to the running reductions.

        Returns the array element in which each of their operands was staged.
        """
        self.inner_loops.once([self.adding(each) for each in sums if each.form == "single"])
        sums = [each for each in sums if each.form != "single"]
        if never_overlaps(self.plan.vector, self.blocked):
            results = results + [self.adding(each) for each in sums if each.form == "lanes"]
            sums = [each for each in sums if each.form != "lanes"]
        staged = {}
        for value in dict.fromkeys(each.value for each in sums):
            element = kept.get(value) or self.in_place(value)
            if element is None:
                name = self.array("staged", value.dtype, self.plan.longest_block)
                element = f"{name}[{self.lane}]"
                results = [*results, _assigning(value, element)]
            staged[value] = element
        self.inner_loops.inner_loop(results, self.blocked)
        for each in sums:
            self.add_block(each, staged[each.value])
        return staged

    def in_place(self, value: Step) -> str | None:
        """The element of an input that needs no staging, as it already is a plain array."""
        if not isinstance(value, Load) or value.guard or value.index.factor(self.plan.vector) != 1:
            return None
        is_plain = VALUE_TYPES[value.dtype] == MEMORY_TYPES[value.dtype]
        if is_plain and all(isinstance(step, Axis) for step in value.index.steps):
            return f"in{value.input}[{self.inner_loops.index(value.index)}]"
        return None

    def add_block(self, each: _Sum, element: str) -> None:
        code, counter = self.code, self.counter
        if each.form == "folded" and each.value.dtype is torch.float32:
            call = f"extreme_of(&{element}, {self.count}, {int(each.op == 'amax')})"
            call = f"sum_of(&{element}, {self.count})" if each.op == "sum" else call
            part = f"double part = wide_{call};" if each.is_wide else f"float part = {call};"
            with code.block():
                code.line(f"long {counter} = {self.start};")
                code.line(part)
                code.line(self.adding(each).statement("part"))
            return
        end = "stop" if self.blocked else self.plan.block
        head = f"for (long {counter} = {self.start}; {counter} < {end}; {counter}++)"
        if each.form == "lanes":
            code.line("#pragma omp simd")
            code.line(f"{head} {self.adding(each).statement(element)}")
            return
        with code.block():
            code.line(
                f"{VALUE_TYPES[each.dtype]} part = {expressions.identity(each.op, each.dtype)};"
            )
            if each.op == "sum" and each.dtype is torch.float64:
                code.line("#pragma omp simd reduction(+ : part)")
            code.line(f"{head} {expressions.combined(each.op, each.dtype, 'part', element)}")
            code.line(self.adding(each).statement("part"))


def _float_in_wide_sum(step: Reduce) -> Step | None:
    """The float32 that a float64 sum widens. Staging it takes half the room, or none."""
    x = step.operand
    is_cast = step.op == "sum" and isinstance(x, Apply) and x.op == "cast"
    widens = is_cast and (x.reads[0].dtype, x.dtype) == (torch.float32, torch.float64)
    return x.reads[0] if widens else None


def _assigning(step: Step, target: str) -> Result:
    return Result(step, lambda value: f"{target} = {value};")
