"""Builds the steps of a loop nest, and simplifies index arithmetic by the range of each term."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from thunderlab.executors.fusion.loops import (
    Apply,
    Axis,
    Below,
    Clamp,
    Constant,
    Divide,
    Index,
    Step,
)
from thunderlab.executors.fusion.size_symbols import is_negative, typical
from thunderlab.ir import Scalar, TensorType, divides, surely_at_most
from thunderlab.util.extents import element_span

AnyStep = TypeVar("AnyStep", bound=Step)
ZERO = Index()


class SplitWanted(Exception):
    """A division would vanish if `axis` were two loops, the faster of `fast_size`."""

    def __init__(self, axis: Axis, fast_size: int) -> None:
        self.axis, self.fast_size = axis, fast_size


def index_of(step: Step) -> Index:
    return Index(((step, 1),))


def bounds(index: Index) -> tuple[int, int]:
    """The least and the greatest value that `index` can take."""
    low = high = index.offset
    for step, factor in index.terms:
        if is_negative(factor):
            low += factor * _greatest(step)
        else:
            high += factor * _greatest(step)
    return low, high


def last_offset(tensor: TensorType) -> int:
    """How many elements lie between a tensor's first and its last in memory."""
    return element_span(tensor.shape, tensor.strides) - 1


def _greatest(step: Step) -> int:
    if isinstance(step, Divide):
        if step.remainder:
            return step.divisor - 1
        end = bounds(step.index)[1] + 1
        return end // step.divisor - 1 if divides(step.divisor, end) else (end - 1) // step.divisor
    assert isinstance(step, Axis | Clamp)
    return step.size - 1


class StepBuilder:
    """Makes each distinct step once, and numbers it after the steps that it reads."""

    def __init__(self) -> None:
        self._made: dict[object, Any] = {}
        self.numbers: dict[Step, int] = {}

    def _number(self, step: AnyStep) -> AnyStep:
        self.numbers[step] = len(self.numbers)
        return step

    def axis(self, size: int) -> Axis:
        return self._number(Axis(torch.int64, size))

    def make(self, kind: type[AnyStep], *fields: Any) -> AnyStep:
        # As text, since 0.0 equals -0.0 and NaN equals nothing.
        key = (kind, repr(fields) if kind is Constant else fields)
        if key not in self._made:
            self._made[key] = self._number(kind(*fields))
        return self._made[key]  # type: ignore[no-any-return]

    def constant(self, dtype: torch.dtype, value: Scalar) -> Step:
        return self.make(Constant, dtype, value)

    def apply(self, op: str, dtype: torch.dtype, *operands: Step) -> Step:
        """Constant conditions are folded."""
        first = operands[0]
        if op == "where" and isinstance(first, Constant):
            return operands[1 if first.value else 2]
        if op == "bitwise_not" and dtype is torch.bool and isinstance(first, Constant):
            return self.constant(dtype, not first.value)
        if op == "bitwise_and" and dtype is torch.bool:
            for one, other in (operands, operands[::-1]):
                if isinstance(one, Constant):
                    return other if one.value else one
        return self.make(Apply, dtype, op, operands)

    def cast(self, step: Step, dtype: torch.dtype) -> Step:
        return step if step.dtype is dtype else self.apply("cast", dtype, step)

    def negation(self, condition: Step) -> Step:
        return self.apply("bitwise_not", torch.bool, condition)

    def both(self, first: Step, second: Step) -> Step:
        return self.apply("bitwise_and", torch.bool, first, second)

    def select(self, condition: Step, chosen: Step, other: Step) -> Step:
        return self.apply("where", chosen.dtype, condition, chosen, other)

    def combine(self, parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
        """The sum of index * scale, and `offset`."""
        factors: dict[Step, int] = {}
        for index, scale in parts:
            offset += index.offset * scale
            for step, factor in index.terms:
                factors[step] = factors.get(step, 0) + factor * scale
        for step, factor in factors.items():
            if factor and isinstance(step, Divide) and step.remainder:
                quotient = self._made.get((Divide, (step.dtype, step.index, step.divisor, False)))
                if quotient is not None and factors.get(quotient) == factor * step.divisor:
                    others = [
                        (index_of(s), f) for s, f in factors.items() if s not in (step, quotient)
                    ]
                    return self.combine([*others, (step.index, factor)], offset)
        terms = sorted(factors.items(), key=lambda term: self.numbers[term[0]])
        return Index(tuple([term for term in terms if term[1]]), offset)

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """The quotient, rounded down, and the remainder."""
        whole = tuple([(s, f // divisor) for s, f in index.terms if divides(divisor, f)])
        rest = Index(tuple([t for t in index.terms if not divides(divisor, t[1])]), index.offset)
        low, high = bounds(rest)
        carried = low // divisor
        quotient, rest = Index(whole, carried), Index(rest.terms, rest.offset - carried * divisor)
        if surely_at_most(high + 1, (carried + 1) * divisor):
            return quotient, rest
        for step, factor in rest.terms:
            if not divides(factor, divisor) or not isinstance(step, Axis):
                continue
            period = divisor // (-factor if is_negative(factor) else factor)
            if period != step.size and divides(period, step.size):
                raise SplitWanted(step, period)
        more, remainder = (self.make(Divide, torch.int64, rest, divisor, r) for r in (False, True))
        return self.combine([(quotient, 1), (index_of(more), 1)]), index_of(remainder)

    def below(self, index: Index, limit: int) -> Step:
        """`index < limit`, as a test of a single term where the others cannot tip it."""
        low, high = bounds(index)
        if (always := surely_at_most(high + 1, limit)) or surely_at_most(limit, low):
            return self.constant(torch.bool, always)
        if not index.terms:
            return self.make(Below, torch.bool, ZERO, limit - index.offset)
        leader, factor = max(index.terms, key=lambda term: typical(term[1]))
        if is_negative(factor):
            return self.negation(self.below(self.combine([(index, -1)]), 1 - limit))
        low, high = bounds(self.combine([(index, 1), (index_of(leader), -factor)]))
        cut = -((low - limit) // factor)
        if surely_at_most(factor * (cut - 1) + high + 1, limit):
            return self.make(Below, torch.bool, index_of(leader), cut)
        return self.make(Below, torch.bool, Index(index.terms), limit - index.offset)
