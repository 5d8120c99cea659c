"""The record of one candidate, whatever becomes of it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from thunderlab.executors.kernel.validation import summary
from thunderlab.ir import CheckFailed
from thunderlab.report import schema
from thunderlab.report.document import verdict, wording
from thunderlab.report.document.catalog import without_local_paths
from thunderlab.report.profile.timing import spread_of
from thunderlab.report.tuning import evidence
from thunderlab.report.tuning.bench import Wrong
from thunderlab.report.tuning.budget import Budget, OutOfTime
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import name_of
from thunderlab.util.timer import Timing

OUT_OF_TIME = "the time ran out"


def new_trial(label: str, setup: Setup) -> schema.Trial:
    return {
        "label": label,
        "executors": list(setup.executors),
        "transforms": [name_of(each) for each in setup.transforms],
        "outcome": "not tried",
        "time": None,
        "against": None,
        "difference": "",
        "reason": "",
        "fault": "",
        "in_use": False,
    }


def note_times(trial: schema.Trial, time: Timing, against: Timing) -> None:
    trial["time"], trial["against"] = spread_of(time), spread_of(against)
    outcome = trial["outcome"] = evidence.speed(time, against)
    trial["difference"] = (
        verdict.NO_DIFFERENCE if outcome == "same" else f"{_factor(time, against)} {outcome}"
    )


def _factor(time: Timing, other: Timing) -> str:
    return verdict.times(max(time.median / other.median, other.median / time.median))


def gain_of(time: Timing, before: Timing) -> schema.Change:
    old, new = (wording.spread(spread_of(each)) for each in (before, time))
    return verdict.change("Time", old, new, f"{_factor(time, before)} faster", "good")


@contextlib.contextmanager
def attempting(trial: schema.Trial, budget: Budget) -> Iterator[None]:
    """A failure or a warning inside is the candidate's, and goes into its record."""
    budget.label = f"Trying {trial['label']}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            yield
            if warned := next((w for w in caught if w.category is RuntimeWarning), None):
                trial["fault"] = without_local_paths(f"RuntimeWarning: {warned.message}")
            return
        except OutOfTime:
            trial["outcome"], trial["reason"] = "not tried", OUT_OF_TIME
        except Wrong as wrong:
            trial["outcome"], trial["fault"] = "wrong", without_local_paths(str(wrong))
        except CheckFailed:
            trial["outcome"] = "failed"
            trial["reason"] = "its rounding changes a value that the program's Python reads"
        except Exception as error:
            trial["outcome"], trial["fault"] = "failed", without_local_paths(summary(error))
    trial["time"], trial["against"], trial["difference"] = None, None, ""
