"""A `torch.Size` that holds varying numbers. The real class would pass for a constant."""

from __future__ import annotations

from typing import Any

import torch


class VaryingShape(tuple[Any, ...]):
    """Its methods are interpreted, so `torch.Size(...)` in them gives this class where needed."""

    __slots__ = ()
    __class__ = property(lambda self: torch.Size)  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return torch.Size(item) if isinstance(key, slice) else item

    def __add__(self, other: Any) -> Any:
        return torch.Size(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, tuple):
            return NotImplemented
        return torch.Size(tuple.__add__(other, self))

    def __mul__(self, count: Any) -> Any:
        return torch.Size(tuple.__mul__(self, count))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __reduce__(self) -> Any:
        return torch.Size, (tuple(self),)

    def numel(self) -> Any:
        total = 1
        for size in self:
            total *= size
        return total
