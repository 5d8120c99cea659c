"""The report's tables of sources, lines, modules, origins and nodes, filled on first mention."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import tokenize

from thunderlab import ir
from thunderlab.ir.origins import CALLER
from thunderlab.report import schema
from thunderlab.util.paths import LIBRARY_FOLDERS

_LONGEST_WHOLE_FILE = 80
_LINES_OF_CONTEXT = 5
_EXPRESSIONS = ("<lambda>", "<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_ABSOLUTE_PATH = re.compile(r"""(?<![\w/\\])(?:/|[A-Za-z]:\\+)(?:[^\s/\\'"():]+[/\\]+)+""")


def without_local_paths(text: str) -> str:
    """Cut each path on this machine down to its last part. Look-alikes stay as typed."""

    def shorten(match: re.Match[str]) -> str:
        top = re.match(r".*?[/\\]+[^/\\]+", match[0])
        return "…/" if top and os.path.isdir(top[0]) else match[0]

    return _ABSOLUTE_PATH.sub(shorten, text) if "/" in text or "\\" in text else text


def _extent(line: ir.SourceLine, text: list[str]) -> tuple[int, int]:
    """The first and last line number of the function around `line`, or of its surroundings."""
    # The lines around these are not their source, and may hold a key.
    if line.function in (*_EXPRESSIONS, CALLER):
        return line.line, line.line
    name = re.escape(line.function.rpartition(".")[2])
    definition = re.compile(rf"\s*(async\s+)?def\s+{name}\b")
    for start in reversed(range(min(line.line, len(text)))):
        if definition.match(text[start]):
            try:
                last = start + len(inspect.getblock(text[start:]))
            except (tokenize.TokenError, SyntaxError):  # the file was edited since
                break
            if line.line <= last:
                return start + 1, last
    if line.line <= len(text) <= _LONGEST_WHOLE_FILE:
        return 1, len(text)
    return max(line.line - _LINES_OF_CONTEXT, 1), line.line + _LINES_OF_CONTEXT


def _qualified(function: str, text: list[str], first: int) -> str:
    """With its class, if line `first` defines a method: a model has many a `forward`."""
    definition = re.match(
        rf"(\s+)(async\s+)?def\s+{re.escape(function)}\b", "".join(text[first - 1 : first])
    )
    if definition is None:
        return function
    outer = re.compile(rf"\s{{0,{len(definition[1]) - 1}}}(class|def|async def)\s+(\w+)")
    found = next(filter(None, map(outer.match, reversed(text[: first - 1]))), None)
    return f"{found[2]}.{function}" if found and found[1] == "class" else function


class Catalog:
    def __init__(self) -> None:
        self.sources: list[schema.Source] = []
        self.lines: list[schema.Line] = []
        self.modules: list[schema.Module] = []
        self.origins: list[schema.Origin] = []
        self.nodes: dict[int, schema.Node] = {}
        self._extents: dict[tuple[str, str], list[tuple[int, int, int]]] = {}
        self._lines: dict[ir.SourceLine, int] = {}
        self._modules: dict[tuple[tuple[str, str], ...], int] = {}
        self._origins: dict[object, int] = {}

    def line(self, line: ir.SourceLine | None) -> int | None:
        return None if line is None else self._line(line)

    def _line(self, line: ir.SourceLine) -> int:
        if line not in self._lines:
            self._lines[line] = len(self.lines)
            self.lines.append({"source": self._source(line), "number": line.line})
        return self._lines[line]

    def _source(self, line: ir.SourceLine) -> int:
        known = self._extents.setdefault((line.filename, line.function), [])
        for first, last, position in known:
            if first <= line.line <= last:
                return position
        text = linecache.getlines(line.filename)
        first, last = _extent(line, text)
        known.append((first, last, len(self.sources)))
        self.sources.append(
            {
                "file": ir.short_file_name(line.filename),
                "function": _qualified(line.function, text, first),
                "first_line": first,
                "text": without_local_paths("".join(text[first - 1 : last])),
                "library": line.filename.startswith(LIBRARY_FOLDERS),
            }
        )
        return len(self.sources) - 1

    def module(self, calls: tuple[tuple[str, str], ...]) -> int | None:
        if not calls:
            return None
        if calls not in self._modules:
            parent, (path, class_name) = self.module(calls[:-1]), calls[-1]
            self._modules[calls] = len(self.modules)
            self.modules.append({"path": path, "type": class_name, "parent": parent})
        return self._modules[calls]

    def origin(self, origin: ir.Origin) -> int:
        key = origin.stack, origin.modules
        position = self._origins.get(key)
        if position is None:
            position = self._origins[key] = len(self.origins)
            stack = [self._line(line) for line in origin.stack]
            self.origins.append({"stack": stack, "module": self.module(origin.modules)})
        return position

    def node(self, node: ir.Node) -> int:
        if node.id not in self.nodes:
            entry = self.nodes[node.id] = {
                "id": node.id,
                "op": node.op.name,
                "kind": node.op.kind.value,
                "type": ", ".join(str(output.type or "object") for output in node.outputs),
                "origins": list(dict.fromkeys(map(self.origin, node.origins))),
            }
            forward = [o.forward_node for o in node.origins if o.forward_node is not None]
            if forward:
                entry["forward"] = list(dict.fromkeys(forward))
        return node.id

    def target(self, node: ir.Node) -> schema.Target:
        target: schema.Target = {"node": self.node(node)}
        origin = node.origins[0] if node.origins else ir.Origin()
        if (line := self.line(origin.line)) is not None:
            target["line"] = line
        if (module := self.module(origin.modules)) is not None:
            target["module"] = module
        return target


def origin_of(value: ir.Value) -> ir.Origin:
    """Where a value was made. For a kernel's output, that is the origin of the node inside."""
    node = value.producer
    while node is not None and isinstance(node.op, ir.Kernel):
        inner = node.op.region.outputs[node.outputs.index(value)]
        if inner is None or inner.producer not in node.op.region.nodes:
            break
        value, node = inner, inner.producer
    return node.origins[0] if node is not None and node.origins else ir.Origin()
