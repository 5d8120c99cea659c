"""Writes the Triton kernel for updates in place. One launch serves many tensors of any sizes."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.kernel.reference import STEPWISE
from thunderlab.executors.triton import expressions
from thunderlab.executors.triton.writer import KernelSource, SizeArgument
from thunderlab.executors.updates.finding import Update
from thunderlab.ir import Kind, Node, Value

BLOCK = 2048
_WARPS = 8
# Addresses are arguments, so that a CUDA graph holds them, and no table has to be copied.
_MAX_ARGUMENTS, _MAX_SLOTS = 256, 32


class Operand(NamedTuple):
    """A tensor whose address a kernel takes. Of a single one, it reads just the first element."""

    value: Value
    is_single: bool


@dataclass(frozen=True)
class Template:
    """An update's arithmetic. `body` reaches an element as `{at}`, under `{mask}`."""

    operands: tuple[tuple[torch.dtype, bool], ...]
    body: tuple[str, ...]

    def slots_for(self, updates: int) -> int:
        """How many updates one launch takes."""
        most = min(_MAX_SLOTS, _MAX_ARGUMENTS // (2 + len(self.operands)))
        return max(1, min(most, 1 << (updates - 1).bit_length()))


def template_for(update: Update, uniform: Container[Value]) -> tuple[Template, list[Operand]]:
    writer = _TemplateWriter(uniform)
    for node in update.nodes:
        writer.compute(node)
    stores = [writer.store(*write.args[:2]) for write in update.writes]
    kinds = tuple((each.value.dtype, each.is_single) for each in writer.operands)
    return Template(kinds, (*writer.lines, *stores)), list(writer.operands)


def kernel_for(template: Template, slots: int) -> KernelSource:
    """Each slot is an update: the number of its first program, its size, and its addresses."""
    fields = ["first", "size", *(f"x{number}" for number in range(len(template.operands)))]
    names = [[f"{field}_{slot}" for field in fields] for slot in range(slots)]
    lines = ["program = tl.program_id(0)", *(f"{field} = {field}_0" for field in fields)]
    for slot in range(1, slots):
        lines.append(f"if program >= first_{slot}:")
        lines += [f"    {field} = {field}_{slot}" for field in fields]
    lines += [f"start = (program - first) * {BLOCK}", f"lanes = tl.arange(0, {BLOCK})"]
    large = [f"x{n}" for n, (_, is_single) in enumerate(template.operands) if not is_single]

    def branch(*, is_whole: bool) -> list[str]:
        found = []
        for number, (dtype, is_single) in enumerate(template.operands):
            pointer = f"x{number}.to(tl.pointer_type({expressions.TYPES[dtype][0]}))"
            aligned = f"tl.multiple_of({pointer}, 16)" if is_whole and not is_single else pointer
            found.append(f"p{number} = {aligned}")
        mask = "" if is_whole else ", start + lanes < size"
        found += [line.format(at="start + lanes", mask=mask) for line in template.body]
        return [f"    {line}" for line in found]

    # Only a whole, aligned block can be moved 16 bytes at a time.
    lines.append(f"if (start + {BLOCK} <= size) & (({' | '.join(large)}) % 16 == 0):")
    lines += [*branch(is_whole=True), "else:", *branch(is_whole=False)]
    head = [
        f"@triton.jit  # launched with a program of {_WARPS} warps for each {BLOCK} elements",
        "def triton_update(",
        *(f"    {', '.join(each)}," for each in names),
        "):",
    ]
    text = "\n".join([*head, *(f"    {line}" for line in lines)]) + "\n"
    arguments = tuple(SizeArgument(name, "i64", name, 1) for each in names for name in each)
    return KernelSource("triton_update", text, (), frozenset(), "", _WARPS, arguments)


class _TemplateWriter:
    def __init__(self, uniform: Container[Value]) -> None:
        self.uniform = uniform
        self.operands: dict[Operand, int] = {}
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []

    def pointer(self, value: Value, *, is_single: bool) -> str:
        return f"p{self.operands.setdefault(Operand(value, is_single), len(self.operands))}"

    def define(self, value: Value, text: str) -> None:
        self.names[value] = name = f"v{len(self.names)}"
        self.lines.append(f"{name} = {text}")

    def read(self, value: Value) -> str:
        if value not in self.names:
            pointer = self.pointer(value, is_single=value in self.uniform)
            text = f"tl.load({pointer} + {{at}}{{mask}})"
            if value in self.uniform:
                text = f"tl.broadcast_to(tl.load({pointer}), [1])"
            self.define(value, expressions.widened(text, value.dtype))
        return self.names[value]

    def rounded(self, value: Value) -> str:
        return expressions.cast(self.read(value), value.dtype, value.dtype)

    def compute(self, node: Node) -> None:
        op, dtype = node.op, node.output.dtype
        if op is ops.constant or op is ops.full:
            number = node.args[1] if op is ops.full else node.args[0].item()
            text = expressions.cast(expressions.filled("[1]", number, dtype), dtype, dtype)
        elif op.kind is Kind.VIEW or op is ops.clone:
            text = self.read(node.args[0])
        elif op is ops.cast:
            text = expressions.cast(self.rounded(node.args[0]), node.args[0].dtype, dtype)
        else:
            dtype = dtype if op is ops.where else node.inputs[0].dtype
            read = self.rounded if op.name in STEPWISE else self.read
            operands = [
                read(x) if type(x) is Value else expressions.filled("[1]", x, dtype)
                for x in node.args
            ]
            text = expressions.apply(op.name, operands, dtype, exact=True)
        self.define(node.output, text)

    def store(self, target: Value, source: Value) -> str:
        stored = expressions.narrowed(self.read(source), target.dtype)
        return f"tl.store({self.pointer(target, is_single=False)} + {{at}}, {stored}{{mask}})"
