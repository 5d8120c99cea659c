"""Sets each match aside before gradients are taken, and later hands it to the user's kernel."""

from __future__ import annotations

import inspect
import textwrap
import weakref
from collections.abc import Callable
from typing import Any

from thunderlab.executors.base import Context, Executor
from thunderlab.executors.custom.candidates import MatchCandidate, UserKernel
from thunderlab.executors.custom.operators import Matched, MatchedBackward
from thunderlab.executors.kernel.validation import validated
from thunderlab.ir import Decision, Kernel, Node, Operator, Rewriter, Trace, Value, emit
from thunderlab.passes.patterns.matching import Match, Pattern, positional_parameters
from thunderlab.transforms.rules import PatternRule


class FunctionExecutor(Executor):
    """Calling it calls the kernel, so a decorated function stays usable."""

    marking: PatternRule

    def __init__(
        self,
        name: str,
        description: str,
        pattern: Pattern,
        kernel: Callable[..., Any],
        backward: Callable[..., Any] | None,
        *,
        contiguous: bool,
        tolerance: float | None,
    ) -> None:
        self.name, self.description, self._arity = name, description, pattern.arity
        self.marking = PatternRule(f"match {name}", pattern, self._mark, guarded=False)
        settings = contiguous, tolerance, pattern.accepts
        self.kernels = {"forward": UserKernel(kernel, name, *settings)}
        if backward is not None:
            self.kernels["backward"] = UserKernel(backward, f"the backward of {name}", *settings)
        self._sources = {
            direction: _sources(each.function) for direction, each in self.kernels.items()
        }
        self._marked: weakref.WeakSet[Operator] = weakref.WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernels["forward"].function(*args, **kwargs)

    def _mark(self, match: Match, *arguments: Any) -> Any:
        backward, count = self.kernels.get("backward"), len(match.results)
        taken = positional_parameters(backward.function) if backward else None
        saves = len(taken or ()) > count + self._arity
        op = Matched(self.name, match, has_backward=backward is not None, saves=saves)
        self._marked.add(op)
        return op(*(each for each in arguments if type(each) is Value))[:count]

    def claim(self, trace: Trace, context: Context) -> Trace:
        def is_ours(node: Node) -> bool:
            op = node.op.forward if isinstance(node.op, MatchedBackward) else node.op
            return op in self._marked and node.id not in context.unfused

        numbers = {node: at for at, node in enumerate(filter(is_ours, trace.nodes))}
        if not numbers:
            return trace
        with Rewriter(trace, self.name) as rewriter:
            for node in trace.nodes:
                if node in numbers:
                    self._emit_kernel(rewriter, node, f"{node.op.name}_{numbers[node]}")
                else:
                    rewriter.keep(node)
            return rewriter.finish()

    def _emit_kernel(self, rewriter: Rewriter, node: Node, name: str) -> None:
        assert isinstance(node.op, Matched | MatchedBackward)
        direction = "forward" if isinstance(node.op, Matched) else "backward"
        inputs, outputs = (
            tuple(Value(v.type, v.name) for v in values) for values in (node.args, node.outputs)
        )
        inner = Node(node.op, inputs, {}, outputs, unpacks=True, origins=node.origins, id=node.id)
        region = Trace(name, inputs, (inner,), outputs)
        candidate, sources = (
            MatchCandidate(self.kernels[direction], node.op, region),
            self._sources[direction],
        )
        kernel = Kernel(name, node.op.run, executor=self.name, region=region, sources=sources)
        kernel.run = validated(candidate, kernel)
        with rewriter.replacing([node], f"runs as {name}"):
            arguments = [rewriter.lookup(value) for value in node.args]
            results = emit(kernel, arguments, [value.type for value in outputs])
        for before, after in zip(node.outputs, results, strict=True):
            rewriter.bind(before, after)
        rewriter.decisions.append(Decision(self.name, node.id, "claimed", f"runs as {name}"))


def _sources(function: Any) -> dict[str, str]:
    if isinstance(sources := getattr(function, "sources", None), dict):
        return sources
    try:
        return {"python": textwrap.dedent(inspect.getsource(function))}
    except (OSError, TypeError):
        return {}
