"""`THUNDERLAB_ANNOTATE_TRACES=1`: a named range around each line, for Nsight and the profiler."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

import torch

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


def annotated(trace: Trace) -> Trace:
    """The trace to run in place of `trace`."""
    if os.environ.get("THUNDERLAB_ANNOTATE_TRACES") != "1":
        return trace
    with Rewriter(trace, trace.stage) as rewriter:
        for node in trace.nodes:
            op = copy.copy(node.op)
            if op.kind is not Kind.FREE:
                op.run = _in_range(op.run, _label(node))
            args, kwargs = map_values(rewriter.lookup, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            rewriter.adopt(node, Node(op, args, kwargs, outputs, unpacks=node.unpacks, id=node.id))
        return rewriter.finish(drop_dead=False)
