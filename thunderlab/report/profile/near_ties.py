"""Tells a difference that comes from a near tie from one that comes from a fault.

Where two numbers are nearly equal, their last bits decide a sort's order or a ReLU's gradient,
and two right programs end far apart. So the reference is run again, and each such operation is
given the other program's arguments, if those are its own up to rounding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.ir import Kernel, Node, Origin
from thunderlab.ir.interpreter import Observer, run_trace
from thunderlab.report.profile.profiling_run import ProfilingRun
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.runtime.setups import Setup
from thunderlab.util.closeness import compare
from thunderlab.util.trees import tensors_in

_RESULT_JUMPS = frozenset(("sign", "floor", "ceil", "trunc", "round"))
_GRADIENT_JUMPS = frozenset(
    ("relu", "leaky_relu", "prelu", "hardtanh", "clamp", "maximum", "minimum", "abs", "amax",
     "amin", "max_pool2d")
)  # fmt: skip
_LOOKAHEAD = 8  # A line in a loop is recorded many times, in nearly the same order on both sides.


def is_discontinuous(node: Node) -> bool:
    """Whether a change in the last bit of an argument can make its result or gradient jump."""
    if node.op.effect or isinstance(node.op, Kernel):
        return False
    if not any(value.type and value.dtype.is_floating_point for value in node.inputs):
        return False
    gives_integers = any(v.type and not v.dtype.is_floating_point for v in node.outputs)
    return gives_integers or node.op.name in _RESULT_JUMPS | _GRADIENT_JUMPS


def _is_float(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def _choices(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Tensors that stay the same for as long as the operation breaks every tie the same way."""
    args = [item.detach() if isinstance(item, torch.Tensor) else item for item in args]
    if node.op.name in _GRADIENT_JUMPS:
        leaves = [item.requires_grad_() for item in args if _is_float(item)]
        with torch.enable_grad():
            return [torch.autograd.grad(node.op.run(*args, **kwargs).sum(), leaves[0])[0]]
    results = tensors_in(node.op.run(*args, **kwargs))
    return results if node.op.name in _RESULT_JUMPS else [r for r in results if not _is_float(r)]


class TieRecorder(Observer):
    """Keeps the arguments of the discontinuous operations, by their origin and shape."""

    def __init__(self) -> None:
        self.arguments: dict[tuple[Origin, torch.Size], list[torch.Tensor]] = defaultdict(list)

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_discontinuous(node):
            for tensor in filter(_is_float, args):
                for origin in node.origins:
                    self.arguments[origin, tensor.shape].append(tensor.detach())
        return node.op.run(*args, **kwargs)


class TieFollower(Observer):
    """Breaks near ties as the recorded program did. `ties` lists where that made a difference."""

    def __init__(self, recorder: TieRecorder, precision: torch.dtype) -> None:
        self._arguments, self._precision = recorder.arguments, precision
        self.ties: list[Node] = []

    def _counterpart(self, origin: Origin, own: torch.Tensor) -> torch.Tensor:
        """The recorded argument that equals `own` up to rounding, with `own`'s gradient."""
        recorded = self._arguments[origin, own.shape]
        verdicts = [
            compare(each.to(own), own, precision=self._precision) for each in recorded[:_LOOKAHEAD]
        ]
        close = [at for at, verdict in enumerate(verdicts) if verdict.matches]
        if not close:
            return own
        del recorded[: min(close, key=lambda at: verdicts[at].error)]
        followed = own.clone()
        followed.detach().copy_(recorded[0])
        return followed

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.origins and is_discontinuous(node):
            theirs = [self._counterpart(node.origins[0], x) if _is_float(x) else x for x in args]
            choices = (_choices(node, each, kwargs) for each in (args, theirs))
            if not all(map(torch.equal, *choices)):
                self.ties.append(node)
                args = theirs
        return node.op.run(*args, **kwargs)


def record_ties(profiling_run: ProfilingRun) -> TieRecorder | None:
    """Of the compiled forward pass. None if a near tie cannot be why it differs from eager."""
    program, captured = profiling_run.program, profiling_run.captured
    origins = {each for node in captured.nodes if is_discontinuous(node) for each in node.origins}
    if not origins or any(getattr(each, "rounds", False) for each in program.shared.transforms):
        return None

    def fused_ones(nodes: Sequence[Node]) -> set[int]:
        inner = [p for node in nodes if isinstance(node.op, Kernel) for p in node.op.region.nodes]
        found = {p.id for p in inner if is_discontinuous(p) and not origins.isdisjoint(p.origins)}
        return found | fused_ones(inner) if inner else found

    if fused_ones(program.forward_stages[-1].nodes):
        # Taken out of their kernels, they get arguments that can be seen.
        setup = program.setup
        program = trial_program(program, setup)
        unfused = setup.unfused | fused_ones(program.forward_stages[-1].nodes)
        program = program.with_setup(Setup.of(setup.executors, setup.transforms, unfused))
    recorder = TieRecorder()
    profiling_run.reset()
    run_trace(program.forward_stages[-1], profiling_run.detached_inputs(), recorder)
    return recorder
