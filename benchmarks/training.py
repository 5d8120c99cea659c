"""Time whole training steps in eager, torch.compile and thunderlab, in turns, on the CPU.

    python benchmarks/training.py [-k mlp] [--contenders thunderlab,inductor] [--json FILE]

A contender compiles the whole step, optimizer included. One that ends in `-model` compiles only the
model, and leaves `backward()` and the optimizer to torch. Each workload runs in a process of its
own. A speed-up is the median over rounds of eager's time divided by the contender's.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from cpu import machine, peak_bytes, race
from torch import Tensor, nn

import thunderlab

CONTENDERS = ("thunderlab", "thunderlab-model", "inductor", "inductor-model")
_BATCHES = 8

Row = dict[str, Any]


@dataclass
class Workload:
    """`loss(model, *batch)` is what a step differentiates."""

    model: nn.Module
    loss: Callable[..., Tensor]
    batch: Callable[[], tuple[Tensor, ...]]
    first_steps: int = 6  # Enough for all compilation.


def mlp(*widths: int) -> nn.Module:
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.Tanh())][:-1])


def classifies(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def small_mlp() -> Workload:
    model = mlp(64, 128, 128, 10)
    return Workload(model, classifies, lambda: (torch.randn(32, 64), torch.randint(10, (32,))))


def burgers_residual(model: nn.Module, points: Tensor) -> Tensor:
    points = points.detach().requires_grad_()
    u = model(points)
    (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    (curve,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
    return (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * curve[:, 0]).square().mean()


def physics_informed(points: int = 256) -> Workload:
    return Workload(mlp(2, 32, 32, 32, 32, 1), burgers_residual, lambda: (torch.rand(points, 2),))


def physics_informed_large() -> Workload:
    return physics_informed(4096)


def llama() -> Workload:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return Workload(
        transformers.LlamaForCausalLM(config),
        lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
        lambda: (torch.randint(config.vocab_size, (2, 128)),),
    )


class Mixture(nn.Module):
    """Sends each row to two experts, in the loop that Mixtral made usual."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, count)
        self.experts = nn.ModuleList(mlp(width, 2 * width, width) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        return mixed


def mixture_of_experts() -> Workload:
    model = nn.Sequential(nn.Linear(64, 128), Mixture(128, 8), nn.Linear(128, 10))
    return Workload(model, classifies, lambda: (torch.randn(256, 64), torch.randint(10, (256,))))


WORKLOADS = {
    each.__name__: each
    for each in (small_mlp, physics_informed, physics_informed_large, llama, mixture_of_experts)
}


class Step:
    """One contender's own model and optimizer. Calling it takes a step on the next batch."""

    def __init__(self, contender: str, name: str) -> None:
        torch.manual_seed(0)
        self.workload = workload = WORKLOADS[name]()
        self.batches = itertools.cycle([workload.batch() for _ in range(_BATCHES)])
        self.optimizer = optimizer = torch.optim.AdamW(workload.model.parameters(), 1e-3)
        compiler, _, part = contender.partition("-")
        compiled = {"eager": lambda f: f, "thunderlab": thunderlab.jit}.get(compiler, torch.compile)
        model, loss_of = compiled(workload.model) if part else workload.model, workload.loss

        def train(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            return loss

        self.train = train if part else compiled(train)

    def __call__(self) -> Tensor:
        return self.train(*next(self.batches))

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self()


def warmed_up(contender: str, name: str, row: Row) -> Step:
    step, started = Step(contender, name), time.perf_counter()
    step.repeat(step.workload.first_steps + _BATCHES)
    row["first_steps_s"], row["loss"] = time.perf_counter() - started, step().item()
    return step


def measure(name: str, contenders: list[str], rounds: int) -> dict[str, Row]:
    rows: dict[str, Row] = {"eager": {}}
    steps = {"eager": warmed_up("eager", name, rows["eager"])}
    for contender in contenders:
        try:
            step = warmed_up(contender, name, row := rows.setdefault(contender, {}))
            if not math.isclose(row["loss"], rows["eager"]["loss"], rel_tol=1e-2):
                raise ArithmeticError(f"its loss is {row['loss']}, not {rows['eager']['loss']}")
            steps[contender] = step
        except Exception as failure:
            rows[contender] = {"failed": f"{type(failure).__name__}: {failure}".splitlines()[0]}
    race(steps, rows, rounds)
    for contender, step in steps.items():
        if not contender.startswith("inductor"):  # Its buffers bypass the profiler.
            step.optimizer.zero_grad()  # So that the peak counts the gradients.
            rows[contender]["peak_bytes"] = peak_bytes(step)
    return rows


def describe(contender: str, row: Row) -> str:
    if "failed" in row:
        return f"    {contender:17} FAILED ({row['failed'][:90]})"
    peak = f", peak {row['peak_bytes'] / 2**20:.1f} MiB" if "peak_bytes" in row else ""
    notes = f"{row['ms']:.3f} ms, first steps {row['first_steps_s']:.1f} s{peak}"
    return f"    {contender:17} {row['speed_up']:.2f}x ({notes})"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--contenders", default=",".join(CONTENDERS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if not (names := [name for name in WORKLOADS if re.search(options.k, name)]):
        parser.error(f"no workload matches {options.k!r}; they are {', '.join(WORKLOADS)}")
    if unknown := set(contenders := options.contenders.split(",")) - set(CONTENDERS):
        parser.error(f"unknown contender {min(unknown)!r}; they are {', '.join(CONTENDERS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(machine(), flush=True)
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = results[name] = process.submit(
                measure, name, contenders, options.rounds
            ).result()
        print(name, *(describe(*each) for each in rows.items()), sep="\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    # Inductor refuses a second derivative, which is its result and no fault of the benchmark.
    ours = (row for rows in results.values() for key, row in rows.items() if "thunderlab" in key)
    return int(any("failed" in row for row in ours))


if __name__ == "__main__":
    sys.exit(main())
