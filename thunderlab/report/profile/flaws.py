"""Follows NaN and infinity through a replay, to the operation or the input where they begin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.autodiff.step_parts import is_gradient
from thunderlab.ir import Kind, Node, Value
from thunderlab.ir.interpreter import Observer, run_trace
from thunderlab.report import schema
from thunderlab.report.profile.numerics import largest_magnitude
from thunderlab.report.profile.profiling_run import ProfilingRun
from thunderlab.report.profile.trial_traces import trial_program
from thunderlab.runtime.setups import Setup
from thunderlab.util.trees import leaves, tensors_in


@dataclass(frozen=True)
class Culprit:
    node: Node
    phase: schema.Phase
    what: str
    # For a kernel, the operation inside it whose result is wrong.
    part: Node | None = None


def place_of(node: Node, phase: schema.Phase) -> str:
    origin = node.origins[0] if node.origins else None
    text = f"{node.op.name} in the backward pass" if phase == "backward" else node.op.name
    if origin is not None and origin.module:
        path, kind = origin.modules[-1]
        text += f", in layer {path} ({kind})" if path.isdigit() else f", in {path}"
    if origin is not None and origin.line is not None:
        text += f" ({origin.line.place})"
    return text


def flaw_of(item: Any) -> str:
    if not isinstance(item, torch.Tensor) or not (item.is_floating_point() or item.is_complex()):
        return ""
    peak = largest_magnitude(item.detach())
    return "NaN" if math.isnan(peak) else "infinity" if math.isinf(peak) else ""


class _FlawTracker(Observer):
    """Remembers, for each storage that holds NaN or infinity, the node where that began.

    Infinities that the program spells out, as masks do, are not flaws until they turn into NaN.
    """

    def __init__(self) -> None:
        self.culprits: list[Culprit] = []
        self._causes: dict[int, Culprit] = {}

    def cause_of(self, tensors: Sequence[torch.Tensor]) -> Culprit | None:
        causes = [self._causes.get(_address(tensor)) for tensor in tensors if flaw_of(tensor)]
        return min(filter(None, causes), key=self.culprits.index, default=None)

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = leaves([*args, *kwargs.values()])
        returned = node.op.run(*args, **kwargs)
        if node.op.kind is Kind.VIEW and self._shares_memory(returned, args[0]):
            return returned
        for tensor in tensors_in(args[0] if node.op.kind is Kind.WRITE else returned):
            cause = None
            if flaw := flaw_of(tensor):
                cause = self.cause_of(tensors_in(arguments))
                spelled = {
                    flaw_of(torch.tensor(x, dtype=torch.float64))
                    for x in arguments
                    if isinstance(x, float)
                }
                if cause is None and spelled.union(map(flaw_of, arguments)).isdisjoint(
                    {flaw, "NaN"}
                ):
                    phase = "backward" if is_gradient(node) else self.phase
                    self.culprits.append(cause := Culprit(node, phase, flaw))
            if cause is None:
                self._causes.pop(_address(tensor), None)
            else:
                self._causes[_address(tensor)] = cause
        return returned

    @staticmethod
    def _shares_memory(view: Any, base: Any) -> bool:
        return isinstance(view, torch.Tensor) and _address(view) == _address(base)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


@dataclass(frozen=True)
class Flaws:
    """`cause` makes one that reaches a result. `first` is the first to make any."""

    results: list[str]
    cause: Culprit | None
    first: Culprit | None


def follow_flaws(profiling_run: ProfilingRun, *, in_gradients: bool) -> Flaws:
    """Among the operations that the user wrote, which torch runs one by one."""
    tracker = _FlawTracker()
    profiling_run.reset()
    is_whole_step = profiling_run.program.shared.takes_gradients
    if in_gradients or is_whole_step:
        setup = Setup.of(["torch"], profiling_run.program.setup.transforms, ())
        plain = ProfilingRun(trial_program(profiling_run.program, setup), profiling_run.originals)
        outputs, results = plain.stepwise(tracker)
        if is_whole_step:
            results += [*outputs, *(plain.inputs[at] for at in plain.program.written_inputs)]
    else:
        written = [profiling_run.inputs[at] for at in profiling_run.program.written_inputs]
        results = [*run_trace(profiling_run.captured, profiling_run.inputs, tracker), *written]
    tensors = tensors_in(results)
    found = [*filter(None, map(flaw_of, tensors))]
    flaws = Flaws(found, tracker.cause_of(tensors), next(iter(tracker.culprits), None))
    profiling_run.reset()
    return flaws


def flawed_input(profiling_run: ProfilingRun) -> tuple[Value, Any, Culprit] | None:
    """One that holds NaN, or else infinity, with the first operation that reads it."""
    users = profiling_run.captured.users()
    found = [
        (value, item, Culprit(users[value][0], "forward", flaw))
        for value, item in zip(profiling_run.captured.inputs, profiling_run.originals, strict=True)
        if users.get(value) and (flaw := flaw_of(item))
    ]
    return min(found, key=lambda each: each[2].what != "NaN", default=None)
