"""Compiles the backward pass when it is first run, for the cotangents that are present."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

from thunderlab.autodiff.partitioner import BackwardPart
from thunderlab.autodiff.prune_backward import Pattern, Patterns, absent_values
from thunderlab.executors.command_buffers.warming import warming
from thunderlab.ir import Node, Trace, Value
from thunderlab.passes.free_values import free_values
from thunderlab.runtime.autograd.modes import autocast_enabled, call_plainly
from thunderlab.runtime.setups import Setup
from thunderlab.runtime.stages import Lowered, PassContext, SharedStages
from thunderlab.runtime.store.entries import stored
from thunderlab.runtime.usage import Usage
from thunderlab.util import phases
from thunderlab.util.dependencies import forbid_storing
from thunderlab.util.interrupts import pass_on_interrupt
from thunderlab.util.locks import reentrant_lock

# Takes a list of a segment's saved values and cotangents, and empties it.
SegmentFunction = Callable[[list[Any]], tuple[Any, ...]]
BackwardWrapper = Callable[[SegmentFunction, str, bool], SegmentFunction]

_wrappers: list[BackwardWrapper] = []


def register_backward_wrapper(wrap: BackwardWrapper) -> None:
    """What `wrap(function, name, just_compiled)` returns is run for a segment's backward."""
    _wrappers.append(wrap)


class Backward:
    """A program's backward pass: one function for each segment and set of cotangents present."""

    def __init__(
        self,
        shared: SharedStages,
        lowered: Lowered,
        setup: Setup,
        fallback: bool,
        *,
        uses_disk: bool,
    ) -> None:
        assert lowered.split is not None
        self.split = lowered.split
        self._shared, self._lowered = shared, lowered
        self._context = PassContext(
            shared,
            split=self.split,
            executors=setup.available,
            unfused=setup.unfused,
            is_backward=True,
        )
        self._setup, self._fallback, self._uses_disk = setup, fallback, uses_disk
        self._loaded: set[tuple[int, Pattern | None]] = set()  # Until their stages are asked for.
        self.seconds = 0.0  # That calls have waited for it, loaded or compiled.
        self._stages: dict[Patterns, list[Trace]] = {}
        self._functions: list[dict[Pattern, SegmentFunction]] = [{} for _ in shared.segments]
        self._unclaimed: dict[tuple[int, Pattern], SegmentFunction] = {}
        self._lock = reentrant_lock()
        self.usage: Usage | None = None  # Its time counts for the latest real forward call.

    def function(self, segment: int, pattern: Pattern) -> SegmentFunction:
        """What to give to `run`."""
        self._shared.patterns_seen[segment] = pattern
        known = self._functions[segment]
        if is_new := pattern not in known:
            self._compile_from(segment, pattern)
        function = known[pattern]
        for wrap in _wrappers:
            function = wrap(function, self._shared.captured.name, is_new)
        return function

    def in_torch(self, segment: int, pattern: Pattern) -> SegmentFunction:
        """As `function`, for cotangents that `vmap` has batched, which no kernel can read."""
        with self._lock, phases.compiling():
            if (segment, pattern) not in self._unclaimed:
                pruned = self._shared.pruned(self._lowered, self._alone(segment, pattern))[-1]
                own = _part_of(pruned, self.split.parts[segment])
                assert own is not None
                self._unclaimed[segment, pattern] = _consuming(free_values(own, inputs=True))
        return self._unclaimed[segment, pattern]

    def _alone(self, segment: int, pattern: Pattern) -> Patterns:
        return tuple(pattern if at == segment else None for at in range(len(self._functions)))

    def _compile_from(self, segment: int, pattern: Pattern) -> None:
        """Those that will follow are compiled with it, so their kernels build in parallel."""
        known, exits = self._functions[segment], self._shared.segments[segment].exits
        with self._lock, phases.compiling():
            expected = self._following({v for v, p in zip(exits, pattern, strict=True) if p})
            pairs = zip(expected, self._functions, strict=True)
            self._load_or_compile(tuple(None if each in done else each for each, done in pairs))
            if pattern not in known:
                self._load_or_compile(self._alone(segment, pattern))

    def run(self, function: SegmentFunction, saved: list[Any]) -> tuple[Any, ...]:
        """Autograd calls it with gradients off. `phases.running_time()` is spelled out."""
        started = perf_counter() - phases.thread.compile_seconds
        gradients = call_plainly(function, (saved,)) if autocast_enabled() else function(saved)
        if self.usage is not None:
            self.usage.backward_seconds += perf_counter() - phases.thread.compile_seconds - started
        return gradients

    def stages(self) -> list[Trace]:
        """For the cotangents last seen. Before any: for the scalar outputs, or else for all."""
        shared = self._shared
        patterns = tuple(shared.patterns_seen)
        if not any(patterns):
            tensors = set(shared.results)
            patterns = self._following({value for value in tensors if not value.ndim} or tensors)
        with self._lock:
            if any(patterns) and patterns not in self._stages:
                stages, traces = self._compile(patterns)
                self._install(patterns, traces)
                self._stages[patterns] = stages
            return self._stages.get(patterns, [])

    def _following(self, seeded: set[Value]) -> Patterns:
        """What each segment will be given, if only these values get a gradient from outside."""
        present, patterns = set(seeded), []
        for segment, part in zip(self._shared.segments[::-1], self.split.parts[::-1], strict=True):
            pattern = tuple(value in present for value in segment.exits)
            patterns.append(pattern if any(pattern) else None)
            if any(pattern):
                absent = {None, *absent_values(part, pattern)}
                pairs = zip(segment.entries, self.split.backward.outputs[part.outputs], strict=True)
                present.update(entry for entry, gradient in pairs if gradient not in absent)
        return tuple(reversed(patterns))

    def _claimed(self, trace: Trace) -> list[Trace]:
        try:
            return self._context.run(trace, "claiming")
        except Exception as error:
            pass_on_interrupt(error)
            # The forward pass has run, so it is too late to run the call natively.
            if not self._fallback:
                raise
            forbid_storing()
            warnings.warn(
                f"compiling the backward pass of `{self._shared.captured.name}` raised {error!r}, "
                "so torch runs it. This is a fault in thunderlab. Please report it.",
                RuntimeWarning,
                stacklevel=2,
            )
            in_torch = dataclasses.replace(self._context, executors=self._context.executors[-1:])
            return in_torch.run(trace, "claiming")

    def _load_or_compile(self, patterns: Patterns) -> None:
        """No segment has a function for its pattern yet."""
        if patterns in self._stages or not any(patterns):
            return
        stages: list[Trace] = []

        def run_passes() -> dict[int, Trace]:
            stages[:], traces = self._compile(patterns)
            return traces

        started = perf_counter()
        if self._uses_disk:
            more = self.split, patterns
            traces, is_loaded = stored(self._shared, self._setup, more, run_passes)
        else:
            traces, is_loaded = run_passes(), False
        self._install(patterns, traces)
        self.seconds += perf_counter() - started
        if is_loaded:
            self._loaded.update((segment, patterns[segment]) for segment in traces)
        else:  # Last, as after an interrupt it would pass for a sign that the functions exist.
            self._stages[patterns] = stages

    def _compile(self, patterns: Patterns) -> tuple[list[Trace], dict[int, Trace]]:
        """The stages, and the final trace of each segment that has no function, or a loaded one."""
        stages = list(self._shared.pruned(self._lowered, patterns))
        stages += call_plainly(self._claimed, (stages[-1],))
        claimed = stages[-1]
        stages += self._context.run(claimed, "final")

        traces = {}
        for segment, (part, pattern) in enumerate(zip(self.split.parts, patterns, strict=True)):
            is_known = pattern in self._functions[segment]
            if pattern is None or (is_known and (segment, pattern) not in self._loaded):
                continue
            if len(patterns) == 1:
                traces[segment] = stages[-1]
            elif (own := _part_of(claimed, part)) is not None:  # Else it is compiled by itself.
                traces[segment] = self._context.run(own, "final")[-1]
        return stages, traces

    def _install(self, patterns: Patterns, traces: dict[int, Trace]) -> None:
        for segment, own in traces.items():
            pattern = patterns[segment]
            assert pattern is not None
            runnable, executors = self._context.runnable(own), self._context.executors
            self._functions[segment][pattern] = warming(
                runnable, _consuming, executors, consume=True
            )
            self._loaded.discard((segment, pattern))


def _consuming(trace: Trace) -> SegmentFunction:
    return trace.to_callable(consume=True)


def _part_of(trace: Trace, part: BackwardPart) -> Trace | None:
    """One segment's share of a backward trace. None if a kernel spans it and another."""
    inputs, outputs = (*part.saved_inputs, *part.cotangents), trace.outputs[part.outputs]
    nodes: set[Node] = set()
    given, pending = set(inputs), [value for value in outputs if value is not None]
    while pending:
        value = pending.pop()
        if value.producer is None:
            if value not in given:
                return None
        elif value.producer not in nodes:
            nodes.add(value.producer)
            pending += value.producer.inputs
    return Trace(trace.name, inputs, tuple(filter(nodes.__contains__, trace.nodes)), outputs)
