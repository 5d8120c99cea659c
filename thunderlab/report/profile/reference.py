"""The captured trace, in a form that torch's autograd can differentiate."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, map_values
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.passes.aliasing import Owners


def _saving_copies(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_saving_copies(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return run(*args, **kwargs)

    return run_saving_copies


def eager_reference(captured: Trace) -> Trace:
    """`x.div_(y)` is captured as `write(x, div(x, y))`, which overwrites what `div` has saved.

    So a node that reads what is later overwritten saves copies, as eager's `div_` does.
    """
    owners, endangered = Owners(captured.nodes), set()
    overwritten: set[Value] = set()
    for node in reversed(captured.nodes):
        if node.op is GRADIENTS:  # What follows, as the optimizer does, comes too late to matter.
            overwritten.clear()
        elif node.op.kind is Kind.WRITE:
            overwritten.add(owners[node.args[0]])
        elif node.op.kind is not Kind.VIEW and any(owners[v] in overwritten for v in node.inputs):
            endangered.add(node)
    if not endangered:
        return captured
    with Rewriter(captured, captured.stage) as rewriter:
        for node in captured.nodes:
            if node not in endangered:
                rewriter.keep(node)
                continue
            op = copy.copy(node.op)
            op.run = _saving_copies(op.run)
            args, kwargs = map_values(rewriter.lookup, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            guarded = Node(
                op, args, kwargs, outputs, unpacks=node.unpacks, origins=node.origins, id=node.id
            )
            rewriter.adopt(node, guarded)
        return rewriter.finish(drop_dead=False)
