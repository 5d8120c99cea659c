"""Computes at compile time what depends on no input.

Only small results become constants: a kernel makes a large mask faster than it could load one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Trace, Value, rewrite, symbols_in
from thunderlab.ir.interpreter import Interpreter, Observer
from thunderlab.ops.state import CHECK_VALUE
from thunderlab.util.interrupts import pass_on_interrupt

_LARGEST_CONSTANT = 1 << 10
_LARGEST_INTERMEDIATE = 1 << 20


def fold_constants(trace: Trace) -> Trace:
    known: set[Value] = set()
    interpreter = Interpreter(Observer())
    tensors = interpreter.items

    def evaluate(values: Sequence[Value]) -> None:
        pending = list(values)
        while pending:
            node = pending[-1].producer
            assert node is not None
            if pending[-1] in tensors:
                pending.pop()
            elif missing := [value for value in node.inputs if value not in tensors]:
                pending += missing
            else:
                interpreter.run_node(node)
                # Torch makes some in its default dtype, which may have changed since capture.
                if any(tensors[value].dtype is not value.dtype for value in node.outputs):
                    interpreter.release(node.outputs)
                    raise TypeError(f"{node.op.name} no longer gives the dtype that was captured")

    def known_at_compile_time(node: Node) -> Value | Sequence[Value] | None:
        if not known.issuperset(node.inputs) or symbols_in(node):
            return None
        try:
            if node.op is CHECK_VALUE:
                evaluate(node.inputs)
                interpreter.run_node(node)
                return ()
            if not _can_run_early(node):
                return None
            stays = node.op.kind in (Kind.FACTORY, Kind.VIEW) or len(node.outputs) > 1
            if stays or not 0 < node.output.numel <= _LARGEST_CONSTANT:
                known.update(node.outputs)
                return None
            evaluate(node.outputs)
        except (
            Exception
        ) as error:  # it will raise when the program runs, which is the time to say so
            pass_on_interrupt(error)
            return None
        result, tensor = node.output, tensors[node.output]
        if tensor.shape != result.shape:
            return None
        folded: Value = ops.constant(torch.empty_like(tensor).copy_(tensor))
        known.add(folded)
        return folded

    with torch.no_grad():
        return rewrite(trace, known_at_compile_time, name="fold constants")


def _can_run_early(node: Node) -> bool:
    if node.op.effect or not node.outputs:
        return False
    # Someone else's operator may read state that its schema does not show.
    overload = getattr(node.op, "overload", None)
    if node.op.kind is Kind.OPAQUE and getattr(overload, "namespace", None) != "aten":
        return False
    return all(v.type is not None and v.numel <= _LARGEST_INTERMEDIATE for v in node.outputs)
