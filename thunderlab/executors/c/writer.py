"""Writes a loop nest as one C file, whose entry point is `kernel`.

Every loop that computes is elementwise. What a reduction combines is staged in a small array and
combined afterwards, so the order of a sum is ours and not the compiler's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from thunderlab.executors import native
from thunderlab.executors.c import expressions
from thunderlab.executors.c.expressions import MEMORY_TYPES, POLYNOMIALS, VALUE_TYPES
from thunderlab.executors.c.schedule import Schedule, schedule
from thunderlab.executors.c.sweeps import Code, Result, Sweeps
from thunderlab.executors.fusion.loops import (
    Apply,
    Axis,
    Combine,
    Constant,
    Divide,
    Index,
    Load,
    LoopNest,
    Reduce,
    Step,
    Store,
    points,
)
from thunderlab.ir import dense_strides

_LARGEST_ANGLE = 1e6  # see shifted_sine in functions.h
_MOST_KEPT_BYTES = 256 << 10  # on a thread's stack
_SHORT_SUM = 128  # longer ones run in double
_CACHE_LINE = 64


@dataclass(frozen=True)
class Source:
    """`kernel` takes the inputs, the outputs, any scratch memory and a number of threads.

    It returns non-zero if it met what only torch can answer: an index out of range, say.
    """

    helpers: str
    text: str
    scratch_bytes: int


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
    form: Literal["lanes", "folded", "single"]


def write(nest: LoopNest) -> Source:
    return _Writer(schedule(_with_angle_checks(nest))).source()


def _with_angle_checks(nest: LoopNest) -> LoopNest:
    added: list[Step] = []
    angles = [s.operands[0] for s in nest.steps if isinstance(s, Apply) and s.op in ("sin", "cos")]
    for angle in dict.fromkeys(angle for angle in angles if angle.dtype is not torch.float64):
        size = Apply(angle.dtype, "abs", (angle,))
        limit = Constant(torch.float32, _LARGEST_ANGLE)
        added += size, limit, Apply(torch.bool, "gt", (size, limit))
    checks = (*nest.checks, *added[2::3])
    return dataclasses.replace(nest, steps=(*nest.steps, *added), checks=checks)


def _flat(axes: Sequence[Axis]) -> Index:
    return Index(tuple(zip(axes, dense_strides([axis.size for axis in axes]), strict=True)))


def _running_dtype(op: Combine, dtype: torch.dtype, terms: int) -> torch.dtype:
    return torch.float64 if op == "sum" and dtype is torch.float32 and terms > _SHORT_SUM else dtype


class _Writer:
    def __init__(self, plan: Schedule) -> None:
        self.plan = plan
        self.nest = nest = plan.nest
        self.code = Code()
        self.sweeps = Sweeps(nest, self.code, self.plan.vector)
        self.counter = self.sweeps.names[self.plan.vector]
        self.blocked = self.plan.blocks > 1
        self.lane = f"{self.counter} - start" if self.blocked else self.counter
        self.start, self.count = (
            ("start", "stop - start") if self.blocked else ("0", self.plan.block)
        )
        self.numbers = itertools.count()
        self.kept_bytes = 0
        self.totals = [store for store in nest.stores if store.total]
        sizes = [self.columns(store) * 8 for store in self.totals]
        sizes = [size + -size % _CACHE_LINE for size in sizes]
        *self.total_offsets, self.task_bytes = itertools.accumulate(sizes, initial=0)

    def columns(self, store: Store) -> int:
        return 1 if store.per_row else points(self.nest.inner)

    def total_dtype(self, store: Store) -> torch.dtype:
        assert store.total is not None
        return _running_dtype(store.total, store.value.dtype, points(self.nest.outer))

    def source(self) -> Source:
        nest, code = self.nest, self.code
        pointers = {f"in{n}": f"const {MEMORY_TYPES[t.dtype]}" for n, t in enumerate(nest.inputs)}
        pointers |= {f"out{n}": MEMORY_TYPES[t.dtype] for n, t in enumerate(nest.outputs)}
        pointers |= {"partials": "char"} if self.totals else {}
        code.line("struct call {")
        for name, kind in pointers.items():
            code.line(f"    {kind} *{name};")
        code.lines += ["    long tasks;", "    int failed;", "};", ""]
        with code.block("static void run_task(void *context, long task)"):
            code.line("struct call *call = context;")
            for name, kind in pointers.items():
                code.line(f"{kind} *restrict {name} = call->{name};")
            self.task()
        code.line("")
        parameters = "".join(f"{kind} *{name}, " for name, kind in pointers.items())
        with code.block(f"int kernel({parameters}int threads)"):
            self.entry(list(pointers))
        text = "\n".join(code.lines) + "\n"
        threads = "" if self.plan.tasks == 1 else native.PARALLEL_FOR + "\n"
        scratch = self.task_bytes * (self.plan.tasks or 0)
        return Source(threads + expressions.functions_used_by(text), text, scratch)

    def entry(self, pointers: list[str]) -> None:
        code, tasks = self.code, self.plan.tasks
        if self.nest.inputs:
            absent = " || ".join(f"!{name}" for name in pointers[: len(self.nest.inputs)])
            code.line(f"if ({absent}) return 1; /* torch has tensors without memory */")
        code.line(f"struct call call = {{{', '.join(pointers)}, {tasks or 'threads'}, 0}};")
        threaded = "parallel_for(run_task, &call, call.tasks, threads);"
        code.line("run_task(&call, 0);" if tasks == 1 else threaded)
        for number, store in enumerate(self.totals):
            self.finish_total(number, store)
        code.line("return call.failed;")

    def partial(self, number: int, task: str) -> str:
        kind = VALUE_TYPES[self.total_dtype(self.totals[number])]
        return f"({kind} *)(partials + {self.task_bytes} * {task} + {self.total_offsets[number]})"

    def finish_total(self, number: int, store: Store) -> None:
        assert store.total is not None
        code, dtype, output = self.code, self.total_dtype(store), self.nest.outputs[store.output]
        kind, name = VALUE_TYPES[dtype], f"total{number}"
        code.line(f"{kind} *{name} = {self.partial(number, '0')};")
        with code.block("for (long task = 1; task < call.tasks; task++)"):
            code.line(f"const {kind} *partial = {self.partial(number, 'task')};")
            add = expressions.combined(store.total, dtype, f"{name}[k]", "partial[k]")
            code.line(f"for (long k = 0; k < {self.columns(store)}; k++) {add}")
        axes = () if store.per_row else self.nest.inner
        with self.loops(axes):
            value = expressions.rounded(f"{name}[{self.sweeps.index(_flat(axes))}]", output.dtype)
            code.line(self.storing(store).statement(value))

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                name = self.sweeps.names[axis]
                head = f"for (long {name} = 0; {name} < {axis.size}; {name}++)"
                stack.enter_context(self.code.block(head))
            yield

    def task(self) -> None:
        code, plan = self.code, self.plan
        for number, store in enumerate(self.totals):
            assert store.total is not None
            dtype, name = self.total_dtype(store), f"total{number}"
            code.line(f"{VALUE_TYPES[dtype]} *restrict {name} = {self.partial(number, 'task')};")
            empty = expressions.identity(store.total, dtype)
            code.line(f"for (long k = 0; k < {self.columns(store)}; k++) {name}[k] = {empty};")
        if self.nest.checks:
            code.line("int failed = 0;")
        code.line(f"unsigned long first = {plan.units} * task / call->tasks;")
        code.line(f"unsigned long last = {plan.units} * (task + 1) / call->tasks;")
        with code.block("for (unsigned long unit = first; unit < last; unit++)"):
            self.locate_unit()
            self.row()
        if self.nest.checks:
            code.line("if (failed) __atomic_store_n(&call->failed, 1, __ATOMIC_RELAXED);")

    def locate_unit(self) -> None:
        plan, faster = self.plan, self.plan.units
        for axis in plan.outer:
            wrap = "" if axis is plan.outer[0] else f" % {axis.size}"
            faster //= axis.size
            position = f"unit / {faster}" if faster > 1 else "unit"
            self.code.line(f"long {self.sweeps.names[axis]} = {position}{wrap};")
        if plan.across_rows and self.blocked:
            self.code.line(f"long start = unit % {plan.blocks} * {plan.block};")
            self.end_block()

    def end_block(self) -> None:
        block, size = self.plan.block, self.plan.vector.size
        self.code.line(f"long stop = start + {block} < {size} ? start + {block} : {size};")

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
            self.sweep(results, sums, {})
        else:
            self.sweeps.once(results + [self.adding(each) for each in sums])

    def row_pass(
        self, reductions: list[Reduce], stores: list[Store], checks: list[Step], later: list[Step]
    ) -> None:
        code, plan = self.code, self.plan
        results, sums = self.outcomes(stores, checks)
        running = {step: self.start_reduction(step) for step in reductions}
        sums += running.values()
        roots = [each.value for each in (*results, *sums)]
        kept = {} if plan.across_rows else self.keep_for_later(roots, later)
        if plan.across_rows:
            self.keep_row_values(roots)
        with self.loops(plan.inner), contextlib.ExitStack() as stack:
            if self.blocked and not plan.across_rows:
                head = f"for (long start = 0; start < {plan.vector.size}; start += {plan.block})"
                stack.enter_context(code.block(head))
                self.end_block()
            staged = self.sweep(results + [_assigning(*item) for item in kept.items()], sums, kept)
        holds_whole_row = not (plan.across_rows or plan.inner or self.blocked)
        if holds_whole_row:
            kept |= {step: element for step, element in staged.items() if plan.vector in step.axes}
        self.sweeps.held |= kept
        for step, each in running.items():
            if plan.group > 1:
                self.share_within_groups(each)
            narrowing = "" if each.dtype is step.dtype else "(float)"
            self.sweeps.held[step] = narrowing + each.target

    def share_within_groups(self, each: _Sum) -> None:
        name, group = each.target.partition("[")[0], self.plan.group
        with self.code.block(f"for (long first = 0; first < {self.count}; first += {group})"):
            add = expressions.combined(each.op, each.dtype, f"{name}[first]", f"{name}[first + k]")
            self.code.line(f"for (long k = 1; k < {group}; k++) {add}")
            self.code.line(f"for (long k = 1; k < {group}; k++) {name}[first + k] = {name}[first];")

    def array(self, stem: str, dtype: torch.dtype, length: int) -> str:
        name = f"{stem}{next(self.numbers)}"
        self.code.line(f"_Alignas({_CACHE_LINE}) {VALUE_TYPES[dtype]} {name}[{length}];")
        return name

    def start_reduction(self, step: Reduce) -> _Sum:
        plan = self.plan
        terms = points(plan.inner) * (1 if plan.across_rows else plan.blocks)
        dtype = _running_dtype(step.op, step.dtype, terms)
        empty = expressions.identity(step.op, dtype)
        if plan.across_rows and plan.vector in step.axes:
            name = self.array(step.op, dtype, plan.block)
            self.code.line(f"for (long k = 0; k < {plan.block}; k++) {name}[k] = {empty};")
            return _Sum(step.operand, step.op, f"{name}[{self.lane}]", dtype, "lanes")
        name = f"{step.op}{next(self.numbers)}"
        self.code.line(f"{VALUE_TYPES[dtype]} {name} = {empty};")
        return _Sum(step.operand, step.op, name, dtype, "single" if plan.across_rows else "folded")

    def outcomes(self, stores: list[Store], checks: list[Step]) -> tuple[list[Result], list[_Sum]]:
        results = [self.storing(store) for store in stores if not store.total]
        vector = self.plan.vector
        sums = [
            _Sum(
                check, "amax", "failed", torch.bool, "folded" if vector in check.axes else "single"
            )
            for check in checks
        ]
        for store in stores:
            if store.total:
                column = self.sweeps.index(_flat(() if store.per_row else self.nest.inner))
                target = f"total{self.totals.index(store)}[{column}]"
                each = _Sum(store.value, store.total, target, self.total_dtype(store), "lanes")
                sums.append(
                    dataclasses.replace(each, form="folded") if self.plan.across_rows else each
                )
        return results, sums

    def storing(self, store: Store) -> Result:
        target = f"out{store.output}[{self.sweeps.index(store.index)}]"
        dtype = self.nest.outputs[store.output].dtype
        return Result(
            store.value, lambda x: f"{target} = {expressions.stored(x, dtype)};", store.index.steps
        )

    def adding(self, each: _Sum) -> Result:
        return Result(
            each.value, lambda x: expressions.combined(each.op, each.dtype, each.target, x)
        )

    def keep_for_later(self, roots: list[Step], later: list[Step]) -> dict[Step, str]:
        """Make room for this pass's costly results that a later pass would compute again."""
        costly: set[Step] = set()
        for step in self.sweeps.needed(roots):
            if self.plan.vector in step.axes and (_is_costly(step) or costly & set(step.reads)):
                costly.add(step)
        wanted, pending, seen = [], list(later), set(self.sweeps.held)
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
            if self.kept_bytes + size <= _MOST_KEPT_BYTES:
                self.kept_bytes += size
                name = self.array("kept", step.dtype, length)
                kept[step] = f"{name}[{self.sweeps.index(_flat(self.nest.inner))}]"
        return kept

    def keep_row_values(self, roots: list[Step]) -> None:
        """Compute once, for each row of the block, what this pass would compute at each point."""
        steps = self.sweeps.needed(roots)
        costly: set[Step] = set()
        for step in filter(self.is_per_row, steps):
            if step.depth or isinstance(step, Divide) or _is_costly(step) or costly & {*step.reads}:
                costly.add(step)
        read = {x for step in steps if not self.is_per_row(step) for x in step.reads}
        kept = {
            step: f"{self.array('row', step.dtype, self.plan.block)}[{self.lane}]"
            for step in steps
            if step in read and step in costly and self.plan.vector in step.axes
        }
        self.sweeps.sweep([_assigning(*item) for item in kept.items()], self.blocked)
        self.sweeps.held |= kept

    def sweep(
        self, results: list[Result], sums: list[_Sum], kept: dict[Step, str]
    ) -> dict[Step, str]:
        """One block of the vector axis: compute, then add to the running reductions.

        Returns the array element in which each of their operands was staged.
        """
        self.sweeps.once([self.adding(each) for each in sums if each.form == "single"])
        sums = [each for each in sums if each.form != "single"]
        staged = {}
        for value in dict.fromkeys(each.value for each in sums):
            element = kept.get(value) or self.in_place(value)
            if element is None:
                element = f"{self.array('staged', value.dtype, self.plan.block)}[{self.lane}]"
                results = [*results, _assigning(value, element)]
            staged[value] = element
        self.sweeps.sweep(results, self.blocked)
        for each in sums:
            self.add_block(each, staged[each.value])
        return staged

    def in_place(self, value: Step) -> str | None:
        """The element of an input that needs no staging, as it already is a plain array."""
        if not isinstance(value, Load) or value.guard or value.index.factor(self.plan.vector) != 1:
            return None
        is_plain = VALUE_TYPES[value.dtype] == MEMORY_TYPES[value.dtype]
        if is_plain and all(isinstance(step, Axis) for step in value.index.steps):
            return f"in{value.input}[{self.sweeps.index(value.index)}]"
        return None

    def add_block(self, each: _Sum, element: str) -> None:
        code, counter = self.code, self.counter
        if each.form == "folded" and each.value.dtype is torch.float32:
            call = f"extreme_of(&{element}, {self.count}, {int(each.op == 'amax')})"
            call = f"sum_of(&{element}, {self.count})" if each.op == "sum" else call
            with code.block():
                code.line(f"long {counter} = {self.start};")
                code.line(f"float part = {call};")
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


def _assigning(step: Step, target: str) -> Result:
    return Result(step, lambda value: f"{target} = {value};")


def _is_costly(step: Step) -> bool:
    return isinstance(step, Apply) and step.op in POLYNOMIALS
