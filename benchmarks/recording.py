"""What recording a run adds to a training step of about 10 ms, on the CPU.

    python benchmarks/recording.py [--rounds 15] [--steps 40]

Both sides run the same compiled model, a DataLoader and torch's fused AdamW, in turns. One side is
recorded. The figure is the median over rounds of the difference between their median steps.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from cpu import machine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thunderlab


def mlp() -> tuple[nn.Module, tuple[int, ...]]:
    layers = [part for _ in range(4) for part in (nn.Linear(512, 512), nn.GELU())]
    return nn.Sequential(*layers), (96, 512)


def transformer() -> tuple[nn.Module, tuple[int, ...]]:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(3)]
    return nn.Sequential(*layers), (4, 48, 128)


def tiny() -> tuple[nn.Module, tuple[int, ...]]:
    """Its step is nearly all overhead, so the difference is the recorder's fixed cost."""
    return nn.Linear(4, 4), (1, 4)


def median_step(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> float:
    ends = []
    for x, y in loader:
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    print(machine())
    for build in (tiny, mlp, transformer):
        module, (batch, *shape) = build()
        model = thunderlab.jit(module)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        data = torch.randn(2, options.steps * batch, *shape)
        loader = DataLoader(TensorDataset(*data), batch_size=batch)
        times: dict[bool, list[float]] = {False: [], True: []}
        for number in range(2 * options.rounds + 2):
            is_recorded = number % 4 in (1, 2)
            with thunderlab.record() if is_recorded else contextlib.nullcontext():
                times[is_recorded].append(median_step(model, optimizer, loader))
        added = [b - a for a, b in zip(times[False][1:], times[True][1:], strict=True)]
        step, (low, middle, high) = (
            statistics.median(times[False]),
            statistics.quantiles(added, n=4),
        )
        print(
            f"{build.__name__:<12} step {step * 1e3:6.2f} ms, adds {middle * 1e6:5.0f} µs "
            f"({middle / step:.1%}; quartiles {low * 1e6:.0f} to {high * 1e6:.0f} µs)"
        )


if __name__ == "__main__":
    main()
