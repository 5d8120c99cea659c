"""From a captured trace to something that runs. `PASSES` in `stages.py` lists the steps."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from thunderlab.autodiff.partitioner import Split
from thunderlab.capture import Differentiation
from thunderlab.executors.command_buffers.warming import warming
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.native import buffers
from thunderlab.executors.updates.early import noting_updates
from thunderlab.ir import Trace, Value, sizes_among, symbols_in
from thunderlab.passes.functionalization.functionalize import Overlaps
from thunderlab.passes.functionalization.reinplace import reversibly
from thunderlab.passes.liveness import Liveness
from thunderlab.runtime.autograd.function import Training
from thunderlab.runtime.autograd.lazy_backward import Backward
from thunderlab.runtime.autograd.modes import call_plainly, plainly
from thunderlab.runtime.setups import Setup
from thunderlab.runtime.stages import Lowered, PassContext, SharedStages
from thunderlab.runtime.store.entries import stored
from thunderlab.transforms.registry import Choice
from thunderlab.util import phases
from thunderlab.util.locks import reentrant_lock


def _with_sizes(run: Callable[..., Sequence[Any]], *inputs: Any, **options: Any) -> Sequence[Any]:
    with sizes_among(inputs):
        return run(*inputs, **options)


def _requiring_gradients(
    positions: Sequence[int], run: Callable[..., Sequence[Any]], *inputs: Any, **options: Any
) -> Sequence[Any]:
    """The graph has to lead to these inputs, whose flags the epilogue sets only afterwards."""
    waiting = [inputs[at].requires_grad_() for at in positions if not inputs[at].requires_grad]
    try:
        return run(*inputs, **options)
    finally:
        for tensor in waiting:
            tensor.requires_grad_(False)


class _WhenBuilt:
    """Stands for an attribute of a deferred program, which reading it builds."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, program: Program | None, owner: type) -> Any:
        if program is None:
            return self
        program.build()
        return vars(program)[self._name]


class Program:
    """A captured trace, compiled for a list of executors.

    Every forward stage takes the captured inputs first and returns the `output_count` results
    first. The stages from "gradients" up to the split take cotangents as well, and return
    gradients. From the split on, the further outputs are those `saved` for the backward pass.

    `run(*inputs)` is tied into autograd. Its results are fresh tensors in their types' layout.
    With `fallback`, torch runs a backward pass on which an executor fails.
    If it `is_deferred`, the passes that depend on the executors wait until something needs them.
    If it `is_from_disk`, they wait until its stages are asked for, and what they make then takes
    the place of what was loaded. `seconds` is the time until it could first run.
    """

    run: Callable[..., Sequence[Any]] = cast("Any", _WhenBuilt())
    final: Trace = cast("Any", _WhenBuilt())  # The forward trace that runs.
    backward: Backward | None = cast("Any", _WhenBuilt())
    saved: tuple[int, ...] = cast("Any", _WhenBuilt())

    def __init__(
        self,
        captured: Trace,
        *,
        differentiation: Differentiation,
        overlaps: Overlaps = (),
        executors: tuple[str, ...],
        transforms: Sequence[Choice] = (),
        unfused: frozenset[int] = frozenset(),
        fallback: bool = False,
        is_deferred: bool = False,
    ) -> None:
        started = time.perf_counter()
        self._fallback, self._lock = fallback, reentrant_lock()
        self.differentiation, self._is_deterministic = differentiation, is_deterministic()
        self.output_count = len(captured.outputs)
        self._stages: list[Trace] = []
        self._training: Training | None = None
        self.is_from_disk = False
        setup = Setup.of(executors, transforms, unfused)
        self._share(captured, overlaps, setup)
        self.setup, self.executors, self.unfused = setup, setup.executors, setup.unfused
        self.is_deferred, self.seconds = True, time.perf_counter() - started
        if not is_deferred:
            self.build()
        if not Liveness(captured).is_negligible:
            buffers.release_with(captured)

    def build(self) -> None:
        with self._lock, phases.compiling():
            if self.is_deferred:
                started = time.perf_counter() - self.seconds
                self.is_from_disk = call_plainly(self._load_or_compile, ())
                self.is_deferred, self.seconds = False, time.perf_counter() - started

    @property
    def forward_stages(self) -> list[Trace]:
        """Ask for them before `backward`, whose values are then theirs."""
        if not self._stages:
            self.build()
            with self._lock, phases.compiling():
                if not self._stages:
                    call_plainly(self._replace_loaded, ())
        return self._stages

    def _share(self, captured: Trace, overlaps: Overlaps, setup: Setup) -> None:
        steps, is_deterministic = setup.early_steps, self._is_deterministic
        arguments = captured, self.differentiation, overlaps, steps, is_deterministic
        self.shared: SharedStages = call_plainly(SharedStages, arguments)
        self.is_random = self.shared.is_random
        self.written_inputs = self.shared.written

    def with_setup(self, setup: Setup) -> Program:
        """The same capture, compiled otherwise. A node that both have keeps its id."""
        started, shared, other = time.perf_counter(), self.shared, copy.copy(self)
        if setup.early_steps != shared.transforms:
            other._share(shared.captured, shared.overlaps, setup)
            exits = [[len(each.exits) for each in s.segments] for s in (shared, other.shared)]
            if exits[0] == exits[1]:
                other.shared.patterns_seen[:] = shared.patterns_seen
        other.setup, other.executors, other.unfused = setup, setup.executors, setup.unfused
        call_plainly(other._compile, ())
        other.is_deferred = other.is_from_disk = False
        other.seconds = time.perf_counter() - started
        return other

    def with_executors(
        self, executors: tuple[str, ...], unfused: frozenset[int] = frozenset()
    ) -> Program:
        return self.with_setup(Setup.of(executors, self.setup.transforms, unfused))

    def _run_passes(self) -> tuple[list[Trace], Lowered]:
        shared, executors = self.shared, self.setup.available
        lowered = shared.lowered(executors)
        stages = list(lowered.forward)
        saved = frozenset(range(self.output_count, len(stages[-1].outputs)))
        context = PassContext(shared, executors=executors, unfused=self.unfused, saved=saved)
        return stages + context.run(stages[-1], "forward", "claiming", "final"), lowered

    def _compile(self, *, uses_disk: bool = False) -> None:
        stages, lowered = self._run_passes()
        self._assemble(stages[-1], lowered, uses_disk)
        self._stages = stages

    def _load_or_compile(self) -> bool:
        """Returns whether it was loaded."""
        stages: list[Trace] = []
        lowered = None

        def run_passes() -> tuple[Trace, Split | None]:
            nonlocal stages, lowered
            stages, lowered = self._run_passes()
            return stages[-1], lowered.split

        (final, split), is_loaded = stored(self.shared, self.setup, "forward", run_passes)
        if is_loaded or lowered is None:
            stages, lowered = [], Lowered([], split)
        self._assemble(final, lowered, uses_disk=True)
        self._stages = stages
        return is_loaded

    def _replace_loaded(self) -> None:
        loaded = self._training
        self._compile(uses_disk=True)
        if loaded is not None and self._training is not None:
            self._training.take_over_from(loaded)

    def _assemble(self, final: Trace, lowered: Lowered, uses_disk: bool) -> None:
        shared, executors = self.shared, self.setup.available
        context = PassContext(shared, executors=executors, unfused=self.unfused)
        forward, backward = warming(context.runnable(final), reversibly, executors), None
        forward = noting_updates(final, forward)
        if lowered.split is None:
            self._training, run = None, plainly(forward)
        else:
            backward = Backward(shared, lowered, self.setup, self._fallback, uses_disk=uses_disk)
            self._training = Training(shared, forward, backward)
            run = self._training.run
            if toggled := self.differentiation.toggled:
                run = functools.partial(_requiring_gradients, toggled, run)
        if symbols_in(shared.captured.inputs, shared.captured.nodes):
            run = functools.partial(_with_sizes, run)
        self.saved = tuple(range(self.output_count, len(final.outputs)))
        self.final, self.backward, self.run = final, backward, run

    def backward_stages(self) -> list[Trace]:
        """The backward pass for the cotangents last seen, compiled now if it has not run yet.

        All its stages have the same inputs, and their gradients in the same positions.
        """
        return self.backward.stages() if self.forward_stages and self.backward else []

    def backward_arguments(
        self, stage: Trace, forward_outputs: Sequence[Any], cotangent: Callable[[Value], Any]
    ) -> list[Any]:
        """The arguments for a backward stage, from what a forward stage after the split returned.

        `cotangent` makes a tensor of a value's type.
        """
        parts = () if self.backward is None else self.backward.split.parts
        saved = {v: p for part in parts for v, p in zip(part.saved_inputs, part.saved, strict=True)}
        return [forward_outputs[saved[v]] if v in saved else cotangent(v) for v in stage.inputs]
