"""Which of a few kernels serves a call, when a region's sizes are symbols.

A block's size and an index's width are fixed when Triton compiles. All else is an argument.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from thunderlab.executors.fusion.loops import LoopNest, points
from thunderlab.executors.triton import indices
from thunderlab.executors.triton.tiling import Tiling, gains_by_split, tilings, work_of
from thunderlab.ir import is_symbolic

# A row is held in the first of these that it fits. Longer ones are read in a loop.
_WIDTHS = (32, 128, 512, 2048, 8192)


class ShapeBucket(NamedTuple):
    most_columns: int | None = None
    splits_rows: bool = False
    is_wide: bool = False


class Bucketing:
    def __init__(self, nest: LoopNest, processors: int) -> None:
        self._nest, self._processors = nest, processors
        work, sizes = work_of(nest), nest.sizes
        self._reduces = bool(work.reductions())
        self._widths = _WIDTHS if is_symbolic(points(nest.inner)) else ()
        self._unsplit = functools.cache(self._unsplit_tiling)
        measures = (points(nest.outer), points(nest.inner), *indices.extremes(work))
        unmet = sizes.unmet() or "False"
        text = f"lambda {', '.join(sizes.names.values())}: not {unmet} and {sizes.python(measures)}"
        self._measure = eval(compile(text, "<thunderlab triton sizes>", "eval"))

    def _unsplit_tiling(self, most_columns: int | None) -> Tiling:
        return tilings(work_of(self._nest, most_columns), self._processors)[0]

    def of(self, values: Sequence[int]) -> ShapeBucket | None:
        """For the values of the nest's symbols. None if no kernel can serve them."""
        if not (measures := self._measure(*values)):
            return None
        height, width = measures[:2]
        is_wide = not indices.fit_32_bits(measures)
        if not self._reduces:
            return ShapeBucket(is_wide=is_wide)
        most = next((most for most in self._widths if width <= most), None)
        splits_rows = gains_by_split(self._unsplit(most), height, width, self._processors)
        return ShapeBucket(most, splits_rows, is_wide)
