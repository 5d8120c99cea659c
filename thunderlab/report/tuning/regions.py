"""Finds the regions in which an executor's kernel loses to what would run in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlab.executors.base import Context, Executor
from thunderlab.executors.kernel.reference import in_torch
from thunderlab.executors.skipping import skip_name
from thunderlab.ir import Kernel, Kind, Node
from thunderlab.report.tuning import evidence
from thunderlab.report.tuning.bench import Bench
from thunderlab.report.tuning.budget import Checking
from thunderlab.runtime.pipeline import Program
from thunderlab.util.timer import time_calls

_ROUNDS, _SECONDS = 5, 0.02


class _Comparer(Checking):
    """Times each distinct kernel of one executor, on the arguments that it has in a replay."""

    def __init__(self, bench: Bench, name: str, following: Sequence[Executor]) -> None:
        super().__init__(bench.budget)
        self._device, self._name, self._following = bench.run.device, name, following
        self.seen: set[str] = set()
        self.losers: dict[str, Kernel] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned, kernel = super().call(node, args, kwargs), node.op
        if isinstance(kernel, Kernel) and kernel.executor == self._name:
            is_pure = not kernel.effect and all(value.type for value in node.outputs)
            if is_pure and (skip := skip_name(kernel)) not in self.seen:
                self.seen.add(skip)
                if self._loses(kernel, args):
                    self.losers[skip] = kernel
        return returned

    def _loses(self, kernel: Kernel, args: Sequence[Any]) -> bool:
        trace = kernel.region
        for position, executor in enumerate(self._following, 1):
            trace = executor.claim(trace, Context(following=(*self._following[position:],)))
        other = in_torch(trace)
        timings = time_calls(
            {"own": lambda: kernel.run(*args), "other": lambda: other(*args)},
            device=self._device,
            budget=_SECONDS,
            min_rounds=_ROUNDS,
            between_samples=self.budget.check,
        )
        return evidence.speed(timings["other"], timings["own"]) == "faster"


def losing_regions(bench: Bench, program: Program, name: str) -> dict[str, Kernel]:
    """By the names that skip them. They only propose a candidate, which is then timed whole."""
    executors = [each for each in program.setup.available if each.name != "cudagraphs"]
    position = [each.name for each in executors].index(name)
    comparer = _Comparer(bench, name, executors[position + 1 :])
    with bench.stepping(program) as run:
        run.stepwise(comparer)
    return comparer.losers


def region_text(kernel: Kernel) -> str:
    """Such as "erf, mul on f32[8, 64]"."""
    working = (node for node in kernel.region.nodes if node.op.kind is not Kind.VIEW)
    names = list(dict.fromkeys(node.op.name for node in working))
    result = next(value.type for value in kernel.region.outputs if value is not None)
    return f"{', '.join(names[:4])}{' and more' * (len(names) > 4)} on {result}"
