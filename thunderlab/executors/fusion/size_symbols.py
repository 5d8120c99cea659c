"""Asks about sizes that may be symbolic expressions, without adding a shape guard."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

from thunderlab.ir import ShapeEnv, Symbol, SymExpr, map_exprs, surely_at_most, text_of
from thunderlab.ir.symbolic.expressions import Quotient, from_terms, terms_of

Tree = TypeVar("Tree")

_TYPICAL_SYMBOL = 64


def same(left: int, right: int) -> bool:
    """Whether they are one number, or are written alike."""
    if type(left) is SymExpr or type(right) is SymExpr:
        return terms_of(left) == terms_of(right)
    return left == right


def is_one(size: int) -> bool:
    return type(size) is not SymExpr and size == 1


def may_exceed(size: int, limit: int) -> bool:
    return type(size) is SymExpr or size > limit


def typical(size: int) -> int:
    """A magnitude for heuristics. It ignores hints, so no kernel depends on the first call."""
    if not isinstance(size, SymExpr):
        return abs(size)

    def magnitude(atom: Symbol | Quotient) -> int:
        if isinstance(atom, Symbol):
            return _TYPICAL_SYMBOL
        return max(typical(atom.top) // typical(atom.bottom), 2)

    return sum(abs(f) * math.prod(map(magnitude, atoms)) for atoms, f in size.terms.items())


def is_negative(factor: int) -> bool:
    """For a nest's product of sizes and strides, whose sign no call changes."""
    return factor != 0 if surely_at_most(factor, 0) else factor < 0


class KernelSizes(ShapeEnv):
    """A kernel's own copies of its symbols, so that it can serve any compilation that has them.

    On its expressions `==` is `same`. What is assumed of them, by `assume` or by an ordering that
    their ranges do not settle, binds only the kernel: where `unmet` holds, torch runs the region.
    `names` has an identifier for each symbol, which is safe in C and in Python.
    """

    def __init__(self, symbols: Iterable[Symbol] = ()) -> None:
        super().__init__()
        self.close()
        self.names: dict[Symbol, str] = {}
        self._copies: dict[Symbol, Symbol] = {}
        self._in_64_bits: dict[int, None] = {}
        for number, original in enumerate(sorted(symbols, key=lambda symbol: symbol.name)):
            name = original.name
            (copy,) = self.symbol(name, original.hint).symbols
            copy.low = 0 if original.low >= 0 else -math.inf
            self._copies[original] = copy
            is_plain = name.isascii() and name.isidentifier()
            self.names[copy] = f"size_{name}" if is_plain else f"size{number}"

    def takes_as_zero(self, size: int) -> bool:
        return False

    def own(self, tree: Tree) -> Tree:
        """`tree`, which is the region's, in the kernel's symbols."""
        if not self._copies:
            return tree
        return map_exprs(lambda expression: self._translated(expression, self._copies), tree)

    def original(self, size: int) -> int:
        return self._translated(size, {copy: symbol for symbol, copy in self._copies.items()})

    def _translated(self, size: int, symbols: Mapping[Symbol, Symbol]) -> int:
        def translated(atom: Symbol | Quotient) -> int:
            if isinstance(atom, Symbol):
                return from_terms({(symbols[atom],): 1})
            top, bottom = (self._translated(part, symbols) for part in (atom.top, atom.bottom))
            owner = next(iter(symbols.values())).owner
            if owner is self:
                self.assume(bottom - 1)
                self.assume_64_bits(top, bottom)
            return from_terms({(owner.quotient(top, bottom),): 1})

        return sum(f * math.prod(map(translated, atoms)) for atoms, f in terms_of(size).items())

    def assume(self, not_negative: int) -> None:
        if isinstance(not_negative, SymExpr) and not self.proves_not_negative(not_negative):
            self._record(not_negative, ">=")
            self._narrow(not_negative)

    def assume_64_bits(self, *numbers: int) -> None:
        self._in_64_bits |= dict.fromkeys(n for n in numbers if isinstance(n, SymExpr))

    def python(self, sizes: int | tuple[int, ...]) -> str:
        """A size or a shape as an expression of `names`."""
        if isinstance(sizes, tuple):
            return f"({''.join(f'{self.python(size)}, ' for size in sizes)})"
        return text_of(sizes, self.names)

    def reading(self) -> list[str]:
        """Python statements that give `names` this call's values. They call `current_sizes`."""
        lines = [f"{name} = sizes[{symbol.name!r}]" for symbol, name in self.names.items()]
        return ["sizes = current_sizes()", *lines] if lines else []

    def unmet(self) -> str:
        """A Python condition, or "" if nothing is assumed. Ask once the kernel is written."""
        tests = [f"{self.python(each.expr)} {each.relation} 0" for each in self]
        tests += [f"abs({self.python(number)}) < 2**63" for number in self._in_64_bits]
        return f"not ({' and '.join(tests)})" if tests else ""
