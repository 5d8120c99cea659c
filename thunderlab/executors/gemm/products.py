"""`linear` and `matmul`, as batches of strided matrix products."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.gemm.jobs import (
    Job,
    Sample,
    cpu_type,
    cut_down,
    require,
    require_dtype,
)
from thunderlab.executors.gemm.launching import Run, launcher, packed, workers_for
from thunderlab.executors.gemm.operands import Operand, Surroundings
from thunderlab.ir import Node, Value
from thunderlab.ops.layout import is_contiguous

# Both as in matmul.c.
_BATCH_DIMS = 4
_FEW_ROWS = 4


class Axis(NamedTuple):
    """A size, and the strides along it in `c = a @ b + bias`."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0
    bias: int = 0

    def exchanged(self) -> Axis:
        return self._replace(a=self.b, b=self.a)


def _coalesced(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1][1:] == tuple(axis.size * stride for stride in axis[1:]):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    batch: tuple[Axis, ...]
    m: Axis
    n: Axis
    k: Axis

    def transposed(self) -> Product:
        """The same sums, as `c.T = b.T @ a.T`."""
        m, n, k = self.n.exchanged(), self.m.exchanged(), self.k.exchanged()
        return Product(self.b, self.a, tuple(map(Axis.exchanged, self.batch)), m, n, k)

    def oriented(self) -> Product:
        """The form that suits the kernel, whose vectors run along n."""
        m, n, k = self.m, self.n, self.k
        is_narrow = n.size < m.size and n.size <= _FEW_ROWS
        is_column_major = m.c == 1 and m.size > _FEW_ROWS
        product = self.transposed() if is_narrow or is_column_major else self
        # A stride along a size of one means nothing, so it is given the most convenient value.
        if product.n.size == 1:
            product = replace(product, n=Axis(1, b=1, c=1, bias=1))
        return replace(product, k=Axis(1, a=1)) if k.size == 1 else product

    def fields(self, bias: Operand | None, out: Value) -> list[int]:
        """The `Product` structure of matmul.c."""
        m, n, k = self.m, self.n, self.k
        batch = [Axis(1)] * (_BATCH_DIMS - len(self.batch)) + list(self.batch)
        tensors = (self.a.source, self.b.source, bias.source if bias else out, out)
        return [
            *(tensor.dtype.itemsize for tensor in tensors),
            *(m.size, n.size, k.size),
            *(self.a.offset, m.a, k.a, self.b.offset, k.b, n.b, m.c, n.c),
            *(bias.offset if bias else 0, m.bias, n.bias),
            *(number for axis in batch for number in axis[:4]),
        ]


class ProductJob(Job):
    def __init__(self, node: Node, around: Surroundings) -> None:
        require_dtype(node.output, torch.float32, torch.bfloat16)
        self.widening = around.final_widening(node.output)
        self.out = out = (self.widening or node).output
        locate = functools.partial(around.operand, through_casts=around.sees_inputs_unchanged(node))
        a, b = locate(node.args[0]), locate(node.args[1])
        has_bias = node.op is ops.linear and node.args[2] is not None
        self.bias = locate(node.args[2]) if has_bias else None
        depth, width, leading = a.shape[-1], out.shape[-1], out.shape[:-1]
        if node.op is ops.linear:
            b_leading, b_strides = (0,) * len(leading), b.strides[::-1]
        else:
            *b_batch, b_row, b_column = b.strides_in((*leading[:-1], depth, width))
            b_leading, b_strides = (*b_batch, 0), (b_row, b_column)
        a_leading = a.strides_in((*leading, depth))
        batch = _coalesced(list(map(Axis, leading, a_leading, b_leading, out.strides)))
        # Any axis along which b stays the same can serve as the rows.
        m = max((axis for axis in batch if axis.b == 0), default=Axis(1))
        if m.size > 1:
            batch.remove(m)
        require(len(batch) <= _BATCH_DIMS, "its operands have too many separate batch dimensions")
        bias_stride = self.bias.strides[0] if self.bias else 0
        n = Axis(width, b=b_strides[1], c=out.strides[-1], bias=bias_stride)
        self.product = Product(a, b, tuple(batch), m, n, Axis(depth, a.strides[-1], b_strides[0]))
        self.node = node
        self.library = "matmul" if node.output.dtype is torch.float32 else "matmul_bf16"
        self.operands = (a, b, self.bias)
        self.work = out.numel * depth

    def shares_input_with(self, other: ProductJob) -> bool:
        mine, theirs = self.product, other.product
        same_place = mine.a.source is theirs.a.source and mine.a.offset == theirs.a.offset
        same_kernel = self.library == other.library
        return (
            same_kernel and same_place and (mine.m[:2], mine.k[:2]) == (theirs.m[:2], theirs.k[:2])
        )

    def sample(self) -> Sample:
        product, dtype = self.product, self.node.output.dtype
        matrices = math.prod(axis.size for axis in product.batch)
        sizes = (matrices, product.m.size, product.n.size, product.k.size)

        def is_small(count: int, m: int, n: int, k: int) -> bool:
            return count * m * n * k <= 1 << 26 and count * max(m * n, n * k, m * k) <= 1 << 20

        count, m, n, k = cut_down(sizes, is_small)
        batch, outer = ((count,), (3,)) if count > 1 else ((), ())
        a = cpu_type((*batch, m, k), dtype, (*outer, 2, 1) if product.k.a == 1 else (*outer, 1, 2))
        b = cpu_type((*batch, k, n), dtype, (*outer, 1, 2) if product.k.b == 1 else (*outer, 2, 1))
        return Sample(ops.matmul, (a, b))

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        return products_kernel([self], library, inputs)

    def onednn_kernel(self, inputs: Sequence[Value]) -> Run | None:
        product, bias, out = self.product, self.bias, self.node.output
        m, n, k = product.m, product.n, product.k
        is_plain = not product.batch and k.a == k.b == 1 and is_contiguous(out.shape, out.strides)
        if not (is_plain and out.dtype is torch.float32 and _has_onednn_linear()):
            return None
        linear = torch.ops.mkldnn._linear_pointwise.default

        def reader(operand: Operand, *axes: tuple[int, int]) -> Callable[..., torch.Tensor]:
            position = inputs.index(operand.source)
            shape, strides = zip(*axes, strict=True)

            def read(arguments: Sequence[torch.Tensor]) -> torch.Tensor:
                tensor = arguments[position]
                start = tensor.storage_offset() + operand.offset
                return tensor.as_strided(shape, strides, start).contiguous()

            return read

        read_x = reader(product.a, (m.size, m.a), (k.size, 1))
        read_weight = reader(product.b, (n.size, n.b), (k.size, 1))
        read_bias = reader(bias, (n.size, n.bias)) if bias else lambda arguments: None

        def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
            x, weight = read_x(arguments), read_weight(arguments)
            rows = linear(x, weight, read_bias(arguments), "none", [], "")
            return [torch.ops.aten._unsafe_view.default(rows, out.shape)]

        return run


def _has_onednn_linear() -> bool:
    """The operator is private, and absent from builds of torch without oneDNN."""
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_usable) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def products_kernel(
    jobs: Sequence[ProductJob], library: ctypes.CDLL, inputs: Sequence[Value]
) -> Run:
    """One call, and so one start of the threads, for all of `jobs`."""
    fields = [workers_for(sum(job.work for job in jobs)), len(jobs)]
    tensors: list[Value | None] = []
    for job in jobs:
        product, bias, out = job.product.oriented(), job.bias, job.out
        fields += product.fields(bias, out)
        tensors += [product.a.source, product.b.source, bias.source if bias else None, out]
    outputs = [job.out for job in jobs]
    return launcher(library.matmul, packed(*fields), tensors, inputs, outputs)
