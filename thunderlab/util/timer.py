"""Times candidates in turns, so that a change in the machine's load hits them all alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Key = TypeVar("Key")

# Quicker calls are repeated within a sample: the clock and a synchronisation cost too much.
_SHORTEST_SAMPLE = 2e-4
_MAX_REPEATS = 200


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one figure for each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def best(self) -> float:
        return min(self.samples)

    @property
    def usual_range(self) -> tuple[float, float]:
        """The quartiles, or the extremes of fewer than five samples."""
        if len(self.samples) < 5:
            return min(self.samples), max(self.samples)
        lower, _, upper = statistics.quantiles(self.samples, n=4)
        return lower, upper


def time_calls(
    calls: Mapping[Key, Callable[[], object]],
    *,
    device: torch.device | str = "cpu",
    budget: float = 0.2,
    warmup: int = 1,
    min_rounds: int = 3,
    max_rounds: int = 100,
    between_samples: Callable[[], None] | None = None,
    reset: Callable[[], None] | None = None,
) -> dict[Key, Timing]:
    """Call each in turn until `budget` seconds are spent, but for at least `min_rounds`.

    On CUDA a sample lasts until the device has finished, so it is the larger of host and device
    time. `between_samples` may raise to cancel. `reset` runs before every call, untimed.
    """
    deadline = time.perf_counter() + budget
    device = torch.device(device)
    repeats = dict.fromkeys(calls, 1)
    for _ in range(warmup):
        for call in calls.values():
            _sample(call, 1, device, reset)
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    order = list(calls)
    for finished in range(max_rounds):
        if finished >= min_rounds and time.perf_counter() > deadline:
            break
        for key in order:
            if between_samples is not None:
                between_samples()
            seconds = _sample(calls[key], repeats[key], device, reset)
            if finished == 0 and reset is None and seconds < _SHORTEST_SAMPLE / 2:
                repeats[key] = min(math.ceil(_SHORTEST_SAMPLE / max(seconds, 1e-9)), _MAX_REPEATS)
                seconds = _sample(calls[key], repeats[key], device, reset)
            samples[key].append(seconds)
        # Whoever goes first leaves the caches warm for the rest, so the order alternates.
        order.reverse()
    return {key: Timing(tuple(values)) for key, values in samples.items()}


def _sample(
    call: Callable[[], object], repeats: int, device: torch.device, reset: Callable[[], None] | None
) -> float:
    if reset is not None:
        reset()
    wait_for(device)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    wait_for(device)
    return (time.perf_counter() - started) / repeats


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
