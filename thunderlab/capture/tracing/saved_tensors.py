"""Saved-tensor hooks for the real operators of a capture, whose autograd graph is eager's own."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from thunderlab import _torch

_top_hooks = _torch.top_saved_tensors_default_hooks


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _kept(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Autograd leaves the check of the version to whoever has set hooks."""
    tensor, version = tensor.detach(), tensor._version

    def unpack() -> torch.Tensor:
        if tensor._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.type()} {list(tensor.shape)}] is at version "
                f"{tensor._version}; expected version {version} instead."
            )
        return tensor

    return unpack


def _dropped() -> torch.Tensor:
    raise RuntimeError(
        "this call met a graph break before the `recompute` transform could be applied, and has "
        "not kept what its backward pass needs. The next call will be compiled around the break."
    )


def noting_saves(saved: set[int], numbers: Container[int], *, drops: bool) -> saved_tensors_hooks:
    """Adds the storage of each saved tensor to `saved`, and hands it on to the hooks outside.

    Those never see the `numbers`, which are tensors only to the trace.
    """
    outer = _top_hooks(False)

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        key = storage_id(tensor) if _torch.has_storage(tensor) else 0
        saved.add(key)
        if drops:
            return _dropped
        if outer is None or (key in numbers and tensor.numel() == 1 and not tensor.requires_grad):
            return _kept(tensor)
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    return saved_tensors_hooks(pack, lambda unpack: unpack())


class CallersHooks:
    """Holds saved tensors back from the caller's hooks, until it is sure that they will be used.

    A checkpoint counts what it is given, and the capture may yet start again or be rerun.
    """

    def __init__(self) -> None:
        self._outer = _top_hooks(False)
        self._held: list[list[Any]] | None = []
        self._pack = self._hold
        if self._outer is not None:
            _torch.push_saved_tensors_default_hooks(self._pack, lambda cell: cell[0]())

    def _hold(self, tensor: torch.Tensor) -> list[Any]:
        cell = [_kept(tensor), tensor.detach()]
        if self._held is None:
            self._hand_over(cell)
        else:
            self._held.append(cell)
        return cell

    def _hand_over(self, cell: list[Any]) -> None:
        pack, unpack = self._outer
        with torch.no_grad():
            packed = pack(cell.pop())
        cell[0] = lambda: unpack(packed)

    def remove(self, *, hands_over: bool) -> None:
        """It may be called again, if a checkpoint inside the call still had its hooks on top."""
        if self._outer is None:
            return
        if (top := _top_hooks(False)) is not None and top[0] is self._pack:
            _torch.pop_saved_tensors_default_hooks()
        if hands_over and self._held is not None:
            held, self._held = self._held, None
            for cell in held:
                self._hand_over(cell)
