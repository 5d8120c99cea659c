"""The transforms and the user's executors: where each applies, and how its kernels have fared."""

from __future__ import annotations

import math
import weakref
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from thunderlab.executors.custom import FunctionExecutor
from thunderlab.executors.registry import EXECUTORS
from thunderlab.ir import Decision, Trace
from thunderlab.report import schema
from thunderlab.report.document.catalog import without_local_paths
from thunderlab.report.profile.trial_traces import twin_trace
from thunderlab.runtime.autograd.modes import call_plainly
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import TRANSFORMS, Choice, name_of, transform_for
from thunderlab.transforms.rules import PatternRule

Kind = Literal["executor", "transform"]


@dataclass(frozen=True)
class Switch:
    """`choice` is what a setup holds for it, and `step` the pass that it runs before gradients."""

    kind: Kind
    name: str
    choice: Choice
    definition: Any
    step: Any

    def is_on(self, setup: Setup) -> bool:
        return self.choice in (setup.executors if self.kind == "executor" else setup.transforms)

    def set(self, setup: Setup, on: bool) -> Setup:
        if on == self.is_on(setup):
            return setup
        executors, transforms = list(setup.executors), list(setup.transforms)
        chosen: list[Any] = executors if self.kind == "executor" else transforms
        if on:
            chosen.insert(0 if self.kind == "executor" else len(chosen), self.choice)
        else:
            chosen.remove(self.choice)
        return Setup.of(executors, transforms, setup.unfused)

    def record(self) -> list[schema.KernelCheck]:
        kernels = self.definition.kernels if self.kind == "executor" else {}
        return [
            {
                "phase": phase,
                "error": each.error if math.isfinite(each.error or 0.0) else None,
                "fault": without_local_paths(each.fault or "; ".join({*each.failures.values()})),
            }
            for phase, each in kernels.items()
        ]


def switches(given: Mapping[str, Choice]) -> list[Switch]:
    """`given` holds the transforms that a function has had, which need not be registered."""
    found = [
        Switch("executor", name, name, executor, executor.marking)
        for name, executor in EXECUTORS.all().items()
        if isinstance(executor, FunctionExecutor)
    ]
    choices: dict[str, Choice] = {name: name for name in TRANSFORMS.all()}
    for name, choice in (choices | dict(given)).items():
        found.append(Switch("transform", name, choice, *[transform_for(choice)] * 2))
    return found


class Surveyor:
    """Keeps searches and measured effects between the programs of one cache entry."""

    def __init__(self) -> None:
        self._effects: dict[tuple[Any, Setup], schema.Effect] = {}
        self._searches: weakref.WeakKeyDictionary[Trace, dict[Any, tuple[Decision, ...] | str]]
        self._searches = weakref.WeakKeyDictionary()
        self.version = 0

    def remember(self, switch: Switch, setup: Setup, effect: schema.Effect) -> None:
        self._effects[self._key(switch, setup)] = effect
        self.version += 1

    def effect(self, switch: Switch, setup: Setup) -> schema.Effect | None:
        return self._effects.get(self._key(switch, setup)) if self._effects else None

    @staticmethod
    def _key(switch: Switch, setup: Setup) -> tuple[Any, Setup]:
        return switch.definition, switch.set(setup, on=False)

    def _would_decide(self, rule: PatternRule, program: Program) -> tuple[Decision, ...] | str:
        """For a pattern that is off. Text, if the search raises."""
        names = set(map(name_of, program.shared.transforms))
        stages = program.forward_stages
        trace = [stages[1], *(each for each in stages if each.stage in names)][-1]
        known = self._searches.setdefault(trace, {})
        if rule not in known:
            try:
                known[rule] = call_plainly(rule.survey, (twin_trace(trace),))
            except Exception as error:
                known[rule] = f"searching for it raised {error!r}"
        return known[rule]

    def describe(
        self, switch: Switch, program: Program, listed: Container[int]
    ) -> schema.Extension:
        is_on = switch.is_on(program.setup)
        entry = described(switch, is_on)
        entry["effect"] = self.effect(switch, program.setup)
        stages = (s for s in program.forward_stages if is_on and s.stage == name_of(switch.step))
        stage = next(stages, None)
        if stage is not None:
            entry["stage"] = stage.stage
        if isinstance(switch.step, PatternRule):
            found = stage.decisions if stage else self._would_decide(switch.step, program)
            if isinstance(found, str):
                entry["problem"] = without_local_paths(found)
            else:
                entry["matches"] = list(_places(found, "claimed", listed))
                entry["near_misses"] = list(_places(found, "declined", listed))
        return entry


def described(switch: Switch, is_on: bool) -> schema.Extension:
    """All that can be said without a program."""
    return {
        "kind": switch.kind,
        "name": switch.name,
        "description": str(getattr(switch.definition, "description", "")),
        "enabled": is_on,
        "checks": switch.record(),
        "effect": None,
    }


def _places(
    decisions: tuple[Decision, ...], verdict: str, listed: Container[int]
) -> Iterator[schema.Place]:
    for each in decisions:
        if each.verdict == verdict and each.node in listed:
            yield {"node": each.node, "reason": without_local_paths(each.reason)}
