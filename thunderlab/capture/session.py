"""One capture: interpret a call for real, keep what it did as a program, and undo it."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.effects.epilogue import EpilogueWriter
from thunderlab.capture.effects.rng import Generators
from thunderlab.capture.effects.set_copies import Sets
from thunderlab.capture.effects.shadows import NeedsShadows, Shadows
from thunderlab.capture.effects.side_effects import SideEffects
from thunderlab.capture.fallback import GraphBreak, GraphBreaks, fault, is_program_error
from thunderlab.capture.guards.arguments import guard_call
from thunderlab.capture.guards.backend_flags import BackendFlags
from thunderlab.capture.guards.private_keys import DataKeys
from thunderlab.capture.guards.prologue import GuardWriter
from thunderlab.capture.guards.sources import GuardedSources
from thunderlab.capture.guards.torch_modes import Modes
from thunderlab.capture.outcomes import Captured, EagerFallback, Raised
from thunderlab.capture.tracing.dispatch_mode import TracingMode
from thunderlab.capture.tracing.dynamic_shapes import SymbolicSizes
from thunderlab.capture.tracing.eager_saves import SaveTracker
from thunderlab.capture.tracing.inference_blocks import exit_open_blocks
from thunderlab.capture.tracing.numbers import Numbers
from thunderlab.capture.tracing.origins import Origins
from thunderlab.capture.tracing.symbolic_calls import SymbolicCalls
from thunderlab.capture.tracing.tensors import Tensors
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.call_stack import CallStack
from thunderlab.capture.vm.frames import Frame, run
from thunderlab.capture.vm.rule_tables import TENSOR_SUBCLASSES, instead_of
from thunderlab.capture.vm.special_methods import SpecialMethods
from thunderlab.ir import building_line
from thunderlab.ir.faults import log_fault

MAX_NODES = 200_000

# Two captures at once would see each other's writes before they are undone.
_lock = threading.RLock()
_capturing_thread: int | None = None


def is_capturing() -> bool:
    """Whether this thread is inside a capture, where a compiled function is just its original."""
    return _capturing_thread is not None and _capturing_thread == threading.get_ident()


@instead_of(__name__, "is_capturing")
def _yes(capture: Capture, function: Any) -> bool:
    return True


class Session(Capture):
    """Builds the parts of a capture, runs the call through them, and undoes it."""

    def __init__(
        self,
        automatic_dynamic: AutomaticDynamic,
        max_nodes: int,
        *,
        with_shadows: bool,
        with_symbols: bool,
    ) -> None:
        self.function = self.find_rule = None
        self.max_nodes, self.is_live = max_nodes, True
        self.stack = CallStack()
        self.breaks = GraphBreaks(self.stack)
        self.special_methods = SpecialMethods(self)
        self.guards = GuardWriter(self.stack.current_line, DataKeys(self.stack.frames))
        self.sources = GuardedSources(self)
        self.side_effects = SideEffects(self.sources)
        self.tensors = Tensors(self)
        self.origins = Origins(self)
        self.saves = SaveTracker(self)
        self.numbers = Numbers(self)
        self.sizes = SymbolicSizes(self, automatic_dynamic, enabled=with_symbols)
        self.symbolic = SymbolicCalls(self)
        self.generators = Generators(self)
        self.sets = Sets(self)
        self.flags = BackendFlags(self)
        self.shadows = Shadows(self) if with_shadows else None
        self.states = {kind: kind(self) for kind in RuleState.__subclasses__()}
        self.subclasses = [
            make(self) for module, make in TENSOR_SUBCLASSES.items() if module in sys.modules
        ]

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        outcome = calls.begin(self, function, args, kwargs or {})
        return run(outcome) if type(outcome) is Frame else outcome

    def optional_attribute(self, owner: Any, name: str) -> Any:
        return attributes.optional(self, owner, name)

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the whole call, from its first guard to the checks on what it leaves behind."""
        self.function = function
        modes = self.state(Modes)
        modes.guard()
        for state in self.states.values():
            state.on_call()
        args, kwargs = guard_call(self, function, args, kwargs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.tensors.builder)
            stack.enter_context(self.tensors.dispatch_keys(with_autograd=False))
            stack.enter_context(TracingMode(self))
            stack.callback(exit_open_blocks, self)
            result = self.call(function, args, kwargs)
            modes.note_return()
        self.breaks.raise_any()
        for state in self.states.values():
            state.on_return()
        self.flags.finish()
        return result

    def undo(self) -> None:
        self.is_live = False
        for state in self.states.values():
            state.undo()
        self.side_effects.undo()

    def release(self) -> None:
        """Break the cycles, so that the user's tensors are freed without the garbage collector."""
        self.sizes.shape_env.close(building_line)
        for part in (
            self.guards, self.sources, self.side_effects, self.tensors, self.saves, self.numbers,
            self.sizes, self.symbolic, self.generators, self.flags, self.sets,
            self.special_methods, *self.states.values(),
        ):  # fmt: skip
            vars(part).clear()
        vars(self).clear()
        self.is_live = False


@contextlib.contextmanager
def trial_of(capture: Capture) -> Iterator[Session]:
    """Another capture, from the state that this one has reached. All that it does is undone."""
    trial = Session(AutomaticDynamic(), capture.max_nodes, with_shadows=False, with_symbols=False)
    try:
        yield trial
    finally:
        trial.undo()
        trial.release()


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

    `automatic_dynamic` says which sizes and numbers should be symbolic, and learns from the call.
    """
    global _capturing_thread
    automatic_dynamic = automatic_dynamic or AutomaticDynamic()
    with_shadows, with_symbols = False, True
    with _lock:
        while True:
            attempt = copy.deepcopy(automatic_dynamic)
            capture = Session(
                attempt, max_nodes, with_shadows=with_shadows, with_symbols=with_symbols
            )
            _capturing_thread = threading.get_ident()
            try:
                context = contextvars.copy_context()
                outcome = context.run(_capture, capture, function, args, kwargs, name)
                failed = type(outcome) is Raised or getattr(outcome, "kind", "") == "fault"
                if isinstance(capture.breaks.first, NeedsShadows) and not with_shadows:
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
    capture: Session, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> Captured | EagerFallback | Raised:
    started, tensors, writer = time.perf_counter(), capture.tensors, EpilogueWriter(capture)
    try:
        try:
            result = capture.interpret(function, args, kwargs)
            for state in capture.states.values():
                state.before_epilogue()
            capture.sources.identity.guard_addresses()
            tensors.keep_versions()
            epilogue = writer.finish(result)
            outputs = list(writer.outputs)
            eager_outputs = tensors.real_tensors(outputs)
        finally:
            capture.undo()
        capture.sources.identity.guard_distinctness()
        overlaps = tensors.guard_overlaps()
        tensors.finish_sizes(outputs)
        differentiation = capture.saves.finish(outputs)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if capture.breaks.first is None and is_program_error(error):
            return Raised(error.with_traceback(None))
        graph_break = capture.breaks.first or (
            error if isinstance(error, GraphBreak) else fault(error)
        )
        if graph_break.kind == "fault":
            log_fault(graph_break.reason, graph_break.__cause__ or error)
        # These hold the frames.
        graph_break.__traceback__ = graph_break.__cause__ = graph_break.__context__ = None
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
        has_effects=bool(
            capture.side_effects.deferred or capture.side_effects.boxes or tensors.rewritten
        ),
        reusable=all(state.is_reusable() for state in capture.states.values()),
        seconds=time.perf_counter() - started,
        globals_read=globals_read,
        globals_written=globals_written,
    )
