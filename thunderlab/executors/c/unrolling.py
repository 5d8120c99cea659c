"""Writes out a loop that is too short to vectorise, so that the loop around it can be.

Pairs and triples along the last dimension are common: interleaved rotations, colours, points.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

from thunderlab.executors.c.expressions import COMBINERS
from thunderlab.executors.fusion.indices import StepBuilder, index_of
from thunderlab.executors.fusion.loops import Axis, Combine, Index, LoopNest, Reduce, Step, points
from thunderlab.executors.fusion.size_symbols import may_exceed
from thunderlab.executors.fusion.substitution import Substitution, with_live_steps

_LONGEST = 4
_MAX_STEPS = 400
_MIN_POINTS = 2048


def unrolled(nest: LoopNest) -> LoopNest:
    while may_exceed(points(nest.outer + nest.inner), _MIN_POINTS - 1):
        fastest = (nest.inner or nest.outer)[-1]
        if may_exceed(fastest.size, _LONGEST) or fastest.size * len(nest.steps) > _MAX_STEPS:
            break
        nest = _without(nest, fastest)
    return nest


def _without(nest: LoopNest, short: Axis) -> LoopNest:
    steps = StepBuilder()
    kept = {axis: steps.axis(axis.size) for axis in nest.outer + nest.inner if axis is not short}
    outer, inner = (tuple(kept[a] for a in axes if a in kept) for axes in (nest.outer, nest.inner))
    indices: dict[Step, Index] = {old: index_of(new) for old, new in kept.items()}
    turns = [Substitution(steps, indices | {short: Index((), n)}, inner) for n in range(short.size)]

    def combined(op: Combine, values: Iterable[Step]) -> Step:
        return functools.reduce(lambda a, b: steps.apply(COMBINERS[op], a.dtype, a, b), values)

    for step in nest.steps:
        if isinstance(step, Reduce):
            part = combined(step.op, (turn.copies[step.operand] for turn in turns))
            whole = steps.make(Reduce, step.dtype, step.op, part, inner) if inner else part
            for turn in turns:
                turn.copies[step] = whole
        else:
            for turn in turns:
                turn.add(step)
    stores = []
    for store in nest.stores:
        copies = list(dict.fromkeys(turn.store(store) for turn in turns))
        if store.total and short in nest.outer:
            value = combined(store.total, (turn.copies[store.value] for turn in turns))
            copies = [dataclasses.replace(copies[0], value=value)]
        stores += [dataclasses.replace(copy, per_row=copy.per_row or not inner) for copy in copies]
    checks = dict.fromkeys(turn.copies[check] for check in nest.checks for turn in turns)
    nest = dataclasses.replace(nest, outer=outer, inner=inner, stores=(*stores,), checks=(*checks,))
    return with_live_steps(nest, steps.numbers)
