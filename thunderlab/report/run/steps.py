"""The usual time of a step, from the times of many."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Mapping

from thunderlab.report import schema
from thunderlab.report.profile.timing import spread_of
from thunderlab.util.timer import Timing


def _spread(times: Iterable[float]) -> schema.Spread:
    return spread_of(Timing(tuple(times)))


def _block_means(times: list[float]) -> schema.Spread:
    count = min(len(times), 3 if len(times) < 100 else 5)
    ends = [len(times) * at // count for at in range(count + 1)]
    return _spread(statistics.fmean(times[a:b]) for a, b in itertools.pairwise(ends))


def step_statistics(
    wholes: list[float], parts: Mapping[str, list[float]], count: int
) -> schema.StepTime:
    """The lists may be a sample of the `count` steps."""
    return {
        "whole": _spread(wholes),
        "parts": {part: _spread(times) for part, times in parts.items()},
        "means": {part: _block_means(times) for part, times in {"whole": wholes, **parts}.items()},
        "count": count,
    }
