"""Writes the C for updates in place. Those that differ only in size share a template."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from thunderlab import ops
from thunderlab.executors import native
from thunderlab.executors.c import expressions
from thunderlab.executors.c.expressions import MEMORY_TYPES, VALUE_TYPES
from thunderlab.executors.fusion.loops import Apply, Step
from thunderlab.executors.updates.finding import Update
from thunderlab.ir import Kind, Node, Value
from thunderlab.ops.state import WRITE

_PARAMETERS = "char *const *tensors, const long *at"
_CACHE_LINE = 64
_BLOCK, _AHEAD = 64, 512  # elements. The CPU's own prefetching stops at the end of each page.


@dataclass(frozen=True)
class Template:
    """The bodies of the two functions of a `struct update_template` in driver.h."""

    prepare: tuple[str, ...]
    inner_loop: tuple[str, ...]
    slots: int


def template_for(update: Update, uniform: Container[Value]) -> tuple[Template, list[Value]]:
    """Also the tensors that its `at` stands for."""
    writer = _TemplateWriter(uniform)
    for node in update.nodes:
        writer.compute(node)
    for end in update.ends:
        writer.finish(end)
    return writer.template(), list(writer.operands)


def source_of(templates: Sequence[Template]) -> tuple[str, str]:
    """The helpers, and the text that follows them, whose entry point is `kernel`."""
    lines = []
    for number, template in enumerate(templates):
        lines += _block(f"static int prepare{number}({_PARAMETERS}, slot *slots)", template.prepare)
        parameters = f"{_PARAMETERS}, const slot *slots, long start, long stop"
        head = f"static void inner_loop{number}({parameters})"
        lines += ["", *_block(head, template.inner_loop), ""]
    table = ", ".join(f"{{prepare{n}, inner_loop{n}}}" for n in range(len(templates)))
    lines += _block(
        "int kernel(const struct plan *plan, char *const *tensors, int threads)",
        [
            f"static const struct update_template templates[] = {{{table}}};",
            "return run_updates(templates, plan, tensors, threads);",
        ],
    )
    text = "\n".join(lines) + "\n"
    return f"{native.PARALLEL_FOR}\n{_driver()}\n{expressions.functions_used_by(text)}", text


@functools.cache
def _driver() -> str:
    return Path(__file__).with_name("driver.h").read_text()


def _block(head: str, body: Sequence[str]) -> list[str]:
    indented = [line if line.startswith("#") else f"    {line}" for line in body]
    return [f"{head} {{", *indented, "}"]


class _TemplateWriter:
    def __init__(self, uniform: Container[Value]) -> None:
        self.uniform = uniform
        self.operands: dict[Value, int] = {}
        self.names: dict[Value, str] = {}
        self.prepare: list[str] = []
        self.loop: list[str] = []
        self.stores: list[str] = []  # after all loads, as they may be of the same tensor
        self.arrays: dict[Value, str] = {}
        self.passed: dict[Value, None] = {}  # from `prepare` to `inner_loop`, in slots
        self.failure = "0"

    def address(self, tensor: Value) -> str:
        position = self.operands.setdefault(tensor, len(self.operands))
        return f"({MEMORY_TYPES[tensor.dtype]} *)tensors[at[{position}]]"

    def element(self, tensor: Value) -> str:
        return f"{self.arrays.setdefault(tensor, f'x{len(self.arrays)}')}[i]"

    def define(self, value: Value, text: str) -> None:
        self.names[value] = name = f"t{len(self.names)}"
        lines = self.prepare if value in self.uniform else self.loop
        lines.append(f"{VALUE_TYPES[value.dtype]} {name} = {text};")

    def read(self, value: Value, *, in_loop: bool) -> str:
        if value not in self.names:
            element = f"*{self.address(value)}" if value in self.uniform else self.element(value)
            self.define(value, expressions.loaded(element, value.dtype))
        if in_loop and value in self.uniform:
            self.passed[value] = None
        return self.names[value]

    def compute(self, node: Node) -> None:
        op, result = node.op, node.output
        in_loop = result not in self.uniform
        if op is ops.constant or op is ops.full:
            number = node.args[1] if op is ops.full else node.args[0].item()
            text = expressions.rounded(expressions.literal(number, result.dtype), result.dtype)
        elif op.kind is Kind.VIEW or op is ops.clone:
            text = self.read(node.args[0], in_loop=in_loop)
        else:
            arguments = node.args[:1] if op is ops.cast else node.args
            number_dtype = result.dtype if op is ops.where else node.inputs[0].dtype
            operands = [
                self.read(x, in_loop=in_loop)
                if type(x) is Value
                else expressions.literal(x, number_dtype)
                for x in arguments
            ]
            steps = [Step(x.dtype if type(x) is Value else number_dtype) for x in arguments]
            text = expressions.applied(Apply(result.dtype, op.name, tuple(steps)), operands)
        self.define(result, text)

    def finish(self, end: Node) -> None:
        if end.op is WRITE:
            target, source = end.args[:2]
            stored = expressions.stored(self.read(source, in_loop=True), target.dtype)
            self.stores.append(f"{self.element(target)} = {stored};")
        else:
            value, expected = end.args[:2]
            self.failure = f"{self.read(value, in_loop=False)} != {int(expected)}"

    def loops(self) -> list[str]:
        body = [f"long end = block + {_BLOCK} < stop ? block + {_BLOCK} : stop;"]
        for tensor, name in self.arrays.items():
            step = _CACHE_LINE // tensor.dtype.itemsize
            fetch = f"__builtin_prefetch({name} + block + {_AHEAD} + k);"
            body.append(f"for (long k = 0; k < {_BLOCK}; k += {step}) {fetch}")
        body.append("#pragma omp simd")
        body += _block("for (long i = block; i < end; i++)", self.loop + self.stores)
        return _block(f"for (long block = start; block < stop; block += {_BLOCK})", body)

    def template(self) -> Template:
        prepare, inner_loop = list(self.prepare), []
        for number, value in enumerate(self.passed):
            slot = f"slots[{number}].{'real' if value.dtype.is_floating_point else 'whole'}"
            prepare.append(f"{slot} = {self.names[value]};")
            inner_loop.append(f"{VALUE_TYPES[value.dtype]} {self.names[value]} = {slot};")
        for tensor, name in self.arrays.items():
            inner_loop.append(
                f"{MEMORY_TYPES[tensor.dtype]} *restrict {name} = {self.address(tensor)};"
            )
        if self.stores:
            inner_loop += self.loops()
        return Template((*prepare, f"return {self.failure};"), tuple(inner_loop), len(self.passed))
