"""One tuning from start to end, and what `view.tune()` returns."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from thunderlab.executors.registry import EXECUTORS
from thunderlab.ir import as_comment
from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document.extensions import Switch
from thunderlab.report.profile.profiling_run import ProfilingRun, Progress
from thunderlab.report.tuning import spelling, text
from thunderlab.report.tuning.bench import Bench, Wrong
from thunderlab.report.tuning.budget import Budget, OutOfTime, Stopped
from thunderlab.report.tuning.search import Search
from thunderlab.report.tuning.tradeoffs import tradeoffs
from thunderlab.runtime.compiled import Options
from thunderlab.runtime.setups import Setup
from thunderlab.util.rng import drawing_from, generator_states

DEFAULT_BUDGET = 30.0


@dataclass(frozen=True)
class Request:
    """The arguments of `tune`, checked."""

    budget: float
    executors: Collection[str] | None
    transforms: Sequence[Switch]

    @classmethod
    def of(
        cls,
        budget: float,
        executors: Iterable[str] | None,
        transforms: Iterable[str] | None,
        switches: Iterable[Switch],
    ) -> Request:
        if isinstance(budget, bool) or not isinstance(budget, int | float):
            raise TypeError(f"`budget` is a number of seconds, not {budget!r}")
        if not 0 < budget < math.inf:
            raise ValueError(f"`budget` must be a positive, finite number of seconds, not {budget}")
        executors = None if executors is None else _names(executors)
        for name in executors or ():
            EXECUTORS.require(name)
        known = {each.name: each for each in switches if each.kind == "transform"}
        chosen = list(known) if transforms is None else _names(transforms)
        for name in chosen:
            if name not in known:
                valid = ", ".join(known)
                raise ValueError(f"unknown transform {name!r}; the valid ones are {valid}")
        return cls(float(budget), executors, [known[name] for name in chosen])


def _names(given: Iterable[str]) -> list[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else list(given)


@dataclass(frozen=True)
class Found:
    """`options` are the function's with the best executors. `setups` are those that were tried."""

    document: schema.Tuning
    options: Options
    setups: Sequence[Setup]


def search(
    run: ProfilingRun, options: Options, others: Sequence[Call], request: Request, report: Progress
) -> Found:
    """It changes nothing. `others` are the further calls that share the executors."""
    budget = Budget(request.budget, report)
    bench = Bench(run, budget)
    try:
        with drawing_from(generator_states()):  # A back end may draw inputs to autotune on.
            is_right = _starts_right(bench)
            searched = Search(bench, others, request.executors)
            searched.run()
            best = searched.best
            priced = tradeoffs(bench, best, request.transforms) if request.transforms else []
            budget.poll()
    except Stopped as stopped:
        raise stopped.cause from None
    if searched.gain is not None:
        options = replace(options, executors=best.executors)
    document: schema.Tuning = {
        "budget": budget.seconds,
        "seconds": budget.spent,
        "message": text.message(searched.trials, searched.gain, is_right or bool(searched.gain)),
        "gain": searched.gain,
        "trials": searched.trials,
        "tradeoffs": priced,
        "magic_line": spelling.magic_line(options),
        "jit_arguments": spelling.jit_text(options),
        "in_use": True,
    }
    switched = (each.set(best.setup, on=True) for each in request.transforms)
    return Found(document, options, [bench.present.setup, *searched.setups, *switched])


def _starts_right(bench: Bench) -> bool:
    """It also warms the function's own program up. If that cannot be replayed, it raises."""
    try:
        bench.warm_up(bench.present)
        bench.require_right(bench.present)
    except Wrong:
        return False
    except OutOfTime:
        pass  # Each candidate will say so.
    return True


class Tuned:
    """What a tuning found. `report` is its data, and printing it gives a summary."""

    def __init__(self, report: schema.Tuning, redacted: schema.Tuning, options: Options) -> None:
        self.report, self._redacted = report, redacted
        self.improved = report["gain"] is not None
        self.magic_line = report["magic_line"]
        self.jit_arguments: dict[str, Any] = spelling.jit_arguments(options)

    def __repr__(self) -> str:
        return "\n".join(map(as_comment, text.lines(self._redacted)))
