"""One capture: interpret a call for real, keep what it did as a program, and undo it."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.effects.epilogue import EpilogueWriter
from thunderlab.capture.effects.rng import Generators
from thunderlab.capture.effects.shadows import NeedsShadows, Shadows
from thunderlab.capture.effects.side_effects import SideEffects
from thunderlab.capture.fallback import BreakKind, GraphBreak, is_program_error, native
from thunderlab.capture.guards.backend_flags import BackendFlags
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_arguments import guard_by_value
from thunderlab.capture.guards.private_keys import DataKeys
from thunderlab.capture.guards.prologue import GuardWriter, Prologue
from thunderlab.capture.guards.sources import GuardedSources
from thunderlab.capture.guards.torch_modes import (
    autocast_nesting,
    current_modes,
    guard_modes,
    require_same_autocast,
)
from thunderlab.capture.rules.checkpoint_rules import guard_early_stop
from thunderlab.capture.rules.output_rules import require_unread_logs
from thunderlab.capture.rules.sets import Sets
from thunderlab.capture.tracing.dispatch_mode import TracingMode
from thunderlab.capture.tracing.dynamic_shapes import SymbolicSizes
from thunderlab.capture.tracing.eager_saves import Differentiation, SaveTracker
from thunderlab.capture.tracing.inference_blocks import exit_open_blocks
from thunderlab.capture.tracing.numbers import Numbers, plain
from thunderlab.capture.tracing.symbolic_calls import SymbolicCalls
from thunderlab.capture.tracing.tensors import Tensors, view_chain
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.atoms import MISSING, TENSORS
from thunderlab.capture.vm.frames import Frame, fault, run
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.capture.vm.special_methods import SpecialMethods
from thunderlab.ir import Origin, SourceLine, Trace, Value, building_line
from thunderlab.ir.faults import log_fault
from thunderlab.ops.state import Box
from thunderlab.util.extents import Overlaps
from thunderlab.util.generated_code import GeneratedFunction
from thunderlab.util.paths import OUR_FOLDER, TORCH_FOLDER

MAX_NODES = 200_000
_INTERNAL = TORCH_FOLDER, OUR_FOLDER
_MODULE_CALL = _torch.call_impl.__code__

# For a function that a tool generated: the origin of each of its lines in the user's program.
generated_origins: weakref.WeakKeyDictionary[types.CodeType, dict[int, Origin]]
generated_origins = weakref.WeakKeyDictionary()

# Two captures at once would see each other's writes before they are undone.
_lock = threading.RLock()
_capturing_thread: int | None = None


def is_capturing() -> bool:
    """Whether this thread is inside a capture, where a compiled function is just its original."""
    return _capturing_thread is not None and _capturing_thread == threading.get_ident()


@instead_of(__name__, "is_capturing")
def _yes(capture: Capture, function: Any) -> bool:
    return True


@instead_of("torch.nn.modules.module", "Module._wrapped_call_impl")
def _call_module(capture: Capture, _: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Skips `_compiled_call_impl`, through which `Module.compile` and the fallback divert calls."""
    return calls.begin(capture, attributes.get(capture, module, "_call_impl"), args, kwargs)


@dataclass
class Captured:
    """A call as a program. `eager_outputs` holds what capture computed for the trace's outputs."""

    prologue: Prologue
    trace: Trace
    epilogue: GeneratedFunction
    differentiation: Differentiation
    rewritten: tuple[tuple[int, int], ...]
    overlaps: Overlaps
    eager_outputs: list[torch.Tensor | None]
    has_effects: bool
    reusable: bool
    seconds: float
    globals_read: frozenset[Any]
    globals_written: frozenset[Any]


@dataclass
class EagerFallback:
    """Capture stopped early. The prologue tells which calls would stop at the same place."""

    kind: BreakKind
    reason: str
    advice: str
    line: SourceLine | None
    prologue: Prologue
    entry_line: int | None = None


@dataclass
class Raised:
    """The program itself raised."""

    error: BaseException


class Capture:
    def __init__(
        self,
        automatic_dynamic: AutomaticDynamic,
        max_nodes: int,
        *,
        with_shadows: bool,
        with_symbols: bool,
    ) -> None:
        self.max_nodes = max_nodes
        self.function: Any = None  # What is being captured.
        self.frames: list[Frame] = []
        self.tensor_free_steps = self.operators_seen = 0
        self.definition: SourceLine | None = None  # Stands for where the arguments are read.
        self.is_live = True
        self.graph_break: GraphBreak | None = None
        self.pending_break: GraphBreak | None = None
        self.held_locks: list[Any] = []
        self.took_a_lock = False
        self.in_flight: dict[Any, Any] = {}  # The collectives that have not been waited for.
        self.checkpoint = self.checkpoints_so_far = 0
        self._autocast_nesting = autocast_nesting()
        self.context_depth: dict[contextvars.ContextVar[Any], int] = {}
        self.boxes: list[tuple[str, tuple[Any, ...]]] = []
        self.guards = GuardWriter(self.current_line, DataKeys(self.frames))
        self.sources = GuardedSources(self)
        self.side_effects = SideEffects(self.sources)
        self.tensors = Tensors(self)
        self.saves = SaveTracker(self)
        self.numbers = Numbers(self)
        self.sizes = SymbolicSizes(self, automatic_dynamic, enabled=with_symbols)
        self.symbolic = SymbolicCalls(self)
        self.generators = Generators(self)
        self.sets = Sets(self)
        self.special_methods = SpecialMethods(self)
        self.flags = BackendFlags(self)
        self.autocast_at_start: dict[str, Any] = {}
        self.inference_blocks: list[tuple[Any, Any]] = []
        self.open_ranges: list[tuple[Any, Value]] = []  # Of the profiler.
        self.cache_keys: dict[int, set[Any]] = {}  # What the call has asked each `lru_cache`.
        self.trial_entries: dict[Any, Any] | None = None  # In a trial, what it would have cached.
        self.shadows = Shadows(self) if with_shadows else None
        self.dtensors: Any = None
        if "torch.distributed.tensor" in sys.modules:  # Importing it takes a second.
            from thunderlab.distributed.dtensor import DTensors

            self.dtensors = DTensors(self)

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        outcome = calls.begin(self, function, args, kwargs or {})
        return run(outcome) if type(outcome) is Frame else outcome

    def optional_attribute(self, owner: Any, name: str) -> Any:
        return attributes.optional(self, owner, name)

    def run_unrecorded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call it natively, neither undone nor replayed. The caller guards all that it reads."""
        with self.tensors.paused():
            return native(function, *args, **kwargs)

    def run_for_good(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call natively something whose answer depends only on the values of its arguments."""
        if not guard_by_value(self, (args, kwargs)):
            raise GraphBreak(f"`{function.__name__}` is given an object that cannot be guarded")
        return self.run_unrecorded(function, *args, **kwargs)

    def spell_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The arguments as the prologue would pass them, unless the call has made one of them."""
        values = (*args, *kwargs.values())
        guard_deeply(self, values, "compared", asked_again=True)
        names = [self.sources.expression(each) for each in values]
        if None in names or not all(map(str.isidentifier, kwargs)):
            return None
        keywords = [""] * len(args) + [f"{key}=" for key in kwargs]
        return ", ".join(f"{key}{name}" for key, name in zip(keywords, names, strict=True))

    def ask_again(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call natively something that can be asked twice; the prologue guards the outcome.

        Returns MISSING, without calling, if the prologue could not ask the same question: the call
        has made or changed an argument.
        """
        sources = self.sources
        arguments = self.spell_arguments(args, kwargs)
        if arguments is None or any(map(sources.has_changed, (*args, *kwargs.values()))):
            return MISSING
        callee = sources.expression(function) or sources.constant(function)
        label = f"{function.__name__}()"
        try:
            result = self.run_unrecorded(function, *map(plain, args), **kwargs)
        except Exception as error:  # The program may catch it.
            attempt = f"{sources.constant(error_of)}({callee}, {arguments})"
            sources.read(type(error), attempt, f"the error of {label}")
            raise
        return sources.read(result, f"{callee}({arguments})", label)

    def ask(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `ask_again`, but a question that the prologue could not ask ends the capture."""
        if (answer := self.ask_again(function, args, kwargs)) is MISSING:
            name = function.__name__
            raise GraphBreak(f"`{name}` is given an object that the call has made or changed")
        return answer

    @contextlib.contextmanager
    def trial(self) -> Iterator[Capture]:
        """Another capture, from the state that this one has reached. All that it does is undone."""
        trial = Capture(AutomaticDynamic(), self.max_nodes, with_shadows=False, with_symbols=False)
        trial.trial_entries = {}
        try:
            yield trial
        finally:
            trial.undo()
            trial.release()

    def end(self, graph_break: GraphBreak) -> GraphBreak:
        """Remember the first ending, in case C code or a finaliser swallows the exception."""
        if self.graph_break is None:
            self.graph_break, graph_break.line = (
                graph_break,
                graph_break.line or self.current_line(),
            )
            graph_break.entry_line = self.frames[0].instruction.line if self.frames else None
        return graph_break

    def break_at_return(self, reason: str) -> None:
        """End the capture at its finish, unless the program raises first."""
        if self.pending_break is None:
            self.pending_break = GraphBreak(reason)
            self.pending_break.line = self.current_line()

    def handled_exception(self) -> BaseException | None:
        handling = (frame.handling for frame in reversed(self.frames))
        return next((error for error in handling if error is not None), None)

    def note_raised(self, error: BaseException) -> None:
        """Chain it to the exception being handled, and not to any that the interpreter handled."""
        if self.frames[-1].instruction.name != "RERAISE":
            handled = self.handled_exception()
            if handled is not None and handled is not error and error.__context__ is None:
                error.__context__ = handled

    def boxed(self, function: Callable[..., Any], *args: Any) -> Value:
        """A trace input that the epilogue fills with `function`, bound to the rebuilt `args`."""
        scope = self.guards.scope
        name = self.guards.fetch(f"{scope.constant(Box)}()", "box")
        self.boxes.append((name, (function, *args)))
        return self.tensors.add_input(None, name, "box")

    def guard_base_of(self, tensor: torch.Tensor, fact: str) -> None:
        """Guard a fact about the outside tensor, if any, that this one is or is a view of."""
        value = self.tensors.known_value(tensor)
        real = tensor if value is None else self.tensors.inputs.get(view_chain(value)[-1])
        if real is not None and (source := self.sources.source(real)):
            if self.shadows and not fact.endswith("()"):
                self.shadows.refuse(real, f"reads `{fact}` of a tensor")
            found = getattr(real, fact.removesuffix("()"))
            found = found() if fact.endswith("()") else found
            self.sources.read(found, f"{source.name}.{fact}", f"{source.label}.{fact}")

    # Where the program is

    def _user_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if not frame.code.co_filename.startswith(_INTERNAL)]

    def current_line(self) -> SourceLine | None:
        for frame in reversed(self.frames):
            if not frame.code.co_filename.startswith(_INTERNAL):
                return _line_of(frame)
        return _line_of(self.frames[-1]) if self.frames else self.definition

    def origins(self) -> tuple[Origin, ...]:
        if self.frames and (lines := generated_origins.get(self.frames[0].code)):
            return (lines.get(self.frames[0].instruction.line, Origin()),)
        stack = tuple(map(_line_of, self._user_frames() or self.frames[-1:]))
        modules = []
        for frame in self.frames:
            if frame.code is _MODULE_CALL:
                module = frame.slots[0].cell_contents
                label = source.label if (source := self.sources.source(module)) else ""
                path = "" if label == "self" else label.removeprefix("self.")
                modules.append((path, type(module).__name__))
        in_autocast = autocast_nesting() > self._autocast_nesting
        return (Origin(stack, tuple(modules), None, self.checkpoint, in_autocast),)

    def describe_read(self, value: Value) -> str:
        line = self.current_line()
        where = f" at {line.place}" if line else ""
        return f"the value of {f'`{value.name}`' if value.name else 'a tensor'}{where}"

    def name_tensor(self, tensor: Any, name: str) -> None:
        if type(tensor) in TENSORS and not self.frames[-1].code.co_filename.startswith(_INTERNAL):
            value = self.tensors.known_value(tensor)
            if value is not None and not value.name:
                value.name = name

    # The whole call

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard_modes(self)
        modes, read = current_modes(), self.sources.read
        self.function = described = function
        if type(function) is types.MethodType:
            read(function.__self__, "function.__self__", "self")
            if getattr(function, "__code__", None) is _MODULE_CALL:
                described = function.__self__.forward  # type: ignore[attr-defined]
        if isinstance(function, torch.nn.Module):
            described = function.forward
        code = getattr(inspect.unwrap(described), "__code__", None)
        if isinstance(code, types.CodeType):
            self.definition = SourceLine(code.co_filename, code.co_firstlineno, code.co_name)
        read(function, "function", "self" if isinstance(function, torch.nn.Module) else "function")
        self.guards.equals("len(args)", len(args), "the number of positional arguments")
        self.guards.reject(
            f"(found := tuple(kwargs)) != {self.sources.constant(tuple(kwargs), 'keywords')}"
            if kwargs
            else "found := tuple(kwargs)",
            "the keyword arguments",
            repr(tuple(kwargs)),
            "found",
        )
        labels = _parameter_names(described, len(args))
        declared = _parameters(described) if kwargs else {}
        named = {
            key: key if key in declared else "kwargs" + self.guards.keys.subscript(key)
            for key in kwargs
        }
        stems = (label.partition("[")[0] for label in (*labels, *named.values()))
        self.sizes.arguments = {*stems, *named.values()}
        args = tuple(read(a, f"args[{at}]", labels[at], may_vary=True) for at, a in enumerate(args))
        kwargs = {
            key: read(a, f"kwargs[{key!r}]", named[key], may_vary=True) for key, a in kwargs.items()
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.tensors.builder)
            stack.enter_context(self.tensors.dispatch_keys(with_autograd=False))
            stack.enter_context(TracingMode(self))
            stack.callback(exit_open_blocks, self)
            result = self.call(function, args, kwargs)
            with self.tensors.paused():
                grad_mode, *others = current_modes()
        if self.graph_break or self.pending_break:
            raise self.graph_break or self.pending_break  # type: ignore[misc]
        if self.in_flight:
            advice = "Call `wait()` on its handle inside the compiled function."
            raise GraphBreak("the call returns with a collective under way", advice)
        if grad_mode != modes[0]:
            self.side_effects.defer(_torch.set_grad_enabled, grad_mode)
        changed = tuple(others) != modes[1:]
        if changed or self.held_locks:
            what = "a torch mode changed" if changed else "a lock held"
            raise GraphBreak(f"the call returns with {what}")
        if self.open_ranges:
            raise GraphBreak("the call returns inside a profiler range")
        require_same_autocast(self)
        require_unread_logs(self)
        self.flags.finish()
        for variable, depth in self.context_depth.items():
            if depth:
                self.side_effects.defer(contextvars.ContextVar.set, variable, variable.get(MISSING))
        return result

    def undo(self) -> None:
        self.is_live = False
        while self.held_locks:
            self.held_locks.pop().release()
        self.side_effects.undo()

    def release(self) -> None:
        """Break the cycles, so that the user's tensors are freed without the garbage collector."""
        self.sizes.shape_env.close(building_line)
        for part in (
            self.guards,
            self.sources,
            self.side_effects,
            self.tensors,
            self.saves,
            self.numbers,
            self.sizes,
            self.symbolic,
            self.generators,
            self.flags,
            self.sets,
            self.special_methods,
        ):
            vars(part).clear()
        vars(self).clear()
        self.is_live = False


def error_of(function: Any, /, *args: Any, **kwargs: Any) -> type | None:
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error)
    return None


def _line_of(frame: Frame) -> SourceLine:
    return SourceLine(frame.code.co_filename, frame.instruction.line, frame.code.co_name)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _parameter_names(function: Any, count: int) -> list[str]:
    parameters = _parameters(function).values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"args[{at}]" for at in range(len(names), count)]


def capture_call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    name: str,
    automatic_dynamic: AutomaticDynamic | None = None,
    max_nodes: int = MAX_NODES,
) -> Captured | EagerFallback | Raised:
    """Whatever the outcome, the user's objects, tensors and generators are as they were before.

        # These hold the frames.
    `automatic_dynamic` says which sizes and numbers should not be specialised on, and learns from the call.
    """
    global _capturing_thread
    automatic_dynamic = automatic_dynamic or AutomaticDynamic()
    with_shadows, with_symbols = False, True
    with _lock:
        while True:
            attempt = copy.deepcopy(automatic_dynamic)
            capture = Capture(
                attempt, max_nodes, with_shadows=with_shadows, with_symbols=with_symbols
            )
            _capturing_thread = threading.get_ident()
            try:
                context = contextvars.copy_context()
                outcome = context.run(_capture, capture, function, args, kwargs, name)
                failed = type(outcome) is Raised or getattr(outcome, "kind", "") == "fault"
                if isinstance(capture.graph_break, NeedsShadows) and not with_shadows:
                    with_shadows = True
                elif failed and capture.sizes.shape_env.symbols and with_symbols:
                    with_symbols = False  # The symbols may be to blame.
                else:
                    automatic_dynamic.layouts = attempt.layouts
                    return outcome
            finally:
                _capturing_thread = None
                capture.release()


def _capture(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> Captured | EagerFallback | Raised:
    started, tensors, writer = time.perf_counter(), capture.tensors, EpilogueWriter(capture)
    try:
        try:
            result = capture.interpret(function, args, kwargs)
            guard_early_stop(capture)
            capture.sources.guard_addresses()
            tensors.keep_versions()
            epilogue = writer.finish(result)
            outputs = list(writer.outputs)
            eager_outputs = tensors.real_tensors(outputs)
        finally:
            capture.undo()
        capture.sources.guard_distinctness()
        overlaps = tensors.guard_overlaps()
        tensors.finish_sizes(outputs)
        differentiation = capture.saves.finish(outputs)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if capture.graph_break is None and is_program_error(error):
            return Raised(error.with_traceback(None))
        graph_break = capture.graph_break or (
            error if isinstance(error, GraphBreak) else fault(error)
        )
        if graph_break.kind == "fault":
            log_fault(graph_break.reason, graph_break.__cause__ or error)
        graph_break.__traceback__ = graph_break.__cause__ = graph_break.__context__ = (
            None  # They hold the frames.
        )
        prologue = capture.guards.finish([], [], capture.sizes.shape_env)
        return EagerFallback(
            graph_break.kind,
            graph_break.reason,
            graph_break.advice,
            graph_break.line,
            prologue,
            graph_break.entry_line,
        )
    globals_read, globals_written = capture.sources.globals_used(function)
    return Captured(
        capture.guards.finish(
            tensors.input_expressions(), list(writer.held), capture.sizes.shape_env
        ),
        tensors.finish(name, outputs),
        epilogue,
        differentiation,
        tuple(writer.rewritten),
        overlaps,
        eager_outputs,
        has_effects=bool(capture.side_effects.deferred or capture.boxes or tensors.rewritten),
        # The compiled program takes no lock, so it cannot stand for writes that one protected.
        reusable=not (capture.took_a_lock and capture.side_effects.deferred),
        seconds=time.perf_counter() - started,
        globals_read=globals_read,
        globals_written=globals_written,
    )
