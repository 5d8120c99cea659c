"""The choices that wait for the call, where sizes are symbolic."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from thunderlab.executors.gemm import choosing
from thunderlab.executors.gemm.choosing import Way
from thunderlab.executors.gemm.jobs import Job, nearest_power_of_two
from thunderlab.executors.gemm.launching import Run, in_torch
from thunderlab.executors.gemm.sizing import Expressions, evaluator, generated
from thunderlab.ir import Trace, hint, is_symbolic, surely_at_most


def within_limits(run: Run, jobs: Sequence[Job], region: Trace) -> Run:
    """`run`, but torch takes the calls with an empty tensor or a size that is too large."""
    values = [value for node in region.nodes for value in (*node.inputs, *node.outputs)]
    margins = [size - 1 for value in values for size in value.shape if is_symbolic(size)]
    margins += [limit - size for job in jobs for size, limit in job.limits]
    doubtful = [margin for margin in margins if not surely_at_most(0, margin)]
    if not doubtful:
        return run
    text = Expressions(doubtful)
    fits = " and ".join(dict.fromkeys(f"{text(margin)} >= 0" for margin in doubtful))
    body = [*text.reading, f"return (run if {fits} else reference)(*tensors)"]
    return generated(["*tensors"], body, run=run, reference=in_torch(region))


def by_size(
    own: Run, jobs: Sequence[Job], library: ctypes.CDLL, region: Trace, least_work: int
) -> Run:
    """`own`, unless a rival measures faster for the largest job, in the call's class of sizes.

    Less than `least_work` is not worth a race: having come this far, `own` costs least to start.
    """
    job = max(jobs, key=lambda each: hint(each.work))
    dimensions = evaluator(job.dimensions)
    varying = [size for size in job.dimensions if is_symbolic(size)]
    rival = functools.cache(lambda way: _rival(way, jobs, region))
    chosen: dict[tuple[int, ...], Run] = {}

    def choose(size_class: tuple[int, ...]) -> Run:
        way = choosing.fastest(job, library, dimensions())
        chosen[size_class] = own if way is Way.OWN else rival(way)
        return chosen[size_class]

    text = Expressions([job.work, varying])
    body = [
        *text.reading,
        f"if {text(job.work)} < {least_work}: return own(*tensors)",
        f"size_class = ({''.join(f'nearest({text(size)}), ' for size in varying)})",
        "return (chosen.get(size_class) or choose(size_class))(*tensors)",
    ]
    return generated(
        ["*tensors"], body, own=own, chosen=chosen, choose=choose, nearest=nearest_power_of_two
    )


def _rival(way: Way, jobs: Sequence[Job], region: Trace) -> Run:
    if way is Way.ONEDNN:
        runs = [run for job in jobs if (run := job.onednn_kernel(region.inputs)) is not None]
        if len(runs) == len(jobs):
            return lambda *tensors: [result for run in runs for result in run(*tensors)]
    return in_torch(region)
