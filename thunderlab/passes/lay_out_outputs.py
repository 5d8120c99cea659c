"""Holds the results that torch computes to the layout that eager gave them.

A kernel writes its results in their types' layout. torch chooses for itself, and may return a view.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunderlab.ir import Kind, Operator, Rewriter, TensorType, Trace, emit
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.separate_outputs import layout_of_output


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.layout is not torch.strided:  # An incoming gradient may be sparse.
        return tensor
    if tensor.stride() == strides:
        return tensor.detach() if tensor._is_view() else tensor
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


LAID_OUT = Operator("laid_out", Kind.OPAQUE, _laid_out)


def lay_out_outputs(trace: Trace, declared: Sequence[TensorType | None]) -> Trace:
    """The first outputs are the user's, of the `declared` types."""
    outputs = list(trace.outputs)
    with Rewriter(trace, "lay out outputs") as rewriter:
        rewriter.nodes += [node for node in trace.nodes if node.op is not WRITE]
        for position, (value, wanted) in enumerate(zip(trace.outputs, declared, strict=False)):
            if value is None or value.type is None or value.producer is None:
                continue
            strides = layout_of_output(value, wanted)
            if value.producer.op.kind is Kind.KERNEL and value.strides == strides:
                continue
            laid_out = TensorType(value.shape, value.dtype, value.device, strides)
            with rewriter.replacing([], "eager's layout", value.producer.origins):
                outputs[position] = result = emit(LAID_OUT, (value, strides), laid_out)
            result.name = value.name
        # Last again, wherever the executors have put the nodes that read the old contents.
        rewriter.nodes += [node for node in trace.nodes if node.op is WRITE]
        return rewriter.finish(outputs=outputs)
