"""The parts of one capture, and the states that it goes through: tracing, native, discarded."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.breaks.sites import KnownBreaks
from thunderlab.capture.breaks.tracker import GraphBreaks
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.effects.earlier_state import EarlierState
from thunderlab.capture.effects.rng import Generators
from thunderlab.capture.effects.set_orders import Sets
from thunderlab.capture.effects.settling import Settler
from thunderlab.capture.effects.side_effects import Effect, SideEffects, put_item
from thunderlab.capture.fallback import native
from thunderlab.capture.guards.backend_flags import BackendFlags
from thunderlab.capture.guards.private_keys import DataKeys
from thunderlab.capture.guards.prologue import GuardWriter
from thunderlab.capture.guards.sources import GuardedSources
from thunderlab.capture.guards.thread_modes import AUTOGRAD_KEYS, ThreadModes, exclude_autograd
from thunderlab.capture.tracing.dispatch_mode import TracingMode
from thunderlab.capture.tracing.dynamic_shapes import SymbolicSizes
from thunderlab.capture.tracing.eager_saves import SaveTracker
from thunderlab.capture.tracing.inference_blocks import outside_open_blocks
from thunderlab.capture.tracing.numbers import Numbers, plain
from thunderlab.capture.tracing.origins import Origins
from thunderlab.capture.tracing.saved_tensors import CallersHooks
from thunderlab.capture.tracing.symbolic_calls import SymbolicCalls
from thunderlab.capture.tracing.tensors import Tensors
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.call_stack import CallStack
from thunderlab.capture.vm.execution import run
from thunderlab.capture.vm.frames import Frame
from thunderlab.capture.vm.rule_tables import TENSOR_SUBCLASSES, instead_of
from thunderlab.capture.vm.special_methods import SpecialMethods
from thunderlab.ir import Node, building_line

MAX_NODES = 200_000


@dataclass(frozen=True)
class CaptureOptions:
    """What the compiled function asks of a capture."""

    max_nodes: int = MAX_NODES
    known_breaks: KnownBreaks | None = None  # Without them, tracing does not resume after a break.
    is_strict: bool = False  # Tracing resumes only after a side exit.
    will_rerun: bool = False  # The program has to give the first call's result too.
    drops_saved_tensors: bool = False  # With `will_rerun`, where memory is the point.
    # For a notebook's statements: the outermost frame's variables that are globals too.
    shared_names: frozenset[str] | None = None
    on_native: Callable[[], None] = lambda: None  # Called before the rest of a call runs natively.
    # Is shown each matmul, convolution and so on as it is recorded. It must change nothing.
    on_library_node: Callable[[Node], None] = lambda node: None


class _Thread(threading.local):
    session: Session | None = None


thread = _Thread()


def is_capturing() -> bool:
    """Whether this thread is being traced, so that a compiled function is just its original."""
    return thread.session is not None and thread.session.is_live


@instead_of(__name__, "is_capturing")
def _yes(capture: Capture, function: Any) -> bool:
    return True


class Session(Capture):
    """Builds the parts of a capture, and switches tracing on and off."""

    def __init__(
        self, automatic_dynamic: AutomaticDynamic, options: CaptureOptions, *, with_symbols: bool
    ) -> None:
        self.function, self.options = None, options
        self.max_nodes, self.is_live, self.is_discarded = options.max_nodes, True, False
        self.earlier = EarlierState() if options.will_rerun else None
        self.modes_at_start = ThreadModes()
        self.stack = CallStack()
        self.breaks = GraphBreaks(self, options.known_breaks)
        self.special_methods = SpecialMethods(self)
        self.guards = GuardWriter(
            self.stack.current_line, DataKeys(self.stack.frames), self.breaks.stop
        )
        self.sources = GuardedSources(self)
        self.side_effects = SideEffects(self)
        self.tensors = Tensors(self)
        self.origins = Origins(self)
        self.saves = SaveTracker(self, drops=options.drops_saved_tensors)
        self.numbers = Numbers(self)
        self.sizes = SymbolicSizes(self, automatic_dynamic, enabled=with_symbols)
        self.symbolic = SymbolicCalls(self)
        self.generators = Generators(self)
        self.sets = Sets(self)
        self.flags = BackendFlags(self)
        self.states = {kind: kind(self) for kind in RuleState.__subclasses__()}
        self.subclasses = [
            make(self) for module, make in TENSOR_SUBCLASSES.items() if module in sys.modules
        ]
        self.callers_hooks: CallersHooks | None = None
        self._shared: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._is_switched_on = False

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        outcome = calls.begin(self, function, args, kwargs or {})
        return run(outcome) if type(outcome) is Frame else outcome

    def optional_attribute(self, owner: Any, name: str) -> Any:
        return attributes.optional(self, owner, name)

    def share_variables(self, frame: Frame) -> None:
        if (names := self.options.shared_names) is None:
            return
        frame.shared_names, frame.is_cell = names, True
        self._shared = frame.globals, {name: frame.globals.get(name, MISSING) for name in names}

    # Tracing on and off

    def switch_on(self) -> None:
        self.callers_hooks = CallersHooks()
        self._is_switched_on = True
        self.tensors.builder.__enter__()
        exclude_autograd(AUTOGRAD_KEYS)
        self._mode = TracingMode(self)  # torch 2.10 crashes if its stack has the last reference.
        self._mode.__enter__()

    def switch_off(self) -> None:
        """Leave torch as eager would have it here. Inside an operator, that has to wait."""
        if self._is_switched_on and not self.tensors.nesting:
            self._is_switched_on = False
            outside_open_blocks(self, self.modes_at_start.restore_dispatch)

    def can_restart(self) -> bool:
        """Whether nobody could tell that the call has run this far."""
        tensors = self.tensors
        can_be_put_back = self.earlier is not None and not tensors.rewritten
        return (
            self.is_live
            and not self.side_effects.have_happened
            and (can_be_put_back or not tensors.have_changed)
            and not any(state.has_effects() for state in self.states.values())
        )

    def go_native(self) -> None:
        if self.is_live:
            self.is_live = False
            self.settle(self.stack.frames)
            self.hand_over_saves()
            self.options.on_native()
        self.switch_off()

    def call_natively(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.switch_off()
        self.stack.progress += 1
        return native(function, *map(plain, args), **kwargs)

    def hand_over_saves(self) -> None:
        if self.callers_hooks is not None:
            self.callers_hooks.remove(hands_over=not self.saves.are_private)

    def settler(self) -> Callable[[Iterable[Any], Callable[[Any], Any] | None], list[Any]]:
        """Settles some objects, and all else that the call leaves behind. It outlives the parts."""
        outside, effects = dict(self.sources.by_id), list(self.side_effects.deferred)
        effects += [Effect(call[0], (None, *call[1:]), {}) for _, call in self.side_effects.boxes]
        names = self._shared[0]
        effects += [Effect(put_item, (names, n, names.get(n)), {}) for n in self._shared[1]]
        return lambda roots, replace: Settler(outside, replace).settle(roots, effects)

    def settle(self, roots: Iterable[Any]) -> list[Any]:
        return self.settler()(roots, None)

    # The end

    def close(self) -> None:
        """Stop tracing. What the call has done stands."""
        self.is_live, self.tensors.nesting = False, 0
        self.switch_off()
        if self.callers_hooks is not None:
            self.callers_hooks.remove(hands_over=False)

    def abort(self) -> None:
        """Stop tracing, and leave the blocks that the call has open without running its code."""
        self.is_discarded = True
        self.tensors.close_inference_blocks()
        self.close()
        for state in self.states.values():
            state.discard()
        self.modes_at_start.restore()

    def discard(self) -> None:
        """Stop tracing a call that has had no effect, and will be made again."""
        self.abort()
        if self.earlier is not None:
            self.earlier.exchange()
        for name, value in self._shared[1].items():
            put_item(self._shared[0], name, value)

    def release(self) -> None:
        """Break the cycles, so that the user's tensors are freed without the garbage collector."""
        self.sizes.shape_env.close(building_line)
        for part in (
            self.guards, self.sources, self.side_effects, self.tensors, self.saves, self.numbers,
            self.sizes, self.symbolic, self.generators, self.flags, self.sets, self.breaks,
            self.special_methods, *self.states.values(),
        ):  # fmt: skip
            vars(part).clear()
        # A generator or an iterator that outlives the capture goes on natively through these.
        # They are set in one step, as the garbage collector may close a generator at any time.
        self.__dict__ = {
            "is_live": False,
            "_is_switched_on": False,
            "is_discarded": self.is_discarded,
            "stack": CallStack(),
        }
