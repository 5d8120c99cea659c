"""Autotunes: finds the fastest provider for a shape bucket, once per machine and thread count."""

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
from thunderlab.executors.gemm.operands import Neighbours
from thunderlab.executors.kernel.autotune import AutotuneRecord, fastest_of
from thunderlab.executors.native import threads
from thunderlab.ir import Builder, Node, TensorType, Value, map_values
from thunderlab.ops.layout import layout_keywords
from thunderlab.util.timer import time_calls

# A sample's result is small, so it hides the time that the C kernels save by prefetching, by
# writing to reused memory and by their epilogues. Another provider has to win by this factor.
_MARGIN = 1.15
_ROUNDS = 3
_ROUNDS_TO_CONFIRM = 12
_MAX_PREEMPTIONS = 4
_COLD_BYTES = 1 << 18  # A model whose weights are smaller may well keep them in the cache.


class Provider(enum.Enum):
    """Whose code runs a job. Autotuning times one candidate from each."""

    OWN = "thunderlab's C kernel"
    ONEDNN = "oneDNN"
    TORCH = "torch's own call"


_Calls: TypeAlias = dict[Provider, Callable[[], object]]
_Reset: TypeAlias = Callable[[], None] | None


def fastest(job: Job, library: ctypes.CDLL | None, dimensions: Sequence[int]) -> Provider:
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
    record = AutotuneRecord(native.machine_key(), kernels, repr((setting, sample)))
    if (stored := record.recall()) is not None:
        return Provider[stored]
    calls, reset = _candidates(type(job), sample, library)
    if not with_onednn:
        calls.pop(Provider.ONEDNN, None)
    winner, is_reliable = _autotune(calls, reset, _MARGIN * sample.margin)
    record.remember(winner.name, on_disk=is_reliable)
    return winner


@functools.cache
def _version_of(library: str) -> str:
    return native.cache.digest(source_of(library))


def _candidates(
    kind: type[Job], sample: Sample, library: ctypes.CDLL | None
) -> tuple[_Calls, _Reset]:
    """The calls, and what to do before each."""
    with Builder() as builder:
        sample.op(*(Value(arg) if type(arg) is TensorType else arg for arg in sample.args))
    node = builder.nodes[-1]
    if sample.results:
        results, keywords = list(map(Value, sample.results)), layout_keywords(node, sample.results)
        node = Node(node.op, node.args, keywords, results, unpacks=node.unpacks)
    job = kind(node, Neighbours())
    inputs = sources_of([job])
    tensors = {value: _filled(value.tensor_type) for value in inputs}
    in_torch = functools.partial(node.op.run, *map_values(tensors.get, node.args), **node.kwargs)
    calls: _Calls = {Provider.TORCH: in_torch}
    if library is not None:
        calls[Provider.OWN] = functools.partial(job.own_kernel(library, inputs), *tensors.values())
    if (onednn := job.onednn_kernel(inputs)) is not None:
        calls[Provider.ONEDNN] = functools.partial(onednn, *tensors.values())
    weight = None if sample.weight_at is None else tensors[node.args[sample.weight_at]]
    if library is None or weight is None or weight.nbytes < _COLD_BYTES:
        return calls, None
    return calls, lambda: library.evict(
        ctypes.c_void_p(weight.data_ptr()), ctypes.c_int64(weight.nbytes)
    )


def _autotune(calls: _Calls, reset: _Reset, margin: float) -> tuple[Provider, bool]:
    """The winner, and whether that verdict is fit to be kept for later runs."""
    if len(calls) == 1:
        return Provider.TORCH, True
    if _timed_winner(calls, reset, margin, _ROUNDS) is Provider.OWN:
        return Provider.OWN, True
    before = _preemptions()
    winner = _timed_winner(calls, reset, margin, _ROUNDS_TO_CONFIRM)
    # On a busy machine, whoever uses the fewest threads wins, however slow it is.
    is_busy = _preemptions() - before > _MAX_PREEMPTIONS or threads.are_paused()
    if winner is not Provider.OWN and is_busy:
        return (Provider.OWN if Provider.OWN in calls else winner), False
    return winner, True


def _preemptions() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _filled(type: TensorType) -> torch.Tensor:
    empty = torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
    return empty.fill_(0.125)


def _timed_winner(calls: _Calls, reset: _Reset, margin: float, rounds: int) -> Provider:
    with torch.autocast("cpu", enabled=False):
        timings = time_calls(calls, warmup=0, min_rounds=rounds, max_rounds=rounds, reset=reset)
    return fastest_of({each: timings[each].best for each in calls}, Provider.OWN, margin)
