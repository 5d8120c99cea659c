"""Differentiable writes into tensors from outside, whose effect on autograd cannot be undone.

A capture that meets one starts again with shadows: operators then run on an alias for each
input, which has its memory but a history of its own. The trace writes to a copy of the input, and
the epilogue copies that back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.vm.atoms import TENSORS

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

SHARED_MEMORY = "the program writes differentiably to inputs that share memory"


class NeedsShadows(GraphBreak):
    def __init__(self) -> None:
        super().__init__("the program writes a differentiable value into a tensor from outside")


class Shadows:
    """The alias that stands for each input, in a capture that writes differentiably."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._shadows: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def refuse(self, tensor: torch.Tensor, what: str) -> None:
        """End the capture before it asks for more of a tensor than its shadow can stand for."""
        if self._needs_one(tensor):
            raise GraphBreak(f"the program {what}, and also writes differentiably to an input")

    def _needs_one(self, item: Any) -> bool:
        return id(item) in self._shadows or (
            isinstance(item, torch.Tensor)
            and self.capture.sources.knows(item)
            and (item.is_floating_point() or item.is_complex())
            and not (item.requires_grad and item.is_leaf)
            and not item.is_inference()
        )

    def substitute(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self.substitute, item))
        if not self._needs_one(item):
            return item
        if id(item) not in self._shadows:
            shadow = item.detach()
            if item.requires_grad:
                with torch.enable_grad():
                    shadow = item.new_zeros((), requires_grad=True).clone()
                shadow.data = item
            else:
                self.capture.side_effects.on_undo(item.requires_grad_, False)
            self._shadows[id(item)], self._originals[id(shadow)] = shadow, item
        return self._shadows[id(item)]

    def restore(self, result: Any) -> Any:
        """An operator's result with the program's own tensors in it."""
        if type(result) in (list, tuple):
            return type(result)(map(self.restore, result))
        return self._originals.get(id(result), result)

    def show_gradients(self) -> None:
        """After a write, the program must see that its tensor now requires a gradient."""
        for shadow in self._shadows.values():
            if shadow.requires_grad and not (original := self._originals[id(shadow)]).requires_grad:
                for source in self.capture.sources.by_id.values():
                    if type(source.value) in TENSORS and source.value._base is original:
                        raise GraphBreak(SHARED_MEMORY)
                original.requires_grad_()

    def admit(self, tensor: torch.Tensor) -> None:
        """A view would notice what `show_gradients` does to its base, and keep it for good."""
        if id(tensor._base) in self._shadows:
            raise GraphBreak(SHARED_MEMORY)
