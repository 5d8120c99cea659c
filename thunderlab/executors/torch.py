"""The executor of last resort: whatever no other has claimed runs as torch's own operator."""

from __future__ import annotations

from thunderlab.executors.base import Context, Executor
from thunderlab.ir import Decision, Kind, Rewriter, Trace

_REASONS = {
    Kind.VIEW: "a view copies nothing",
    Kind.COMPOSITE: "no executor asked for its parts, so torch's own kernel runs it",
    Kind.LIBRARY: "torch's library kernel runs it",
    Kind.OPAQUE: "thunderlab has no definition of this operator",
    Kind.CHECK: "Python read this value, so each call checks it",
    Kind.WRITE: "it writes to an input",
}


class TorchExecutor(Executor):
    name = "torch"
    description = "PyTorch's own operators, one call for each node"

    def claim(self, trace: Trace, context: Context) -> Trace:
        with Rewriter(trace, self.name) as rewriter:
            rewriter.nodes += trace.nodes
            for node in trace.nodes:
                if node.id in context.unfused:
                    reason = "it was taken out of fusion"
                elif node.op.communicates:
                    reason = "the process group runs it"
                else:
                    reason = _REASONS.get(node.op.kind, "no earlier executor claimed it")
                if node.op.kind is not Kind.KERNEL:
                    rewriter.decisions.append(Decision(self.name, node.id, "claimed", reason))
            return rewriter.finish(drop_dead=False)


EXECUTOR = TorchExecutor()
