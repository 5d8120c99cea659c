"""Picks the fastest of a kernel's tilings by timing them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch
import triton

from thunderlab import _torch
from thunderlab.executors.kernel.autotune import AutotuneRecord, fastest_of
from thunderlab.executors.kernel.reference import Run, Tensors

_ROUNDS = 7
# The device idles this long first, or the time between the events would be the host's.
_HEAD_START_CYCLES = 600_000
# A later tiling has to win by this much, so that noise does not change the choice.
_MARGIN = 1.02


def record_for(texts: Sequence[str], device: torch.device) -> AutotuneRecord:
    return AutotuneRecord(torch.cuda.get_device_name(device), triton.__version__, *texts)


def fastest(runs: Sequence[Run], inputs: Tensors, device: torch.device) -> int:
    """The position of the run with the least device time, starting from a cold L2 cache."""
    with torch.cuda.device(device):
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        filler = torch.empty(cache_bytes // 2, dtype=torch.int32, device=device)
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runs]
        for _ in range(_ROUNDS):
            for run, pairs in zip(runs, events, strict=True):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                _torch.sleep(_HEAD_START_CYCLES)
                filler.zero_()
                start.record()
                run(*inputs)
                end.record()
                pairs.append((start, end))
        torch.cuda.current_stream().synchronize()
    times = [statistics.median(start.elapsed_time(end) for start, end in each) for each in events]
    return fastest_of(dict(enumerate(times)), 0, _MARGIN)
