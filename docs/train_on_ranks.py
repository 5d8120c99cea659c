"""Train a small model on several ranks, compiled.

torchrun --standalone --nproc-per-node 2 docs/train_on_ranks.py ddp    # or fsdp, or tensor
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thunderlab

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def parallelize(model, how, mesh):
    if how == "ddp":
        return DistributedDataParallel(model)
    for block in model:
        if how == "fsdp":
            fully_shard(block, mesh=mesh)
        else:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=mesh) if how == "fsdp" else model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("how", choices=["ddp", "fsdp", "tensor"])
    parser.add_argument("--reports", help="a folder in which each rank saves its report")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh, rank = init_device_mesh(device, (dist.get_world_size(),)), dist.get_rank()

    torch.manual_seed(0)
    model = parallelize(nn.Sequential(Block(), Block()).to(device), options.how, mesh)
    model = thunderlab.jit(model)  # The only line that an eager script lacks.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    torch.manual_seed(
        0 if options.how == "tensor" else rank
    )  # Tensor parallel ranks share a batch.
    for step in range(20):
        x = torch.randn(32, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    if rank == 0:
        print(f"{thunderlab.cache_hits(model)} of 20 steps reused a compilation")
    if options.reports:
        os.makedirs(options.reports, exist_ok=True)
        thunderlab.explore(model).save(os.path.join(options.reports, f"rank{rank}.json"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
