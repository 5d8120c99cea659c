"""The time, memory and error of the tuned program with each transform switched. None is kept."""

from __future__ import annotations

from collections.abc import Iterable

from thunderlab.report import schema
from thunderlab.report.document import verdict
from thunderlab.report.document.extensions import Switch
from thunderlab.report.profile.memory import footprint
from thunderlab.report.profile.timing import spread_of
from thunderlab.report.tuning.bench import Bench, fingerprint
from thunderlab.report.tuning.trials import attempting, new_trial, note_times
from thunderlab.runtime.pipeline import Program

_ROUNDS, _SECONDS = 5, 0.3


def tradeoffs(bench: Bench, best: Program, switches: Iterable[Switch]) -> list[schema.Trial]:
    """The first is `best` itself."""
    bench.budget.share, code = 1.0, fingerprint(best)
    trials = [new_trial("as tuned", best.setup)]
    with attempting(trials[0], bench.budget):
        _add_costs(trials[0], bench, best)
        (time,) = bench.time(best, rounds=_ROUNDS, seconds=_SECONDS / 2)
        trials[0]["outcome"], trials[0]["time"] = "same", spread_of(time)
    for switch in switches:
        is_on = switch.is_on(best.setup)
        setup = switch.set(best.setup, on=not is_on)
        trials.append(trial := new_trial(f"{switch.name} {'off' if is_on else 'on'}", setup))
        with attempting(trial, bench.budget):
            program = bench.build(setup)
            if fingerprint(program) == code:
                trial["outcome"], trial["reason"] = "idle", "it changes nothing in this call"
                continue
            bench.warm_up(program)
            _add_costs(trial, bench, program)
            note_times(trial, *bench.time(program, best, rounds=_ROUNDS, seconds=_SECONDS))
    return trials


def _add_costs(trial: schema.Trial, bench: Bench, program: Program) -> None:
    found = bench.against_eager(program)
    gradients = [each for each in found if each["name"].startswith("gradient")]
    results = [each for each in found if not each["name"].startswith("gradient")]
    trial["matches"] = all(each["matches"] for each in found)
    trial["error"] = verdict.worst_error(results)
    if gradients:
        trial["gradient_error"] = verdict.worst_error(gradients)
    with bench.stepping(program) as run:
        trial["peak"], _ = footprint(run)
