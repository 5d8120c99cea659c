"""Sets of moments, as sorted stretches that do not touch."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

Stretch = tuple[float, float]


class Periods:
    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self.stretches: list[Stretch] = []
        for start, end in sorted(each for each in stretches if each[0] < each[1]):
            if self.stretches and start <= self.stretches[-1][1]:
                start, earlier_end = self.stretches.pop()
                end = max(end, earlier_end)
            self.stretches.append((start, end))

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.stretches)

    def _first_after(self, moment: float) -> int:
        return bisect.bisect_right(self.stretches, moment, key=lambda stretch: stretch[1])

    def holds(self, moment: float) -> bool:
        at = self._first_after(moment)
        return at < len(self.stretches) and self.stretches[at][0] <= moment

    def _gaps(self, start: float, end: float) -> Iterator[Stretch]:
        at = self._first_after(start)
        while at < len(self.stretches) and self.stretches[at][0] < end:
            yield start, self.stretches[at][0]
            start, at = self.stretches[at][1], at + 1
        yield start, end

    def __sub__(self, other: Periods) -> Periods:
        return Periods(gap for stretch in self.stretches for gap in other._gaps(*stretch))
