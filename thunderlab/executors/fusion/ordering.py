"""Puts a nest's loops in memory order, and joins neighbours that every index treats as one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

from thunderlab.executors.fusion.indices import ZERO, Steps, index_of
from thunderlab.executors.fusion.loops import Axis, Index, IndexStep, Load, LoopNest, Step


def live_steps(roots: Iterable[Step]) -> set[Step]:
    live, pending = set(), list(roots)
    while pending:
        if (step := pending.pop()) not in live:
            live.add(step)
            pending += step.reads
    return live


def accesses(nest: LoopNest) -> list[tuple[Index, int]]:
    """Each index into memory, with roughly how many bytes it moves. A write counts twice."""
    loads = [(s.index, s.dtype.itemsize) for s in nest.steps if isinstance(s, Load)]
    stores = [(s.index, 2 * nest.outputs[s.output].dtype.itemsize) for s in nest.stores]
    return [
        (index, width * math.prod(a.size for a in {a for s in index.steps for a in s.axes}))
        for index, width in loads + stores
    ]


def arranged(nest: LoopNest, steps: Steps) -> LoopNest:
    live = live_steps([*nest.checks, *(store.value for store in nest.stores)])
    kept = tuple([step for step in nest.steps if step in live and not isinstance(step, Axis)])
    nest = dataclasses.replace(nest, steps=kept)
    traffic = accesses(nest)
    indices = [step.index for step in kept if isinstance(step, IndexStep)]
    indices += [store.index for store in nest.stores]

    def slower_first(a: Axis, b: Axis) -> int:
        strides = [(abs(index.factor(a)), abs(index.factor(b)), n) for index, n in traffic]
        return sum(n if x < y else -n for x, y, n in strides if x and y and x != y)

    # A joined axis stands for the fastest of its run, and the others then count for nothing.
    replacements: dict[Step, Index] = {}

    def join(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        runs: list[list[Axis]] = []
        for axis in sorted(axes, key=functools.cmp_to_key(slower_first)):
            if runs and all(i.factor(runs[-1][-1]) == i.factor(axis) * axis.size for i in indices):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        joined = tuple([steps.axis(math.prod(axis.size for axis in run)) for run in runs])
        for run, axis in zip(runs, joined, strict=True):
            replacements.update(dict.fromkeys(run[:-1], ZERO) | {run[-1]: index_of(axis)})
        return joined

    outer, inner = join(nest.outer), join(nest.inner)
    copies: dict[Step, Step] = {}

    def copied(item: Any) -> Any:
        if isinstance(item, Index):
            terms = [(replacements.get(s) or index_of(copies[s]), f) for s, f in item.terms]
            return Index(_sorted_terms(terms, steps), item.offset)
        if isinstance(item, tuple):
            return inner if item == nest.inner else tuple(map(copied, item))
        return copies[item] if isinstance(item, Step) else item

    for step in kept:
        fields = [getattr(step, f.name) for f in dataclasses.fields(step) if f.init]
        copies[step] = steps.make(type(step), *map(copied, fields))
    stores = [
        dataclasses.replace(store, index=copied(store.index), value=copies[store.value])
        for store in nest.stores
    ]
    checks = tuple([copies[check] for check in nest.checks])
    distinct = tuple(dict.fromkeys(copies.values()))
    return LoopNest(nest.inputs, nest.outputs, outer, inner, distinct, tuple(stores), checks)


def _sorted_terms(terms: list[tuple[Index, int]], steps: Steps) -> tuple[tuple[Step, int], ...]:
    present = [(index.steps[0], factor) for index, factor in terms if index.terms]
    return tuple(sorted(present, key=lambda term: steps.numbers[term[0]]))
