"""Finds the fastest way to run a class of problems, once for each machine and thread count."""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from thunderlab.executors import native
from thunderlab.executors.gemm.jobs import Job, Sample, sources_of
from thunderlab.executors.gemm.launching import source_of
from thunderlab.executors.gemm.operands import Surroundings
from thunderlab.ir import Builder, TensorType, Value, map_values
from thunderlab.measure import time_calls

# A sample is in the cache and its result is small, so it hides the time that the C kernels save
# by prefetching and by writing to reused memory. A rival has to win by this factor.
_HANDICAP = 1.15
_ROUNDS = 3
_ROUNDS_OF_A_REMATCH = 12
_MOST_PREEMPTIONS = 4


class Way(enum.Enum):
    OWN = "thunderlab's C kernel"
    ONEDNN = "oneDNN"
    TORCH = "torch's own call"


_Calls: TypeAlias = dict[Way, Callable[[], object]]
_verdicts: dict[str, Way] = {}


def fastest(job: Job, library: ctypes.CDLL | None, dimensions: Sequence[int]) -> Way:
    """`library` is None where the C kernels cannot be built."""
    sample = job.sample(dimensions)
    with_onednn = job.onednn_kernel(sources_of([job])) is not None
    setting = (
        torch.__version__,
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        with_onednn,
    )
    kernels = "" if library is None else _version_of(job.library)
    name = "gemm/" + native.cache.digest(native.machine_key(), kernels, repr((setting, sample)))
    if name not in _verdicts:
        stored = (native.cache.read(name) or b"").decode()
        if stored in Way.__members__:
            _verdicts[name] = Way[stored]
        else:
            calls = _candidates(type(job), sample, library)
            if not with_onednn:
                calls.pop(Way.ONEDNN, None)
            _verdicts[name], is_reliable = _judge(calls)
            if is_reliable:
                native.cache.write(name, _verdicts[name].name.encode())
    return _verdicts[name]


@functools.cache
def _version_of(library: str) -> str:
    return native.cache.digest(source_of(library))


def _candidates(kind: type[Job], sample: Sample, library: ctypes.CDLL | None) -> _Calls:
    with Builder() as builder:
        sample.op(*(Value(arg) if type(arg) is TensorType else arg for arg in sample.args))
    node = builder.nodes[-1]
    job = kind(node, Surroundings())
    inputs = sources_of([job])
    tensors = {value: _filled(value.tensor_type) for value in inputs}
    calls: _Calls = {Way.TORCH: functools.partial(node.op.run, *map_values(tensors.get, node.args))}
    if library is not None:
        calls[Way.OWN] = functools.partial(job.own_kernel(library, inputs), *tensors.values())
    if (onednn := job.onednn_kernel(inputs)) is not None:
        calls[Way.ONEDNN] = functools.partial(onednn, *tensors.values())
    return calls


def _judge(calls: _Calls) -> tuple[Way, bool]:
    """The winner, and whether that verdict is fit to be kept for later runs."""
    if len(calls) == 1:
        return Way.TORCH, True
    if _race(calls, _ROUNDS) is Way.OWN:
        return Way.OWN, True
    before = _preemptions()
    winner = _race(calls, _ROUNDS_OF_A_REMATCH)
    # On a busy machine, whoever uses the fewest threads wins, however slow it is.
    if winner is not Way.OWN and _preemptions() - before > _MOST_PREEMPTIONS:
        return (Way.OWN if Way.OWN in calls else winner), False
    return winner, True


def _preemptions() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _filled(type: TensorType) -> torch.Tensor:
    empty = torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
    return empty.fill_(0.125)


def _race(calls: _Calls, rounds: int) -> Way:
    with torch.autocast("cpu", enabled=False):
        timings = time_calls(calls, warmup=0, min_rounds=rounds, max_rounds=rounds)
    return min(timings, key=lambda way: timings[way].best * (1 if way is Way.OWN else _HANDICAP))
