"""The C for sizes that only the call knows."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from thunderlab.executors.fusion.size_symbols import KernelSizes
from thunderlab.ir import Symbol, SymExpr, surely_at_most, text_of
from thunderlab.ir.symbolic.expressions import terms_of


class SizeVariables:
    """A kernel takes its symbols as `parameters`, and works out other sizes before any loop."""

    def __init__(self, sizes: KernelSizes) -> None:
        self._sizes = sizes
        self._names = dict(sizes.names)
        self._hoisted: dict[int, str] = {}
        self.parameters = list(sizes.names.values())
        self._definitions: dict[str, str] = {}

    def define(self, name: str, expression: str) -> int:
        """A positive size that no symbolic expression gives."""
        size = self._sizes.symbol(f"{name} in C", 1)
        (symbol,) = size.symbols
        symbol.low, self._names[symbol] = 1, name
        self._definitions[name] = f"const long {name} = {expression};"
        return size

    def definitions_for(self, lines: list[str]) -> list[str]:
        needed: list[str] = []
        for name, definition in reversed(self._definitions.items()):
            if re.search(rf"\b{name}\b", "\n".join([*lines, *needed])):
                needed.append(definition)
        return needed[::-1]

    def text(self, size: int) -> str:
        """Fit to stand beside any operator."""
        if not isinstance(size, SymExpr):
            return str(size)
        text = text_of(size, self._names, "floor_divide({}, {})")
        if all(type(atom) is Symbol for atoms in terms_of(size) for atom in atoms):
            return text if text.isidentifier() else f"({text})"
        if size not in self._hoisted:
            name = self._hoisted[size] = f"derived{len(self._hoisted)}"
            self._definitions[name] = f"const long {name} = {text};"
        return self._hoisted[size]

    def greatest(self, sizes: Iterable[int]) -> str:
        texts = map(self.text, _not_outdone(sizes, 1))
        return functools.reduce(lambda a, b: f"larger({a}, {b})", texts)

    def least(self, sizes: Iterable[int]) -> str:
        texts = map(self.text, _not_outdone(sizes, -1))
        return functools.reduce(lambda a, b: f"smaller({a}, {b})", texts)


def _not_outdone(sizes: Iterable[int], sign: int) -> list[int]:
    """Those that may be the greatest, once multiplied by `sign`."""
    kept: list[int] = []
    for size in sizes:
        if not any(surely_at_most(sign * size, sign * other) for other in kept):
            kept = [*(x for x in kept if not surely_at_most(sign * x, sign * size)), size]
    return kept


def blocks_in(size: int, block: int) -> int:
    return (size + block - 1) // block
