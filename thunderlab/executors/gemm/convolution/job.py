"""A convolution, or its gradients, as a job."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from thunderlab import ops
from thunderlab.executors.gemm.convolution.geometry import Axis, Geometry, geometry_of
from thunderlab.executors.gemm.convolution.steps import Steps, dense_like
from thunderlab.executors.gemm.convolution.upsampling import Upsampling, find_upsampling
from thunderlab.executors.gemm.epilogues import ResultMatrix
from thunderlab.executors.gemm.jobs import Job, Sample, cpu_type, cut_down, require, require_dtype
from thunderlab.executors.gemm.operands import Neighbours, as_it_is
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, TensorType, Value, hint, hinted, surely_at_most, surely_equal
from thunderlab.ops.layout import has_strides, strides_with_innermost

_MAX_TAPS = 1024
# With no more channels in a group, the planes of an input are read where they are.
_FEW_CHANNELS = 8
# After torch's call, the epilogue takes a pass over memory, which a sample does not show. For each
# result, that costs about as much as this many terms of its sum.
_PASS_IN_TERMS = 32
_LONG_WINDOW = 12  # taps
_LONG_ROW = 32  # pixels, which fill vectors that run along a row


def is_last(value: Value) -> bool:
    """Whether it is dense and channels-last. A single channel is a plane."""
    is_single = surely_equal(value.shape[1], 1)
    return not is_single and has_strides(value, strides_with_innermost(value.shape, (1,)))


def is_planar(value: Value) -> bool:
    return has_strides(value, strides_with_innermost(value.shape, ()))


def has_kernel(node: Node) -> bool:
    """Whether a convolution, or its gradient, is of a type and rank that a job takes."""
    x = node.args[0]
    return bool(x.dtype is torch.float32 and x.ndim <= 4)


def transposes_both_images(node: Node) -> bool:
    """Whether a convolution's own kernel would, as they are planes.

    Their pixels must outnumber the images on every call: a matmul takes the more for its rows.
    """
    x = node.args[0]
    (images, channels), plane = x.shape[:2], math.prod(x.shape[2:])
    is_large = surely_at_most(_LONG_ROW, plane) and surely_at_most(images + 1, plane)
    return is_large and hint(channels) > _FEW_CHANNELS and is_planar(x) and is_planar(node.output)


class ConvolutionJob(Job):
    def __init__(self, node: Node, around: Neighbours) -> None:
        self.is_backward = node.op is ops.convolution_backward
        if self.is_backward:
            out, x, weight, settings, _ = node.args
        else:
            out, (x, weight, _, *settings) = node.output, node.args
        require_dtype(x, torch.float32)
        require(has_kernel(node), "it has no 3-D convolution")
        are_dense = all(is_last(result) or is_planar(result) for result in node.outputs)
        require(are_dense, "its result has an unusual layout")
        self.node, self.weight = node, weight
        self.operands = operands = [as_it_is(value) for value in node.inputs]
        self.weight_is_last = is_last(weight) and not is_planar(weight)
        # The input's gradient has the padding too.
        self.whole = geometry_of(x, weight, out, settings, self.weight_is_last)
        if not self.is_backward or node.args[-1][0]:
            convolves = self.whole.reversed() if self.is_backward else self.whole
            require(not convolves.is_overlap_add, "its stride is too long for so few channels")

        stride, padding, dilation, is_transposed, *rest = settings
        takes_pad = not is_transposed and (self.whole.is_depthwise or not self.is_backward)
        pad = around.zero_padding(x, node) if takes_pad else None
        if pad is not None:
            x, margins, _ = pad.args
            padding = [own + before for own, (before, _) in zip(padding, margins[2:], strict=True)]
            operands[int(self.is_backward)] = replace(as_it_is(x), views=(pad,))
        self.x, self.settings = x, (stride, padding, dilation, is_transposed, *rest)
        g = geometry_of(x, weight, out, self.settings, self.weight_is_last)
        self.geometry = g = g._replace(has_zeros=pad is not None)

        self.upsampling: Upsampling | None = None
        if not (self.is_backward or is_transposed or g.is_depthwise or g.has_zeros):
            self.upsampling = find_upsampling(node, g, around)
        if self.upsampling is not None:
            operands[0] = replace(as_it_is(self.upsampling.source), views=self.upsampling.nodes)

        self.library = "depthwise" if g.is_depthwise else "convolution"
        self.limits = ((g.down.taps * g.across.taps, _MAX_TAPS),)
        if not self.is_backward:
            by_rows = not is_last(out)
            width = math.prod(out.shape[2:]) if by_rows else out.shape[1]
            self.matrix = ResultMatrix(width, 1 - out.ndim, by_rows, has_tall_blocks=True)
        self.work = g.work
        plain = g.reversed() if is_transposed else g
        self.dimensions = (*plain[:4], plain.down.out_size, plain.across.out_size)

    def sample(self, dimensions: Sequence[int]) -> Sample:
        g = self.geometry
        axes = [Axis(*hinted(tuple(axis))) for axis in (g.down, g.across)]
        taps, stride = (axes[0].taps, axes[1].taps), (axes[0].stride, axes[1].stride)

        def is_small(images: int, groups: int, channels: int, filters: int, *out_size: int) -> bool:
            pixels = images * math.prod(out_size)
            elements = groups * pixels * max(channels * math.prod(stride), filters)
            work = groups * pixels * channels * filters * math.prod(taps)
            return work <= 1 << 26 and elements <= 1 << 19

        images, groups, channels, filters, *out_size = cut_down(dimensions, is_small)
        if g.is_depthwise:  # The sample has to be for the same library.
            channels = filters = dimensions[2]
        elif g._replace(groups=groups, channels=channels, filters=filters).is_depthwise:
            filters += 1
        padding = tuple(min(axis.padding, (axis.taps - 1) // 2) for axis in axes)
        size = [(out_size[i] - 1) * stride[i] + taps[i] - 2 * padding[i] for i in range(2)]
        shapes = [(images, groups * channels, *size), (images, groups * filters, *out_size)]
        x, out = reversed(shapes) if g.is_transposed else shapes
        weight = (groups * filters, channels, *taps)
        settings = (stride, padding, (1, 1), g.is_transposed, (0, 0), groups)

        def like(value: Value, shape: Sequence[int]) -> TensorType:
            return cpu_type(shape, torch.float32, None if is_planar(value) else (4, 1, 3, 2))

        operands, outputs = (like(self.x, x), like(self.weight, weight)), self.node.outputs
        if not self.is_backward:
            args, margin = (*operands, None, *settings), 1 + _PASS_IN_TERMS / math.prod(weight[1:])
            return Sample(ops.convolution, args, 1, (like(outputs[0], out),), margin)
        grad, *_, needed = self.node.args
        results = tuple(map(like, outputs, itertools.compress((x, weight), needed)))
        tensors = (like(grad, out), *operands)
        return Sample(ops.convolution_backward, (*tensors, settings, needed), results=results)

    @staticmethod
    def reads_in_place(image: Value, reader: Geometry) -> bool:
        is_narrow = surely_at_most(reader.channels, _FEW_CHANNELS) and not reader.is_depthwise
        return is_last(image) or (is_narrow and is_planar(image))

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        if self.is_backward:
            return self._backward(Steps(inputs), library)
        steps, upsampling = Steps(inputs), self.upsampling
        weight = _dense(steps, self.weight)
        if upsampling is None:
            return self._forward(steps, library, self.x, weight, self.geometry)
        plain = Steps(inputs)
        large, plain_weight = upsampling.copy(plain), _dense(plain, self.weight)
        merged = upsampling.merge_taps(steps, library, weight)
        return upsampling.if_finite(
            inputs,
            self._forward(steps, library, upsampling.source, merged, upsampling.transposed),
            self._forward(plain, library, large, plain_weight, self.geometry),
        )

    def _forward(
        self, steps: Steps, library: ctypes.CDLL, x: Value, weight: Value, geometry: Geometry
    ) -> Run:
        bias = self.node.args[2]
        if bias is not None and not is_planar(bias):
            bias = steps.copy(bias, channels_last=False)
        entry, x, geometry = self._prepared(steps, library, x, geometry, self.node.output)
        plan = geometry.plan(is_last(x), is_last(self.node.output), self.epilogue)
        steps.launch(entry, plan, [x, weight, bias, *self.result_tensors], self.outputs)
        return steps.function(self.outputs)

    def _prepared(
        self, steps: Steps, library: ctypes.CDLL, x: Value, g: Geometry, out: Value
    ) -> tuple[object, Value, Geometry]:
        """The entry point that convolves `x`, and the input and sizes that it takes."""
        ones = (g.channels, g.filters, g.down.stride, g.across.stride)
        are_planes = all(is_planar(each) and not is_last(each) for each in (x, out))
        fills_vectors = hint(g.across.out_size) >= min(_LONG_ROW, hint(g.groups))
        if all(surely_equal(each, 1) for each in ones) and are_planes and fills_vectors:
            return library.depthwise_planes, x, g
        x, g = _with_margins(steps, x, g)
        return library[self.library], _readable(steps, library, x, g), g

    def _backward(self, steps: Steps, library: ctypes.CDLL) -> Run:
        grad, *_, (x_needed, weight_needed) = self.node.args
        if x_needed:
            weight, out = _dense(steps, self.weight), self.outputs[0]
            entry, source, back = self._prepared(steps, library, grad, self.whole.reversed(), out)
            plan = back.plan(is_last(source), is_last(out))
            steps.launch(entry, plan, [source, weight, None, out], [out])
            if surely_equal(source.shape[-1], grad.shape[-1]):  # Any copy serves again.
                grad = source
        if weight_needed:
            source, target, out = self.x, grad, self.outputs[-1]
            plain = geometry_of(source, self.weight, grad, self.settings, not is_planar(out))
            plain = plain._replace(has_zeros=self.geometry.has_zeros)
            if plain.is_transposed:
                plain, source, target = plain.reversed(), target, source
            if plain.is_depthwise or not is_planar(source):
                source = _readable(steps, library, source, plain)
            target = _dense(steps, target)
            plan = plain.plan(is_last(source), is_last(target))
            entry = library[f"{self.library}_weight_gradient"]
            steps.launch(entry, plan, [source, target, out], [out])
        return steps.function(self.outputs)


def _dense(steps: Steps, value: Value) -> Value:
    return value if is_last(value) or is_planar(value) else steps.copy(value, channels_last=False)


def _with_margins(steps: Steps, image: Value, reader: Geometry) -> tuple[Value, Geometry]:
    """Stores the padding of a long window, as else each pixel near an end is a tile by itself."""
    axis = reader.across
    reach = (axis.taps - 1) * axis.dilation
    before = reach - axis.padding if reader.is_transposed else axis.padding
    after = axis.out_size + reach - axis.size - before
    is_long = surely_at_most(_LONG_WINDOW, axis.taps) and surely_equal(axis.stride, 1)
    is_padded = surely_at_most(1, before + after) and all(
        surely_at_most(0, margin) for margin in (before, after)
    )
    if reader.is_depthwise or not (is_long and is_padded):
        return image, reader
    wider = axis._replace(size=axis.size + before + after, padding=reach * reader.is_transposed)
    return steps.pad(image, before, after), reader._replace(across=wider)


def _readable(steps: Steps, library: ctypes.CDLL, image: Value, reader: Geometry) -> Value:
    """`image`, or a copy of it that the kernel can take for the input of `reader`."""
    if ConvolutionJob.reads_in_place(image, reader):
        return image
    if not is_planar(image):
        return steps.copy(image, channels_last=True)
    copy = dense_like(image, channels_last=True)
    steps.launch(library.to_channels_last, reader.plan(False, True), [image, copy], [copy])
    return copy
