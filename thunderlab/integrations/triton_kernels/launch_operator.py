"""The operator that launches a user's Triton kernel. It writes to copies, and returns them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thunderlab.integrations.triton_kernels.written_arguments import python_function
from thunderlab.ir import Kind, Operator


def _memory(tensor: torch.Tensor | None, layout: Any, is_written: bool) -> torch.Tensor:
    """The kernel computes its own addresses, so the layout has to be the one that eager had."""
    shape, strides, dtype, device = layout
    if tensor is not None and not is_written and tensor.stride() == strides:
        return tensor
    memory = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in strides)  # It may be a broadcast.
    if tensor is not None:
        memory[once] = tensor.detach()[once]
    return memory


def grid_of(grids: Sequence[Any]) -> Any:
    """What Triton takes as a grid, from pairs of an autotuner's choice and the grid for it."""

    def for_choice(meta: Mapping[str, Any]) -> Any:
        return next(grid for chosen, grid in grids if all(meta[k] == chosen[k] for k in chosen))

    return for_choice if grids[1:] else grids[0][1]


@functools.cache
def launch_of(kernel: Any) -> Operator:
    def run(
        memories: Sequence[Any],
        pointers: Mapping[str, Any],
        numbers: Mapping[str, Any],
        grids: Sequence[Any],
    ) -> tuple[torch.Tensor, ...]:
        """Each pointer is a position among the `memories`, and the views to take of that one."""
        tensors = [_memory(*each) for each in memories]
        given = {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in numbers.items()}
        for name, (position, views) in pointers.items():
            given[name] = tensors[position]
            for view, args in views:
                given[name] = view(given[name], *args)
        kernel.run(grid=grid_of(grids), warmup=False, **given)
        return tuple(tensor for tensor, each in zip(tensors, memories, strict=True) if each[2])

    # As a draw, it is never merged, dropped or recomputed: each launch in the program runs once.
    name = f"triton_{python_function(kernel).__name__}"
    return Operator(name, Kind.OPAQUE, run, random=True, may_raise=True)
