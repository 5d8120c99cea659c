"""Finds the fastest way to run a class of problems, once for each machine and thread count."""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable

import torch

from thunderlab.executors import native
from thunderlab.executors.gemm.jobs import Job, Sample, sources_of
from thunderlab.executors.gemm.launching import source_of
from thunderlab.executors.gemm.operands import as_it_is
from thunderlab.ir import Builder, TensorType, Value, map_values
from thunderlab.measure import time_calls

# A sample is in the cache and its result is small, so it hides the time that the C kernels save
# by prefetching and by writing to reused memory. A rival has to win by this factor.
_HANDICAP = 1.15
_ROUNDS = 3
_ROUNDS_OF_A_REMATCH = 12


class Way(enum.Enum):
    OWN = "thunderlab's C kernel"
    ONEDNN = "oneDNN"
    TORCH = "torch's own call"


_verdicts: dict[str, Way] = {}


def fastest(job: Job, library: ctypes.CDLL | None) -> Way:
    """`library` is None where the C kernels cannot be built."""
    sample = job.sample()
    setting = (torch.__version__, torch.get_num_threads(), torch.backends.mkldnn.enabled)
    kernels = "" if library is None else _version_of(job.library)
    name = "gemm/" + native.cache.digest(native.machine_key(), kernels, repr((setting, sample)))
    if name not in _verdicts:
        stored = (native.cache.read(name) or b"").decode()
        if stored not in Way.__members__:
            stored = _measure(type(job), sample, library).name
            native.cache.write(name, stored.encode())
        _verdicts[name] = Way[stored]
    return _verdicts[name]


@functools.cache
def _version_of(library: str) -> str:
    return native.cache.digest(source_of(library))


def _measure(kind: type[Job], sample: Sample, library: ctypes.CDLL | None) -> Way:
    with Builder() as builder:
        sample.op(*(Value(arg) if type(arg) is TensorType else arg for arg in sample.args))
    node = builder.nodes[-1]
    job = kind(node, as_it_is)
    inputs = sources_of([job])
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        tensors = {value: _filled(value.tensor_type) for value in node.inputs}
        arguments = [tensors[value] for value in inputs]
        calls: dict[Way, Callable[[], object]] = {
            Way.TORCH: functools.partial(node.op.run, *map_values(tensors.get, node.args))
        }
        if library is not None:
            calls[Way.OWN] = functools.partial(job.own_kernel(library, inputs), *arguments)
        if (onednn := job.onednn_kernel(inputs)) is not None:
            calls[Way.ONEDNN] = functools.partial(onednn, *arguments)
        if len(calls) == 1:
            return Way.TORCH
        winner = _race(calls, _ROUNDS)
        # The verdict is kept for good, and a few rounds on a busy machine can mislead.
        return winner if winner is Way.OWN else _race(calls, _ROUNDS_OF_A_REMATCH)


def _filled(type: TensorType) -> torch.Tensor:
    empty = torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
    return empty.fill_(0.125)


def _race(calls: dict[Way, Callable[[], object]], rounds: int) -> Way:
    timings = time_calls(calls, warmup=0, min_rounds=rounds, max_rounds=rounds)
    return min(timings, key=lambda way: timings[way].best * (1 if way is Way.OWN else _HANDICAP))
