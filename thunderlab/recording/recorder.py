"""Watches one thread while a cell or a `record` block runs, and keeps what it saw."""

from __future__ import annotations

import functools
import gc
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from thunderlab.distributed import activity
from thunderlab.ir import SourceLine
from thunderlab.recording import finite, torch_hooks
from thunderlab.recording.nan_watch import Cause, FirstNan, NanChecks, NanWatch, Sighting
from thunderlab.recording.stacks import StackSampler, callers
from thunderlab.recording.steps import StepCounter, reads_gradients
from thunderlab.recording.timeline import Timeline
from thunderlab.runtime import usage
from thunderlab.runtime.cache_entry import CacheEntry, Event
from thunderlab.runtime.compiled import Args, CompiledFunction, Kwargs
from thunderlab.runtime.usage import Usage
from thunderlab.util import phases
from thunderlab.util.phases import Phase, PhaseClock

MAX_MARKS = 200
MAX_CALLS = 4096


class Call(NamedTuple):
    """A compilation, and the real calls of it that are being looked at."""

    function: CompiledFunction
    cache_entry: CacheEntry
    usage: Usage


class Mark(NamedTuple):
    """A compilation or a fallback. A function's first compilation has no event."""

    step: int
    function: str
    event: Event | None


@dataclass(frozen=True)
class Recording:
    started: float
    error: type[BaseException] | None
    timeline: Timeline
    step_ends_at: Literal["optimizer", "call"]
    calls: list[Call]
    optimizer_calls: set[int]  # the ids of their usages
    compiled_seconds: float
    marks: list[Mark]
    samples: Counter[tuple[Phase, SourceLine | None]]
    loader_workers: int | None  # the fewest of any data loader
    first_nan: FirstNan | None
    nan_checks: NanChecks


class _OpenStep(NamedTuple):
    """An optimizer's step in progress: its place on the clock's stack, and its frame."""

    place: int
    frame: FrameType


class _StepLimit(NamedTuple):
    steps: int
    finish: Callable[[], None]
    waits_for_optimizer: bool = False


class _Closure:
    """An optimizer's closure, whose time is not the optimizer's."""

    def __init__(self, closure: Callable[[], Any]) -> None:
        self._closure = closure

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with phases.in_phase("other"):
            return self._closure(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_closure"], name)


class Recorder:
    """The observer of one thread's compiled calls, loaders, backward passes and optimizers."""

    def __init__(self, explain: Callable[[Sighting], Cause], catch_nan: bool) -> None:
        finite.scanner()  # Built before the clock starts, as it is no part of the run.
        self._started = time.time()
        self._clock = PhaseClock()
        self._steps = StepCounter(self._clock, self._restart_steps)
        self._watch = NanWatch(functools.partial(self._unrecorded, explain), catch_nan)
        self._calls: dict[int, Call] = {}
        self._marks: list[Mark] = []
        self._fallbacks: set[tuple[str, Event]] = set()
        self._optimizer_calls: set[int] = set()
        self._backward_seconds: dict[Usage, float] = {}  # as far as they have been charged
        self._loader_workers: set[int] = set()
        self._compiled_seconds = 0.0
        self._limit: _StepLimit | None = None
        # Of the calls in progress.
        self._depth = 0
        self._place = 0  # of the innermost, on the clock's stack
        self._updated: int | None = None  # the weight that it has updated
        self._random_state: torch.Tensor | None = None
        self._optimizer: _OpenStep | None = None

        self._outer = usage.thread.observer, phases.thread.clock
        self._cleanup = ExitStack()
        self._cleanup.enter_context(torch_hooks.patch)
        self._sampler = StackSampler(self._clock)
        self._cleanup.callback(self._sampler.stop)
        activity.join(self)  # Its log measures the waits for other ranks.
        self._cleanup.callback(activity.leave, self)
        usage.thread.observer, phases.thread.clock = self, self._clock

    def finish(self, error: BaseException | None, variables: Mapping[str, Any]) -> Recording:
        """`variables` are those of the recorded code."""
        self._clock.leave(1)
        seconds = self._clock.lap()
        try:
            self._watch.finish(self._steps.current, error, variables)
        finally:
            usage.thread.observer, phases.thread.clock = self._outer
            self._cleanup.close()
        timeline = self._steps.finish(seconds)
        for call in self._calls.values():
            call.usage.close()
        if (outer := phases.thread.clock) is not None:
            outer.reassign(timeline.total().seconds)
        return Recording(
            self._started,
            None if error is None else type(error),
            timeline,
            "optimizer" if self._steps.has_optimizer else "call",
            list(self._calls.values()),
            self._optimizer_calls,
            self._compiled_seconds,
            self._marks,
            self._sampler.counts,
            min(self._loader_workers, default=None),
            self._watch.found,
            self._watch.checks,
        )

    def _unrecorded(self, explain: Callable[[Sighting], Cause], sighting: Sighting) -> Cause:
        self._steps.is_steady = False
        place = self._clock.enter("other")
        usage.thread.observer = phases.thread.clock = None
        try:
            return explain(sighting)
        finally:
            usage.thread.observer, phases.thread.clock = self, self._clock
            self._clock.leave(place)

    def limit(self, steps: int, finish: Callable[[], None]) -> None:
        """`finish` is called where the step after the last would start, and must end the run."""
        self._limit = _StepLimit(steps, finish)

    def _ends_at_the_limit(self) -> bool:
        limit, steps = self._limit, self._steps
        if limit is None or steps.current < limit.steps:
            return False
        # Calls before an optimizer's first step, as in accumulating gradients, are part of step 0.
        if not steps.has_optimizer:
            with self.paused():
                waits = limit.waits_for_optimizer or _is_there_an_optimizer()
            if waits:
                self._limit = limit._replace(waits_for_optimizer=True)
                return False
        self._limit = None
        limit.finish()
        return True

    @property
    def is_compiling_backward(self) -> bool:
        return {"backward", "compile"} <= set(self._clock.stack)

    def paused(self) -> AbstractContextManager[None]:
        return self._clock.paused()

    def _restart_steps(self) -> None:
        self._marks = [mark._replace(step=0) for mark in self._marks]
        self._watch.restart_steps()

    def _is_between_phases(self) -> bool:
        """If not, loading data or calling a model is a part of the phase in progress."""
        if self._optimizer is not None and self._clock.stack[-1] == "optimizer":
            self._notice_failed_step()
        return self._clock.stack[-1] == "other"

    def _notice_failed_step(self) -> None:
        """torch calls no hook when a step raises."""
        assert self._optimizer is not None
        depth, step = self._optimizer
        if step not in callers():
            self._clock.leave(depth)
            self._optimizer = None

    def around_module(self, module: Any, method: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._around_forward(id(module), _call_natively, method, args, kwargs)

    def around_call(self, function: CompiledFunction, call: Callable[..., Any], *args: Any) -> Any:
        if function.is_optimizer:
            return call(*args)
        entries = function.cache_entries
        is_random = not entries or any(each.program.is_random for each in entries)
        self._random_state = torch.get_rng_state() if is_random else None
        return self._around_forward(id(function), call, *args)

    def _around_forward(
        self, callee: int, call: Callable[..., Any], target: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """The call is a forward pass, unless it turns out to be an update or to run natively."""
        if not self._is_between_phases():
            return call(target, args, kwargs)
        steps, is_module = self._steps, _is_module(target)
        is_outermost = not self._depth and self._optimizer is None
        if is_outermost and not steps.has_optimizer:
            steps.call_starts(callee, is_module, lambda: _has_graph((*args, *kwargs.values())))
        if self._limit and is_outermost and self._ends_at_the_limit():
            return call(target, args, kwargs)
        place, self._updated = self._clock.enter("forward"), None
        outer, self._place = self._place, place
        self._depth += 1
        has_run = True
        try:
            return call(target, args, kwargs)
        except BaseException as error:  # A cell's statement may decline to run.
            has_run = isinstance(error, Exception | KeyboardInterrupt)
            raise
        finally:
            self._depth, self._place = self._depth - 1, outer
            self._clock.leave(place)
            if (updated := self._updated) is not None:
                self._updated = None
                steps.optimizer_ends(updated)
            elif has_run:
                if is_module:
                    steps.work_starts()
                if is_outermost:
                    steps.call_ends(callee, is_module)

    def served(
        self,
        function: CompiledFunction,
        cache_entry: CacheEntry,
        inputs: Any,
        outputs: Any,
        seconds: float,
    ) -> None:
        stack, key = self._clock.stack, cache_entry.usage.id
        is_whole_step = cache_entry.program.shared.takes_gradients
        if key not in self._calls and len(self._calls) < MAX_CALLS:
            self._calls[key] = Call(function, cache_entry, cache_entry.usage)
            if cache_entry.program.backward is not None:
                self._backward_seconds[cache_entry.usage] = 0.0
            updates = not is_whole_step and _updated_weight(cache_entry, inputs) is not None
            if function.is_optimizer or updates:
                self._optimizer_calls.add(key)
        self._charge(key, 1, seconds)
        if is_whole_step and self._is_in_its_call():
            self._steps.work_starts()
            self._watch.stepped(
                self._steps.current, cache_entry, inputs, outputs, self._random_state
            )
            if _ends_a_step(cache_entry):
                self._updated = key
        elif stack[-1] == "forward":
            if key in self._optimizer_calls:  # A captured step, or one by hand, calls no hook.
                stack[-1], self._updated = "optimizer", _updated_weight(cache_entry, inputs)
            else:
                step = self._steps.current
                self._watch.called(step, cache_entry, inputs, outputs, self._random_state)

    def _is_in_its_call(self) -> bool:
        """Whether the present phase is that of a call, and not of the loader or step around it."""
        return bool(self._depth) and self._place == len(self._clock.stack) - 1

    def phase_starts(self, phase: Phase) -> None:
        if self._is_in_its_call():
            self._clock.leave(self._place)
            self._clock.enter(phase)

    def update_starts(self, losses: Sequence[Any], gradients: Sequence[Any], written: Any) -> None:
        if self._is_in_its_call():
            self._watch.update_starts(self._steps.current, losses, gradients, written)

    def _charge(self, key: int, calls: int, seconds: float) -> None:
        if self._clock.stack[-1] != "data":
            self._compiled_seconds += seconds
        self._steps.charge(key, calls, seconds)

    def compiled(self, function: CompiledFunction, cause: Event | None) -> None:
        self.mark(function.name, cause)

    def fell_back(self, function: CompiledFunction, event: Event, target: Any) -> None:
        stack = self._clock.stack
        if not _is_module(target) and stack[-2:] == ["other", "forward"]:
            stack[-1] = "other"  # It may be a whole training step, whose parts count by themselves.
        if not event.at_wrapper:
            self.mark(function.name, event)

    def mark(self, function: str, event: Event | None) -> None:
        if event is not None and event.kind != "recompile":
            if (function, event) in self._fallbacks:
                return
            self._fallbacks.add((function, event))
        if len(self._marks) < MAX_MARKS:
            self._marks.append(Mark(self._steps.current, function, event))

    def around_loading(self, load: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if isinstance(args[0], torch.utils.data.DataLoader):
            self._loader_workers.add(args[0].num_workers)
        if not self._is_between_phases():
            return load(*args, **kwargs)
        self._steps.work_starts()
        if not self._depth and self._optimizer is None:
            self._steps.batch_starts()
            if self._limit and self._ends_at_the_limit():
                return load(*args, **kwargs)
        place = self._clock.enter("data")
        try:
            return load(*args, **kwargs)
        finally:
            self._clock.leave(place)

    def around_waiting(self, wait: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._clock.stack[-1] == "compile":  # Autotuning waits too.
            return wait(*args, **kwargs)
        with phases.in_phase("waiting"):
            return wait(*args, **kwargs)

    def around_scaling(self, scale: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A scaler lets gradients overflow on purpose, and skips those steps."""
        self._watch.checks.scaled_loss |= args[0].is_enabled()
        return scale(*args, **kwargs)

    def around_rescaling(self, update: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A step that the scaler skipped is a step all the same."""
        if not self._steps.has_just_ended:
            self._steps.optimizer_ends(id(args[0]))
        return update(*args, **kwargs)

    def around_backward(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        clock = self._clock
        if clock.stack[-1] in ("backward", "data", "compile"):
            return run(*args, **kwargs)
        self._steps.work_starts()
        self._watch.backward_starts(self._steps.current, args[0])
        place, phases.lent = clock.enter("backward"), clock
        try:
            gradients = run(*args, **kwargs)
        finally:
            phases.lent = None
            clock.leave(place)
            for each, before in self._backward_seconds.items():
                if each.backward_seconds != before:
                    self._charge(each.id, 0, each.backward_seconds - before)
                    self._backward_seconds[each] = each.backward_seconds
        returned = None if kwargs.get("accumulate_grad") else gradients
        self._watch.backward_ends(self._steps.current, args[0], returned, is_retained=args[2])
        return gradients

    def optimizer_starts(
        self, optimizer: torch.optim.Optimizer, args: Args, kwargs: Kwargs, step: FrameType
    ) -> tuple[Args, Kwargs] | None:
        """`step` is the frame that calls the hooks. Returns the arguments to go on with."""
        if self._optimizer is not None:
            self._notice_failed_step()
        if self._optimizer is not None:
            return None  # One optimizer wraps another.
        self._watch.optimizer_starts(self._steps.current, optimizer)
        self._optimizer = _OpenStep(self._clock.enter("optimizer"), step)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _Closure(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], _Closure(args[1])), kwargs
        return None

    def optimizer_ends(self, optimizer: torch.optim.Optimizer, step: FrameType) -> None:
        if self._optimizer is not None and self._optimizer.frame is step:
            self._clock.leave(self._optimizer.place)
            self._optimizer = None
            self._steps.optimizer_ends(id(optimizer))


def _call_natively(method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return method(*args, **kwargs)


def _is_there_an_optimizer() -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())


def _is_module(target: Any) -> bool:
    return isinstance(getattr(target, "__self__", target), torch.nn.Module)


def _has_graph(arguments: Args) -> bool:
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in arguments)


def _updated_weight(cache_entry: CacheEntry, inputs: Any) -> int | None:
    """The id of a weight that the call writes to, and whose gradient it reads."""
    given = {id(each) for each in inputs if each is not None}
    written = (inputs[at] for at in cache_entry.program.written_inputs)
    weights = (each for each in written if isinstance(each, torch.Tensor) and each.is_leaf)
    for weight in weights:
        # The call may have ended with `zero_grad`.
        is_cleared = weight.requires_grad and weight.grad is None
        if reads_gradients(cache_entry.program) if is_cleared else id(weight.grad) in given:
            return id(weight)
    return None


def _ends_a_step(cache_entry: CacheEntry) -> bool:
    """Whether a whole step updates weights, or else a scaler that has skipped the update."""
    program = cache_entry.program
    is_weight = program.differentiation.inputs
    return any(is_weight[at] for at in program.written_inputs) or any(
        node.op.name == "aten__amp_update_scale_" for node in program.shared.captured.nodes
    )
