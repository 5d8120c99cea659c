"""The sizes of a convolution, as its kernels take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from thunderlab.executors.gemm.epilogues import Epilogue, fields_of
from thunderlab.executors.gemm.launching import Plan, workers_for
from thunderlab.ir import Value, surely_at_most, surely_equal


class Axis(NamedTuple):
    """One dimension of space. The padding is that before the first pixel."""

    size: int = 1
    out_size: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class WeightStrides(NamedTuple):
    filter: int
    channel: int
    tap: int


class Geometry(NamedTuple):
    """Channels and filters are counted per group."""

    images: int
    groups: int
    channels: int
    filters: int
    down: Axis
    across: Axis
    is_transposed: bool
    weight: WeightStrides
    has_zeros: bool = False  # Its padding stands for those of a `pad`, so it has to be multiplied.

    @property
    def is_depthwise(self) -> bool:
        """Or nearly: its groups are too small for a vector of filters, and several fill one."""
        is_small = any(
            surely_equal(self.channels, size) and surely_equal(self.filters, size)
            for size in (1, 2, 4, 8)
        )
        return is_small and (surely_equal(self.channels, 1) or not surely_equal(self.groups, 1))

    @property
    def is_overlap_add(self) -> bool:
        """Whether it spreads pixels over long windows of few filters, as an inverse STFT does."""
        is_long = surely_at_most(32, self.down.stride * self.across.stride)
        is_narrow = surely_at_most(self.filters, 15) and not self.is_depthwise
        return self.is_transposed and is_long and is_narrow

    @property
    def work(self) -> int:
        counts = (self.images, self.groups, self.channels, self.filters)
        plain = self.reversed() if self.is_transposed else self
        return math.prod((*counts, *(a.out_size * a.taps for a in (plain.down, plain.across))))

    def plan(
        self, input_is_last: bool, output_is_last: bool, epilogue: Epilogue | None = None
    ) -> Plan:
        """The `Convolution` structure of geometry.h."""
        are_cached = (False, False)
        flags = (self.is_transposed, input_is_last, output_is_last, *are_cached, self.has_zeros)
        sizes = (*self[:4], *self.down, *self.across)
        return (
            workers_for(self.work),
            *sizes,
            *map(int, flags),
            *self.weight,
            *fields_of(epilogue),
        )

    def reversed(self) -> Geometry:
        """The convolution that takes gradients from this one's output to its input."""
        down, across = (
            axis._replace(size=axis.out_size, out_size=axis.size)
            for axis in (self.down, self.across)
        )
        weight = WeightStrides(self.weight.channel, self.weight.filter, self.weight.tap)
        counts = (self.images, self.groups, self.filters, self.channels)
        return Geometry(*counts, down, across, not self.is_transposed, weight)


def geometry_of(
    x: Value, weight: Value, out: Value, settings: Sequence[Any], weight_is_last: bool
) -> Geometry:
    """`settings` are the arguments of `convolution` from `stride` on."""
    stride, padding, dilation, is_transposed, _, groups = settings
    if is_transposed:
        x, out = out, x
    sizes = (x.shape[2:], out.shape[2:], weight.shape[2:], stride, padding, dilation)
    down, across = (Axis(), *map(Axis, *sizes))[-2:]
    channels, taps = weight.shape[1], math.prod(weight.shape[2:])
    strides = WeightStrides(channels * taps, *((1, channels) if weight_is_last else (taps, 1)))
    counts = (x.shape[0], groups, channels, weight.shape[0] // groups)
    plain = Geometry(*counts, down, across, False, strides)
    return plain.reversed() if is_transposed else plain
