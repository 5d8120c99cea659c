"""A convolution of an image that was upsampled by repeating its pixels.

Taps that fall on copies of one pixel are added up first. That leaves a transposed convolution of
the small image, with 4/9 of the work for a 3x3 after doubling.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from thunderlab import ops
from thunderlab.executors.gemm.convolution.geometry import Axis, Geometry, WeightStrides
from thunderlab.executors.gemm.convolution.steps import Steps
from thunderlab.executors.gemm.jobs import cpu_type
from thunderlab.executors.gemm.operands import Neighbours
from thunderlab.executors.kernel.reference import Run, in_torch
from thunderlab.ir import Node, Trace, Value, hint, is_symbolic, surely_equal

_MAX_TAPS = 7  # along one axis
_MAX_FACTOR = 8


@dataclass
class Upsampling:
    """`nodes` make the input of `plain` from `source`."""

    source: Value
    nodes: tuple[Node, ...]
    plain: Geometry
    factors: tuple[int, ...]  # down and across

    @property
    def transposed(self) -> Geometry:
        """It takes `source`, and the weight that `merge_taps` gives."""
        plain = self.plain
        down, across = (
            Axis(size, a.out_size, a.taps + factor - 1, factor, a.taps - 1 - a.padding)
            for a, size, factor in zip(
                (plain.down, plain.across),
                (1, *self.source.shape[2:])[-2:],
                self.factors,
                strict=True,
            )
        )
        strides = WeightStrides(1, down.taps * across.taps * plain.filters, plain.filters)
        return plain._replace(down=down, across=across, is_transposed=True, weight=strides)

    def merge_taps(self, steps: Steps, library: ctypes.CDLL, weight: Value) -> Value:
        g = self.transposed
        merged = Value(cpu_type((g.groups * g.channels * g.weight.channel,), torch.float32))
        plan = (*self.plain.plan(True, True), *self.factors)
        steps.launch(library.merge_taps, plan, [weight, merged], [merged])
        return merged

    def copy(self, steps: Steps) -> Value:
        """The large image, which torch makes."""
        large = self.nodes[-1].output
        run = in_torch(Trace("upsample", (self.source,), self.nodes, (large,)))
        steps.add(run, [self.source], [copy := Value(large.type)])
        return copy

    def if_finite(self, inputs: Sequence[Value], merged: Run, plain: Run) -> Run:
        """An infinity makes NaN beside taps of both signs, but not beside their sum."""
        at = inputs.index(self.source)

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            return (merged if math.isfinite(tensors[at].detach().sum()) else plain)(*tensors)

        return run


def find_upsampling(convolution: Node, plain: Geometry, around: Neighbours) -> Upsampling | None:
    large = convolution.args[0]
    nodes = around.producers(large, convolution, ops.reshape, ops.expand, ops.clone, ops.reshape)
    if nodes is None or (source := nodes[0].args[0]).ndim != large.ndim:
        return None
    axes = (plain.down, plain.across)
    factors = [hint(new) // hint(old) for new, old in zip(large.shape, source.shape, strict=True)]
    settings = [number for axis in axes for number in (axis.taps, axis.stride, axis.dilation)]
    if any(map(is_symbolic, settings)) or factors[:2] != [1, 1] or max(factors) > _MAX_FACTOR:
        return None
    if not all(axis.stride == axis.dilation == 1 and axis.taps <= _MAX_TAPS for axis in axes):
        return None
    # As `upsample_nearest` has it, the copies of a pixel are a dimension that follows its own.
    pairs = list(zip(source.shape, factors, strict=True))
    dims = [
        (own, repeated)
        for size, factor in pairs
        for own, repeated in ((size, size), (1, factor))
        if not surely_equal(repeated, 1)
    ]
    wanted = [*zip(*dims, strict=True), [size * factor for size, factor in pairs]]
    shapes = [nodes[0].output.shape, nodes[1].output.shape, large.shape]
    if len(wanted) != len(shapes) or not all(map(_are_equal, shapes, wanted)):
        return None
    return Upsampling(source, nodes, plain, (1, *factors[2:])[-2:])


def _are_equal(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(map(surely_equal, shape, other))
