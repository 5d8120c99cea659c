"""The shape environment: the symbols of one compilation, and the constraints on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from thunderlab.ir.origins import SourceLine
from thunderlab.ir.symbolic.expressions import (
    Quotient,
    Symbol,
    SymExpr,
    from_terms,
    greatest,
    hint,
    least,
    terms_of,
    text_of,
)
from thunderlab.util.generated_code import define

Relation = Literal["==", "!=", ">="]
LARGEST_DIMENSION = 2**47  # No tensor can have more, so it needs no check.


@dataclass(frozen=True, eq=False)
class Constraint:
    """`expr <relation> 0`, assumed at `line`."""

    expr: SymExpr
    relation: Relation
    line: SourceLine | None

    def __str__(self) -> str:
        terms = self.expr.terms
        left = from_terms({m: f for m, f in terms.items() if m and f > 0})
        right = left - self.expr
        if terms_of(left):
            return f"{text_of(left)} {self.relation} {text_of(right)}"
        offset = terms.get((), 0)
        return f"{text_of(right + offset)} {self.relation.replace('>', '<')} {offset}"


def _varying_part(expr: SymExpr) -> frozenset[Any]:
    return frozenset(term for term in expr.terms.items() if term[0])


class ShapeEnv:
    """Decides comparisons by the symbols' hints, and keeps the constraints that this assumes.

    During capture, an equality is solved for one of its symbols, which `simplified` then replaces.
    Passes may add constraints at any later time: `version` counts them.
    """

    def __init__(self, current_line: Callable[[], SourceLine | None] = lambda: None) -> None:
        self.current_line = current_line
        self.symbols: list[Symbol] = []
        self.solved: dict[Symbol, int] = {}
        self.version = 0
        self._is_closed = self._has_unsolved = False
        self._recorded: dict[object, Constraint] = {}
        self._quotients: dict[object, Quotient] = {}
        self._checks: dict[Symbol | None, Callable[[Any], Constraint | None]] = {}

    def __iter__(self) -> Any:
        return iter(list(self._recorded.values()))

    def symbol(
        self,
        name: str,
        hint: int,
        source: str = "",
        *,
        low: int | None = None,
        unbacked: bool = False,
    ) -> SymExpr:
        """`name` is a new identifier. With `low`, the symbol is a dimension of at least that."""
        symbol = Symbol(self, name, hint, source, unbacked=unbacked)
        self.symbols.append(symbol)
        expr = SymExpr({(symbol,): 1})
        if low is not None:
            symbol.low, symbol.high = 0, LARGEST_DIMENSION
            line, self.current_line = self.current_line, lambda: None
            self.is_not_negative(expr - low)
            self.current_line = line
        return expr

    def close(self, current_line: Callable[[], SourceLine | None] = lambda: None) -> None:
        """The trace holds simplified expressions only, so equal ones now look alike."""
        self._is_closed, self.current_line = True, current_line

    def quotient(self, top: int, bottom: int) -> Quotient:
        key = tuple(frozenset(terms_of(part).items()) for part in (top, bottom))
        if key not in self._quotients:
            self._quotients[key] = Quotient(self, top, bottom)
        return self._quotients[key]

    def simplified(self, size: int) -> int:
        solved = self.solved.keys()
        while solved and isinstance(size, SymExpr) and not solved.isdisjoint(size.symbols):
            size = size.substituted(lambda s: self.solved.get(s, SymExpr({(s,): 1})))
        return size

    def proves_not_negative(self, size: int) -> bool:
        size = self.simplified(size)
        if (is_proved := least(size) >= 0) or not isinstance(size, SymExpr):
            return is_proved
        known = self._recorded.get((_varying_part(size), ">="))
        return known is not None and size.hint >= known.expr.hint

    def is_not_negative(self, size: int) -> bool:
        answer = hint(size) >= 0
        size = self.simplified(size if answer else -1 - size)
        if isinstance(size, SymExpr) and not self.proves_not_negative(size):
            self._record(size, ">=")
            self._narrow(size)
            if size.hint == 0 and self.proves_not_negative(-size):
                self.is_zero(size)
        return answer

    def is_zero(self, size: int) -> bool:
        size = self.simplified(size)
        if not isinstance(size, SymExpr):
            return size == 0
        if size.hint == 0:
            if not self._is_recorded_zero(size):
                self._record(size, "==")
                self._solve(size)
        elif least(size) == 0 or greatest(size) == 0:
            self.is_not_negative((size if size.hint > 0 else -size) - 1)
        elif least(size) < 0 < greatest(size):
            self._record(size, "!=")
        return size.hint == 0

    def takes_as_zero(self, size: int) -> bool:
        """For a size whose hint is zero. After capture, that is mostly a coincidence."""
        if self._is_closed and not self._has_unsolved and isinstance(size, SymExpr):
            atoms = (atom for monomial in size.terms for atom in monomial)
            if all(type(atom) is Symbol and atom not in self.solved for atom in atoms):
                return False
        return self.is_zero(size)

    def _is_recorded_zero(self, size: SymExpr) -> bool:
        return any((each, "==") in self._recorded for each in (size, -size))

    def _record(self, size: SymExpr, relation: Relation) -> None:
        key = _varying_part(size) if relation == ">=" else size, relation
        if relation == ">=" or key not in self._recorded:
            self._recorded[key] = Constraint(size, relation, self.current_line())
            self.version += 1
            self._checks = {}

    def _narrow(self, size: SymExpr) -> None:
        (monomial, factor), *others = _varying_part(size)
        if not others and len(monomial) == 1 and type(symbol := monomial[0]) is Symbol:
            offset = size.terms.get((), 0)
            if factor > 0:
                symbol.low = max(symbol.low, -(offset // factor))
            else:
                symbol.high = min(symbol.high, offset // -factor)

    def _solve(self, size: SymExpr) -> None:
        unbacked = [symbol for symbol in size.symbols if symbol.unbacked]
        solutions = []
        for symbol in () if self._is_closed else unbacked[-1:] or size.symbols:
            factor = size.terms.get((symbol,), 0)
            rest = size - from_terms({(symbol,): factor})
            is_alone = not isinstance(rest, SymExpr) or symbol not in rest.symbols
            if factor and is_alone and all(f % factor == 0 for f in terms_of(rest).values()):
                solution = from_terms({m: -f // factor for m, f in terms_of(rest).items()})
                solutions.append((symbol, solution))
        if not solutions:
            self._has_unsolved = True
            return
        # A sum reads better than a difference, and an earlier name better than a later one.
        symbol, solution = max(
            solutions, key=lambda s: (min(terms_of(s[1]).values(), default=0) >= 0, s[0].order)
        )
        self.solved[symbol] = solution
        if symbol.low > -math.inf:
            self.is_not_negative(solution - int(symbol.low))

    def first_unmet(self, sizes: Any, bound: Symbol | None = None) -> Constraint | None:
        """Among those that can be checked before the trace runs, or else once `bound` is known."""
        checks = self._checks
        if bound not in checks:
            checks[bound] = self._compile_check(bound)
        return checks[bound](sizes)

    def hold(self, sizes: Any) -> bool:
        stages = [None, *(symbol for symbol in self.symbols if symbol.unbacked)]
        return all(self.first_unmet(sizes, stage) is None for stage in stages)

    def _compile_check(self, bound: Symbol | None) -> Callable[[Any], Constraint | None]:
        def last_unbacked(constraint: Constraint) -> Symbol | None:
            return [None, *(s for s in constraint.expr.symbols if s.unbacked)][-1]

        due = [each for each in self if last_unbacked(each) is bound]
        names = {s: f"sizes[{s.name!r}]" for s in self.symbols}
        lines = ["def check(sizes):"] + [
            f"    if not {text_of(each.expr, names)} {each.relation} 0: return due[{at}]"
            for at, each in enumerate(due)
        ]
        return define("check", "\n".join([*lines, "    return None"]), {"due": due}, "sizes")
