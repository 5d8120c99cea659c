"""Watches one thread while a cell or a `record` block runs, and keeps what it saw."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from thunderlab.distributed import activity
from thunderlab.integrations.optimizers import STEP_NAMES
from thunderlab.ir import SourceLine
from thunderlab.recording import patches
from thunderlab.recording.nan_watch import Cause, Coverage, FirstNan, NanWatch, Sighting
from thunderlab.recording.stacks import StackSampler, callers
from thunderlab.recording.timeline import CallTimes, Timeline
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
    nan_coverage: Coverage


class _OpenStep(NamedTuple):
    """An optimizer's step in progress: its place on the clock's stack, and its frame."""

    place: int
    frame: FrameType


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
    """A step ends at an optimizer's step. Until there is one, each outermost call is a step."""

    def __init__(self, explain: Callable[[Sighting], Cause], catch_nan: bool) -> None:
        self._started = time.time()
        self._clock, self._timeline = PhaseClock(), Timeline()
        self._watch = NanWatch(functools.partial(self._unrecorded, explain), catch_nan)
        self._calls: dict[int, Call] = {}
        self._marks: list[Mark] = []
        self._fallbacks: set[tuple[str, Event]] = set()
        self._optimizer_calls: set[int] = set()
        self._backward_seconds: dict[Usage, float] = {}  # as far as they have been charged
        self._loader_workers: set[int] = set()
        self._has_optimizer = False
        self._compiled_seconds = 0.0
        # Of the open step.
        self._step_calls: CallTimes = {}
        self._has_call, self._is_steady = False, True
        # Of the calls in progress.
        self._depth = 0
        self._random_state: torch.Tensor | None = None
        self._optimizer: _OpenStep | None = None

        self._outer = usage.thread.observer, phases.thread.clock
        self._cleanup = ExitStack()
        self._cleanup.enter_context(patches.installed())
        self._sampler = StackSampler(self._clock)
        self._cleanup.callback(self._sampler.stop)
        activity.join()  # Its log measures the waits for other ranks.
        usage.thread.observer, phases.thread.clock = self, self._clock

    def finish(self, error: BaseException | None, variables: Mapping[str, Any]) -> Recording:
        """`variables` are those of the recorded code."""
        self._clock.leave(1)
        seconds = self._clock.lap()
        try:
            self._watch.finish(self._timeline.steps, error, variables)
        finally:
            usage.thread.observer, phases.thread.clock = self._outer
            self._cleanup.close()
        if self._has_call and not self._has_optimizer:
            self._timeline.add_step(seconds, self._step_calls, False)
        else:
            self._timeline.add_rest(seconds, self._step_calls)
        for call in self._calls.values():
            call.usage.close()
        if (outer := phases.thread.clock) is not None:
            outer.reassign(self._timeline.total().seconds)
        return Recording(
            self._started,
            None if error is None else type(error),
            self._timeline,
            "optimizer" if self._has_optimizer else "call",
            list(self._calls.values()),
            self._optimizer_calls,
            self._compiled_seconds,
            self._marks,
            self._sampler.counts,
            min(self._loader_workers, default=None),
            self._watch.found,
            self._watch.coverage,
        )

    def _unrecorded(self, explain: Callable[[Sighting], Cause], sighting: Sighting) -> Cause:
        self._is_steady = False
        place = self._clock.enter("other")
        usage.thread.observer = phases.thread.clock = None
        try:
            return explain(sighting)
        finally:
            usage.thread.observer, phases.thread.clock = self, self._clock
            self._clock.leave(place)

    def _end_step(self) -> None:
        seconds = self._clock.lap()
        self._timeline.add_step(
            seconds, self._step_calls, self._is_steady and not seconds["compile"]
        )
        self._step_calls, self._has_call, self._is_steady = {}, False, True

    def _end_optimizer_step(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            earlier, self._timeline = self._timeline.total(), Timeline()
            earlier.add(self._clock.lap(), self._step_calls)
            self._clock.seconds, self._step_calls = earlier.seconds, earlier.calls
            self._marks = [mark._replace(step=0) for mark in self._marks]
            self._watch.restart_steps()
        self._end_step()

    def _enter(self, phase: Phase) -> int:
        """Loading data or calling a model. Inside another phase it is a part of that one."""
        clock = self._clock
        if self._optimizer is not None and clock.stack[-1] == "optimizer":
            self._notice_failed_step()
        if clock.stack[-1] != "other":
            return clock.enter(clock.stack[-1])
        if self._has_call and not (self._has_optimizer or self._depth or self._optimizer):
            self._end_step()
        return clock.enter(phase)

    def _notice_failed_step(self) -> None:
        """torch calls no hook when a step raises."""
        assert self._optimizer is not None
        depth, step = self._optimizer
        if step not in callers():
            self._clock.leave(depth)
            self._optimizer = None

    def around_module(self, call: Callable[..., Any], *args: Any) -> Any:
        """Returns `call(*args)`, which is a forward pass unless it turns out otherwise."""
        stack, place = self._clock.stack, self._enter("forward")
        is_step = stack[-1] == "forward"
        self._depth += 1
        try:
            result = call(*args)
            self._has_call |= is_step
            return result
        except Exception:  # Not a cell's statement that declines to run.
            self._has_call |= is_step
            raise
        finally:
            self._depth -= 1
            was_optimizer = is_step and stack[place : place + 1] == ["optimizer"]
            self._clock.leave(place)
            if was_optimizer:
                self._end_optimizer_step()

    def around_call(self, function: CompiledFunction, call: Callable[..., Any], *args: Any) -> Any:
        if function.name in STEP_NAMES:
            return call(*args)
        is_random = not function.cache_entries or any(
            v.program.is_random for v in function.cache_entries
        )
        self._random_state = torch.get_rng_state() if is_random else None
        return self.around_module(call, *args)

    def served(
        self,
        function: CompiledFunction,
        cache_entry: CacheEntry,
        inputs: Any,
        outputs: Any,
        seconds: float,
    ) -> None:
        stack, key = self._clock.stack, cache_entry.usage.id
        if key not in self._calls and len(self._calls) < MAX_CALLS:
            self._calls[key] = Call(function, cache_entry, cache_entry.usage)
            if cache_entry.program.backward is not None:
                self._backward_seconds[cache_entry.usage] = 0.0
            if function.name in STEP_NAMES or _applies_gradients(cache_entry, inputs):
                self._optimizer_calls.add(key)
        self._charge(key, 1, seconds)
        if stack[-1] == "forward":
            if key in self._optimizer_calls:
                stack[-1] = "optimizer"  # A captured step calls no hook.
            else:
                step = self._timeline.steps
                self._watch.called(step, cache_entry, inputs, outputs, self._random_state)

    def _charge(self, key: int, calls: int, seconds: float) -> None:
        if self._clock.stack[-1] != "data":
            self._compiled_seconds += seconds
        before = self._step_calls.get(key, (0, 0.0))
        self._step_calls[key] = before[0] + calls, before[1] + seconds

    def compiled(self, function: CompiledFunction, cause: Event | None) -> None:
        self.mark(function.name, cause)

    def fell_back(self, function: CompiledFunction, event: Event, target: Any) -> None:
        stack = self._clock.stack
        is_module = isinstance(getattr(target, "__self__", target), torch.nn.Module)
        if not is_module and stack[-2:] == ["other", "forward"]:
            stack[-1] = "other"  # It may be a whole training step, whose parts count by themselves.
        if not event.at_wrapper:
            self.mark(function.name, event)

    def mark(self, function: str, event: Event | None) -> None:
        if event is not None and event.kind != "recompile":
            if (function, event) in self._fallbacks:
                return
            self._fallbacks.add((function, event))
        if len(self._marks) < MAX_MARKS:
            self._marks.append(Mark(self._timeline.steps, function, event))

    def around_loading(self, load: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if isinstance(args[0], torch.utils.data.DataLoader):
            self._loader_workers.add(args[0].num_workers)
        place = self._enter("data")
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
        self._watch.coverage.scaled_loss |= args[0].is_enabled()
        return scale(*args, **kwargs)

    def around_backward(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        clock = self._clock
        if clock.stack[-1] in ("backward", "data", "compile"):
            return run(*args, **kwargs)
        self._watch.backward_starts(self._timeline.steps, args[0])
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
        self._watch.backward_ends(self._timeline.steps, args[0], returned)
        return gradients

    def optimizer_starts(
        self, optimizer: torch.optim.Optimizer, args: Args, kwargs: Kwargs, step: FrameType
    ) -> tuple[Args, Kwargs] | None:
        """`step` is the frame that calls the hooks. Returns the arguments to go on with."""
        if self._optimizer is not None:
            self._notice_failed_step()
        if self._optimizer is not None:
            return None  # One optimizer wraps another.
        self._watch.optimizer_starts(self._timeline.steps, optimizer)
        self._optimizer = _OpenStep(self._clock.enter("optimizer"), step)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _Closure(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], _Closure(args[1])), kwargs
        return None

    def optimizer_ends(self, step: FrameType) -> None:
        if self._optimizer is not None and self._optimizer.frame is step:
            self._clock.leave(self._optimizer.place)
            self._optimizer = None
            self._end_optimizer_step()


def _applies_gradients(cache_entry: CacheEntry, inputs: Any) -> bool:
    """Whether the call writes to a weight whose gradient it reads."""
    given = {id(each) for each in inputs if each is not None}
    written = (inputs[at] for at in cache_entry.program.written_inputs)
    return any(isinstance(each, torch.nn.Parameter) and id(each.grad) in given for each in written)
