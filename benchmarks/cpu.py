"""Time eager, torch.compile and thunderlab in turns on the CPU, and measure their memory.

    python benchmarks/cpu.py [-k model_llama] [--contenders thunderlab,no-gemm] [--json FILE]

Each workload runs in a process of its own with empty caches, so the first three steps include all
compilation. A speed-up is the median over rounds of eager's time divided by the contender's.
"""

from __future__ import annotations

import argparse
import copy
import gc
import itertools
import json
import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from cpu_workloads import WORKLOADS, Workload

import thunderlab
from thunderlab.executors.native import buffers
from thunderlab.util.timer import time_calls

# Freezing turns weights into constants. It is a global setting of Inductor's, so it comes last.
CONTENDERS = ("thunderlab", "no-gemm", "inductor", "inductor-frozen")
# One ReLU that rounding tips over moves a ResNet's gradients by up to 1%, in eager too.
_LARGEST_ERRORS = {"result": 1e-4, "gradients": 2e-2}
_SHORTEST_TURN = 0.05

Row = dict[str, Any]


def compiled(contender: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if contender == "thunderlab":
        return thunderlab.jit(function, fallback=False)
    if contender == "no-gemm":
        return thunderlab.jit(function, executors=["c"], fallback=False)
    if contender == "inductor-frozen":
        from torch._inductor import config

        config.freezing = True
        return torch.compile(function, dynamic=False, options={"freezing": True})
    return function if contender == "eager" else torch.compile(function, dynamic=False)


class Step:
    """One contender's own copy of a workload."""

    def __init__(self, contender: str, workload: Workload) -> None:
        function, self.inputs = copy.deepcopy((workload.function, workload.inputs))
        is_module = isinstance(function, torch.nn.Module)
        self.tensors = [*self.inputs.values(), *(function.parameters() if is_module else ())]
        self.call = compiled(contender, function)
        self.train = workload.train
        self.cotangent: torch.Tensor | None = None

    def forward(self) -> torch.Tensor:
        with torch.set_grad_enabled(self.train):
            result = self.call(**self.inputs)
        return next(iter(result.values())) if isinstance(result, Mapping) else result

    def __call__(self) -> list[torch.Tensor]:
        """The result, then the gradients."""
        result = self.forward()
        if not self.train:
            return [result]
        if self.cotangent is None:
            self.cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        leaves = [tensor for tensor in self.tensors if tensor.requires_grad]
        grads = torch.autograd.grad(result, leaves, self.cotangent, allow_unused=True)
        return [result.detach(), *(torch.zeros(()) if grad is None else grad for grad in grads)]

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self()


def relative_error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """By norm, over all the tensors together."""
    error = math.hypot(*((a - b).norm().item() for a, b in zip(found, expected, strict=True)))
    return error and error / math.hypot(*(each.norm().item() for each in expected))


def peak_bytes(step: Any) -> int:
    """The most that torch's allocator holds in three steps, thunderlab's idle buffers included."""
    gc.collect()
    buffers.release()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step.repeat(3)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def saved_bytes(step: Step) -> int:
    """What the forward pass keeps for the backward pass, apart from inputs and parameters."""
    storages = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        step.forward()
    given = {tensor.untyped_storage().data_ptr() for tensor in step.tensors}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in given)


def warmed_up(contender: str, workload: Workload, expected: list[torch.Tensor], row: Row) -> Step:
    step = Step(contender, workload)
    started = time.perf_counter()
    step.repeat(3)
    row["first_steps_s"] = time.perf_counter() - started
    found = step()
    for name, part in (("result", slice(1)), ("gradients", slice(1, None))):
        if not (error := relative_error(found[part], expected[part])) < _LARGEST_ERRORS[name]:
            raise ArithmeticError(f"{name} off from eager's by {error:.1e}")
    return step


def race(steps: dict[str, Any], rows: dict[str, Row], rounds: int) -> None:
    """Time the steps in turns, and put each one's time and speed-up in its row."""
    once = time_calls({"eager": steps["eager"]}, max_rounds=2)["eager"].best
    repeats = max(1, round(_SHORTEST_TURN / once))
    turns = {key: (lambda step=step: step.repeat(repeats)) for key, step in steps.items()}
    timings = time_calls(turns, min_rounds=rounds, max_rounds=rounds)
    for contender in steps:
        pairs = zip(timings["eager"].samples, timings[contender].samples, strict=True)
        rows[contender]["speed_up"] = statistics.median(eager / own for eager, own in pairs)
        rows[contender]["ms"] = 1e3 * timings[contender].median / repeats


def measure(
    name: str, contenders: list[str], rounds: int, caches: str, inductor_cache: str
) -> dict[str, Row]:
    os.environ["THUNDERLAB_CACHE_DIR"] = f"{caches}/thunderlab"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache or f"{caches}/inductor"
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    steps = {"eager": Step("eager", workload)}
    expected = steps["eager"]()
    rows: dict[str, Row] = {"eager": {}}
    can_freeze = isinstance(workload.function, torch.nn.Module) and not workload.train
    for contender in contenders:
        if contender == "inductor-frozen" and not can_freeze:
            continue
        rows[contender] = {}
        try:
            steps[contender] = warmed_up(contender, workload, expected, rows[contender])
        except Exception as failure:
            rows[contender] = {"failed": f"{type(failure).__name__}: {failure}".splitlines()[0]}
    race(steps, rows, rounds)
    for contender, step in steps.items():
        if workload.train and contender in ("eager", "thunderlab"):
            rows[contender] |= {"peak_bytes": peak_bytes(step), "saved_bytes": saved_bytes(step)}
    return rows


def describe(contender: str, row: Row, eager: Row) -> str:
    if "failed" in row:
        return f"{contender} FAILED ({row['failed'][:90]})"
    if contender == "eager":
        return f"eager {row['ms']:.2f} ms"
    notes = [f"first steps {row['first_steps_s']:.1f} s"]
    notes += [
        f"{kind} {row[key] / 2**20:.0f} MiB against {eager[key] / 2**20:.0f}"
        for kind in ("peak", "saved")
        if (key := f"{kind}_bytes") in row
    ]
    return f"{contender} {row['speed_up']:.2f}x ({', '.join(notes)})"


def summarise(results: dict[str, dict[str, Row]], contenders: list[str]) -> None:
    """Geometric means. Inductor is credited with the better of its modes on each workload."""
    rivals = {"eager": ["eager"], "Inductor": ["inductor", "inductor-frozen"]}
    ours = [name for name in contenders if name not in rivals["Inductor"]]
    for group, contender, rival in itertools.product(("function", "model"), ours, rivals):
        ratios = []
        for name, rows in results.items():
            speed_ups = {key: row["speed_up"] for key, row in rows.items() if "speed_up" in row}
            best = max((speed_ups.get(key, 0) for key in rivals[rival]), default=0)
            if name.startswith(group) and best and contender in speed_ups:
                ratios.append(speed_ups[contender] / best)
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{group}s: {contender} is {mean:.2f}x {rival} over {len(ratios)} workloads")


def machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor() or platform.machine()
    features = torch.backends.cpu.get_cpu_capability()
    return f"{cpu} ({features}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--inductor-cache", default="", help="a folder to reuse, to save time")
    parser.add_argument("--contenders", default=",".join(CONTENDERS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(options.k, name)]
    if not names:
        parser.error(f"no workload matches {options.k!r}; they are {', '.join(WORKLOADS)}")
    if unknown := set(options.contenders.split(",")) - set(CONTENDERS):
        parser.error(f"unknown contender {min(unknown)!r}; they are {', '.join(CONTENDERS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    contenders = [name for name in CONTENDERS if name in options.contenders.split(",")]
    print(machine(), flush=True)
    results = {}
    for name in names:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as caches, process:
            rows = process.submit(
                measure, name, contenders, options.rounds, caches, options.inductor_cache
            ).result()
        results[name] = rows
        cells = [describe(contender, row, rows["eager"]) for contender, row in rows.items()]
        print(f"{name:36}", " | ".join(cells), flush=True)
    summarise(results, contenders)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    return int(any("failed" in row for rows in results.values() for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
