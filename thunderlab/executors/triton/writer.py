"""Writes one Triton kernel from its work and its tiling."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from thunderlab.executors.fusion import loops
from thunderlab.executors.fusion.loops import Apply, Constant, Index, Load, Reduce, Step, Store
from thunderlab.executors.fusion.size_symbols import may_exceed
from thunderlab.executors.kernel.reference import STEPWISE
from thunderlab.executors.triton import expressions, indices
from thunderlab.executors.triton.expressions import HALVES
from thunderlab.executors.triton.size_arguments import HostSizes
from thunderlab.executors.triton.tiling import BlockRange, Tiling, Workload
from thunderlab.ir import TensorType, divides, is_symbolic
from thunderlab.ir.symbolic.expressions import terms_of

HEADER = """\
import triton
import triton.language as tl

from thunderlab.executors.triton.functions import *
"""
_ALIGNED_FROM = 64


@dataclass(frozen=True)
class SizeArgument:
    """In every call, the Python expression `value` is a multiple of `multiple`."""

    name: str
    type: str
    value: str
    multiple: int


@dataclass(frozen=True)
class KernelSource:
    """`signature` maps each tensor's name to its pointer type. `aligned` ones start at 16 bytes.

    `sizes` follow the tensors. `programs` is a Python expression.
    """

    name: str
    text: str
    signature: tuple[tuple[str, str], ...]
    aligned: frozenset[str]
    programs: str
    warps: int
    sizes: tuple[SizeArgument, ...]


def _axes_of(index: Index) -> frozenset[loops.Axis]:
    return frozenset().union(*(step.axes for step in index.steps))


def _jumps(step: Step) -> bool:
    if not isinstance(step, Apply):
        return False
    return step.op in STEPWISE or (step.op == "cast" and not step.dtype.is_floating_point)


def _is_unrounded(step: Step) -> bool:
    is_computed = isinstance(step, Reduce) or (isinstance(step, Apply) and step.op != "cast")
    return step.dtype in HALVES and is_computed


class _TritonWriter:
    def __init__(
        self,
        work: Workload,
        tiling: Tiling,
        tensors: Mapping[str, TensorType],
        sizes: HostSizes,
        is_wide: bool,
    ) -> None:
        self.work, self.tensors, self.sizes, self.is_wide = work, tensors, sizes, is_wide
        self.arguments: dict[tuple[int, str], SizeArgument] = {}
        self.rows, self.columns = tiling.rows, tiling.columns
        spans = {"row": self.rows, "column": self.columns}
        self.spans = {counter: span for counter, span in spans.items() if span.axes}
        self.lines: list[str] = []
        self.indent = "    "
        self.names: ChainMap[Step, str] = ChainMap()
        self.numbers = itertools.count()
        self.used: set[str] = set()
        steps = work.steps()
        # A result that is rounded to half precision anyway hides the last bits of a division.
        is_rounded = any(tensors[work.outputs[s.output]].dtype in HALVES for s in work.stores)
        self.exact = set(work.needed_for(filter(_jumps, steps), ()) if is_rounded else steps)
        self.totals: dict[Store, str] = {}
        self.only_row = ""  # the row's number as a scalar, if a tile is one row high

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def assign(self, text: str, stem: str = "v") -> str:
        name = f"{stem}{next(self.numbers)}"
        self.line(f"{name} = {text}")
        return name

    def size(self, size: int, *, is_operand: bool = False) -> str:
        """A literal, or the name of an argument."""
        if not is_symbolic(size):
            return str(size)
        type = "i64" if self.is_wide or is_operand else "i32"
        if (size, type) not in self.arguments:
            name, multiple = f"size{len(self.arguments)}", math.gcd(16, *terms_of(size).values())
            self.arguments[size, type] = SizeArgument(name, type, self.sizes.python(size), multiple)
        return self.arguments[size, type].name

    def spans_of(self, axes: Iterable[Step]) -> list[str]:
        return [name for name, span in self.spans.items() if not set(span.axes).isdisjoint(axes)]

    def shape(self, counters: Sequence[str] = ()) -> str:
        sizes = [span.block if name in counters else 1 for name, span in self.spans.items()]
        return str(sizes or [1])

    def masks(self, counters: Iterable[str]) -> list[str]:
        return [
            f"has_{c}" for c in counters if not divides(self.spans[c].block, self.spans[c].size)
        ]

    def program(self, counter: str) -> str:
        """This program's number among those that share the span."""
        text = "tl.program_id(0)" + ".to(tl.int64)" * self.is_wide
        if self.rows.programs == 1 or self.columns.programs == 1:
            return text
        across = self.size(self.sizes.programs(self.columns))
        return f"{text} {'//' if counter == 'row' else '%'} {across}"

    @contextmanager
    def over(self, counter: str, span: BlockRange) -> Iterator[None]:
        """Defines the counter, inside a loop if a program has several blocks."""
        if not span.axes:
            yield
            return
        lanes = f"tl.arange(0, {span.block})" + ".to(tl.int64)" * self.is_wide
        if len(self.spans) == 2:
            lanes += "[:, None]" if counter == "row" else "[None, :]"
        start = f"{self.program(counter)} * {span.block}" if span.programs > 1 else ""
        outside = self.indent, self.names
        if span.loops:
            # Blocks are counted, not elements, so that the loop's own counter fits 32 bits.
            first = self.program(counter) if start else "0"
            blocks = self.size(self.sizes.blocks(span))
            self.line(f"for {counter}_block in range({first}, {blocks}, {span.programs}):")
            self.indent, self.names = self.indent + "    ", self.names.new_child()
            block = f"{counter}_block"
            if self.is_wide:
                block = f"tl.full({self.shape()}, {block}, tl.int64)"
            start = f"{block} * {span.block}"
        if span is self.rows and span.block == 1 and not (span.loops and self.is_wide):
            self.only_row = f"({start.removesuffix(' * 1')})"
        self.line(f"{counter} = {start} + {lanes}" if start else f"{counter} = {lanes}")
        if self.masks([counter]):
            self.line(f"has_{counter} = {counter} < {self.size(span.size)}")
        yield
        self.indent, self.names = outside

    def index(self, index: Index) -> str:
        terms = [
            term
            for counter, span in self.spans.items()
            for term in indices.span_terms(index, span, counter, self.size)
        ]
        terms += [(self.names[s], f) for s, f in index.terms if not isinstance(s, loops.Axis)]
        if not terms:
            dtype = torch.int64 if self.is_wide else torch.int32
            terms = [(expressions.filled(self.shape(), 0, dtype), 1)]
        if self.work.part is not None and index.factor(self.work.part):
            shared = "column" if self.columns.programs > 1 and self.work.reductions() else "row"
            terms.append((self.program(shared), index.factor(self.work.part)))
        return indices.sum_of(terms, index.offset, self.size)

    def value(self, step: Step) -> str:
        if isinstance(step, Constant):
            return expressions.filled(self.shape(), step.value, step.dtype)
        if isinstance(step, loops.Axis | loops.Divide | loops.Clamp):
            return f"({self.index(Index(((step, 1),)))}).to(tl.int64)"
        return self.names[step]

    def compute(self, roots: Iterable[Step]) -> None:
        for step in self.work.needed_for(roots, self.names):
            if not isinstance(step, Constant | loops.Axis):
                text = self.expression(step)
                self.names[step] = text if text.isidentifier() else self.assign(text)

    def expression(self, step: Step) -> str:
        match step:
            case Load():
                return self.load(step)
            case Apply():
                return self.apply(step)
            case Reduce():
                (operand,) = self.work.reads(step)
                if not self.work.inner:
                    return self.value(operand)
                return self.reduce(step.op, self.padded(step.op, operand, "column"), "column", step)
            case loops.Position() if indices.is_operand(step):
                number = self.size(step.index.offset, is_operand=True)
                return f"tl.full({self.shape()}, {number}, tl.int64)"
            case loops.Position():
                return f"({self.index(step.index)}).to(tl.int64)"
            case loops.Divide():
                sign = "%" if step.remainder else "//"
                return f"({self.index(step.index)}) {sign} {self.size(step.divisor)}"
            case loops.Below():
                return f"{self.index(step.index)} < {self.size(step.limit)}"
        assert isinstance(step, loops.Clamp)
        position, end = f"{self.value(step.operand)}.to(tl.int64)", self.size(step.size)
        return f"tl.where(({position} >= 0) & ({position} < {end}), {position}, 0)"

    def load(self, step: Load) -> str:
        tensor = self.work.inputs[step.input]
        dtype, counters = self.tensors[tensor].dtype, self.spans_of(step.axes)
        is_plain = step.guard is None and all(isinstance(s, loops.Axis) for s in step.index.steps)
        if is_plain and (not counters or (counters == ["row"] and self.only_row)):
            # As a block, even of one element, it would be loaded again for each lane that uses it.
            terms = [
                (tensor, 1),
                *indices.span_terms(step.index, self.rows, self.only_row, self.size),
            ]
            self.used.add(tensor)
            text = f"tl.load({indices.sum_of(terms, step.index.offset, self.size)})"
            return f"tl.broadcast_to({expressions.widened(text, dtype)}, {self.shape()})"
        masks = self.masks(counters)
        end = (
            indices.rounded_end(step.index, self.columns, self.tensors[tensor])
            if is_plain
            else None
        )
        if end and "has_column" in masks:
            masks[masks.index("has_column")] = f"(column < {end})"
        masks += [] if step.guard is None else [self.value(step.guard)]
        address = self.address(tensor, step.index)
        if self.spans_of(_axes_of(step.index)) != counters:
            address = f"tl.broadcast_to({address}, {self.shape(counters)})"
        mask = f", {' & '.join(masks)}" if masks else ""
        return expressions.widened(f"tl.load({address}{mask})", dtype)

    def address(self, tensor: str, index: Index) -> str:
        self.used.add(tensor)
        text = self.index(index)
        return f"{tensor} + ({text})" if " + " in text else f"{tensor} + {text}"

    def apply(self, step: Apply) -> str:
        dtype = step.operands[-1].dtype
        operands = [self.value(operand) for operand in step.operands]
        constants = [operand for operand in step.operands if isinstance(operand, Constant)]
        if step.op in expressions.INFIX and len(constants) == 1:
            position = step.operands.index(constants[0])
            literal = expressions.plain_literal(constants[0].value, dtype)
            operands[position] = literal or operands[position]
        if _jumps(step) or (step.op == "cast" and step.dtype is not dtype):
            operands = [
                expressions.cast(text, dtype, dtype) if _is_unrounded(operand) else text
                for text, operand in zip(operands, step.operands, strict=True)
            ]
        if step.op == "cast":
            return expressions.cast(operands[0], dtype, step.dtype)
        return expressions.apply(step.op, operands, dtype, exact=step in self.exact)

    def padded(self, combine: str, step: Step, counter: str) -> str:
        """The step along the whole block, with lanes past the end holding what changes nothing."""
        text, varies = self.value(step), self.spans_of(step.axes)
        if counter not in self.spans:
            return text
        if masks := self.masks([counter]):
            return f"tl.where({masks[0]}, {text}, {self.neutral(combine, step, [])})"
        if counter in varies:
            return text
        return f"tl.broadcast_to({text}, {self.shape([counter, *varies])})"

    def neutral(self, combine: str, step: Step, counters: Sequence[str]) -> str:
        value = expressions.identity(combine, step.dtype)
        return expressions.filled(self.shape(counters), value, step.dtype)

    def accumulator(self, combine: str, step: Step, counter: str) -> str:
        start = self.neutral(combine, step, [counter, *self.spans_of(step.axes)])
        return self.assign(start, "total")

    def accumulate(self, name: str, combine: str, step: Step, counter: str) -> None:
        addend = self.padded(combine, step, counter)
        self.line(f"{name} = {expressions.combined(combine, name, addend, step.dtype)}")

    def reduce(self, combine: str, text: str, counter: str, step: Step) -> str:
        if counter not in self.spans:
            return text
        return expressions.reduced(combine, text, list(self.spans).index(counter), step.dtype)

    def write(self, store: Store, text: str) -> None:
        self.compute(store.index.steps)
        tensor = self.work.outputs[store.output]
        counters = self.spans_of(_axes_of(store.index))
        mask = "".join(f", {m}" for m in [" & ".join(self.masks(counters))] if m)
        value = expressions.narrowed(text, self.tensors[tensor].dtype)
        self.line(f"tl.store({self.address(tensor, store.index)}, {value}{mask})")

    def write_total(self, store: Store, text: str) -> None:
        assert store.total is not None
        self.write(store, self.assign(self.reduce(store.total, text, "row", store.value)))

    def finish(self, items: Iterable[Store | Step]) -> None:
        """Make the stores, and the checks, which are steps."""
        for item in items:
            if isinstance(item, Step):
                self.compute([item])
                is_bad = " & ".join([self.value(item), *self.masks(self.spans_of(item.axes))])
                self.line(f"check_index({is_bad})")
                continue
            self.compute([item.value])
            if not item.total:
                self.write(item, self.value(item.value))
            elif item in self.totals:
                self.accumulate(self.totals[item], item.total, item.value, "row")
            else:
                self.write_total(item, self.padded(item.total, item.value, "row"))

    def is_per_row(self, item: Store | Step) -> bool:
        return item.per_row if isinstance(item, Store) else item.axes.isdisjoint(self.columns.axes)

    def passes(self) -> None:
        """A row too long for registers is read once for each depth of its reductions."""
        items: list[Store | Step] = [*self.work.checks, *self.work.stores]
        at_points = [item for item in items if not self.is_per_row(item)]
        reductions = self.work.reductions()
        for depth in range(max(reduction.depth for reduction in reductions) + 1):
            operands = {r: self.work.reads(r)[0] for r in reductions if r.depth == depth + 1}
            due = [item for item in at_points if _value_of(item).depth == depth]
            if not operands and not due:
                continue
            needed = self.work.needed_for([*operands.values(), *map(_value_of, due)], self.names)
            self.compute(filter(self.is_per_row, needed))
            totals = {r: self.accumulator(r.op, x, "column") for r, x in operands.items()}
            with self.over("column", self.columns):
                self.compute(operands.values())
                for reduction, total in totals.items():
                    self.accumulate(total, reduction.op, operands[reduction], "column")
                self.finish(due)
            for reduction, total in totals.items():
                text = self.reduce(reduction.op, total, "column", reduction)
                self.names[reduction] = self.assign(text)
        self.finish(filter(self.is_per_row, items))

    def body(self) -> None:
        resident = BlockRange((), 1, 1) if self.columns.loops else self.columns
        with self.over("column", resident):
            for store in self.work.stores if self.rows.loops else ():
                if store.total:
                    self.totals[store] = self.accumulator(store.total, store.value, "row")
            with self.over("row", self.rows):
                if self.columns.loops:
                    self.passes()
                else:
                    # Loads come first, so that none waits behind a store that might alias it.
                    loads = [step for step in self.work.steps() if isinstance(step, Load)]
                    self.compute(load for load in loads if not load.depth)
                    self.finish([*self.work.checks, *self.work.stores])
            for store, total in self.totals.items():
                self.write_total(store, total)


def _value_of(item: Store | Step) -> Step:
    return item.value if isinstance(item, Store) else item


def write_kernel(
    name: str,
    work: Workload,
    tiling: Tiling,
    tensors: Mapping[str, TensorType],
    sizes: HostSizes,
    is_wide: bool,
) -> KernelSource:
    writer = _TritonWriter(work, tiling, tensors, sizes, is_wide)
    writer.body()
    used = {tensor: type for tensor, type in tensors.items() if tensor in writer.used}
    programs = sizes.python(sizes.programs(tiling.rows) * sizes.programs(tiling.columns))
    arguments = tuple(writer.arguments.values())
    lines = [
        f"@triton.jit  # launched as {programs} programs of {tiling.warps} warps",
        f"def {name}({', '.join([*used, *(each.name for each in arguments)])}):",
        *(f"    # {each.name} = {each.value}" for each in arguments),
        *writer.lines,
    ]
    return KernelSource(
        name,
        "\n".join(lines) + "\n",
        tuple((tensor, f"*{expressions.TYPES[type.dtype][1]}") for tensor, type in used.items()),
        frozenset(
            tensor for tensor, type in used.items() if may_exceed(type.numel, _ALIGNED_FROM - 1)
        ),
        programs,
        tiling.warps,
        arguments,
    )
