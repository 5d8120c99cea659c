"""`linear`, `matmul` and channels-last 1x1 convolutions, as batches of strided matmuls."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.gemm.convolution.job import has_kernel, transposes_both_images
from thunderlab.executors.gemm.epilogues import ResultMatrix, fields_of
from thunderlab.executors.gemm.jobs import (
    Job,
    Sample,
    cpu_type,
    cut_down,
    require,
    require_dtype,
)
from thunderlab.executors.gemm.launching import launcher, workers_for
from thunderlab.executors.gemm.operands import Neighbours, Operand, as_it_is
from thunderlab.executors.kernel.launcher import evaluator
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Value, hint, surely_equal
from thunderlab.ops.layout import is_channels_last, is_contiguous

_BATCH_DIMS = 4  # as in matmul.c


class MatmulDim(NamedTuple):
    """A size, and the strides along it in `c = a @ b + bias`."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0
    bias: int = 0


def _all_equal(left: Sequence[int], right: Sequence[int]) -> bool:
    return all(map(surely_equal, left, right))


def _coalesced(axes: Sequence[MatmulDim]) -> list[MatmulDim]:
    merged: list[MatmulDim] = []
    for axis in axes:
        if surely_equal(axis.size, 1):
            continue
        spans = [axis.size * stride for stride in axis[1:]]
        if merged and _all_equal(merged[-1][1:], spans):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


@dataclass(frozen=True)
class Matmul:
    a: Operand
    b: Operand
    batch: tuple[MatmulDim, ...]
    m: MatmulDim
    n: MatmulDim
    k: MatmulDim

    def fields(self, bias: Operand | None, out: Value) -> list[int]:
        """The `Matmul` structure of matmul.c, up to its epilogue."""
        m, n, k = self.m, self.n, self.k
        batch = [MatmulDim(1)] * (_BATCH_DIMS - len(self.batch)) + list(self.batch)
        tensors = (self.a.source, self.b.source, bias.source if bias else out, out)
        return [
            *(tensor.dtype.itemsize for tensor in tensors),
            *(m.size, n.size, k.size),
            *(self.a.offset, m.a, k.a, self.b.offset, k.b, n.b, m.c, n.c),
            *(bias.offset if bias else 0, m.bias, n.bias),
            *(number for axis in batch for number in axis[:4]),
            0,
        ]


def is_matmul(convolution: Node) -> bool:
    """Whether it multiplies each pixel's channels by one matrix, and a matmul does that faster."""
    x, weight, _, stride, padding, _, transposed, _, groups = convolution.args
    ones = (groups, *stride, *weight.shape[2:], *(1 + margin for margin in padding))
    if transposed or not _all_equal(ones, [1] * len(ones)):
        return False
    return transposes_both_images(convolution) if has_kernel(convolution) else is_channels_last(x)


def _with_channels_last(image: Operand) -> Operand:
    shape, strides = ((n[0], *n[2:], n[1]) for n in (image.shape, image.strides))
    return replace(image, shape=shape, strides=strides)


class MatmulJob(Job):
    def __init__(self, node: Node, around: Neighbours) -> None:
        require_dtype(node.output, torch.float32, torch.bfloat16)
        self.widening = around.final_widening(node.output)
        out = as_it_is((self.widening or node).output)
        locate = functools.partial(around.operand, through_casts=around.sees_inputs_unchanged(node))
        a, b = locate(node.args[0]), locate(node.args[1])
        channel_axis = -1
        if node.op is ops.convolution:
            a, out, channel_axis = (
                _with_channels_last(a),
                _with_channels_last(out),
                1 - len(a.shape),
            )
            b = replace(b, shape=b.shape[:2], strides=b.strides[:2])
        has_bias = node.op is not ops.matmul and node.args[2] is not None
        self.bias = locate(node.args[2]) if has_bias else None
        depth, width, leading = a.shape[-1], out.shape[-1], out.shape[:-1]
        if node.op is not ops.matmul:
            b_leading, b_strides = (0,) * len(leading), b.strides[::-1]
        else:
            *b_batch, b_row, b_column = b.strides_in((*leading[:-1], depth, width))
            b_leading, b_strides = (*b_batch, 0), (b_row, b_column)
        a_leading = a.strides_in((*leading, depth))
        batch = _coalesced(list(map(MatmulDim, leading, a_leading, b_leading, out.strides)))
        # Any axis along which b stays the same can serve as the rows.
        rows = [at for at, axis in enumerate(batch) if surely_equal(axis.b, 0)]
        m = batch.pop(max(rows, key=lambda at: hint(batch[at].size))) if rows else MatmulDim(1)
        require(len(batch) <= _BATCH_DIMS, "its operands have too many separate batch dimensions")
        bias_stride = self.bias.strides[0] if self.bias else 0
        n = MatmulDim(width, b=b_strides[1], c=out.strides[-1], bias=bias_stride)
        self.matmul = Matmul(
            a, b, tuple(batch), m, n, MatmulDim(depth, a.strides[-1], b_strides[0])
        )
        self.node = node
        self.library = "matmul" if node.output.dtype is torch.float32 else "matmul_bf16"
        self.operands = (a, b, self.bias)
        self.work = node.output.numel * depth
        if node.op is ops.convolution and has_kernel(node):  # Its images are planes.
            self.matrix = ResultMatrix(m.size, channel_axis, channels_are_rows=True)
        elif self.widening is None:
            self.matrix = ResultMatrix(width, channel_axis)
        self.dimensions = (math.prod(axis.size for axis in batch), m.size, width, depth)

    def shares_input_with(self, other: MatmulJob) -> bool:
        mine, theirs = self.matmul, other.matmul
        if self.library != other.library or mine.a.source is not theirs.a.source:
            return False
        return _all_equal(*((each.a.offset, *each.m[:2], *each.k[:2]) for each in (mine, theirs)))

    def sample(self, dimensions: Sequence[int]) -> Sample:
        matmul, dtype = self.matmul, self.node.output.dtype

        def is_small(count: int, m: int, n: int, k: int) -> bool:
            return count * m * n * k <= 1 << 26 and count * max(m * n, n * k, m * k) <= 1 << 20

        count, m, n, k = cut_down(dimensions, is_small)
        a_by_rows, b_by_columns = surely_equal(matmul.k.a, 1), surely_equal(matmul.k.b, 1)
        batch, outer = ((count,), (3,)) if count > 1 else ((), ())
        a = cpu_type((*batch, m, k), dtype, (*outer, 2, 1) if a_by_rows else (*outer, 1, 2))
        b = cpu_type((*batch, k, n), dtype, (*outer, 1, 2) if b_by_columns else (*outer, 2, 1))
        return Sample(ops.matmul, (a, b), weight_at=1)

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        return matmuls_kernel([self], library, inputs)

    def onednn_kernel(self, inputs: Sequence[Value]) -> Run | None:
        matmul, bias, out = self.matmul, self.bias, self.node.output
        m, n, k = matmul.m, matmul.n, matmul.k
        is_dense = _all_equal((k.a, k.b), (1, 1)) and is_contiguous(out.shape, out.strides)
        is_plain = is_dense and not matmul.batch and self.node.op is not ops.convolution
        if not (is_plain and out.dtype is torch.float32 and _has_onednn_linear()):
            return None
        linear = torch.ops.mkldnn._linear_pointwise.default

        def reader(operand: Operand, *axes: tuple[int, int]) -> Callable[..., torch.Tensor]:
            position = inputs.index(operand.source)
            layout = evaluator((*zip(*axes, strict=True), operand.offset))

            def read(arguments: Sequence[torch.Tensor]) -> torch.Tensor:
                tensor, (shape, strides, offset) = arguments[position], layout()
                start = tensor.storage_offset() + offset
                return tensor.as_strided(shape, strides, start).contiguous()

            return read

        read_x = reader(matmul.a, (m.size, m.a), (k.size, 1))
        read_weight = reader(matmul.b, (n.size, n.b), (k.size, 1))
        read_bias = reader(bias, (n.size, n.bias)) if bias else lambda arguments: None
        out_shape = evaluator(out.shape)

        def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
            x, weight = read_x(arguments), read_weight(arguments)
            rows = linear(x, weight, read_bias(arguments), "none", [], "")
            return [torch.ops.aten._unsafe_view.default(rows, out_shape())]

        return run


def _has_onednn_linear() -> bool:
    """The operator is private, and absent from builds of torch without oneDNN."""
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_usable) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def matmuls_kernel(jobs: Sequence[MatmulJob], library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
    """One call, and so one start of the threads, for all of `jobs`.

    Only the last may have an epilogue.
    """
    fields = [workers_for(sum(job.work for job in jobs)), len(jobs)]
    tensors: list[Value | None] = []
    for job in jobs:
        matmul, bias = job.matmul, job.bias
        fields += [*matmul.fields(bias, job.outputs[0]), *fields_of(job.epilogue)]
        tensors += [matmul.a.source, matmul.b.source, bias.source if bias else None]
        tensors += job.result_tensors
    outputs = [output for job in jobs for output in job.outputs]
    return launcher(library.matmul, fields, tensors, inputs, outputs)
