"""Lets a `del` after a graph break free its object at once.

What the variables hold at a break is the next trace's arguments, and so lives until that ends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.training.backward_passes import BackwardPasses
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.frames import Unread

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

MIN_BYTES = 2**20  # Less is not worth a trace of its own.


def _bytes_in(value: Any) -> int:
    """Of a tensor, or of those directly in a container, such as a model's output."""
    items = [value]
    if issubclass(type(value), dict):
        items = [item for _, item in contents(value)]
    elif issubclass(type(value), list | tuple):
        items = contents(value)
    return sum(t.nbytes for t in items if type(t) in TENSORS and t.layout is torch.strided)


def before_deleting(capture: Capture, slot: Any) -> None:
    value = slot.value if type(slot) is Unread else slot
    if type(slot) is not Unread and not capture.sources.knows(value):
        return
    has_finaliser = any("__del__" in vars(kind) for kind in type(value).__mro__)
    is_large = issubclass(type(value), torch.nn.Module) or _bytes_in(value) >= MIN_BYTES
    if (has_finaliser or is_large) and not capture.state(BackwardPasses).may_follow():
        capture.breaks.try_exit("it deletes what an earlier trace has made")
