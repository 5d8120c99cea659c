"""A greedy search: each change to the executors that is right and surely faster stays."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

from thunderlab.executors.registry import all_executors, skip_of
from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document import verdict, wording
from thunderlab.report.tuning import evidence, other_calls
from thunderlab.report.tuning.bench import Bench, fingerprint, kernels_of
from thunderlab.report.tuning.regions import losing_regions, region_text
from thunderlab.report.tuning.trials import attempting, gain_of, new_trial, note_times
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup

# The shares of the budget by which each phase ends. The transforms get the rest.
_WHOLE_PROGRAMS, _REGIONS = 0.5, 0.75
_FIRST_ROUNDS, _FIRST_SECONDS, _CONFIRMING_SECONDS = 3, 0.15, 0.7
# One build of Inductor's can take a minute, and nothing can interrupt it.
_BUDGET_FOR_INDUCTOR = 120.0


def _busy(program: Program) -> list[str]:
    """The executors that have kernels in it."""
    owners = {kernel.executor for kernel in kernels_of(program)}
    return [name for name in program.executors if name in owners]


class Search:
    """`best` starts as the function's own program. `gain` is its time against that one's."""

    def __init__(self, bench: Bench, others: Sequence[Call], named: Collection[str] | None) -> None:
        """Only the executors that are `named` are switched, or with None any."""
        self._bench, self._budget, self._others, self._named = bench, bench.budget, others, named
        self.best = bench.present
        self.gain: schema.Change | None = None
        self.trials: list[schema.Trial] = []
        self.setups: list[Setup] = []
        self._seen = {fingerprint(self.best)}
        # Those that have given right results, and so may still win some of their regions.
        self._proven = dict.fromkeys(filter(self._may_switch, _busy(self.best)))

    def run(self) -> None:
        for label, names in self._moves():
            self._budget.share = _WHOLE_PROGRAMS
            trial, setup = self._begin(label, names)
            if "inductor" in {*names} - {*self.best.executors} and not self._affords_inductor():
                trial["reason"] = f"its builds need a budget of {_BUDGET_FOR_INDUCTOR:.0f} s"
                continue
            with attempting(trial, self._budget):
                self._try(trial, setup)
        for name in [each for each in self._proven if each != "cudagraphs"]:
            self._budget.share = _REGIONS
            self._try_regions(name)

    def _may_switch(self, name: str) -> bool:
        return self._named is None or name in self._named

    def _affords_inductor(self) -> bool:
        return self._named is not None or self._budget.seconds >= _BUDGET_FOR_INDUCTOR

    def _moves(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Each is made from the best program at that moment."""
        for name in list(self._proven):
            yield f"{name} off", [n for n in self.best.executors if name not in (n, skip_of(n))]
        usable = [
            name
            for name, executor in all_executors().items()
            if name != "torch" and self._may_switch(name) and not executor.unavailable_reason()
        ]
        # Graphs wrap the kernels that the others have left, and Inductor may use up the time.
        for name in sorted(usable, key=lambda name: (name == "inductor", name == "cudagraphs")):
            names = self.best.executors
            if name not in names:
                yield f"{name} on", [name, *names]
            elif name != "cudagraphs" and {*names[: names.index(name)]} & {*_busy(self.best)}:
                yield f"{name} first", [name, *names]

    def _setup(self, names: Sequence[str]) -> Setup:
        return Setup.of(names, self.best.setup.transforms, self.best.unfused)

    def _begin(self, label: str, names: Sequence[str]) -> tuple[schema.Trial, Setup]:
        self.setups.append(self._setup(names))
        self.trials.append(new_trial(label, self.setups[-1]))
        return self.trials[-1], self.setups[-1]

    def _try_regions(self, name: str) -> None:
        is_busy = name in _busy(self.best)
        names = self.best.executors if is_busy else (name, *self.best.executors)
        trial, setup = self._begin(f"{name} region by region", names)
        with attempting(trial, self._budget):
            program = self.best if is_busy else self._bench.build(setup)
            losers = losing_regions(self._bench, program, name)
            if not losers:
                trial["outcome"], trial["reason"] = "idle", "none of its kernels loses its region"
                return
            setup = self._setup([*losers, *names])
            trial["executors"] = list(setup.executors)
            trial["label"] = f"{name} except in {wording.counted(len(losers), 'region')}"
            self._try(trial, setup)
            trial["reason"] = trial["reason"] or "; ".join(map(region_text, losers.values()))

    def _try(self, trial: schema.Trial, setup: Setup) -> None:
        bench = self._bench
        program = bench.build(setup)
        if (code := fingerprint(program)) in self._seen:
            trial["outcome"], trial["reason"] = "idle", "it gives no new program"
            return
        self._seen.add(code)
        bench.warm_up(program)
        bench.require_right(program)
        time, best = bench.time(program, self.best, rounds=_FIRST_ROUNDS, seconds=_FIRST_SECONDS)
        note_times(trial, time, best)
        self._proven |= dict.fromkeys(filter(self._may_switch, _busy(program)))
        if evidence.is_promising(time, best):
            self._budget.share = 1.0  # A winner is worth more than the candidates still to come.
            self._confirm(trial, program)

    def _confirm(self, trial: schema.Trial, program: Program) -> None:
        """On fresh timings: among many candidates, one looks good at first by chance."""
        bench = self._bench
        timed = functools.partial(
            bench.time, program, rounds=evidence.MIN_ROUNDS, seconds=_CONFIRMING_SECONDS
        )
        time, before = timed(self.best)
        note_times(trial, time, before)
        if evidence.is_surely_faster(time, before) and self.best is not bench.present:
            time, before = timed(bench.present)
        if not evidence.is_surely_faster(time, before):
            if trial["outcome"] == "faster":
                trial["outcome"], trial["difference"] = "same", verdict.NO_DIFFERENCE
            return
        bench.require_right(program)  # Again: a kernel may keep state from call to call.
        if reason := other_calls.unreplayed_backward(program):
            trial["outcome"], trial["reason"] = "withheld", f"the call {reason}"
        elif reason := other_calls.objection(self._others, program.executors, self._budget):
            trial["outcome"], trial["reason"] = "withheld", reason
        else:
            self.best, self.gain = program, gain_of(time, before)
