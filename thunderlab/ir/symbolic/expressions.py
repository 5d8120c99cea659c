"""Symbolic expressions for dynamic shapes: polynomials in symbols, usable wherever an int is.

Code that knows nothing of them stays right. An ordering that their ranges do not settle becomes a
constraint on later calls, and any use as a plain number specializes the expression to its value at
capture, its *hint*. `==` adds a constraint only when it answers True: False means "not known to be
equal", so the unequal branch has to be the general one. Use `hint` for what only affects speed, and
`surely_at_most` or `divides` to ask without constraining.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from thunderlab.ir.symbolic.shape_env import ShapeEnv

    # No int at run time, since C code would read its value without leaving a constraint.
    _Integer = int
else:
    _Integer = object

_orders = itertools.count()


class Symbol:
    """One unknown. A symbol `unbacked` gets its value while the trace runs."""

    __slots__ = ("high", "hint", "low", "name", "order", "owner", "source", "unbacked")

    def __init__(
        self, owner: ShapeEnv, name: str, hint: int, source: str, *, unbacked: bool
    ) -> None:
        self.owner, self.name, self.hint, self.source = owner, name, hint, source
        self.unbacked, self.order = unbacked, next(_orders)
        self.low: float = -math.inf
        self.high: float = math.inf

    def __repr__(self) -> str:
        return self.name


class Quotient:
    """`top // bottom` where that is no polynomial. `bottom` is positive."""

    __slots__ = ("bottom", "hint", "order", "owner", "top")

    def __init__(self, owner: ShapeEnv, top: int, bottom: int) -> None:
        self.owner, self.top, self.bottom = owner, top, bottom
        self.hint, self.order = hint(top) // hint(bottom), next(_orders)

    @property
    def low(self) -> float:
        lowest = least(self.top)
        if lowest == -math.inf or type(self.bottom) is SymExpr:
            return min(lowest, 0)
        return lowest // self.bottom

    @property
    def high(self) -> float:
        highest = greatest(self.top)
        if highest == math.inf or type(self.bottom) is SymExpr:
            return max(highest, 0)
        return highest // self.bottom


Monomial: TypeAlias = tuple[Symbol | Quotient, ...]
Terms: TypeAlias = dict[Monomial, int]


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, SymExpr) else {(): int(size)} if size else {}


def from_terms(terms: Terms) -> int:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return SymExpr(terms) if any(terms) else terms.get((), 0)


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    return -len(monomial), [atom.order for atom in monomial]


def _sum(left: Terms, right: Terms, sign: int = 1) -> Terms:
    total = dict(left)
    for monomial, factor in right.items():
        total[monomial] = total.get(monomial, 0) + sign * factor
    return total


def _product(left: Terms, right: Terms) -> Terms:
    total: Terms = {}
    for (first, a), (second, b) in itertools.product(left.items(), right.items()):
        monomial = tuple(sorted(first + second, key=lambda atom: atom.order))
        total[monomial] = total.get(monomial, 0) + a * b
    return total


def _added(left: int, right: int, sign: int = 1) -> int:
    if type(right) is int and not right:
        return left
    return from_terms(_sum(terms_of(left), terms_of(right), sign))


def _multiplied(left: int, right: int) -> int:
    if isinstance(right, SymExpr):
        if isinstance(left, SymExpr):
            return from_terms(_product(left.terms, right.terms))
        left, right = right, left
    if right in (0, 1):
        return left if right else 0
    return SymExpr({monomial: factor * right for monomial, factor in terms_of(left).items()})


def _arithmetic(name: str, exact: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method and its reflection. Beside a float, an expression is specialized."""

    def forward(self: SymExpr, other: Any) -> Any:
        if isinstance(other, _INTEGERS):
            return exact(self, other)
        return (
            getattr(float(self), f"__{name}__")(other) if type(other) is float else NotImplemented
        )

    def reflected(self: SymExpr, other: Any) -> Any:
        if isinstance(other, int):
            return exact(other, self)
        return getattr(other, f"__{name}__")(int(self)) if type(other) is float else NotImplemented

    return forward, reflected


def _ordering(sign: int, *, strict: bool) -> Any:
    def compare(self: SymExpr, other: Any) -> Any:
        if type(other) is float:
            if not math.isfinite(other):
                return sign * other == -math.inf
            other = math.floor(other) if (sign > 0) == strict else math.ceil(other)
        if not isinstance(other, _INTEGERS):
            return NotImplemented
        return self.owner.is_not_negative((self - other) * sign - strict)

    return compare


def _long_division(top: int, bottom: int) -> tuple[int, int]:
    """`whole` and `rest`, with top == whole * bottom + rest."""
    leader, leading = min(terms_of(bottom).items(), key=lambda term: _rank(term[0]))
    whole = rest = 0
    while terms := terms_of(top):
        monomial, factor = min(terms.items(), key=lambda term: _rank(term[0]))
        others = list(monomial)
        for atom in leader:
            if atom in others:
                others.remove(atom)
        if factor % leading == 0 and len(others) + len(leader) == len(monomial):
            step = from_terms({tuple(others): factor // leading})
            whole, top = whole + step, top - step * bottom
        else:
            term = from_terms({monomial: factor})
            rest, top = rest + term, top - term
    return whole, rest


def _floor_divide(top: int, bottom: int) -> int:
    owner = (top if isinstance(top, SymExpr) else bottom).owner  # type: ignore[attr-defined]
    top, bottom = owner.simplified(top), owner.simplified(bottom)
    if hint(bottom) == 0 or not (is_symbolic(top) or is_symbolic(bottom)):
        return int(top) // int(bottom)
    whole, rest = _long_division(top, bottom)
    if not terms_of(rest):
        return whole
    if bottom < 1:
        top, bottom = -top, -bottom
        whole, rest = _long_division(top, bottom)
    if surely_at_most(0, rest) and surely_at_most(rest + 1, bottom):
        return whole
    if not (is_symbolic(rest) or is_symbolic(bottom)):
        return whole + rest // bottom
    return whole + SymExpr({(owner.quotient(rest, bottom),): 1})


def _power(base: int, exponent: int) -> Any:
    exponent = int(exponent)
    return math.prod([base] * exponent) if 0 <= exponent <= 8 else int(base) ** exponent


class SymExpr(_Integer):
    """A symbolic size, like torch's `SymInt`: a sum of monomials with integer coefficients."""

    __slots__ = ("_hash", "_symbols", "hint", "owner", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.owner: ShapeEnv = next(filter(None, terms))[0].owner
        self.hint: int = 0
        for monomial, factor in terms.items():
            for atom in monomial:
                factor *= atom.hint
            self.hint += factor
        self._hash: int | None = None
        self._symbols: tuple[Symbol, ...] = ()

    __add__, __radd__ = _arithmetic("add", _added)
    __sub__, __rsub__ = _arithmetic("sub", lambda a, b: _added(a, b, -1))
    __mul__, __rmul__ = _arithmetic("mul", _multiplied)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _floor_divide)
    __mod__, __rmod__ = _arithmetic("mod", lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic("divmod", lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _arithmetic("truediv", lambda a, b: int(a) / int(b))
    __pow__, __rpow__ = _arithmetic("pow", _power)
    __lt__, __le__ = _ordering(-1, strict=True), _ordering(-1, strict=False)
    __gt__, __ge__ = _ordering(1, strict=True), _ordering(1, strict=False)

    def __neg__(self) -> int:
        return self * -1

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        if type(other) is float and other.is_integer():
            other = int(other)
        if type(other) is SymExpr:
            if self.terms == other.terms:
                return True
            if self.owner is not other.owner:
                return False
        elif not isinstance(other, int):
            return False
        return self.hint == hint(other) and self.owner.takes_as_zero(self - other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __index__(self) -> int:
        self.owner.is_zero(self - self.hint)
        return self.hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __deepcopy__(self, memo: object) -> SymExpr:
        return self

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """In the order in which they were made."""
        if self._symbols:
            return self._symbols
        found: set[Symbol] = set()
        for atom in itertools.chain(*self.terms):
            parts = (atom.top, atom.bottom) if isinstance(atom, Quotient) else ()
            found.update(s for part in parts if isinstance(part, SymExpr) for s in part.symbols)
            if isinstance(atom, Symbol):
                found.add(atom)
        self._symbols = tuple(sorted(found, key=lambda symbol: symbol.order))
        return self._symbols

    def substituted(self, value_of: Callable[[Symbol], int]) -> int:
        total = 0
        for monomial, factor in self.terms.items():
            for atom in monomial:
                if isinstance(atom, Symbol):
                    factor *= value_of(atom)
                else:
                    top, bottom = (
                        part.substituted(value_of) if isinstance(part, SymExpr) else part
                        for part in (atom.top, atom.bottom)
                    )
                    factor *= top // bottom
            total += factor
        return total

    def __repr__(self) -> str:
        return text_of(self)


_INTEGERS = (int, SymExpr)


def text_of(size: int, names: Mapping[Symbol, str] | None = None, divide: str = "{} // {}") -> str:
    """As an expression. `divide` is the language's division that rounds down."""
    if type(size) is int:
        return str(size)

    def grouped(part: int) -> str:
        text = text_of(part, names, divide)
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def atom_text(atom: Symbol | Quotient) -> str:
        if isinstance(atom, Symbol):
            return atom.name if names is None else names[atom]
        return f"({divide.format(grouped(atom.top), grouped(atom.bottom))})"

    text = ""
    for monomial, factor in sorted(terms_of(size).items(), key=lambda term: _rank(term[0])):
        parts = [str(abs(factor))] * (abs(factor) != 1 or not monomial)
        sign = (" - " if text else "-") if factor < 0 else " + " * bool(text)
        text += sign + " * ".join([*parts, *map(atom_text, monomial)])
    return text or "0"


def is_symbolic(size: object) -> bool:
    return type(size) is SymExpr


def hint(size: int) -> int:
    """The value at capture. Nothing that must hold for every call may depend on it."""
    return size.hint if isinstance(size, SymExpr) else size


def hints(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple([hint(size) for size in sizes])


def least(size: int) -> float:
    """A bound from below, which may be minus infinity."""
    if not isinstance(size, SymExpr):
        return size
    if (corner := _at_lowest_corner(size)) is not None:
        return corner
    # Each atom is measured from one end of its range, so that it is never negative.
    shifted: Terms = {}
    for monomial, factor in size.terms.items():
        term: Terms = {(): factor}
        for atom in monomial:
            end, direction = (atom.low, 1) if atom.low > -math.inf else (atom.high, -1)
            if end == math.inf:
                return -math.inf
            term = _product(term, {(): int(end), (atom,): direction})
        shifted = _sum(shifted, term)
    lowest: float = shifted.pop((), 0)
    for monomial, factor in shifted.items():
        widths = [atom.high - atom.low for atom in monomial]
        if factor < 0 and all(widths):
            lowest += factor * math.prod(widths)
    return lowest


def _at_lowest_corner(size: SymExpr) -> int | None:
    """Its value with each atom at its least, if it plainly grows with each, as most sizes do."""
    total = 0
    for monomial, factor in size.terms.items():
        if monomial and factor < 0:
            return None
        for atom in monomial:
            if (low := atom.low) < 0:
                return None
            factor *= int(low)
        total += factor
    return total


def greatest(size: int) -> float:
    return -least(-size)


def surely_at_most(small: int, large: int) -> bool:
    """Whether `small <= large` on every call. It adds no constraint."""
    gap = large - small
    return gap.owner.proves_not_negative(gap) if isinstance(gap, SymExpr) else gap >= 0


def surely_equal(left: int, right: int) -> bool:
    """Whether they are equal on every call. It adds no constraint."""
    gap = left - right
    return not terms_of(gap.owner.simplified(gap) if isinstance(gap, SymExpr) else gap)


def divides(divisor: int, size: int) -> bool:
    """Whether `size` is a multiple of `divisor` on every call. It adds no constraint."""
    if not (is_symbolic(divisor) or is_symbolic(size)):
        return size % divisor == 0
    return not terms_of(_long_division(size, divisor)[1])


def guard_equal(left: int, right: int) -> bool:
    """`left == right`, with a constraint for either answer."""
    gap = left - right
    return gap.owner.is_zero(gap) if isinstance(gap, SymExpr) else gap == 0
