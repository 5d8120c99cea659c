"""Max pooling in training, which has to find the place of each maximum as well."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import torch

from thunderlab.executors.gemm.jobs import Job, Sample, cpu_type, cut_down, require, require_dtype
from thunderlab.executors.gemm.launching import launcher, workers_for
from thunderlab.executors.gemm.operands import Neighbours, as_it_is
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Value, hinted
from thunderlab.ops.layout import is_contiguous
from thunderlab.ops.pooling import max_pool2d_forward

_LARGEST_PLANE = 1 << 24  # the kernel counts places in 32 bits


class MaxPoolJob(Job):
    library = "pooling"

    def __init__(self, node: Node, around: Neighbours) -> None:
        x, window, stride, _ = node.args
        require_dtype(x, torch.float32)
        tensors = (x, *node.outputs)
        require(all(is_contiguous(t.shape, t.strides) for t in tensors), "it is not contiguous")
        self.limits = tuple((size, _LARGEST_PLANE) for size in (math.prod(x.shape[-2:]), *stride))
        self.dimensions = (math.prod(x.shape[:-2]), *x.shape[-2:])
        self.node = node
        self.operands = [as_it_is(x)]
        self.work = node.outputs[0].numel * math.prod(window)

    def sample(self, dimensions: Sequence[int]) -> Sample:
        _, window, *settings = hinted(self.node.args)
        planes, *size = cut_down(dimensions, lambda *each: math.prod(each) <= 1 << 17)
        shape = (1, planes, *map(max, size, window))
        return Sample(max_pool2d_forward, (cpu_type(shape, torch.float32), window, *settings))

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        (x, window, stride, padding), outputs = self.node.args, self.node.outputs
        sizes = (math.prod(x.shape[:-2]), *x.shape[-2:], *outputs[0].shape[-2:])
        plan = (workers_for(self.work), *sizes, *window, *stride, *padding)
        return launcher(library.max_pool, plan, [x, *outputs], inputs, outputs)
