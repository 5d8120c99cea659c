"""Convolution in one or two dimensions, and its gradients."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.gemm.epilogues import Epilogue, ResultMatrix, fields_of
from thunderlab.executors.gemm.jobs import Job, Sample, cpu_type, cut_down, require, require_dtype
from thunderlab.executors.gemm.launching import Plan, allocator_of, launcher, workers_for
from thunderlab.executors.gemm.operands import Neighbours, as_it_is
from thunderlab.executors.kernel.launcher import evaluator
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Value, concrete, hinted, surely_equal
from thunderlab.ops.layout import is_channels_last, is_contiguous

_MAX_TAPS = 1024
_LONGEST_ROW = 1 << 24  # the kernel counts along a row in 32 bits


class Geometry(NamedTuple):
    """Channels and filters are counted per group. Pairs are down, then across."""

    images: int
    groups: int
    channels: int
    size: tuple[int, ...]
    filters: int
    out_size: tuple[int, ...]
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    channels_last: bool
    weight_channels_last: bool

    @property
    def is_depthwise(self) -> bool:
        is_single = surely_equal(self.channels, 1) and surely_equal(self.filters, 1)
        return is_single and not surely_equal(self.groups, 1)

    @property
    def has_unit_stride(self) -> bool:
        return all(surely_equal(step, 1) for step in self.stride)

    @property
    def work(self) -> int:
        counts = (self.images, self.groups, self.channels, self.filters)
        return math.prod((*counts, *self.out_size, *self.taps))

    def plan(self, epilogue: Epilogue | None = None) -> Plan:
        """The `Convolution` structure of geometry.h."""
        numbers = [n for field in self for n in (field if isinstance(field, tuple) else [field])]
        return (workers_for(self.work), *numbers, *fields_of(epilogue))

    def reversed(self) -> Geometry:
        """With a stride of one, the convolution that takes gradients from output to input."""
        return self._replace(
            channels=self.filters,
            filters=self.channels,
            size=self.out_size,
            out_size=self.size,
            padding=tuple(-n for n in self.padding),
            dilation=tuple(-n for n in self.dilation),
        )


def _is_dense(value: Value, channels_last: bool) -> bool:
    order = [0, *range(2, value.ndim), 1] if channels_last else range(value.ndim)
    shape, strides = (tuple(each[axis] for axis in order) for each in (value.shape, value.strides))
    return is_contiguous(shape, strides)


class ConvolutionJob(Job):
    def __init__(self, node: Node, around: Neighbours) -> None:
        self.is_backward = node.op is ops.convolution_backward
        if self.is_backward:
            out, x, weight, settings, (_, weight_needed) = node.args
        else:
            out, (x, weight, _, *settings) = node.output, node.args
            weight_needed = False
        stride, padding, dilation, transposed, _, groups = settings
        require_dtype(x, torch.float32)
        require(not transposed and x.ndim <= 4, "it has no transposed or 3-D convolution")
        is_row_major = not (is_channels_last(x) or is_channels_last(weight))
        row_length = x.shape[-1]
        self.operands = operands = [as_it_is(value) for value in node.inputs]
        if not self.is_backward and (pad := around.zero_padding(x, node)) is not None:
            x, margins, _ = pad.args
            padding = [own + before for own, (before, _) in zip(padding, margins[2:], strict=True)]
            operands[0] = replace(as_it_is(x), views=(pad,))

        def pair(numbers: Sequence[int], down: int = 1) -> tuple[int, ...]:
            return (down, *numbers)[-2:]

        self.geometry = geometry = Geometry(
            images=x.shape[0],
            groups=groups,
            channels=weight.shape[1],
            size=pair(x.shape[2:]),
            filters=weight.shape[0] // groups,
            out_size=pair(out.shape[2:]),
            taps=pair(weight.shape[2:]),
            stride=pair(stride),
            padding=pair(padding, 0),
            dilation=pair(dilation),
            channels_last=not is_row_major,
            weight_channels_last=is_channels_last(weight),
        )
        self.library = "depthwise" if geometry.is_depthwise else "convolution"
        require(
            is_row_major or geometry.is_depthwise or not self.is_backward,
            "torch takes the gradients of channels-last convolutions without converting them",
        )
        require(
            weight_needed or not self.is_backward or geometry.has_unit_stride,
            "it has no kernel for the input's gradient of a strided convolution",
        )
        rows = [(size, _LONGEST_ROW) for size in (row_length, stride[-1], padding[-1])]
        self.limits = ((math.prod(geometry.taps), _MAX_TAPS), *rows)
        is_dense = all(_is_dense(result, geometry.channels_last) for result in node.outputs)
        require(is_dense, "its result has an unusual layout")
        self.node = node
        formats = [geometry.channels_last and each.source.ndim == 4 for each in operands]
        formats[2 if self.is_backward else 1] = geometry.weight_channels_last
        wanted = dict(zip((each.source for each in operands), formats, strict=True))
        agree = all(wanted[x.source] == last for x, last in zip(operands, formats, strict=True))
        require(agree, "its weight is one of its images, in another layout")
        # A tensor of another layout is copied first.
        self.loose = {
            source: torch.channels_last if is_last else torch.contiguous_format
            for source, is_last in wanted.items()
            if not _is_dense(source, is_last)
        }
        if not self.is_backward and not self.loose:
            width = math.prod(geometry.out_size) if is_row_major else out.shape[1]
            self.matrix = ResultMatrix(width, 1 - out.ndim, channels_are_rows=is_row_major)
        self.work = geometry.work
        counts = (geometry.images, groups, geometry.channels, geometry.filters)
        self.dimensions = (*counts, *geometry.out_size)

    def sample(self, dimensions: Sequence[int]) -> Sample:
        g = Geometry._make(hinted(tuple(self.geometry)))

        def is_small(images: int, groups: int, channels: int, filters: int, *out_size: int) -> bool:
            pixels = images * math.prod(out_size)
            elements = groups * pixels * max(channels * math.prod(g.stride), filters)
            work = groups * pixels * channels * filters * math.prod(g.taps)
            return work <= 1 << 26 and elements <= 1 << 19

        images, groups, channels, filters, *out_size = cut_down(dimensions, is_small)
        padding = tuple(
            min(pad, (taps - 1) // 2) for pad, taps in zip(g.padding, g.taps, strict=True)
        )
        size = [(out_size[i] - 1) * g.stride[i] + g.taps[i] - 2 * padding[i] for i in range(2)]
        order = (4, 1, 3, 2) if g.channels_last else None
        x = cpu_type((images, groups * channels, *size), torch.float32, order)
        weight_order = order if g.weight_channels_last else None
        weight = cpu_type((groups * filters, channels, *g.taps), torch.float32, weight_order)
        settings = (g.stride, padding, (1, 1), False, (0, 0), groups)
        if not self.is_backward:
            return Sample(ops.convolution, (x, weight, None, *settings), weight_at=1)
        grad = cpu_type((images, groups * filters, *out_size), torch.float32, order)
        return Sample(ops.convolution_backward, (grad, x, weight, settings, self.node.args[-1]))

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        convolve = (
            self._backward(library, inputs) if self.is_backward else self._forward(library, inputs)
        )
        if not self.loose:
            return convolve
        formats = [self.loose.get(value) for value in inputs]

        def run(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
            pairs = zip(arguments, formats, strict=True)
            return convolve(
                *(x if form is None else x.contiguous(memory_format=form) for x, form in pairs)
            )

        return run

    def _forward(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        tensors = [self.all_operands[0].source, *self.node.args[1:3], *self.result_tensors]
        plan = self.geometry.plan(self.epilogue)
        return launcher(library[self.library], plan, tensors, inputs, self.outputs)

    def _backward(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        grad, x, _, _, (x_needed, weight_needed) = self.node.args
        parts = [self._input_gradient(library, inputs)] if x_needed else []
        if weight_needed:
            entry, out = library[f"{self.library}_weight_gradient"], self.node.outputs[-1]
            parts.append(launcher(entry, self.geometry.plan(), [x, grad, out], inputs, [out]))
        return lambda *arguments: [result for part in parts for result in part(*arguments)]

    def _input_gradient(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        g, out = self.geometry, self.node.outputs[0]
        *tensors, settings, _ = self.node.args
        grad_at, x_at, weight_at = map(inputs.index, tensors)
        grad, _, weight = tensors
        plan = g.reversed().plan()
        if not g.has_unit_stride:
            backward: Callable[..., Any] = ops.convolution_backward.run
            return lambda *t: backward(
                t[grad_at], t[x_at], t[weight_at], concrete(settings), (True, False)
            )
        if g.is_depthwise:
            return launcher(library.depthwise, plan, [grad, weight, None, out], inputs, [out])
        exchanged = Value(cpu_type((g.groups, g.channels, g.filters, *g.taps), torch.float32))
        allocate = allocator_of(exchanged)
        grouped_shape = evaluator((g.groups, g.filters, g.channels, *g.taps))
        convolve = launcher(
            library.convolution,
            plan,
            [grad, exchanged, None, out],
            [grad, exchanged],
            [out],
        )

        def run(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
            grouped = arguments[weight_at].view(grouped_shape())
            return convolve(arguments[grad_at], allocate().copy_(grouped.transpose(1, 2)))

        return run
