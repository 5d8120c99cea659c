"""Frees each value after its last use."""

from __future__ import annotations

from thunderlab.ir import FREE, Node, Rewriter, Trace, Value


def free_values(trace: Trace, *, inputs: bool = False) -> Trace:
    """`inputs` frees those too, which pays only if the trace is run with `consume`."""
    settled: set[Value | None] = {*trace.outputs, *(() if inputs else trace.inputs)}

    def release(values: tuple[Value, ...]) -> list[Node]:
        dying = []
        for value in values:
            if value not in settled:
                settled.add(value)
                dying.append(value)
        return [Node(FREE, tuple(dying), {}, ())] if dying else []

    with Rewriter(trace, "free values") as rewriter:
        nodes, added = rewriter.nodes, []
        for node in reversed(trace.nodes):
            free = release(node.inputs + node.outputs)
            added += free
            nodes += (*free, node)
        free = release(trace.inputs)
        nodes += free
        nodes.reverse()
        rewriter.log([], [*free, *reversed(added)], "last use")
        return rewriter.finish(drop_dead=False)
