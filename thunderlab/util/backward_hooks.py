"""Does something as a backward pass reaches some tensors, such as a checkpoint's recomputation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from thunderlab import _torch


def before_backward(results: Iterable[torch.Tensor], action: Callable[[], None]) -> None:
    """Run `action` whenever a backward pass reaches one of these, before it goes on."""
    # A later write to a view gives it another node, which leads to its base's.
    tensors = (each for result in results for each in (result, result._base) if each is not None)
    for node in {each.grad_fn for each in tensors}:
        if node is not None:
            node.register_prehook(lambda _: action())


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return tensor.detach()


class CheckpointToken:
    """An empty tensor that the enclosing checkpoint is given to save. Unpacking it recomputes."""

    def __init__(self) -> None:
        self._saver: Any = _Save.apply(torch.empty(0, device="cpu", requires_grad=True))
        self._task: int | None = None

    def unpack(self) -> None:
        if self._saver is not None and self._task != (task := _torch.current_graph_task_id()):
            saver, self._task = self._saver, task
            if not _torch.get_current_graph_task_keep_graph():
                self._saver = None  # It holds the checkpoint, and so the checkpoint's inputs.
            _ = saver.grad_fn.saved_tensors
