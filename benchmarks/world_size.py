"""How long one rank takes to compile, by the size of the world, on torch's fake process group.

python benchmarks/world_size.py
"""

import time

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import thunderlab

SIZES, LAYERS, WIDTH, REPEATS = (2, 32, 1024), 8, 64, 5


def tensor_parallel(x, weights):
    for up, down in weights:
        hidden = torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, (WIDTH,)) @ up)
        x = x + functional.all_reduce(hidden @ down, "sum", dist.group.WORLD)
    return x.square().mean() / dist.get_world_size()


def first_step(size):
    dist.init_process_group("fake", store=FakeStore(), rank=size - 1, world_size=size)
    weights = [[torch.randn(WIDTH, WIDTH).requires_grad_() for _ in "ud"] for _ in range(LAYERS)]
    fast, started = thunderlab.jit(tensor_parallel, fallback=False), time.perf_counter()
    fast(torch.randn(32, WIDTH), weights).backward()
    seconds = time.perf_counter() - started
    dist.destroy_process_group()
    return seconds


if __name__ == "__main__":
    rounds = [[first_step(size) for size in SIZES] for _ in range(REPEATS)]
    fastest = [min(column) for column in zip(*rounds, strict=True)]
    for size, seconds in zip(SIZES, fastest, strict=True):
        print(f"{size:5} ranks: {seconds:.3f} s, {seconds / fastest[0]:.2f} of the first")
