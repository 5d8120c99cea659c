"""Copies an incoming gradient to its expected layout once, where many kernels read it.

Each kernel would else copy all of it for itself, as the steps of an RNN would after `y.sum()`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from thunderlab.ir import Kind, Rewriter, Trace, Value, dense_strides, emit
from thunderlab.passes.lay_out_outputs import LAID_OUT

_MANY_KERNELS = 8


def lay_out_gradients(trace: Trace, cotangents: Container[Value]) -> Trace:
    kernels = (node for node in trace.nodes if node.op.kind is Kind.KERNEL)
    readers = Counter(x for node in kernels for x in set(node.inputs) if x in cotangents)
    waiting = {
        x
        for x, count in readers.items()
        if count >= _MANY_KERNELS and x.strides == dense_strides(x.shape, x.strides)
    }
    if not waiting:
        return trace
    with Rewriter(trace, "lay out gradients") as rewriter:
        for node in trace.nodes:
            for x in [x for x in dict.fromkeys(node.inputs) if x in waiting]:
                waiting.remove(x)
                with rewriter.replacing([], "many kernels read it", node.origins[:1]):
                    rewriter.bind(x, emit(LAID_OUT, (x, x.strides), x.type))
            rewriter.keep(node)
        return rewriter.finish()
