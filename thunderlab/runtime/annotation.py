"""Says which node is running: to the log of collectives, and with `THUNDERLAB_ANNOTATE_TRACES=1`
to Nsight and the profiler, as a named range around each line.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.distributed.collectives import Collective, communicates
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, map_values


def _label(node: Node) -> str:
    line = node.origins[0].line if node.origins else None
    if line is None:
        return node.op.name
    return f"{node.op.name} ({line.place})"


def _in_range(run: Callable[..., Any], label: str) -> Callable[..., Any]:
    has_nvtx = torch.cuda.is_available()

    def run_in_range(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(label):
            if not has_nvtx:
                return run(*args, **kwargs)
            # `nvtx.range` would read braces in a file's name as a format.
            with torch.cuda.nvtx.range("{}", label):
                return run(*args, **kwargs)

    return run_in_range


def _signing(run: Callable[..., Any], node: Node) -> Callable[..., Any]:
    identity = node.id, node.origins[0].line if node.origins else None

    def run_and_sign(*args: Any, **kwargs: Any) -> Any:
        (transfer,) = run(*args, **kwargs)
        if transfer.exchange is not None:
            transfer.exchange.node, transfer.exchange.line = identity
        return (transfer,)

    return run_and_sign


def annotated(trace: Trace) -> Trace:
    """The trace to run in place of `trace`."""
    has_ranges = os.environ.get("THUNDERLAB_ANNOTATE_TRACES") == "1"
    if not has_ranges and not communicates(trace):
        return trace
    with Rewriter(trace, trace.stage) as rewriter:
        for node in trace.nodes:
            op = copy.copy(node.op) if has_ranges or isinstance(node.op, Collective) else node.op
            if isinstance(op, Collective):
                op.run = _signing(op.run, node)
            if has_ranges and op.kind is not Kind.FREE:
                op.run = _in_range(op.run, _label(node))
            args, kwargs = map_values(rewriter.lookup, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            rewriter.adopt(node, Node(op, args, kwargs, outputs, unpacks=node.unpacks, id=node.id))
        return rewriter.finish(drop_dead=False)
