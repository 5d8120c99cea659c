"""Time a Llama training step on two ranks, eager and compiled, under DDP and under FSDP2.

    python benchmarks/distributed.py [--ranks 2] [--rounds 7]

A step is forward, backward with its communication, and AdamW. Ranks have one thread each and talk
through gloo on loopback. A speed-up is the median over rounds of eager's time divided by ours.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from cpu_workloads import llama
from torch.distributed.fsdp import fully_shard
from torch.distributed.run import main as torchrun
from torch.nn.parallel import DistributedDataParallel

import thunderlab
from thunderlab.util.timer import time_calls

_CHECKED_STEPS = 3


def with_fsdp(model: torch.nn.Module) -> torch.nn.Module:
    for layer in model.get_submodule("model.layers").children():
        fully_shard(layer)
    return fully_shard(model)


WRAPPERS = {"DDP": DistributedDataParallel, "FSDP2": with_fsdp}


def training_step(model: torch.nn.Module, ids: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> float:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(name: str, rounds: int) -> str:
    torch.manual_seed(0)
    model, inputs = llama(transformers)
    ids = inputs["input_ids"].roll(dist.get_rank(), 1)
    wrap = WRAPPERS[name]
    steps = {
        "eager": training_step(wrap(copy.deepcopy(model)), ids),
        "thunderlab": training_step(thunderlab.jit(wrap(model), fallback=False), ids),
    }
    started = time.perf_counter()
    losses = [steps["thunderlab"]()]
    first_step = time.perf_counter() - started
    losses += [steps["thunderlab"]() for _ in range(_CHECKED_STEPS - 1)]
    expected = [steps["eager"]() for _ in losses]
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)

    # A fixed number of rounds: ranks that stopped by their own clocks would leave others waiting.
    timings = time_calls(steps, warmup=0, min_rounds=rounds, max_rounds=rounds, reset=dist.barrier)
    eager, ours = timings["eager"], timings["thunderlab"]
    ratios = [theirs / own for theirs, own in zip(eager.samples, ours.samples, strict=True)]
    return (
        f"| {name} | {eager.median * 1e3:.0f} | {ours.median * 1e3:.0f} "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {first_step:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun([*local, f"--nproc-per-node={options.ranks}", __file__, *sys.argv[1:]])
        return
    dist.init_process_group("gloo")
    rows = [measure(name, options.rounds) for name in WRAPPERS]
    if dist.get_rank() == 0:
        print("| wrapper | eager, ms | thunderlab, ms | speed-up (range) | first step, s |")
        print("|---|---|---|---|---|", *rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
