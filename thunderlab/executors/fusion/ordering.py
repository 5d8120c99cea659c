"""Puts a nest's loops in memory order, and joins neighbours that every index treats as one."""

from __future__ import annotations

import functools

from thunderlab.executors.fusion.indices import ZERO, StepBuilder, index_of
from thunderlab.executors.fusion.loops import Axis, Index, IndexStep, Load, LoopNest, Step, points
from thunderlab.executors.fusion.size_symbols import typical
from thunderlab.executors.fusion.substitution import Substitution, with_live_steps


def accesses(nest: LoopNest) -> list[tuple[Index, int]]:
    """Each index into memory, with roughly how many bytes it moves. A write counts twice."""
    loads = [(s.index, s.dtype.itemsize) for s in nest.steps if isinstance(s, Load)]
    stores = [(s.index, 2 * nest.outputs[s.output].dtype.itemsize) for s in nest.stores]
    return [
        (index, width * typical(points({a for s in index.steps for a in s.axes})))
        for index, width in loads + stores
    ]


def arranged(nest: LoopNest, steps: StepBuilder) -> LoopNest:
    nest = with_live_steps(nest, steps.numbers)
    traffic = accesses(nest)
    indices = [step.index for step in nest.steps if isinstance(step, IndexStep)]
    indices += [store.index for store in nest.stores]

    def slower_first(a: Axis, b: Axis) -> int:
        strides = [(typical(index.factor(a)), typical(index.factor(b)), n) for index, n in traffic]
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
        joined = tuple([steps.axis(points(run)) for run in runs])
        for run, axis in zip(runs, joined, strict=True):
            replacements.update(dict.fromkeys(run[:-1], ZERO) | {run[-1]: index_of(axis)})
        return joined

    outer, inner = join(nest.outer), join(nest.inner)
    return Substitution(steps, replacements, inner).applied_to(nest, outer)
