"""Joins a run of writes to separate slices, as `out[t] = step` in a loop makes, into one `cat`.

Once functionalized, each of the writes would copy the whole tensor.
"""

from __future__ import annotations

import itertools
from collections import Counter

from thunderlab import ops
from thunderlab.ir import Node, Rewriter, Trace, Value
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.functionalization.markers import overwriting


def join_slice_writes(trace: Trace) -> Trace:
    """Returns `trace` itself if there is no such run."""
    writes = [n for n in trace.nodes if n.op is ops.slice_scatter and n.args[5] == 1]
    if len(writes) < 2:
        return trace
    uses = Counter(itertools.chain(trace.outputs, *(node.inputs for node in trace.nodes)))
    runs: dict[Node | None, list[Node]] = {}  # by their last node
    for node in writes:
        base, before = node.args[0], node.args[0].producer
        continues = before in runs and uses[base] == 1 and before.args[2] == node.args[2]
        runs[node] = runs.pop(before) if continues else []
        runs[node].append(node)
    runs = {last: run for last, run in runs.items() if len(run) > 1 and _are_separate(run)}
    if not runs:
        return trace

    absorbed = {node for run in runs.values() for node in run}
    with Rewriter(trace, "join slice writes") as rewriter:
        for node in trace.nodes:
            if node in runs:
                with rewriter.replacing(runs[node], "writes to separate slices"):
                    rewriter.bind(node.output, _joined(runs[node], rewriter))
            elif node not in absorbed:
                rewriter.keep(node)
        return rewriter.finish()


def _bounds(write: Node) -> tuple[int, int]:
    _, source, dim, start = write.args[:4]
    return start, start + source.shape[dim]


def _are_separate(run: list[Node]) -> bool:
    return all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(map(_bounds, run))))


def _joined(run: list[Node], rewriter: Rewriter) -> Value:
    base, dim, result = rewriter.lookup(run[0].args[0]), run[0].args[2], run[-1].output
    parts, reached = [], 0
    for write in sorted(run, key=_bounds):
        start, stop = _bounds(write)
        if start > reached:
            parts.append(ops.slice(base, dim, reached, start))
        parts.append(rewriter.lookup(write.args[1]))
        reached = stop
    if reached < base.shape[dim]:
        parts.append(ops.slice(base, dim, reached, base.shape[dim]))
    joined: Value = ops.cat(tuple(parts), dim)
    if not same_layout(result.shape, joined.strides, result.strides):
        joined = ops.clone(joined, result.strides)
    return overwriting(joined, base) if len(parts) == len(run) else joined
