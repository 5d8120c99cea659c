"""A write cannot be taken back, so an update's first run is on copies of a few elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thunderlab.executors.kernel.comparison import RegionCheck
from thunderlab.executors.kernel.launcher import conform
from thunderlab.executors.kernel.sampling import window_around
from thunderlab.executors.kernel.windows import ValueWindow, count, narrowed
from thunderlab.executors.updates.finding import Update
from thunderlab.ir import TensorType, Trace, Value

_MAX_SAMPLE = 1 << 12
_SHORTEST_WITH_A_TAIL = 64


def try_update(
    update: Update,
    given: Mapping[Value, torch.Tensor],
    launch: Callable[[Mapping[Value, torch.Tensor]], bool],
) -> bool:
    """Whether the comparison with torch was conclusive. It raises `Mismatch` if they differ.

    `given` holds all that the update reads and writes. `launch` says whether it has run.
    """
    shape = update.writes[0].args[0].shape
    window = window_around([n // 2 for n in shape], shape, _MAX_SAMPLE)
    if count(window) > _SHORTEST_WITH_A_TAIL:  # An odd length reaches the code for a last block.
        window = tuple(span[len(span) > 1 and len(span) % 2 == 0 :] for span in window)
    copies = {
        x: (narrowed(tensor, window) if x.shape == shape else tensor[(0,) * x.ndim]).clone(
            memory_format=torch.contiguous_format
        )
        for x, tensor in given.items()
    }
    if not launch(copies):
        return False
    check = RegionCheck(Trace("update", tuple(given), update.nodes, ()), list(given.values()))
    for target, source in (end.args[:2] for end in update.writes):
        part = window if source.shape == shape else (range(1),) * source.ndim
        (expected,) = check.sampler.evaluate(ValueWindow(source, part))
        check.in_window(source, part, copies[target], expected.expand_as(copies[target]))
    return check.is_conclusive


def conformed(
    given: Sequence[torch.Tensor], types: Sequence[TensorType], written: Sequence[int]
) -> Sequence[torch.Tensor] | None:
    """The tensors in their expected layouts. None if one to be written would need a copy."""
    tensors: list[Any] = list(map(conform, given, types))
    if any(tensor is None for tensor in tensors):
        return None
    return None if any(tensors[at] is not given[at] for at in written) else tensors
