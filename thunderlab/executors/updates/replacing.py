"""Puts one kernel, at the end of a trace, in the place of its updates."""

from __future__ import annotations

import dataclasses

from thunderlab.ir import Decision, Kernel, Node, Rewriter, Trace, emit, merge_origins
from thunderlab.ops.state import WRITE


def only_writes(node: Node) -> bool:
    """Whether it is one of a trace's last writes, which have no result and check nothing."""
    if node.outputs or not isinstance(node.op, Kernel):
        return node.op is WRITE
    effects = {part.op for part in node.op.region.nodes if part.op.effect or part.op.may_raise}
    return effects == {WRITE}


def with_update_kernel(trace: Trace, kernel: Kernel) -> Trace:
    """The kernel runs after all that can fail, and before the writes that it does not make."""
    members = set(kernel.region.nodes)
    needed, staying = set(trace.outputs), []
    for node in reversed(trace.nodes):
        if node not in members or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            staying.append(node)
    staying.reverse()
    kept = set(staying)
    removed = [node for node in kernel.region.nodes if node not in kept]
    origins = merge_origins(node.origins for node in kernel.region.nodes)
    with Rewriter(trace, kernel.executor) as rewriter:
        rewriter.nodes += [node for node in staying if not only_writes(node)]
        with rewriter.replacing(removed, "fused", origins):
            emit(kernel, kernel.region.inputs, None)
        rewriter.nodes += filter(only_writes, staying)
        reason = f"fused into {kernel.name}, which writes in place"
        rewriter.decisions += [Decision(kernel.executor, n.id, "claimed", reason) for n in removed]
        return rewriter.finish()


def as_one_stage(first: Trace, second: Trace) -> Trace:
    """`second`, with the record of both passes."""
    return dataclasses.replace(
        second,
        edits=first.edits + second.edits,
        decisions=first.decisions + second.decisions,
        seconds=first.seconds + second.seconds,
    )
