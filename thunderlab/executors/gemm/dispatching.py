"""Dispatch at call time: on the inputs' layouts, and on the shape bucket of symbolic sizes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from thunderlab.executors.gemm import tuning
from thunderlab.executors.gemm.jobs import Job, nearest_power_of_two
from thunderlab.executors.gemm.tuning import Provider
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.kernel.launcher import Launcher, SizeExpressions, evaluator
from thunderlab.executors.kernel.reference import Run, in_torch
from thunderlab.ir import Trace, hint, is_symbolic, surely_at_most
from thunderlab.util import phases


def guarded(run: Run, jobs: Sequence[Job], region: Trace) -> Run:
    """`run` for inputs in any layout.

    Torch takes the calls with an empty tensor or a size that is too large, and all while
    deterministic algorithms are asked for, as it was a timing that chose `run`.
    """
    values = [value for node in region.nodes for value in (*node.inputs, *node.outputs)]
    margins = [size - 1 for value in values for size in value.shape if is_symbolic(size)]
    margins += [limit - size for job in jobs for size, limit in job.limits]
    doubtful = [margin for margin in margins if not surely_at_most(0, margin)]
    types = {f"x{at}": value.tensor_type for at, value in enumerate(region.inputs)}
    sizes = SizeExpressions([doubtful, types])
    launch = Launcher(
        list(types), sizes, run=run, reference=in_torch(region), is_deterministic=is_deterministic
    )
    misfits = dict.fromkeys(f"{sizes.python(margin)} < 0" for margin in doubtful)
    launch.fall_back_if(" or ".join(["is_deterministic()", *misfits]))
    launch.conform_inputs(types, check_types=False)
    function = launch.function(f"return run({launch.parameters})")
    vars(function)["__wrapped__"] = run  # A command buffer makes these checks for itself.
    return function


def by_size(
    own: Run, jobs: Sequence[Job], library: ctypes.CDLL, region: Trace, least_work: int
) -> Run:
    """`own`, unless another measures faster for the largest job, in the call's shape bucket.

    A call with less than `least_work` is not autotuned, as `own` has the cheapest launch.
    """
    job = max(jobs, key=lambda each: hint(each.work))
    dimensions = evaluator(job.dimensions)
    varying = [size for size in job.dimensions if is_symbolic(size)]
    other = functools.cache(lambda provider: _other(provider, jobs, region))
    chosen: dict[tuple[int, ...], Run] = {}

    @phases.compiling()
    def choose(bucket: tuple[int, ...]) -> Run:
        provider = tuning.fastest(job, library, dimensions())
        chosen[bucket] = own if provider is Provider.OWN else other(provider)
        return chosen[bucket]

    sizes = SizeExpressions([job.work, varying])
    launch = Launcher(
        ["*tensors"], sizes, own=own, chosen=chosen, choose=choose, nearest=nearest_power_of_two
    )
    return launch.function(
        f"if {sizes.python(job.work)} < {least_work}: return own(*tensors)",
        f"bucket = ({''.join(f'nearest({sizes.python(size)}), ' for size in varying)})",
        "return (chosen.get(bucket) or choose(bucket))(*tensors)",
    )


def _other(provider: Provider, jobs: Sequence[Job], region: Trace) -> Run:
    if provider is Provider.ONEDNN:
        runs = [run for job in jobs if (run := job.onednn_kernel(region.inputs)) is not None]
        if len(runs) == len(jobs):
            return lambda *tensors: [result for run in runs for result in run(*tensors)]
    return in_torch(region)
