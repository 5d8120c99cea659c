"""The host's part of a training step on CUDA, in eager and compiled: its time, and its counts.

    .ci/nvfuser --pretend benchmarks/host.py

There no kernel runs, so all the time is the host's, and launches are counted too. A launch costs
nothing there, where a real driver takes microseconds, and that favours eager. On a GPU the tensors
are small enough for the host to set the pace.

The `empty node` of a single function checks and computes nothing. It is the least that a backward
pass in Python can cost.
"""

import argparse
import ctypes
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gpu_cases import CASES, SMALL_TRAINING, Sizes, Step, inputs_of

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import thunderlab
from tests.gpu.support import python_instructions
from thunderlab import _torch

DEFAULT_CASES = ["llama_train", "gpt2_train", "whole_step", *SMALL_TRAINING]
SIZES = dataclasses.replace(Sizes.small("cuda"), hidden=128, layers=2)
WARM_UP_STEPS, ROUND_SECONDS = 16, 0.02
SYSTEMS = {
    "eager": lambda function: function,
    "thunderlab": functools.partial(thunderlab.jit, executors=["c", "triton"], fallback=False),
    "with cudagraphs": functools.partial(
        thunderlab.jit, executors=["c", "triton", "cudagraphs"], fallback=False
    ),
}


def empty_node(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An autograd node that saves the inputs, and only allocates its result."""
    inputs = inputs_of(function, SIZES)
    result = function(*inputs)
    layout = tuple(result.shape), result.stride(), result.dtype
    gradients = tuple(torch.empty_like(x) if x.is_floating_point() else None for x in inputs)

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(*inputs)
            return _torch.empty_strided_cuda(*layout)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> Any:
            return ctx.saved_tensors and gradients

    # Without torch's Python around the two, as for thunderlab's own node.
    Empty._backward_cls.apply = Empty.backward
    return super(torch.autograd.Function, Empty).apply


def launches(step: Step) -> int | None:
    """Of kernels, copies and graphs. Only the pretend device counts them."""
    if torch.cuda.get_device_name() != "Pretend H100":
        return None
    driver = ctypes.CDLL("libcuda.so.1")
    counters = [ctypes.c_long.in_dll(driver, name) for name in ("launches", "graph_launches")]
    before = sum(each.value for each in counters)
    step()
    return sum(each.value for each in counters) - before


def seconds_per_step(step: Step, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    seconds = time.perf_counter() - started
    torch.cuda.synchronize()
    return seconds / count


def measure(case: str, rounds: int) -> dict[str, Any]:
    systems = SYSTEMS | ({"empty node": empty_node} if case in SMALL_TRAINING else {})
    steps = {name: CASES[case](SIZES, compile) for name, compile in systems.items()}
    for step in steps.values():
        seconds_per_step(step, WARM_UP_STEPS)
    count = max(1, round(ROUND_SECONDS / seconds_per_step(steps["eager"], 2)))
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(seconds_per_step(step, count))
    return {
        name: (statistics.median(samples[name]), python_instructions(step), launches(step))
        for name, step in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(DEFAULT_CASES)}")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; run it by `.ci/nvfuser --pretend`")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':40}{'µs a step':>10}{'of eager':>10}{'Python instructions':>21}{'launches':>10}")
    for case in options.cases or DEFAULT_CASES:
        found = measure(case, options.rounds)
        for name, (seconds, instructions, count) in found.items():
            times = f"{seconds * 1e6:10.0f}{seconds / found['eager'][0]:10.2f}"
            print(f"{case:22}{name:18}{times}{instructions:21,}{count or '':>10}", flush=True)


if __name__ == "__main__":
    main()
