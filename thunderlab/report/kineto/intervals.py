"""Arithmetic on many intervals of time at once, in whole nanoseconds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from thunderlab.report import schema

Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Name = TypeVar("Name", bound=str)


def seconds(nanoseconds: float | np.number) -> float:
    return float(nanoseconds) / 1e9


def interval(start: int | np.integer, end: int | np.integer) -> schema.Interval:
    return {"start": seconds(start), "seconds": seconds(end - start)}


class Intervals:
    """The union of the given intervals, as sorted ones that do not touch."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        order = np.flatnonzero(ends > starts)
        order = order[np.argsort(starts[order], kind="stable")]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > reach[:-1]
        self.starts, self.ends = starts[opens], reach[np.roll(opens, -1)]

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    @property
    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    def longest(self) -> tuple[int, int]:
        position = (self.ends - self.starts).argmax()
        return int(self.starts[position]), int(self.ends[position])

    def hold(self, moments: Ints) -> Mask:
        opened = np.searchsorted(self.starts, moments, "right")
        return opened > np.searchsorted(self.ends, moments, "right")

    def within(self, starts: Ints, ends: Ints) -> Ints:
        """How much of each window they cover."""
        before = np.concatenate([[0], np.cumsum(self.ends - self.starts)])
        reach = np.concatenate([[0], self.ends])

        def until(moments: Ints) -> Ints:
            opened = np.searchsorted(self.starts, moments, "right")
            return before[opened] - np.maximum(reach[opened] - moments, 0)

        return until(ends) - until(starts)


class Partition(Generic[Name]):
    """Gives each moment from 0 to `end` to the first layer that holds it, or else to `rest`."""

    def __init__(self, layers: Mapping[Name, Intervals], rest: Name, end: int) -> None:
        self.names: list[Name] = [*layers, rest]
        edges = [edge for layer in layers.values() for edge in (layer.starts, layer.ends)]
        cuts = np.sort(np.concatenate([[0], *edges]))
        cuts = cuts[cuts < max(end, 1)]
        owners = np.full(len(cuts), len(layers))
        for position, layer in reversed([*enumerate(layers.values())]):
            owners[layer.hold(cuts)] = position
        changes = np.diff(owners, prepend=-1) != 0
        self.starts, self.owners = cuts[changes], owners[changes]
        self.ends = np.append(self.starts[1:], end)

    def of(self, *names: Name) -> Intervals:
        chosen = np.isin(self.owners, [*map(self.names.index, names)])
        return Intervals(self.starts[chosen], self.ends[chosen])

    def seconds_in(self, starts: Ints, ends: Ints) -> list[dict[Name, float]]:
        """Each window's time, by name."""
        columns = [self.of(name).within(starts, ends).tolist() for name in self.names]
        rows = zip(*columns, strict=True)
        return [dict(zip(self.names, map(seconds, row), strict=True)) for row in rows]

    def totals(self) -> dict[Name, float]:
        return self.seconds_in(self.starts[:1], self.ends[-1:])[0]
