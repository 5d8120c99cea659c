"""A compiled function: its cache entries, and what happens when none of them fits."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from thunderlab import capture
from thunderlab.capture import AutomaticDynamic, Captured, EagerFallback, Raised, capture_call
from thunderlab.capture.fallback import REPORT_IT
from thunderlab.capture.guards.torch_modes import current_modes
from thunderlab.capture.rules.checkpoint_rules import top_saved_tensor_hooks
from thunderlab.capture.session import MAX_NODES
from thunderlab.ir import CheckFailed, symbols_in
from thunderlab.ir.faults import log_fault
from thunderlab.ir.redaction import Redactor
from thunderlab.runtime import example_inputs, fallback, hooks, recompile_reasons, usage
from thunderlab.runtime.autograd.checkpoints import NUMBER_CHANGED, Checkpoint, CompiledRun
from thunderlab.runtime.cache_entry import CacheEntry, Event
from thunderlab.runtime.checking import mismatch
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee, compiling_modules, overrides_autocast
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import Choice
from thunderlab.util import phases

# A function always gets MIN_CACHE_ENTRIES compilations, and more while they stay small in total.
MIN_CACHE_ENTRIES, MAX_CACHE_ENTRIES, SMALL_TOTAL_NODES = 8, 64, 4000
MAX_FALLBACKS = 4

Call = tuple[Any, Args, Kwargs]
# A new cache entry with its inputs, held objects, outputs and sizes, and when it began to run.
FirstRun = tuple[CacheEntry, Sequence[Any], Any, Sequence[Any], usage.SizeKey, float]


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


@dataclass
class Budget:
    """What a function has spent on compiling, which decides whether it is captured again."""

    compilations: int = 0
    total_nodes: int = 0
    fallbacks: list[EagerFallback] = field(default_factory=list)  # Each with its guards.
    gave_up: Event | None = None


_live: weakref.WeakValueDictionary[int, CompiledFunction] = weakref.WeakValueDictionary()
_keys = itertools.count(1)


def live_functions() -> list[CompiledFunction]:
    """The functions that have been called, oldest first, without those that belong to another."""
    return [each for each in list(_live.values()) if each.misses and not each.is_child]


def all_functions() -> list[CompiledFunction]:
    return list(_live.values())


def family(function: CompiledFunction) -> list[CompiledFunction]:
    """The function, and the modules that were compiled by themselves when it fell back."""
    members = [function]
    for member in members:
        members += [child for child in member.children if child not in members]
    return members


class CompiledFunction:
    """The cache behind one `jit`, and the miss path: capture, compile, run, or else fall back.

    It is handed the function on every call, and so never keeps it, or a module, alive. Plug-ins
    reach every function through `hooks.py`. A subclass may set the two attributes below, and
    override public methods; those from `before_miss` to `child_for` exist for that.
    """

    max_nodes = MAX_NODES
    warns_of_limits = True

    def __init__(self, name: str, options: Options, *, is_child: bool = False) -> None:
        self.name, self.options, self.is_child = name, options, is_child
        self.key = next(_keys)
        self.cache_entries: tuple[CacheEntry, ...] = ()  # The latest used comes first.
        self.last: CacheEntry | None = None
        self.hits = self.misses = 0
        self.events: list[Event] = []
        self.unfused: frozenset[int] = frozenset()
        self.lock = threading.RLock()
        self.explorer: Any = None
        self.budget = Budget()
        self.wrappers: tuple[hooks.CallWrapper, ...] = ()
        self.child_table = fallback.ChildTable()
        # Of a child: those of the `Callee` that it serves.
        self.phase: str | None = None
        self.is_optimizer = False
        self._latest_phase: tuple[weakref.ref[CompiledFunction], int] | None = None
        self._history = AutomaticDynamic(options.dynamic)
        self._native_in_checkpoints: Event | None = None
        _live[self.key] = self

    @property
    def executors(self) -> tuple[str, ...]:
        return self.options.executors

    @property
    def children(self) -> list[CompiledFunction]:
        """The modules that were compiled by themselves while this function ran natively."""
        return self.child_table.functions()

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

    def before_fallback(self, reason: Event | None) -> None:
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

    def call_child(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        if not callee.suits(self.options) or overrides_autocast(self.options):
            return callee.function(*args, **kwargs)
        return self.child_for(callee).call(callee.function, args, kwargs)

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.misses:
            self._update_wrappers()
        observer = usage.thread.observer
        if observer is None and not self.wrappers:
            return self._call(function, args, kwargs, None)
        run = self._wrapped(functools.partial(self._call, observer=observer))
        if observer is None:
            return run(function, args, kwargs)
        return observer.around_call(self, run, function, args, kwargs)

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
            except Exception:
                continue
            if not cache_entry.reusable:
                continue
            used, sizes, kept = cache_entry.usage, (), None
            if used.has_symbols or used.observer is not observer:
                sizes = usage.size_key(inputs)
                if used.wants_inputs(sizes):  # Before the call writes to them.
                    kept = cache_entry.keep_inputs((function, args, kwargs), inputs)
                    started = phases.running_time()
            try:
                if checkpoint:
                    outputs = checkpoint.run(cache_entry, inputs, held, (function, args, kwargs))
                else:
                    outputs = cache_entry.run(inputs, held)
            except Exception as error:
                # The program may well handle this error itself, which a new capture will show.
                failure = recompile_reasons.failure_event(error)
                self._history.note_failure(error)
                continue
            self.hits += 1
            if kept is None:
                used.example_inputs.note_call(inputs)
            else:
                cache_entry.usage = used.with_inputs(kept, sizes)
            if cache_entry is not self.last:
                self._promote(cache_entry)
            return self._finish(cache_entry, inputs, held, outputs, sizes, started, observer)
        return self._miss(function, args, kwargs, tried, failure)

    def _finish(
        self,
        cache_entry: CacheEntry,
        inputs: Sequence[Any],
        held: Any,
        outputs: Sequence[Any],
        sizes: usage.SizeKey,
        started: float,
        observer: usage.CallObserver | None,
    ) -> Any:
        """Run the epilogue, and count the call."""
        result = cache_entry.epilogue.run(outputs, held)
        seconds, used = perf_counter() - phases.thread.compile_seconds - started, cache_entry.usage
        cache_entry.calls += 1
        used.forward_seconds += seconds
        used.calls += 1
        if sizes or used.calls == 1:
            used.note_sizes(sizes, seconds)
        if (backward := cache_entry.program.backward) is not None:
            backward.usage = used
        if observer is not None:
            observer.served(self, cache_entry, inputs, outputs, seconds)
        return result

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
        with self.lock, phases.compiling():
            raced = not set(self.cache_entries) <= set(tried)
            outcome = None if raced else self._compile(call, failure)
        if outcome is None:  # Another thread has compiled it meanwhile.
            return self._call(*call, usage.thread.observer)
        if isinstance(outcome, Event):
            return self._fall_back(outcome, *call)
        if isinstance(outcome, Raised):
            return self._raise_as_eager(f"capture raised {outcome.error!r}", *call)
        return self._finish(*outcome, usage.thread.observer)

    def _reason_not_to_capture(self, call: Call) -> Event | None:
        for ended in self.budget.fallbacks:
            try:
                ended.prologue.run(*call)
            except Exception:
                continue
            return _fallback_event(ended)
        if self.budget.gave_up is not None:
            return self.budget.gave_up
        if len(self.budget.fallbacks) >= MAX_FALLBACKS:
            return _fallback_event(self.budget.fallbacks[-1])
        if sys.version_info[:2] > capture.NEWEST_PYTHON:
            version = ".".join(map(str, capture.NEWEST_PYTHON))
            message = f"thunderlab knows Python up to {version} only"
            return self._give_up(Event("limit", message, affects_modules=True))
        is_small = self.budget.total_nodes < SMALL_TOTAL_NODES
        if self.budget.compilations >= (MAX_CACHE_ENTRIES if is_small else MIN_CACHE_ENTRIES):
            count, cause = self.budget.compilations, self.latest_recompile()
            message = f"it has been compiled {count} times, last because {cause.message}"
            advice = "Keep the values that Python reads, and the sizes that it pins, the same."
            return self._give_up(replace(cause, kind="limit", message=message, advice=advice))
        return None if (limit := self.further_limit()) is None else self._give_up(limit)

    def latest_recompile(self) -> Event:
        """Why it was last compiled again. Only an entry that is not reusable leaves no event."""
        earlier = [event for event in self.events if event.kind == "recompile"]
        return earlier[-1] if earlier else Event("recompile", "it writes under a lock")

    def _give_up(self, event: Event) -> Event:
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

    def _compile(self, call: Call, failure: Event | None) -> FirstRun | Event | Raised:
        """Capture the call, compile it, and run the new program."""
        self.misses += 1
        for wrapper in self.wrappers:
            wrapper.note_compiling()
        cause = failure or self._why_guards_miss(call)
        with compiling_modules(None):
            captured = capture_call(
                *call, name=self.name, automatic_dynamic=self._history, max_nodes=self.max_nodes
            )
        if isinstance(captured, Raised):
            return captured
        if isinstance(captured, EagerFallback):
            if self.options.fallback or captured.kind == "wrapper":
                self.budget.fallbacks.append(captured)
            event = _fallback_event(captured)
            self._note(event)
            return event
        known = self.after_capture(captured)
        self.budget.compilations += 1
        self.budget.total_nodes += len(captured.trace.nodes)
        if cause is not None:
            self.events.append(cause := recompile_reasons.located(cause, captured.trace))
        if not self.options.check:
            captured.eager_outputs.clear()
        try:
            first = self._first_run(captured, known or self._program_of(captured), call)
        except MismatchError:
            raise
        except Exception as error:
            if symbols_in(captured.trace.inputs, captured.trace.nodes):
                log_fault(f"compiling `{self.name}` with symbols failed", error)
                self._history.dynamic = False  # The symbols may be to blame.
                self.misses -= 1
                return self._compile(call, failure)
            if self.options.transforms:
                raise
            ended = EagerFallback(
                "fault", f"compiling it raised {error!r}", REPORT_IT, None, captured.prologue
            )
            if isinstance(error, CheckFailed):
                reason = f"{error.label} differs from run to run"
                ended = replace(ended, kind="limit", reason=reason, advice="")
            event = _fallback_event(ended)
            if not self.options.fallback:
                raise FallbackError(self._explain(event)) from error
            self.budget.fallbacks.append(ended)
            self._note(event)
            return event
        if (observer := usage.thread.observer) is not None:
            observer.compiled(self, cause)
        return first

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
            change = nearest.prologue.explain(miss)
            self._history.numbers |= nearest.prologue.changed_numbers(*call)
            return recompile_reasons.guard_event(
                change, miss, nearest.example_inputs.modes, call[0]
            )
        return None

    def _program_of(self, captured: Captured) -> Program:
        return Program(
            captured.trace,
            differentiation=captured.differentiation,
            overlaps=captured.overlaps,
            executors=self.executors,
            transforms=self.options.transforms,
            fallback=self.options.fallback,
        )

    def _first_run(self, captured: Captured, program: Program, call: Call) -> FirstRun:
        inputs, held = captured.prologue.run(*call)
        communicates = any(node.op.communicates for node in captured.trace.nodes)
        is_pure = not (captured.has_effects or program.written_inputs or communicates)
        kept = example_inputs.ExampleInputs(
            *call, inputs, is_pure=is_pure, written=program.written_inputs
        )
        sizes = usage.size_key(inputs)
        used = usage.Usage(kept, sizes)
        cache_entry = CacheEntry(
            captured.prologue, program, captured.epilogue, captured.seconds, used, captured.reusable
        )
        cache_entry.rewritten = captured.rewritten
        kept.cache_entry = weakref.ref(cache_entry)
        checkpoint = Checkpoint.around(self.name)

        def run() -> Sequence[Any]:
            if self.options.check:
                self._check(cache_entry, inputs, captured)
            with phases.running():
                if checkpoint:
                    return checkpoint.run(cache_entry, inputs, held, call)
                return cache_entry.run(inputs, held)

        started = phases.running_time()
        try:
            outputs = run()
        except CheckFailed:
            # Python depends on the last bits of a float, which fused kernels round differently.
            cache_entry.program = program.with_executors(("torch",))
            outputs = run()
        self._promote(cache_entry)
        total = 0
        for each in self.cache_entries:
            total += each.example_inputs.nbytes
            if total > example_inputs.MAX_BYTES:
                each.example_inputs.free()
        return cache_entry, inputs, held, outputs, sizes, started

    def _check(self, cache_entry: CacheEntry, inputs: Sequence[Any], captured: Captured) -> None:
        if found := mismatch(cache_entry, inputs, captured):
            raise MismatchError(f"compiled with {', '.join(self.executors)}, `{self.name}` {found}")

    def _fall_back(self, event: Event, function: Any, args: Args, kwargs: Kwargs) -> Any:
        self.before_fallback(event)
        if checkpoint := Checkpoint.around(self.name):
            checkpoint.note_native(event)
        if (observer := usage.thread.observer) is not None:
            observer.fell_back(self, event, function)
        if event.at_wrapper:
            return fallback.run_around_wrapper(self, function, args, kwargs)
        if not self.options.fallback:
            raise FallbackError(self._explain(event))
        handler = None if event.kind == "fault" or event.affects_modules else self.call_child
        return fallback.run_natively(handler, function, args, kwargs)

    def _raise_as_eager(self, what: str, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run natively, so that the user gets eager's writes, error and traceback."""
        self.before_fallback(None)
        if checkpoint := Checkpoint.around(self.name):
            checkpoint.note_native(None)
        result = fallback.run_natively(None, function, args, kwargs)
        event = Event("fault", f"{what}, but eager does not", advice=REPORT_IT)
        if not self.options.fallback:
            raise FallbackError(self._explain(event))
        self._give_up(event)
        return result


def _fallback_event(ended: EagerFallback) -> Event:
    if ended.kind == "wrapper":
        return Event("fallback", ended.reason, ended.line, advice=ended.advice, at_wrapper=True)
    return Event(ended.kind, ended.reason, ended.line, advice=ended.advice)


def compiled_function(fast: Any) -> CompiledFunction:
    """The compiled function behind what `jit` returned."""
    found = fast if isinstance(fast, CompiledFunction) else getattr(fast, "_thunderlab", None)
    if not isinstance(found, CompiledFunction):
        found = hooks.first_answer(hooks.finders, fast)
    if found is None:
        raise TypeError(f"expected what thunderlab.jit returned, got a {type(fast).__name__}")
    return found
