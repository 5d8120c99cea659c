"""Index arithmetic in terms of a tile's `row` and `column` counters."""

from __future__ import annotations

import math
from collections.abc import Iterator

from thunderlab.executors.fusion.loops import Axis, Clamp, Divide, Index, IndexStep, Step
from thunderlab.executors.triton.tiling import Span, Tiling, Work
from thunderlab.ir import TensorType

# Leaves room for the lanes of a last block, which count on past the end.
_LARGEST_32_BIT = 2**31 - 2**24


def span_terms(index: Index, span: Span, counter: str) -> Iterator[tuple[str, int]]:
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
            text = counter + (f" // {below}" if below > 1 else "")
            yield text + (f" % {extent}" if start else ""), factor
        start = stop


def sum_of(terms: list[tuple[str, int]], offset: int) -> str:
    parts = [text if factor == 1 else f"{text} * {factor}" for text, factor in terms]
    return " + ".join([*parts, str(offset)] if offset else parts)


def _largest(step: Step) -> int:
    if isinstance(step, Divide):
        return step.divisor if step.remainder else _reach(step.index) // step.divisor
    assert isinstance(step, Axis | Clamp)
    return step.size - 1


def _reach(index: Index) -> int:
    return abs(index.offset) + sum(abs(factor) * _largest(step) for step, factor in index.terms)


def rounded_end(index: Index, span: Span, tensor: TensorType) -> int | None:
    """The span's size rounded up to 8, if reading that far stays inside a padded tensor.

    A mask that ends in the middle of a vector makes Triton load every element by itself.
    """
    extra = -span.size % 8
    if not extra or len(span.axes) != 1 or index.factor(span.axes[0]) != 1:
        return None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True))
    return span.size + extra if _reach(index) + extra <= last else None


def needs_64_bits(work: Work, tiling: Tiling) -> bool:
    indices = [step.index for step in work.steps() if isinstance(step, IndexStep)]
    indices += [store.index for store in work.stores]
    return max(tiling.rows.size, tiling.columns.size, *map(_reach, indices)) > _LARGEST_32_BIT
