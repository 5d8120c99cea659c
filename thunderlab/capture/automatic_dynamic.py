"""What has changed between the calls of one function, and so should not be specialized on."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlab.ir import CheckFailed


@dataclass
class Layout:
    """One input as the last capture saw it, and the axes that have ever changed."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    varying_sizes: set[int] = field(default_factory=set)
    varying_strides: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Forecast:
    """What is known to change after the call in hand, which saves compiling for it alone."""

    axes: dict[int, int] = field(default_factory=dict)  # By a tensor's address.
    attributes: tuple[str, ...] = ()  # That hold numbers, each with its leading dot.


@dataclass
class AutomaticDynamic:
    """`dynamic` is `jit`'s argument. Inputs and numbers go by their labels."""

    dynamic: bool | None = None
    numbers: set[str] = field(default_factory=set)
    layouts: dict[tuple[str, int], Layout] = field(default_factory=dict)
    results: dict[str, set[int]] = field(default_factory=dict)  # Axes, by the label of a check.
    data_has_varied: bool = False
    forecast: Forecast = field(default_factory=Forecast)

    @property
    def data_varies(self) -> bool:
        """Whether sizes that come from a tensor's contents should be symbols."""
        return self.data_has_varied if self.dynamic is None else self.dynamic

    def note_failure(self, error: Exception) -> None:
        if not isinstance(error, CheckFailed):
            return
        old: Any = error.expected
        new: Any = error.found
        self.data_has_varied |= type(old) in (int, tuple)
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            changed = (axis for axis, size in enumerate(old) if size != new[axis])
            self.results.setdefault(error.label, set()).update(changed)

    def compare(
        self,
        key: tuple[str, int],
        tensor: torch.Tensor,
        carried: Container[int],
        *,
        is_argument: bool,
    ) -> Layout:
        """The input's layout at the last capture, with today's changes counted in.

        In a new input, the sizes and strides in `carried` count as changed.
        """
        shape, strides = tuple(tensor.shape), tensor.stride()
        before = self.layouts.get(key)
        if before is None or len(before.shape) != len(shape):
            found = ({at for at, n in enumerate(each) if n in carried} for each in (shape, strides))
            before = Layout(shape, strides, *found)
        axes = range(len(shape))
        before.varying_sizes.update(axis for axis in axes if shape[axis] != before.shape[axis])
        before.varying_strides.update(at for at in axes if strides[at] != before.strides[at])
        if (axis := self.forecast.axes.get(id(tensor))) is not None and shape[axis] > 1:
            before.varying_sizes.add(axis)
        # Tokens and masks have no axis of features, so where one size changes, any may.
        are_tokens = bool(before.varying_sizes) and not tensor.is_floating_point()
        if are_tokens or (self.dynamic and is_argument):
            before.varying_sizes.update(axes)
        return before

    def remember(self, key: tuple[str, int], tensor: torch.Tensor, before: Layout) -> None:
        varying = before.varying_sizes, before.varying_strides
        self.layouts[key] = Layout(tuple(tensor.shape), tensor.stride(), *varying)
