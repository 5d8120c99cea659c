"""A compiled function: its cache entries, and what happens when none of them fits."""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from thunderlab import capture
from thunderlab.capture import (
    AutomaticDynamic,
    Captured,
    CaptureOptions,
    EagerFallback,
    Raised,
    capture_call,
)
from thunderlab.capture.automatic_dynamic import Forecast
from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.capture.fallback import REPORT_IT
from thunderlab.capture.guards.prologue import Miss
from thunderlab.capture.guards.thread_modes import ThreadModes
from thunderlab.capture.guards.torch_modes import current_modes
from thunderlab.capture.rules.checkpoint_rules import top_saved_tensor_hooks
from thunderlab.capture.session import MAX_NODES
from thunderlab.capture.vm.tracebacks import with_frame
from thunderlab.executors.registry import anticipate
from thunderlab.ir import CheckFailed, symbols_in
from thunderlab.ir.faults import log_fault
from thunderlab.ir.redaction import Redactor
from thunderlab.runtime import example_inputs, fallback, hooks, patches, usage
from thunderlab.runtime.autograd.checkpoints import NUMBER_CHANGED, Checkpoint, CompiledRun
from thunderlab.runtime.cache_entry import CacheEntry, Event, is_final
from thunderlab.runtime.continuations import Continuations
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee, compiling_modules, overrides_autocast
from thunderlab.runtime.miss import recompile_reasons
from thunderlab.runtime.miss.budget import LARGE_NODES, MAX_FAILED_CHECKS, MAX_FALLBACKS, Budget
from thunderlab.runtime.miss.checking import mismatch
from thunderlab.runtime.miss.first_call import FirstCall, first_call
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import Choice, name_of
from thunderlab.util import phases
from thunderlab.util.interrupts import is_interrupt, pass_on_interrupt
from thunderlab.util.locks import reentrant_lock

Call = tuple[Any, Args, Kwargs]


class FallbackError(RuntimeError):
    """With `fallback=False`: the call would have run uncompiled."""


class MismatchError(RuntimeError):
    """With `check=True`: a new compilation does not give eager's result."""


@dataclass(frozen=True)
class Options:
    """The arguments of `jit`, checked and resolved."""

    executors: tuple[str, ...]
    transforms: tuple[Choice, ...] = ()
    fallback: bool = True
    check: bool = False
    dynamic: bool | None = None
    # Those that the user asked for by name. The others may be unavailable without a word.
    named_executors: tuple[str, ...] = field(default=(), compare=False)


_live: weakref.WeakValueDictionary[int, CompiledFunction] = weakref.WeakValueDictionary()
_keys = itertools.count(1)


def live_functions() -> list[CompiledFunction]:
    """The functions that have been called, oldest first, without those that belong to another."""
    return [each for each in list(_live.values()) if each.misses and not each.is_child]


def all_functions() -> list[CompiledFunction]:
    return list(_live.values())


def family(function: CompiledFunction) -> list[CompiledFunction]:
    """The function, and all that is compiled by itself inside it."""
    members = [function]
    for member in members:
        members += [child for child in member.children if child not in members]
    return members


class CompiledFunction:
    """The cache behind one `jit`, and the miss path: capture, compile, run, or else fall back.

    It is handed the function on every call, and so never keeps it, or a module, alive. Plug-ins
    reach every function through `hooks.py`. A subclass may set the attributes below, and
    override public methods; those from `before_miss` to `new_continuation` exist for that.
    """

    max_nodes = MAX_NODES
    warns_of_limits = True
    resumes_after_breaks = True
    shared_names: frozenset[str] | None = None  # See `CaptureOptions`.

    def __init__(self, name: str, options: Options, *, is_child: bool = False) -> None:
        self.name, self.options, self.is_child = name, options, is_child
        self.key = next(_keys)
        self.cache_entries: tuple[CacheEntry, ...] = ()  # The latest used comes first.
        self.last: CacheEntry | None = None
        self.hits = self.misses = 0
        self.events: list[Event] = []
        self.unfused: frozenset[int] = frozenset()
        self.lock = reentrant_lock()
        self.explorer: Any = None
        self.budget = Budget()
        self.wrappers: tuple[hooks.CallWrapper, ...] = ()
        self.child_table = fallback.ChildTable()
        self.continuations = Continuations()
        self.is_continuation = self._has_breaks = False
        # Of a child: those of the `Callee` that it serves.
        self.phase: str | None = None
        self.is_optimizer = False
        self._latest_phase: tuple[weakref.ref[CompiledFunction], int] | None = None
        self._history = AutomaticDynamic(options.dynamic)
        self._native_in_checkpoints: Event | None = None
        self._defers_programs = options.fallback  # Else a fault is raised at the first call.
        _live[self.key] = self

    @property
    def executors(self) -> tuple[str, ...]:
        return self.options.executors

    @property
    def children(self) -> list[CompiledFunction]:
        """What follows its graph breaks, and the modules that its native code has called."""
        return [*self.continuations.functions(), *self.child_table.functions()]

    @property
    def counted(self) -> list[CompiledFunction]:
        """Those whose hits and misses count as this function's."""
        return [self, *(child for child in self.children if child.phase is not None)]

    @property
    def latest(self) -> CompiledFunction:
        """Itself, or the child with a phase that has run since."""
        if self._latest_phase is None or self._latest_phase[1] != self.hits + self.misses:
            return self
        return self._latest_phase[0]() or self

    def set_executors(
        self, names: Iterable[str] | None, unfused: Iterable[int] | None = None
    ) -> None:
        unfused = self.unfused if unfused is None else unfused
        self.set_up(Setup.of(names, self.options.transforms, unfused))

    def set_transforms(self, transforms: Iterable[Choice]) -> None:
        self.set_up(Setup.of(self.executors, transforms, self.unfused))

    def set_up(self, setup: Setup) -> None:
        """Recompile every entry from its last shared stage. If that fails, nothing changes."""
        if self.is_optimizer:  # Transforms are meant for the model.
            setup = Setup.of(setup.executors, self.options.transforms, setup.unfused)
        with self.lock:
            programs = [each.program_for(setup) for each in self.cache_entries]
            for cache_entry, program in zip(self.cache_entries, programs, strict=True):
                cache_entry.previous_program, cache_entry.program = cache_entry.program, program
            chosen = replace(self.options, executors=setup.executors, transforms=setup.transforms)
            self.options, self.unfused = chosen, setup.unfused
        for child in self.children:
            child.set_up(setup)

    def before_miss(self, call: Call, failure: Event | None) -> bool:
        """Whether this has changed the cache, which is then searched again. It may also raise.

        `failure` says why an entry whose guards held could not finish the call.
        """
        return False

    def further_limit(self) -> Event | None:
        """A reason never to compile again, beyond the usual limits."""
        return None

    def after_capture(self, captured: Captured) -> Program | None:
        """A program that is known to serve the capture, if there is one. It may also raise."""
        return None

    def before_fallback(self, reason: Event | None, rest: Suspension | None) -> None:
        """It may raise, to keep the call from running natively. With None, the call will raise."""

    def child_for(self, callee: Callee) -> CompiledFunction:
        """The function that compiles something which this one calls natively."""
        if (child := self.child_table.get(callee.owner, callee.phase)) is None:
            child = CompiledFunction(callee.name, self.options, is_child=not callee.phase)
            child.phase, child.is_optimizer = callee.phase, callee.is_optimizer
            self.child_table.put(callee.owner, callee.phase, child)
        if callee.phase:
            self._latest_phase = weakref.ref(child), self.hits + self.misses
        return child

    def new_continuation(self, name: str) -> CompiledFunction:
        return CompiledFunction(name, self.options, is_child=True)

    def continuation(self, name: str) -> CompiledFunction:
        """The function that compiles what follows one graph break."""
        function = self.new_continuation(name)
        function.is_continuation, function.warns_of_limits = True, False
        function.continuations.known_breaks = self.continuations.known_breaks.shared()
        return function

    def note_break(self, event: Event, target: Any) -> None:
        self._note(event)
        if (observer := usage.thread.observer) is not None:
            observer.fell_back(self, event, target)

    def call_child(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        if not callee.suits(self.options) or overrides_autocast(self.options):
            return callee.function(*args, **kwargs)
        return self.child_for(callee).call(callee.function, args, kwargs)

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if not (misses := self.misses):
            self._update_wrappers()
        observer = usage.thread.observer
        if observer is None and not (self.wrappers or self._has_breaks):
            result = self._call(function, args, kwargs, None)
            return self._resume(result, function, misses) if type(result) is Suspension else result
        start = functools.partial(self._call, observer=observer)
        # A trace that ends at a break leaves on the modes of the blocks that are open there.
        run = self._wrapped(functools.partial(self._call_whole, start, self._has_breaks))
        if observer is None:
            return run(function, args, kwargs)
        return observer.around_call(self, run, function, args, kwargs)

    def _call_whole(
        self, start: Callable[..., Any], sets_modes: bool, function: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """`start` takes the call up to its first graph break. An interrupt leaves no mode on."""
        modes = ThreadModes() if sets_modes else None
        try:
            misses, result = self.misses, start(function, args, kwargs)
            return self._resume(result, function, misses) if type(result) is Suspension else result
        except BaseException as error:
            if modes is not None and is_interrupt(error):
                modes.restore()
            raise

    def _resume(self, rest: Suspension, function: Any, misses_before: int) -> Any:
        """Take the call on from a graph break. It is a hit only if all its traces are."""
        if self.is_continuation:
            return rest
        was_hit, self._has_breaks = self.misses == misses_before, True
        result, is_hit = self.continuations.finish(self, rest, function)
        if was_hit and not is_hit:
            self.hits, self.misses = self.hits - 1, self.misses + 1
        return result

    def _update_wrappers(self) -> bool:
        """Returns whether they have changed."""
        before = self.wrappers
        self.wrappers = tuple(filter(None, (hook(self) for hook in hooks.call_wrappers)))
        return self.wrappers != before

    def _wrapped(self, run: Callable[..., Any]) -> Callable[..., Any]:
        for wrapper in self.wrappers:
            run = functools.partial(wrapper.around_call, self, run)
        return run

    def _call(
        self, function: Any, args: Args, kwargs: Kwargs, observer: usage.CallObserver | None
    ) -> Any:
        checkpoint = top_saved_tensor_hooks(False) and Checkpoint.around(self.name)
        if checkpoint and checkpoint.is_recomputing:
            return self._recompute(checkpoint, function, args, kwargs)
        if checkpoint and self._native_in_checkpoints is not None:
            self.misses += 1
            return self._fall_back(self._native_in_checkpoints, function, args, kwargs)
        # `phases.running_time()` is spelled out here and below: this is the path of every call.
        started = perf_counter() - phases.thread.compile_seconds
        tried, failure = self.cache_entries, None
        sizes: usage.SizeKey
        for cache_entry in tried:
            try:
                inputs, held = cache_entry.prologue.run(function, args, kwargs)
            except Miss:
                continue
            except Exception as error:
                pass_on_interrupt(error)
                continue
            if not cache_entry.reusable or (checkpoint and cache_entry.ends_at):
                continue
            if (program := cache_entry.program).is_deferred:
                self._build(cache_entry)  # A pass may add constraints, so the guards run again.
                return self._call(function, args, kwargs, observer)
            used, sizes, kept = cache_entry.usage, (), None
            if used.has_symbols or used.observer is not observer:
                sizes = usage.size_key(inputs)
                if used.wants_inputs(sizes):  # Before the call writes to them.
                    kept = cache_entry.keep_inputs((function, args, kwargs), inputs)
                    started = phases.running_time()
            signals = patches.HeldSignals() if cache_entry.has_several_effects else None
            try:
                try:
                    if checkpoint:
                        call = function, args, kwargs
                        outputs = checkpoint.run(cache_entry, inputs, held, call)
                    elif cache_entry.is_plain and not program.is_random:
                        outputs = program.run(*inputs)
                    else:
                        outputs = cache_entry.run(inputs, held)
                except Exception as error:
                    if is_final(error):
                        raise
                    # The program may well handle this error itself, which a new capture will show.
                    failure = self._note_failure(error)
                    continue
                result = cache_entry.epilogue.run(outputs, held)
            finally:
                if signals is not None:
                    signals.release()
            self.hits += 1
            if kept is None:
                used.example_inputs.note_call(inputs)
            else:
                cache_entry.usage = used.with_inputs(kept, sizes)
            if cache_entry is not self.last:
                self._promote(cache_entry)
            seconds = perf_counter() - phases.thread.compile_seconds - started
            self._count(cache_entry, inputs, outputs, sizes, seconds, observer)
            return result
        return self._miss(function, args, kwargs, tried, failure)

    def _build(self, cache_entry: CacheEntry) -> None:
        try:
            with compiling_modules(None):
                cache_entry.program.build()
        except Exception as error:  # The next capture is built at once, and deals with the fault.
            log_fault(f"building `{self.name}` failed", error)
            with self.lock:
                self._defers_programs, self.last = False, None
                self.cache_entries = tuple(e for e in self.cache_entries if e is not cache_entry)

    def _note_failure(self, error: Exception) -> Event:
        pass_on_interrupt(error)
        self._history.note_failure(error)
        return recompile_reasons.failure_event(error)

    def _count(
        self,
        cache_entry: CacheEntry,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        sizes: usage.SizeKey,
        seconds: float,
        observer: usage.CallObserver | None,
    ) -> None:
        used = cache_entry.usage
        cache_entry.calls += 1
        used.forward_seconds += seconds
        used.calls += 1
        if sizes or used.calls == 1:
            used.note_sizes(sizes, seconds)
        if not (program := cache_entry.program).is_deferred and (backward := program.backward):
            backward.usage = used
        if observer is not None and not cache_entry.is_idle:
            observer.served(self, cache_entry, inputs, outputs, seconds)

    def _recompute(self, checkpoint: Checkpoint, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run as the checkpoint's forward pass did, whatever has been compiled or set since."""
        before = checkpoint.take()
        if isinstance(before, CompiledRun):
            self.hits += 1
            before.cache_entry.calls += 1
            with checkpoint.stopping_afterwards():
                result = before.again((function, args, kwargs))
                if before.has_diverged:
                    self._native_in_checkpoints = NUMBER_CHANGED
                    self._note(NUMBER_CHANGED)
                return result
        if before is not None:
            return self._fall_back(before, function, args, kwargs)
        with compiling_modules(None):
            return function(*args, **kwargs)

    def _promote(self, cache_entry: CacheEntry) -> None:
        with self.lock:
            self.last = cache_entry
            self.cache_entries = (
                cache_entry,
                *(each for each in self.cache_entries if each is not cache_entry),
            )

    def _miss(
        self,
        function: Any,
        args: Args,
        kwargs: Kwargs,
        tried: Sequence[CacheEntry],
        failure: Event | None,
    ) -> Any:
        call = function, args, kwargs
        if self.before_miss(call, failure):
            return self._call(*call, usage.thread.observer)
        if (stop := self._reason_not_to_capture(call)) is not None:
            self.misses += 1
            return self._fall_back(stop, *call)
        if self._update_wrappers():
            return self._wrapped(self._miss)(*call, tried, failure)
        return self._call_whole(functools.partial(self._capture, tried, failure), True, *call)

    def _capture(
        self,
        tried: Sequence[CacheEntry],
        failure: Event | None,
        function: Any,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        call = function, args, kwargs
        with ExitStack() as compiling:
            for context in (self.lock, phases.compiling(), compiling_modules(None)):
                compiling.enter_context(context)
            raced = not set(self.cache_entries) <= set(tried)
            finish = None if raced else self._compile(call, failure, compiling.close)
        if finish is None:  # Another thread has compiled it meanwhile.
            return self._call(*call, usage.thread.observer)
        return finish()

    def _reason_not_to_capture(self, call: Call) -> Event | None:
        for ended in self.budget.fallbacks:
            try:
                ended.prologue.run(*call)  # type: ignore[union-attr]
            except Exception as error:
                pass_on_interrupt(error)
                continue
            return _fallback_event(ended)
        if self.budget.gave_up is not None:
            return self.budget.gave_up
        if len(self.budget.fallbacks) >= MAX_FALLBACKS:
            return _fallback_event(self.budget.fallbacks[-1])
        if sys.version_info[:2] > capture.NEWEST_PYTHON:
            version = ".".join(map(str, capture.NEWEST_PYTHON))
            message = f"thunderlab knows Python up to {version} only"
            return self.give_up(Event("limit", message, affects_modules=True))
        if self.budget.is_spent():
            return self.give_up(self.budget.spent_event(self.latest_recompile()))
        if (limit := self.further_limit()) is not None:
            return self.give_up(limit)
        if not (self.options.fallback and self.budget.is_in_debt(self.hits)):
            return None
        if self.budget.paused is None:
            self.budget.paused = self.budget.debt_event(self.latest_recompile(), self.hits)
            self._note(self.budget.paused)
        return self.budget.paused

    def latest_recompile(self) -> Event:
        """Why it was last compiled again. Only an entry that is not reusable leaves no event."""
        earlier = [event for event in self.events if event.kind == "recompile"]
        return earlier[-1] if earlier else Event("recompile", "a step of it has to run natively")

    def give_up(self, event: Event) -> Event:
        self.budget.gave_up = event
        self._note(event)
        return event

    def _note(self, event: Event) -> None:
        if event in self.events:
            return
        self.events.append(event)
        warns = event.kind == "fault" or (event.kind == "limit" and self.warns_of_limits)
        if warns and self.options.fallback:
            # A notebook saves what is printed. The live viewer has the values.
            public = replace(event, message=Redactor().prose(event.message))
            warnings.warn(self._explain(public), RuntimeWarning, stacklevel=2)

    def _explain(self, event: Event) -> str:
        where = f"\n  {event.line}: {event.line.text}" if event.line else ""
        return f"thunderlab does not compile `{self.name}`: {event.message}.{where}\n{event.advice}"

    def _capture_options(
        self, failure: Event | None, on_native: Callable[[], None]
    ) -> CaptureOptions:
        known = self.continuations.known_breaks
        self.budget.failed_checks += failure is not None and bool(failure.guard)
        # A checkpoint's recomputation could not follow a call from one continuation to the next.
        resumes = self.resumes_after_breaks and Checkpoint.around(self.name) is None
        if resumes and self.budget.failed_checks > MAX_FAILED_CHECKS:
            known.exits_at_checks = True
            self.cache_entries = tuple(each for each in self.cache_entries if not each.has_checks)
        return CaptureOptions(
            self.max_nodes,
            known if resumes else None,
            is_strict=not self.options.fallback,
            will_rerun=bool(self.options.transforms) or self.options.check,
            drops_saved_tensors=any(name_of(t) == "recompute" for t in self.options.transforms),
            shared_names=self.shared_names,
            on_native=on_native,
            # A transform may change the dtypes, and with them the kernels.
            on_library_node=functools.partial(
                anticipate, () if self.options.transforms else self.executors
            ),
        )

    def _compile(
        self, call: Call, failure: Event | None, on_native: Callable[[], None]
    ) -> Callable[[], Any]:
        """Capture the call and compile it. Returns what finishes the call, outside the lock."""
        self.misses += 1
        for wrapper in self.wrappers:
            wrapper.note_compiling()
        cause = failure or self._why_guards_miss(call)
        options = self._capture_options(failure, on_native)
        if self.phase:
            forecast = hooks.first_answer(hooks.forecasts, self.phase, call[2])
            self._history.forecast = forecast or Forecast()
        captured = capture_call(
            *call, name=self.name, automatic_dynamic=self._history, options=options
        )
        if isinstance(captured, Raised):
            if captured.rest is not None:
                return functools.partial(self._finish_natively, captured.rest)
            return functools.partial(
                self._raise_as_eager, f"capture raised {captured.error!r}", *call
            )
        if isinstance(captured, EagerFallback):
            return self._after_fallback(captured, call)
        real = captured.real
        try:
            known = self.after_capture(captured)
            self.budget.charge(len(captured.trace.nodes))
            if cause is not None:
                self.events.append(cause := recompile_reasons.located(cause, captured.trace))
            first = self._first_call(captured, known, call)
        except BaseException as error:
            if real is not None:
                real.adopt(None)
            if not isinstance(error, Exception) or isinstance(error, MismatchError):
                raise
            return self._after_fault(error, captured, call, (failure, on_native))
        if (observer := usage.thread.observer) is not None and not first.cache_entry.is_idle:
            observer.compiled(self, cause)
        return functools.partial(self._finish_first_call, first, captured.rest)

    def _after_fallback(self, ended: EagerFallback, call: Call) -> Callable[[], Any]:
        rest = ended.rest
        if ended.prologue is None:  # The next capture will do better.
            self.budget.compilations += 1
            if rest is not None and rest.cause is not None:
                return lambda: rest
            if rest is not None and ended.kind == "exit":
                return functools.partial(self._finish_natively, rest)
        elif self.options.fallback or ended.kind == "wrapper":
            self.budget.fallbacks.append(replace(ended, rest=None))
        event = _fallback_event(ended)
        self._note(event)
        return functools.partial(self._fall_back, event, *call, rest)

    def _after_fault(
        self, error: Exception, captured: Captured, call: Call, attempt: tuple[Any, Any]
    ) -> Callable[[], Any]:
        """Compiling the trace has raised, or its first run has."""
        pass_on_interrupt(error)
        rest = captured.rest
        if symbols_in(captured.trace.inputs, captured.trace.nodes):
            log_fault(f"compiling `{self.name}` with symbols failed", error)
            self._history.dynamic = False  # The symbols may be to blame.
            if rest is not None:
                return lambda: rest if rest.frames else rest.finish()
            self.misses -= 1
            return self._compile(call, *attempt)
        if self.options.transforms:
            raise error
        reason = f"compiling it raised {error!r}"
        ended = EagerFallback("fault", reason, REPORT_IT, None, captured.prologue, rest=rest)
        if isinstance(error, CheckFailed):
            reason = f"{error.label} differs from run to run"
            ended = replace(ended, kind="limit", reason=reason, advice="")
        if not self.options.fallback:
            raise FallbackError(self._explain(_fallback_event(ended))) from error
        return self._after_fallback(ended, call)

    def _why_guards_miss(self, call: Call) -> Event | None:
        if self.last is None:
            return None
        modes = current_modes()
        # After training and evaluation, an edit is the news, and the switch back is not.
        alike = (each for each in self.cache_entries if each.example_inputs.modes == modes)
        nearest = next(alike, self.last)
        try:
            nearest.prologue.run(*call)
        except Exception as miss:
            pass_on_interrupt(miss)
            change = nearest.prologue.explain(miss)
            if not change.is_tensor:  # Those guards come last, so every number has passed.
                self._history.numbers |= nearest.prologue.changed_numbers(*call)
            return recompile_reasons.guard_event(
                change, miss, nearest.example_inputs.modes, call[0]
            )
        return None

    def _program_of(self, captured: Captured) -> Program:
        # Capture has given this call its result, and the next may have other sizes or never come.
        is_over = captured.real is not None and captured.real.earlier is None
        is_watched = bool(self.wrappers) or usage.thread.observer is not None
        is_worth_it = self._defers_programs and len(captured.trace.nodes) >= LARGE_NODES
        return Program(
            captured.trace,
            differentiation=captured.differentiation,
            overlaps=captured.overlaps,
            executors=self.executors,
            transforms=self.options.transforms,
            fallback=self.options.fallback,
            is_deferred=is_over and is_worth_it and not is_watched,
        )

    def _first_call(self, captured: Captured, program: Program | None, call: Call) -> FirstCall:
        def check(cache_entry: CacheEntry, inputs: Sequence[Any]) -> None:
            if found := mismatch(cache_entry, inputs, captured):
                executors = ", ".join(self.executors)
                raise MismatchError(f"compiled with {executors}, `{self.name}` {found}")

        if not self.options.check:
            captured.eager_outputs.clear()
        program, checkpoint = program or self._program_of(captured), Checkpoint.around(self.name)
        first = first_call(
            captured, program, call, checkpoint, check if self.options.check else None
        )
        self._promote(first.cache_entry)
        example_inputs.free_older([each.example_inputs for each in self.cache_entries])
        return first

    def _finish_first_call(self, first: FirstCall, rest: Suspension | None) -> Any:
        """With a `rest`, capture has had the call's effects. Its time then counts as compiling."""
        cache_entry, inputs, held, outputs, sizes, started = first
        if rest is None:
            result = cache_entry.epilogue.run(outputs, held)
        else:
            result = rest if rest.frames else rest.finish()
        seconds = 0.0 if started is None else phases.running_time() - started
        self._count(cache_entry, inputs, outputs, sizes, seconds, usage.thread.observer)
        return result

    def _fall_back(
        self,
        event: Event,
        function: Any,
        args: Args,
        kwargs: Kwargs,
        rest: Suspension | None = None,
    ) -> Any:
        """Run the call natively: the whole, or the `rest` that capture has left."""
        self.before_fallback(event, rest)
        if checkpoint := Checkpoint.around(self.name):
            checkpoint.note(event)
        if (observer := usage.thread.observer) is not None:
            observer.fell_back(self, event, function)
        if rest is not None:
            function, args, kwargs = rest.finish, (), {}
        if event.at_wrapper:
            return fallback.run_around_wrapper(self, function, args, kwargs)
        if not self.options.fallback:
            if rest is not None:
                rest.abandon()
            raise FallbackError(self._explain(event))
        handler = None if event.kind == "fault" or event.affects_modules else self.call_child
        return fallback.run_natively(handler, function, args, kwargs)

    def _finish_natively(self, rest: Suspension) -> Any:
        if checkpoint := Checkpoint.around(self.name):
            checkpoint.note(None)
        try:
            return fallback.run_natively(None, rest.finish, (), {})
        except BaseException as error:
            error.__traceback__ = with_frame(error.__traceback__, None)
            raise

    def _raise_as_eager(self, what: str, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run natively, so that the user gets eager's writes, error and traceback."""
        self.before_fallback(None, None)
        if checkpoint := Checkpoint.around(self.name):
            checkpoint.note(None)
        result = fallback.run_natively(None, function, args, kwargs)
        event = Event("fault", f"{what}, but eager does not", advice=REPORT_IT)
        if not self.options.fallback:
            raise FallbackError(self._explain(event))
        self.give_up(event)
        return result


def _fallback_event(ended: EagerFallback) -> Event:
    if ended.kind == "wrapper":
        return Event("fallback", ended.reason, ended.line, advice=ended.advice, at_wrapper=True)
    kind = "fallback" if ended.kind == "exit" else ended.kind
    return Event(kind, ended.reason, ended.line, advice=ended.advice)


def compiled_function(fast: Any) -> CompiledFunction:
    """The compiled function behind what `jit` returned."""
    found = fast if isinstance(fast, CompiledFunction) else getattr(fast, "_thunderlab", None)
    if not isinstance(found, CompiledFunction):
        found = hooks.first_answer(hooks.finders, fast)
    if found is None:
        raise TypeError(f"expected what thunderlab.jit returned, got a {type(fast).__name__}")
    return found
