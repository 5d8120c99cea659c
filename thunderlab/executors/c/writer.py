"""Writes a loop nest as one C file, whose entry point is `kernel`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from thunderlab.executors import native
from thunderlab.executors.c import expressions
from thunderlab.executors.c.carrying import Carry
from thunderlab.executors.c.expressions import MEMORY_TYPES, VALUE_TYPES
from thunderlab.executors.c.inner_loops import Code, InnerLoops
from thunderlab.executors.c.passes import CACHE_LINE, Passes, Total, row_major, running_dtype
from thunderlab.executors.c.schedule import Schedule, schedule, tasks_in_c
from thunderlab.executors.c.size_expressions import SizeVariables
from thunderlab.executors.fusion.loops import Apply, Constant, LoopNest, Step, points
from thunderlab.ir import is_symbolic

_LARGEST_ANGLE = 1e6  # see shifted_sine in functions.h
_FAIL = "__atomic_store_n(&call->failed, 1, __ATOMIC_RELAXED);"


@dataclass(frozen=True)
class CSource:
    """`kernel` takes the inputs, the outputs, any scratch, sizes, starts, numbers and threads.

    It returns non-zero if it met what only torch can answer: an index out of range, say.
    """

    helpers: str
    text: str
    scratch_bytes: int


def write(nest: LoopNest) -> CSource:
    sizes = SizeVariables(nest.sizes)
    return _CWriter(schedule(_with_angle_checks(nest), sizes), sizes).source()


def _with_angle_checks(nest: LoopNest) -> LoopNest:
    added: list[Step] = []
    angles = [s.operands[0] for s in nest.steps if isinstance(s, Apply) and s.op in ("sin", "cos")]
    for angle in dict.fromkeys(angle for angle in angles if angle.dtype is not torch.float64):
        size = Apply(angle.dtype, "abs", (angle,))
        limit = Constant(torch.float32, _LARGEST_ANGLE)
        added += size, limit, Apply(torch.bool, "gt", (size, limit))
    checks = (*nest.checks, *added[2::3])
    return dataclasses.replace(nest, steps=(*nest.steps, *added), checks=checks)


class _CWriter:
    def __init__(self, plan: Schedule, variables: SizeVariables) -> None:
        self.plan, self.nest, self.variables = plan, plan.nest, variables
        self.code = Code()
        self.numbers = {
            f"number{at}": "double" if type(number) is float else "long"
            for at, number in enumerate(plan.nest.numbers)
        }
        self.inner_loops = InnerLoops(plan.nest, self.code, plan.vector, variables)
        self.totals: list[Total] = []
        # Then the call decides on the number of tasks, and finds memory for their totals.
        self.is_open = is_symbolic(points(plan.nest.outer + plan.nest.inner))
        terms = plan.units if self.is_open else plan.units // (plan.tasks or 1)
        for store in plan.nest.stores:
            if store.total:
                name, axes = f"total{len(self.totals)}", () if store.per_row else plan.nest.inner
                dtype = running_dtype(store.total, store.value.dtype, terms)
                carry = None
                if axes and is_symbolic(terms) and dtype is not store.value.dtype:
                    dtype, carry = (
                        store.value.dtype,
                        Carry(name, f"{name}_carry", str(points(axes))),
                    )
                self.totals.append(Total(store, store.total, name, dtype, axes, carry))
        widths = {
            total.name: points(total.axes) * max(total.dtype.itemsize, 4) for total in self.totals
        }
        widths |= {
            total.carry.doubles: points(total.axes) * 8 for total in self.totals if total.carry
        }
        sizes = list(widths.values())
        sizes = [size + -size % CACHE_LINE for size in sizes]
        *offsets, self.task_bytes = itertools.accumulate(sizes, initial=0)
        self.offsets = dict(zip(widths, offsets, strict=True))

    def source(self) -> CSource:
        nest, code = self.nest, self.code
        pointers = {f"in{n}": f"const {MEMORY_TYPES[t.dtype]}" for n, t in enumerate(nest.inputs)}
        pointers |= {f"out{n}": MEMORY_TYPES[t.dtype] for n, t in enumerate(nest.outputs)}
        pointers |= {"partials": "char"} if self.totals else {}
        code.line("struct call {")
        for name, kind in pointers.items():
            code.line(f"    {kind} *{name};")
        sizes = self.variables.parameters
        code.lines += [f"    long {name};" for name in sizes]
        code.lines += [f"    {kind} {name};" for name, kind in self.numbers.items()]
        code.lines += ["    long tasks;", "    int failed;", "};", ""]
        with code.block("static void run_task(void *context, long task)"):
            code.line("struct call *call = context;")
            for name, kind in pointers.items():
                code.line(f"{kind} *restrict {name} = call->{name};")
            for name in sizes:
                code.line(f"const long {name} = call->{name};")
            for name, kind in self.numbers.items():
                code.line(f"const {kind} {name} = call->{name};")
            with self.defining_sizes():
                self.task()
        code.line("")
        scratch = 0 if self.is_open else self.task_bytes * (self.plan.tasks or 0)
        given = [name for name in pointers if name != "partials" or scratch]
        parameters = "".join(f"{pointers[name]} *{name}, " for name in given)
        parameters += "".join(f"long {name}, " for name in sizes)
        parameters += "".join(f"long in{number}_start, " for number in nest.starts)
        parameters += "".join(f"{kind} {name}, " for name, kind in self.numbers.items())
        with code.block(f"int kernel({parameters}int threads)"), self.defining_sizes():
            self.entry(list(pointers))
        text = "\n".join(code.lines) + "\n"
        threads = "" if self.plan.tasks == 1 else native.PARALLEL_FOR + "\n"
        return CSource(threads + expressions.functions_used_by(text), text, scratch)

    @contextlib.contextmanager
    def defining_sizes(self) -> Iterator[None]:
        """A function's body, before which go the sizes that it turns out to need."""
        start = len(self.code.lines)
        yield
        needed = self.variables.definitions_for(self.code.lines[start:])
        self.code.insert(start, needed)

    def entry(self, pointers: list[str]) -> None:
        code, tasks = self.code, self.plan.tasks
        if self.nest.inputs:
            absent = " || ".join(f"!{name}" for name in pointers[: len(self.nest.inputs)])
            code.line(f"if ({absent}) return 1; /* torch has tensors without memory */")
        for number in self.nest.starts:
            code.line(f"in{number} += in{number}_start;")
        count = tasks_in_c(self.plan, self.variables)
        if owns_partials := self.is_open and self.totals:
            code.line(f"const long tasks = {count};")
            code.insert(
                len(code.lines), _allocating("partials", f"{self.task_bytes} * tasks", "return 1;")
            )
        fields = [*pointers, *self.variables.parameters, *self.numbers]
        fields.append("tasks" if owns_partials else count)
        code.line(f"struct call call = {{{', '.join(fields)}, 0}};")
        threaded = "parallel_for(run_task, &call, call.tasks, threads);"
        code.line("run_task(&call, 0);" if tasks == 1 else threaded)
        for total in self.totals:
            self.finish_total(total)
        if owns_partials:
            code.line("__builtin_free(memory);")
        code.line("return call.failed;")

    def partial(self, array: str, dtype: torch.dtype, name: str, task: str) -> None:
        kind, offset = VALUE_TYPES[dtype], self.offsets[array]
        address = f"partials + {self.task_bytes} * {task} + {offset}"
        self.code.line(f"{kind} *{name} = ({kind} *)({address});")

    def finish_total(self, total: Total) -> None:
        code, inner_loops, name = self.code, self.inner_loops, total.name
        self.partial(name, total.dtype, name, "0")
        if self.plan.tasks != 1:
            with code.block("for (long task = 1; task < call.tasks; task++)"):
                self.partial(name, total.dtype, "partial", "task")
                add = expressions.combined(total.op, total.dtype, f"{name}[k]", "partial[k]")
                code.line("#pragma omp simd")
                code.line(f"for (long k = 0; k < {points(total.axes)}; k++) {add}")
        with inner_loops.loops(total.axes):
            value = f"{name}[{inner_loops.index(row_major(total.axes))}]"
            value = expressions.rounded(value, self.nest.outputs[total.store.output].dtype)
            code.line(inner_loops.storing(total.store).statement(value))

    def task(self) -> None:
        code, plan = self.code, self.plan
        for total in self.totals:
            self.partial(total.name, total.dtype, total.name, "task")
            if total.carry:
                self.partial(total.carry.doubles, torch.float64, total.carry.doubles, "task")
            empty = expressions.identity(total.op, total.dtype)
            code.line(f"for (long k = 0; k < {points(total.axes)}; k++) {total.name}[k] = {empty};")
        if self.nest.checks:
            code.line("int failed = 0;")
        units = self.variables.text(plan.units)
        code.line(f"unsigned long first = {units} * task / call->tasks;")
        code.line(f"unsigned long last = {units} * (task + 1) / call->tasks;")
        start, passes = len(code.lines), Passes(plan, self.inner_loops, self.totals)
        passes.units()
        if passes.room:
            nbytes = self.variables.text(passes.room)
            code.insert(start, _allocating("room", nbytes, f"{{ {_FAIL} return; }}"))
            code.line("__builtin_free(memory);")
        if self.nest.checks:
            code.line(f"if (failed) {_FAIL}")


def _allocating(name: str, nbytes: str, giving_up: str) -> list[str]:
    return [
        f"char *memory = __builtin_malloc({nbytes} + {CACHE_LINE});",
        f"if (!memory) {giving_up}",
        f"char *{name} = memory + -(unsigned long)memory % {CACHE_LINE};",
    ]
