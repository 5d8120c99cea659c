"""Makes the place where a kernel starts to read an input a parameter.

The steps of an unrolled loop read `x[0]`, `x[1]` and so on, and then share one C file.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from thunderlab.executors.fusion.loops import Index, Load, LoopNest
from thunderlab.executors.fusion.size_symbols import same
from thunderlab.ir import surely_at_most


def with_starts(nest: LoopNest) -> LoopNest:
    """`nest`, whose steps this changes, with each input's least offset moved into `starts`."""
    loads: dict[int, list[Load]] = defaultdict(list)
    for step in nest.steps:
        if isinstance(step, Load):
            loads[step.input].append(step)
    starts = {}
    for number, reads in sorted(loads.items()):
        start = reads[0].index.offset
        for load in reads:
            if surely_at_most(load.index.offset, start):
                start = load.index.offset
        if surely_at_most(0, start) and not same(start, 0):
            starts[number] = start
            for load in reads:
                load.index = Index(load.index.terms, load.index.offset - start)
    return dataclasses.replace(nest, starts=starts)
