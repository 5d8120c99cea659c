"""Each result and gradient of a replay, against eager's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from thunderlab.ir import CheckFailed, Kind, Node
from thunderlab.ir.interpreter import Observer
from thunderlab.report import schema
from thunderlab.report.profile.near_ties import TieFollower, record_ties
from thunderlab.report.profile.profiling_run import ProfilingRun, Results
from thunderlab.util.closeness import Comparison, compare, tolerance_for

NONFINITE = "holds NaN or infinity"
MORE_EXACT = "it agrees with a run in a wider dtype, and torch does not"
CANCELS = "eager's own rounding error is as large"


def _converted(tree: Any, dtype: torch.dtype) -> Any:
    if isinstance(tree, torch.Tensor):
        return tree.to(dtype) if tree.is_floating_point() else tree
    if type(tree) in (tuple, list):
        return type(tree)(_converted(item, dtype) for item in tree)
    return tree


class Widened(Observer):
    """Runs the same operations in a wider dtype, to show how much of a result is rounding."""

    def __init__(self, precision: torch.dtype) -> None:
        self.dtype = torch.float32 if precision.itemsize < 4 else torch.float64

    def inputs(self, items: Sequence[Any]) -> list[Any]:
        def widened(tensor: torch.Tensor) -> torch.Tensor:
            wide: torch.Tensor = _converted(tensor.detach(), self.dtype)
            return wide.requires_grad_() if tensor.requires_grad else wide

        return [widened(item) if isinstance(item, torch.Tensor) else item for item in items]

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.op.kind is Kind.CHECK and not node.outputs:
            return None
        if node.op.random and node.inputs and node.inputs[0].type is not None:
            args = _converted(args, node.inputs[0].dtype)  # the dtype decides what is drawn
        return _converted(node.op.run(*args, **kwargs), self.dtype)


def judge(
    actual: Results, expected: Results, precision: torch.dtype, widely: Callable[[], Results]
) -> dict[str, Comparison]:
    """Compare by name. A mismatch gets a second hearing against the results in a wider dtype."""
    names = list(dict.fromkeys([*expected, *actual]))
    verdicts = {n: compare(actual.get(n), expected.get(n), precision=precision) for n in names}
    doubtful = [n for n in names if not verdicts[n].matches and n in actual and n in expected]
    if not doubtful:
        return verdicts
    try:
        wide = widely()
    except (RuntimeError, TypeError, CheckFailed):  # some operators have no wider form
        return verdicts
    for name in filter(wide.__contains__, doubtful):
        rerun = wide[name].to(expected[name].dtype)
        verdict = compare(actual[name], expected[name], precision=precision, rerun=rerun)
        if not verdict.matches and compare(actual[name], rerun, precision=precision).matches:
            verdict = replace(verdict, description=f"{verdict.description}; {MORE_EXACT}")
        verdicts[name] = verdict
    return verdicts


@dataclass(frozen=True)
class NearTie(Comparison):
    """It matches once the reference breaks near ties the same way. `node` met the first."""

    node: Node = field(kw_only=True)


def _near_tie(verdict: Comparison, node: Node) -> NearTie:
    line = node.origins[0].line
    place = node.op.name.removeprefix("aten_") + (f" ({line.place})" if line else "")
    text = f"differs only through near ties, which rounding decides; the first is in {place}"
    return NearTie(verdict.error, math.inf, text, (), verdict.largest_difference, node=node)


def judge_replay(
    profiling_run: ProfilingRun, actual: Results, expected: Results
) -> dict[str, Comparison]:
    """As `judge`, and what still differs gets a third hearing, for near ties."""

    @functools.cache
    def widely() -> Results:
        profiling_run.reset()
        observer = Widened(profiling_run.precision)
        inputs = observer.inputs(profiling_run.inputs)
        return profiling_run.named(*profiling_run.eager(observer, inputs), inputs)

    verdicts = judge(actual, expected, profiling_run.precision, widely)
    if all(verdicts.values()):
        return verdicts
    try:
        if (recorder := record_ties(profiling_run)) is None:
            return verdicts
        follower = TieFollower(recorder, profiling_run.precision)
        profiling_run.reset()
        followed = profiling_run.named(*profiling_run.eager(follower))
    except (RuntimeError, CheckFailed):  # Then the difference stands.
        return verdicts
    if follower.ties:
        for name, again in judge(actual, followed, profiling_run.precision, widely).items():
            if again.matches and not verdicts[name].matches:
                verdicts[name] = _near_tie(verdicts[name], follower.ties[0])
    return verdicts


def largest_magnitude(tensor: torch.Tensor) -> float:
    """NaN if it holds one. Zero for an empty tensor."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if not tensor.numel() or tensor.is_meta:
        return 0.0
    if tensor.is_complex():
        tensor = tensor.abs()
    lowest, highest = torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float())
    return max(abs(float(lowest)), abs(float(highest)))


def differences(
    profiling_run: ProfilingRun, actual: Results, expected: Results
) -> list[schema.Difference]:
    found: list[schema.Difference] = []
    for name, verdict in judge_replay(profiling_run, actual, expected).items():
        finite = math.isfinite(verdict.error)
        is_tie = isinstance(verdict, NearTie)
        notes = [] if verdict.matches and not is_tie else [verdict.description]
        holds_finite = name not in actual or math.isfinite(largest_magnitude(actual[name]))
        if not holds_finite:
            notes.append(NONFINITE)
        absolute = verdict.largest_difference
        if finite and verdict.error and not is_tie:
            usual = max(tolerance_for(profiling_run.precision), tolerance_for(expected[name].dtype))
            if verdict.matches and verdict.error > usual:
                notes.insert(0, CANCELS)
        found.append(
            {
                "name": name,
                "matches": verdict.matches,
                "absolute": absolute if math.isfinite(absolute) else None,
                "relative": verdict.error if finite else None,
                "note": "; ".join(notes),
                "finite": holds_finite,
                "near_tie": is_tie,
            }
        )
    return found
