"""Traces as runnable Python."""

from __future__ import annotations

import functools
import keyword
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.ir.nodes import Kind, Node
from thunderlab.ir.origins import SourceLine
from thunderlab.ir.symbolic.bindings import read_sizes
from thunderlab.ir.symbolic.expressions import Symbol, SymExpr, text_of
from thunderlab.ir.values import Value
from thunderlab.util.generated_code import Names, define

if TYPE_CHECKING:
    from thunderlab.ir.trace import Trace

_LINE_WIDTH = 100
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def as_comment(text: str) -> str:
    """`text` on one line, so that it cannot end the comment that holds it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True)
class Listing:
    """A printed trace. `node_lines` maps a node's id to its line in `text`, counted from 0."""

    text: str
    function_name: str
    namespace: dict[str, Any]
    node_lines: dict[int, int]
    value_names: dict[Value, str]

    def load(self) -> Callable[..., tuple[Any, ...]]:
        return define(self.function_name, self.text, self.namespace)


class _Printer:
    def __init__(self, trace: Trace, annotate: bool) -> None:
        self.annotate = annotate
        self.names = Names("torch", "float", "inputs")
        self.function_name = self.names.fresh(trace.name)
        self.namespace: dict[str, Any] = {"torch": torch}
        self.bound: dict[int, str] = {}
        self.value_names: dict[Value, str] = {}
        self.symbol_names: dict[Symbol, str] = {}
        self.unread: list[Symbol] = []
        # Operators are named first: `linear` should be the operator, whatever the user called.
        for node in trace.nodes:
            if node.op.kind is not Kind.FREE:
                self.bind(node.op, node.op.name, node.op.run)

    def bind(self, owner: object, hint: str, content: object) -> str:
        if id(owner) not in self.bound:
            name = self.bound[id(owner)] = self.names.fresh(hint)
            self.namespace[name] = content
        return self.bound[id(owner)]

    def define(self, value: Value) -> str:
        name = self.value_names[value] = self.names.fresh(value.name)
        return name

    def typed(self, value: Value) -> str:
        name = self.define(value)
        return f'{name}: "{value.type or "object"}"' if self.annotate else name

    def expression(self, item: Any) -> str:
        kind = type(item)
        if kind is Value:
            return self.value_names[item]
        if kind is SymExpr:
            for symbol in item.symbols:
                if symbol not in self.symbol_names:
                    self.symbol_names[symbol] = self.names.fresh(symbol.name)
                    self.unread.append(symbol)
            return text_of(item, self.symbol_names)
        if kind is float and not math.isfinite(item):
            return f'float("{item}")'
        if item is None or kind in (bool, int, float, str) or kind in _TORCH_CONSTANTS:
            return repr(item)
        if kind is tuple or kind is torch.Size:
            return f"({', '.join(map(self.expression, item))}{',' * (len(item) == 1)})"
        if kind is list:
            return f"[{', '.join(map(self.expression, item))}]"
        if kind is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in item.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is torch.device:
            name = self.bound.get(hash(item)) or self.names.fresh(str(item))
            self.bound[hash(item)], self.namespace[name] = name, item
            return name
        return self.bind(item, getattr(item, "__name__", kind.__name__.lower()), item)

    def statement(self, node: Node) -> str:
        arguments = list(map(self.expression, node.args))
        if node.op.kind is Kind.FREE:
            return f"del {', '.join(arguments)}"
        for key, item in node.kwargs.items():
            text = self.expression(item)
            plain = key.isidentifier() and not keyword.iskeyword(key)
            arguments.append(f"{key}={text}" if plain else f"**{{{key!r}: {text}}}")
        call = f"{self.bound[id(node.op)]}({', '.join(arguments)})"
        if not node.outputs:
            return call
        if not node.unpacks:
            return f"{self.typed(node.output)} = {call}"
        targets = ", ".join(map(self.define, node.outputs)) + "," * (len(node.outputs) == 1)
        if not self.annotate:
            return f"{targets} = {call}"
        types = ", ".join(str(output.type or "object") for output in node.outputs)
        return f"{targets} = {call}  # {types}"

    def reading_of_sizes(self) -> list[str]:
        """A symbol is read just before its first use, as an earlier line may give it its value."""
        symbols, self.unread = self.unread, []
        targets = ", ".join(self.symbol_names[symbol] for symbol in symbols)
        names = ", ".join(f'"{symbol.name}"' for symbol in symbols)
        return [f"    {targets} = {self.bind(read_sizes, 'size_of', read_sizes)}({names})"]

    def header(self, trace: Trace, consume: bool) -> list[str]:
        parameters = [self.typed(value) for value in trace.inputs]
        if consume:
            unpack = f"    [{', '.join(parameters)}] = inputs"
            return [f"def {self.function_name}(inputs):", unpack, "    inputs.clear()"]
        line = f"def {self.function_name}({', '.join(parameters)}):"
        if len(line) <= _LINE_WIDTH:
            return [line]
        return [f"def {self.function_name}(", *(f"    {p}," for p in parameters), "):"]


def _source_comment(line: SourceLine) -> str:
    return "    # " + as_comment(f"{line.place}: {line.text}")


def print_trace(trace: Trace, *, annotate: bool = True, consume: bool = False) -> Listing:
    """`annotate` adds types and source lines."""
    printer = _Printer(trace, annotate)
    lines = [f"# Stage: {as_comment(trace.stage)}"] if trace.stage else []
    lines += printer.header(trace, consume)
    node_lines = {}
    previous, comment = None, functools.cache(_source_comment)
    for node in trace.nodes:
        source = node.origins[0].line if annotate and node.origins else None
        if source is not None and source != previous:
            lines.append(comment(source))
            previous = source
        statement = printer.statement(node)
        if printer.unread:
            lines += printer.reading_of_sizes()
        node_lines[node.id] = len(lines)
        lines.append(f"    {statement}")
    lines.append(f"    return {printer.expression(trace.outputs)}")
    text = "\n".join(lines) + "\n"
    return Listing(text, printer.function_name, printer.namespace, node_lines, printer.value_names)
