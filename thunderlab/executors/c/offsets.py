"""Makes the place where a kernel starts to read an input a parameter.

The steps of an unrolled loop read `x[0]`, `x[1]` and so on, and then share one C file.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from thunderlab.executors.fusion.loops import Index, Load, LoopNest
from thunderlab.executors.fusion.size_symbols import same
from thunderlab.ir import surely_at_most


def with_starts(nest: LoopNest, given: Mapping[int, int] | None = None) -> LoopNest:
    """`nest`, whose steps this changes, with each input's least offset moved into `starts`.

    The inputs in `given` start where that says.
    """
    loads: dict[int, list[Load]] = defaultdict(list)
    for step in nest.steps:
        if isinstance(step, Load):
            loads[step.input].append(step)
    starts = dict(given or {})
    for number, reads in sorted(loads.items()):
        start = reads[0].index.offset
        for load in reads:
            if surely_at_most(load.index.offset, start):
                start = load.index.offset
        if surely_at_most(0, start) and not same(start, 0):
            starts.setdefault(number, start)
        for load in reads if number in starts else ():
            load.index = Index(load.index.terms, load.index.offset - starts[number])
    return dataclasses.replace(nest, starts=starts)
