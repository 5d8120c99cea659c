"""With `THUNDERLAB_ANNOTATE_TRACES=1`, names each running line to Nsight and the profiler."""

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


def _in_range(node: Node) -> Callable[..., Any]:
    run, label, has_nvtx = node.op.run, _label(node), torch.cuda.is_available()

    def run_in_range(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(label):
            if not has_nvtx:
                return run(*args, **kwargs)
            # `nvtx.range` would read braces in a file's name as a format.
            with torch.cuda.nvtx.range("{}", label):
                return run(*args, **kwargs)

    return run_in_range


def with_profiler_ranges(trace: Trace) -> Trace:
    if os.environ.get("THUNDERLAB_ANNOTATE_TRACES") != "1":
        return trace
    return with_runs(trace, lambda node: None if node.op.kind is Kind.FREE else _in_range(node))


def with_runs(trace: Trace, run_of: Callable[[Node], Callable[..., Any] | None]) -> Trace:
    """A copy of `trace` in which each node calls what `run_of` gives for it, if anything."""
    with Rewriter(trace, trace.stage) as rewriter:
        for node in trace.nodes:
            op = node.op
            if (run := run_of(node)) is not None:
                op = copy.copy(op)
                op.run = run
            args, kwargs = map_values(rewriter.lookup, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            rewriter.adopt(node, Node(op, args, kwargs, outputs, unpacks=node.unpacks, id=node.id))
        return rewriter.finish(drop_dead=False)
