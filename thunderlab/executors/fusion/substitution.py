"""Copies a nest's steps with other indices in place of its axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from thunderlab.executors.fusion.indices import StepBuilder, index_of
from thunderlab.executors.fusion.loops import (
    Apply,
    Axis,
    Below,
    Constant,
    Index,
    Load,
    LoopNest,
    Reduce,
    Step,
    Store,
)


class Substitution:
    """Call `add` on each step in order. Conditions that become constant are folded away."""

    def __init__(
        self, steps: StepBuilder, replacements: Mapping[Step, Index], inner: tuple[Axis, ...]
    ) -> None:
        self.steps, self.replacements, self.inner = steps, replacements, inner
        self.copies: dict[Step, Step] = {}

    def add(self, step: Step) -> None:
        self.copies[step] = self._copy(step)

    def index(self, index: Index) -> Index:
        parts = [(self.replacements.get(s) or index_of(self.copies[s]), f) for s, f in index.terms]
        return self.steps.combine(parts, index.offset)

    def store(self, store: Store) -> Store:
        value = self.copies[store.value]
        return dataclasses.replace(store, index=self.index(store.index), value=value)

    def applied_to(self, nest: LoopNest, outer: tuple[Axis, ...]) -> LoopNest:
        for step in nest.steps:
            self.add(step)
        stores = tuple(map(self.store, nest.stores))
        checks = tuple([self.copies[check] for check in nest.checks])
        copy = dataclasses.replace(
            nest, outer=outer, inner=self.inner, stores=stores, checks=checks
        )
        return with_live_steps(copy, self.steps.numbers)

    def _copy(self, step: Step) -> Step:
        steps = self.steps
        if isinstance(step, Below):
            return steps.below(self.index(step.index), step.limit)
        if isinstance(step, Reduce):
            return steps.make(Reduce, step.dtype, step.op, self.copies[step.operand], self.inner)
        if isinstance(step, Apply):
            return steps.apply(step.op, step.dtype, *[self.copies[x] for x in step.operands])
        if isinstance(step, Load) and step.guard:
            guard = self.copies[step.guard]
            if isinstance(guard, Constant):
                load = steps.make(Load, step.dtype, self.index(step.index), step.input, None)
                return load if guard.value else steps.constant(step.dtype, 0)
        fields = [getattr(step, field.name) for field in dataclasses.fields(step) if field.init]
        return steps.make(type(step), *map(self._field, fields))

    def _field(self, item: Any) -> Any:
        if isinstance(item, Index):
            return self.index(item)
        return self.copies[item] if isinstance(item, Step) else item


def with_live_steps(nest: LoopNest, candidates: Iterable[Step]) -> LoopNest:
    """`nest` with those `candidates`, which are in order, that its stores and checks need."""
    live, pending = set(), list(nest.checks)
    pending += [step for store in nest.stores for step in (store.value, *store.index.steps)]
    while pending:
        if (step := pending.pop()) not in live:
            live.add(step)
            pending += step.reads
    kept = [step for step in candidates if step in live and not isinstance(step, Axis)]
    return dataclasses.replace(nest, steps=tuple(kept))
