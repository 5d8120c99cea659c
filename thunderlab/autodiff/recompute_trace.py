"""A trace that computes one segment again under torch's autograd."""

from __future__ import annotations

from thunderlab.autodiff.segments import Segment
from thunderlab.ir import Kind, Operator, Rewriter, Trace, Value, emit, map_values
from thunderlab.ops.autograd_operators import UnderAutograd
from thunderlab.ops.state import CHECK_VALUE, GRADIENT_HOOK
from thunderlab.passes.functionalization.markers import with_gradient_of


def recompute_trace(trace: Trace, segment: Segment) -> Trace:
    """It takes the inputs of `trace`, detached, and then a tensor for each of the segment's
    entries, which lends that entry its place in the autograd graph and nothing else.

    It returns the exits, and then the entries as the segment reads them.
    """
    own = set(segment.nodes)
    results = {value for node in segment.nodes for value in node.outputs}
    anchors = {value: Value(value.type, f"{value.name}_anchor") for value in segment.entries}
    tied: dict[Value, Value] = {}
    remaining, users = len(own), trace.users()

    def read_by_segment(value: Value) -> Value:
        if value in anchors and value not in tied:
            tied[value] = with_gradient_of(rewriter.lookup(value), anchors[value])
        return tied[value] if value in tied else rewriter.lookup(value)

    with Rewriter(trace, "rerun") as rewriter:
        for node in trace.nodes:
            op, outputs, unpacks = node.op, node.outputs, node.unpacks
            if op is GRADIENT_HOOK:
                if node.args[0] in results:
                    rewriter.keep(node)
                continue
            if not remaining or op is CHECK_VALUE or op.kind is Kind.WRITE:
                continue
            is_repeatable = op.random or op.kind is Kind.CHECK or op.communicates
            if op.effect and not is_repeatable:
                if any(output.type is not None for output in outputs):
                    raise _runs_only_once(op)
                remaining -= node in own  # An assertion or a profiler range, which is over.
                continue
            if isinstance(op, UnderAutograd):
                if outputs[-1] in users:  # A backward pass inside the trace runs its graph.
                    rewriter.keep(node)
                    if node not in own:
                        continue
                    if op.effect:
                        raise _runs_only_once(op)
                unpacks, outputs, op = op.recorded_unpacks, outputs[:-1], op.recorded
            read = read_by_segment if node in own else rewriter.lookup
            args, kwargs = map_values(read, (node.args, node.kwargs))
            types = [output.type for output in outputs]
            made = emit(op, args, types if unpacks else types[0] if types else None, kwargs)
            for before, after in zip(outputs, made if unpacks else [made], strict=False):
                rewriter.bind(before, after)
            remaining -= node in own
        return rewriter.finish(
            inputs=[*trace.inputs, *anchors.values()],
            outputs=[*map(rewriter.lookup, segment.exits), *map(read_by_segment, segment.entries)],
            keep_raising=False,
        )


def _runs_only_once(op: Operator) -> RuntimeError:
    return RuntimeError(
        f"this gradient needs the compiled forward pass to run again, but {op.name} "
        "must run only once; call the function without thunderlab.jit"
    )
