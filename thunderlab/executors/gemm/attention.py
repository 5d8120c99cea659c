"""Attention and its gradients."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import torch

from thunderlab import ops
from thunderlab.executors.gemm.jobs import Job, Sample, cpu_type, cut_down, require, require_dtype
from thunderlab.executors.gemm.launching import Plan, launcher, workers_for
from thunderlab.executors.gemm.operands import Neighbours, Operand, as_it_is
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Shape, Value, surely_at_most, surely_equal

# An exponential and the passes over a score cost about this many multiply-adds.
_SOFTMAX_WORK = 16
# Positions in the list of tensors that attention.c takes, and its length.
_MASK, _KEPT, _LOGSUMEXP, _PAST_KEY, _TENSORS = 3, 4, 6, 12, 16
# decoding.c copies a cache for up to so many queries, if its heads fill whole vectors on any CPU.
_MAX_DECODED, _WIDEST_VECTOR = 16, 16


class AttentionJob(Job):
    library = "attention"
    operands: list[Operand | None]
    keep: float  # the share of the weights that dropout keeps

    def __init__(self, node: Node, around: Neighbours) -> None:
        self.is_backward, self.with_scores = node.op is ops.attention_backward, False
        if self.is_backward:
            grad, query, key, value, result, logsumexp, *settings, self.with_scores = node.args
            saved = [result, logsumexp, grad]
        else:
            query, key, value, *settings = node.args
            saved = []
        mask, self.causal, self.scale, *dropout = settings
        kept, self.keep = dropout or (None, 1.0)
        tensors = [query, key, value, mask, kept, *saved]
        require(query.ndim <= 4, "its operands have several batch dimensions")
        require(
            self.scale > 0 or not self.causal,
            "torch scales its causal mask too, which needs a positive scale",
        )
        for tensor in node.inputs:
            if tensor is not kept:
                require_dtype(tensor, torch.float32, torch.bfloat16)
        require(kept is None or surely_equal(kept.strides[-1], 1), "its dropout mask is strided")
        self.node = node
        self.operands = [None if tensor is None else around.operand(tensor) for tensor in tensors]
        if kept is not None:
            self.operands[_KEPT] = as_it_is(kept)
        self.batches, self.heads, self.queries, self.depth = _in_four_dimensions(query.shape)
        _, self.key_heads, self.keys, self.value_depth = _in_four_dimensions(value.shape)
        self.past: list[Operand] = []
        if node.op is ops.attention:
            self._take_in_cache(around)
        self.dtype, self.has_mask, self.drops = query.dtype, mask is not None, kept is not None
        scores = self.batches * self.heads * self.queries * self.keys
        self.work = scores * (self.depth + self.value_depth + _SOFTMAX_WORK)
        self.dimensions = (self.batches * self.key_heads, self.queries, self.keys, self.depth)

    def _take_in_cache(self, around: Neighbours) -> None:
        """In decoding, it copies the keys and values as it reads them, in place of two `cat`s."""
        depths = (self.depth, self.value_depth)
        fills_vectors = all(type(size) is int and size % _WIDEST_VECTOR == 0 for size in depths)
        if not (fills_vectors and surely_at_most(self.queries, _MAX_DECODED)):
            return
        query, key, value, mask = self.node.args[:4]
        cats = [cat for each in (key, value) if (cat := around.growing_cache(each, self.node))]
        if len(cats) != 2 or len({query, key, value, mask}) != 4:
            return
        past, new = ([around.operand(cat.args[0][at]) for cat in cats] for at in (0, 1))
        is_dense = all(surely_equal(each.strides[-1], 1) for each in (*past, *new, key, value))
        if is_dense and surely_equal(past[0].shape[-2], past[1].shape[-2]):
            self.taken_in, self.past, self.operands[1:3] = cats, past, new

    @property
    def nodes(self) -> list[Node]:
        return [self.node, *self.taken_in]

    @property
    def outputs(self) -> Sequence[Value]:
        return [output for node in self.nodes for output in node.outputs]

    @property
    def all_operands(self) -> list[Operand]:
        return [*filter(None, self.operands), *self.past]

    def sample(self, dimensions: Sequence[int]) -> Sample:
        heads, queries, keys, depth = dimensions
        (depth,) = cut_down([depth], lambda size: size <= 256)
        # Enough heads are kept to show whether they can occupy the threads.
        most_heads = 2 * torch.get_num_threads()
        (heads,) = cut_down([heads], lambda size: size <= most_heads)
        queries, keys = cut_down([queries, keys], lambda rows, columns: rows * columns <= 1 << 14)
        query = cpu_type((1, heads, queries, depth), self.dtype)
        key = cpu_type((1, heads, keys, depth), self.dtype)
        mask = cpu_type((1, 1, queries, keys), self.dtype) if self.has_mask else None
        kept = cpu_type((1, heads, queries, keys), torch.bool) if self.drops else None
        settings = (mask, self.causal, 1 / math.sqrt(depth), kept, 1.0)
        if self.is_backward:
            logsumexp = cpu_type((1, heads, queries), torch.float32, like=(3, 1, 2))
            tensors = (query, query, key, key, query, logsumexp)
            return Sample(ops.attention_backward, (*tensors, *settings, self.with_scores))
        if self.drops:
            return Sample(ops.attention_forward, (query, key, key, *settings))
        return Sample(ops.attention, (query, key, key, *settings[:3]))

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        operands = [*self.operands, *map(as_it_is, self.node.outputs)]
        operands += [None] * (_PAST_KEY - len(operands))
        operands += [*self.past, *(as_it_is(cat.output) for cat in self.taken_in)]
        operands += [None] * (_TENSORS - len(operands))
        entry = library.attention_backward if self.is_backward else library.attention
        tensors = [None if operand is None else operand.source for operand in operands]
        return launcher(entry, self._plan(operands), tensors, inputs, self.outputs)

    def _plan(self, operands: Sequence[Operand | None]) -> Plan:
        """The `Attention` structure of attention.c."""
        layouts: list[int] = []
        for position, operand in enumerate(operands):
            if operand is None:
                layouts += [0] * 6
                continue
            if position in (_MASK, _KEPT):
                strides = operand.strides_in((self.batches, self.heads, self.queries, self.keys))
            elif position == _LOGSUMEXP:
                strides = (*operand.strides, 0)
            else:
                strides = operand.strides_in(_in_four_dimensions(operand.shape))
            layouts += [operand.source.dtype.itemsize, operand.offset, *strides]
        return (
            *(workers_for(self.work), self.batches, self.heads, self.key_heads),
            *(self.queries, self.keys, self.depth, self.value_depth),
            *(int(self.causal), self.past[0].shape[-2] if self.past else 0),
            *(float(self.scale), float(self.keep), *layouts),
        )


def _in_four_dimensions(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape
