"""Picks the fastest of a kernel's tilings by timing them, and remembers it on disk."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch
import triton

from thunderlab.executors.native import cache
from thunderlab.executors.references import Run, Tensors

_ROUNDS = 7
# The device idles this long first, or the time between the events would be the host's.
_HEAD_START_CYCLES = 600_000
# A later tiling has to win by this much, so that noise does not change the choice.
_MARGIN = 0.98


def record_name(texts: Sequence[str], device: torch.device) -> str:
    machine = torch.cuda.get_device_name(device), triton.__version__
    return f"triton/{cache.digest(*machine, *texts)}"


def recall(name: str) -> int | None:
    stored = cache.read(name)
    return None if stored is None else int(stored)


def remember(name: str, choice: int) -> None:
    cache.write(name, str(choice).encode())


def fastest(runs: Sequence[Run], inputs: Tensors, device: torch.device) -> int:
    """The position of the run with the least device time, starting from a cold L2 cache."""
    with torch.cuda.device(device):
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        filler = torch.empty(cache_bytes // 2, dtype=torch.int32, device=device)
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runs]
        for _ in range(_ROUNDS):
            for run, pairs in zip(runs, events, strict=True):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(_HEAD_START_CYCLES)
                filler.zero_()
                start.record()
                run(*inputs)
                end.record()
                pairs.append((start, end))
        torch.cuda.current_stream().synchronize()
    times = [statistics.median(start.elapsed_time(end) for start, end in each) for each in events]
    return next(position for position, time in enumerate(times) if time * _MARGIN <= min(times))
