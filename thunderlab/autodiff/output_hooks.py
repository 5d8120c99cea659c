"""Takes the gradient hooks on outputs out of the trace, to be registered on the real tensors.

There they come before the caller's own hooks, and before `autograd.grad` reads the gradient.
"""

from __future__ import annotations

from collections.abc import Mapping

from thunderlab.ir import Rewriter, Trace, Value
from thunderlab.ops.state import GRADIENT_HOOK
from thunderlab.passes.functionalization.markers import as_autograd_sees


def without_output_hooks(
    trace: Trace, results: Mapping[Value, int]
) -> tuple[Trace, list[tuple[int, int]]]:
    """Also returns, for each such hook, the positions of the output and of the input that holds it.

    The trace keeps its values, and is the same object if it has no such hook.
    """
    hooks = {
        node: (results[as_autograd_sees(node.args[0])], trace.inputs.index(node.args[1]))
        for node in trace.nodes
        if node.op is GRADIENT_HOOK and as_autograd_sees(node.args[0]) in results
    }
    if not hooks:
        return trace, []
    with Rewriter(trace, "output hooks") as rewriter:
        rewriter.nodes += [node for node in trace.nodes if node not in hooks]
        rewriter.log(list(hooks), [], "registered on the output itself")
        return rewriter.finish(), list(hooks.values())
