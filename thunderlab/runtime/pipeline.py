"""From a captured trace to something that runs."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

from thunderlab.executors.registry import executor_named, resolve
from thunderlab.ir import Trace, Value
from thunderlab.runtime.annotation import annotated
from thunderlab.runtime.autograd import Training
from thunderlab.runtime.autograd_backward import Backward
from thunderlab.runtime.modes import call_plainly
from thunderlab.runtime.stages import SharedStages, Transform, claimed_stages
from thunderlab.transforms.free_values import free_values
from thunderlab.transforms.gather_checks import gather_checks
from thunderlab.transforms.lay_out_outputs import lay_out_outputs
from thunderlab.transforms.pure_values import Overlaps


class Program:
    """A captured trace, compiled for a list of executors.

    Every forward stage takes the captured inputs first and returns the `output_count` results
    first. The stages from "gradients" up to the split take cotangents as well, and return
    gradients. From the split on, the further outputs are those `saved` for the backward pass.

    `run(*inputs)` is tied into autograd. Its results are fresh tensors in their types' layout.
    With `fallback`, torch runs a backward pass on which an executor fails.
    """

    run: Callable[..., Sequence[Any]]

    def __init__(
        self,
        captured: Trace,
        *,
        differentiable_inputs: tuple[bool, ...],
        differentiable_outputs: tuple[bool, ...],
        overlaps: Overlaps = (),
        executors: tuple[str, ...],
        transforms: Sequence[Transform] = (),
        unfused: frozenset[int] = frozenset(),
        fallback: bool = False,
    ) -> None:
        started = time.perf_counter()
        self._fallback = fallback
        self.differentiable_inputs = differentiable_inputs
        self.differentiable_outputs = differentiable_outputs
        self.output_count = len(captured.outputs)
        arguments = (captured, differentiable_inputs, differentiable_outputs, overlaps, transforms)
        self.shared: SharedStages = call_plainly(SharedStages, arguments)
        self.is_random = self.shared.is_random
        self.written_inputs = self.shared.written
        call_plainly(self._compile, (executors, unfused, started))

    def with_executors(
        self, executors: tuple[str, ...], unfused: frozenset[int] = frozenset()
    ) -> Program:
        """The same program on other executors. A node that both have keeps its id."""
        other = copy.copy(self)
        call_plainly(other._compile, (executors, unfused, time.perf_counter()))
        return other

    def _compile(self, names: tuple[str, ...], unfused: frozenset[int], started: float) -> None:
        shared = self.shared
        self.executors, self.unfused = resolve(names), frozenset(unfused)
        executors = [e for e in map(executor_named, self.executors) if not e.unavailable_reason()]
        lowered = shared.lowered(executors)
        stages = list(lowered.forward)
        self.saved = tuple(range(self.output_count, len(stages[-1].outputs)))
        if (gathered := gather_checks(stages[-1])) is not stages[-1]:
            stages.append(gathered)
        stages += claimed_stages(stages[-1], executors, self.unfused, frozenset(self.saved))
        stages.append(lay_out_outputs(stages[-1], shared.declared))
        stages.append(free_values(stages[-1]))
        self.forward_stages = stages

        forward = annotated(stages[-1]).to_callable()
        self.backward = None
        if lowered.split is None:
            self.run = lambda *inputs: call_plainly(forward, inputs)
        else:
            self.backward = Backward(shared, lowered, executors, self.unfused, self._fallback)
            self.run = Training(shared, lowered.forward[-1], forward, self.backward).run
        self.seconds = time.perf_counter() - started

    def backward_stages(self) -> list[Trace]:
        """The backward pass for the cotangents last seen, compiled now if it has not run yet.

        All its stages have the same inputs, and their gradients in the same positions.
        """
        return [] if self.backward is None else self.backward.stages()

    def backward_arguments(
        self, stage: Trace, forward_outputs: Sequence[Any], cotangent: Callable[[Value], Any]
    ) -> list[Any]:
        """The arguments for a backward stage, from what a forward stage after the split returned.

        `cotangent` makes a tensor of a value's type.
        """
        parts = () if self.backward is None else self.backward.split.parts
        saved = {v: p for part in parts for v, p in zip(part.saved_inputs, part.saved, strict=True)}
        return [forward_outputs[saved[v]] if v in saved else cotangent(v) for v in stage.inputs]
