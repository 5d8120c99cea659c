"""Index arithmetic in terms of a tile's `row` and `column` counters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from thunderlab.executors.fusion.indices import bounds, last_offset
from thunderlab.executors.fusion.loops import (
    Axis,
    Below,
    Clamp,
    Divide,
    Index,
    IndexStep,
    Position,
    Step,
    points,
)
from thunderlab.executors.fusion.size_symbols import may_exceed
from thunderlab.executors.triton.tiling import BlockRange, Tiling, Workload
from thunderlab.ir import TensorType, is_symbolic, surely_at_most

# Leaves room for the lanes of a last block, which count on past the end.
_LARGEST_32_BIT = 2**31 - 2**24

Spell = Callable[[int], str]  # a size, as the kernel has it


def span_terms(
    index: Index, span: BlockRange, counter: str, spell: Spell
) -> Iterator[tuple[str, int]]:
    """The terms of `index` along `span`. Axes that follow one another in memory stay one term,
    which is what lets Triton see that neighbouring lanes read neighbouring addresses.
    """
    start = 0
    while start < len(span.axes):
        stop, factor = start + 1, index.factor(span.axes[start])
        for axis in span.axes[stop:]:
            if index.factor(axis) * axis.size != factor:
                break
            stop, factor = stop + 1, index.factor(axis)
        if factor:
            below = math.prod(axis.size for axis in span.axes[stop:])
            extent = math.prod(axis.size for axis in span.axes[start:stop])
            text = counter + (f" // {spell(below)}" if may_exceed(below, 1) else "")
            yield text + (f" % {spell(extent)}" if start else ""), factor
        start = stop


def sum_of(terms: list[tuple[str, int]], offset: int, spell: Spell) -> str:
    parts = [text if factor == 1 else f"{text} * {spell(factor)}" for text, factor in terms]
    return " + ".join([*parts, spell(offset)] if offset else parts)


def _largest(step: Step) -> int:
    if isinstance(step, Divide):
        return step.divisor if step.remainder else _reach(step.index) // step.divisor
    assert isinstance(step, Axis | Clamp)
    return step.size - 1


def _reach(index: Index) -> int:
    return abs(index.offset) + sum(abs(factor) * _largest(step) for step, factor in index.terms)


def rounded_end(index: Index, span: BlockRange, tensor: TensorType) -> int | None:
    """The span's size rounded up to 8, if reading that far stays inside a padded tensor.

    A mask that ends in the middle of a vector makes Triton load every element by itself.
    """
    extra = 0 if is_symbolic(span.size) else -span.size % 8
    if not extra or len(span.axes) != 1 or index.factor(span.axes[0]) != 1:
        return None
    numbers = [index.offset, *(n for axis, f in index.terms for n in (f, _largest(axis)))]
    reach = bounds(index)[1] if any(map(is_symbolic, numbers)) else _reach(index)
    return span.size + extra if surely_at_most(reach + extra, last_offset(tensor)) else None


def needs_64_bits(work: Workload, tiling: Tiling) -> bool:
    indices = [step.index for step in work.steps() if isinstance(step, IndexStep)]
    indices += [store.index for store in work.stores]
    return max(tiling.rows.size, tiling.columns.size, *map(_reach, indices)) > _LARGEST_32_BIT


def is_operand(step: Step) -> bool:
    """Whether it is a symbolic number in a computation, which always has 64 bits."""
    return isinstance(step, Position) and not step.index.terms and is_symbolic(step.index.offset)


def extremes(work: Workload) -> list[int]:
    """Sizes that bound every argument and intermediate value of the index arithmetic."""
    found = [points(work.outer + work.inner)]
    indices = [store.index for store in work.stores]
    for step in work.steps():
        if isinstance(step, IndexStep) and not is_operand(step):
            indices.append(step.index)
        match step:
            case Divide(divisor=size) | Below(limit=size) | Clamp(size=size):
                found.append(size)
    for index in dict.fromkeys(indices):
        ends = bounds(Index(index.terms))
        found += [*ends, *(end + index.offset for end in ends), index.offset]
        found += [factor for _, factor in index.terms]
    return list(dict.fromkeys(found))


def fit_32_bits(numbers: Iterable[int]) -> bool:
    return max(map(abs, numbers)) <= _LARGEST_32_BIT
