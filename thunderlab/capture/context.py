"""What the interpreter, the guards and the rules share during one capture."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from thunderlab.capture.breaks.tracker import GraphBreaks
    from thunderlab.capture.effects.earlier_state import EarlierState
    from thunderlab.capture.effects.rng import Generators
    from thunderlab.capture.effects.set_orders import Sets
    from thunderlab.capture.effects.side_effects import SideEffects
    from thunderlab.capture.guards.backend_flags import BackendFlags
    from thunderlab.capture.guards.prologue import GuardWriter
    from thunderlab.capture.guards.sources import GuardedSources
    from thunderlab.capture.tracing.dynamic_shapes import SymbolicSizes
    from thunderlab.capture.tracing.eager_saves import SaveTracker
    from thunderlab.capture.tracing.numbers import Numbers
    from thunderlab.capture.tracing.origins import Origins
    from thunderlab.capture.tracing.symbolic_calls import SymbolicCalls
    from thunderlab.capture.tracing.tensors import Tensors
    from thunderlab.capture.vm.call_stack import CallStack
    from thunderlab.capture.vm.rule_tables import TensorSubclassRules
    from thunderlab.capture.vm.special_methods import SpecialMethods

_State = TypeVar("_State", bound="RuleState")


class Capture(abc.ABC):
    """The parts of one capture, each with one job. Every rule is given this first.

    `session.py` builds the parts, and `driver.py` runs the call. What only one group of rules
    needs is not here, but in a `RuleState` of theirs.
    """

    function: Any  # What is being captured.
    options: Any  # The `CaptureOptions`.
    max_nodes: int
    is_live: bool  # False once tracing has stopped. The rules in progress then finish natively.
    is_discarded: bool  # The call will be made again, so a generator that is left must not run.

    # Interpreting Python
    stack: CallStack
    breaks: GraphBreaks
    special_methods: SpecialMethods

    # What the call reads
    guards: GuardWriter
    sources: GuardedSources
    flags: BackendFlags

    # What the call changes
    side_effects: SideEffects
    sets: Sets
    generators: Generators
    earlier: EarlierState | None

    # The trace
    tensors: Tensors
    origins: Origins
    saves: SaveTracker
    numbers: Numbers
    sizes: SymbolicSizes
    symbolic: SymbolicCalls

    # What rules and plug-ins have registered
    states: dict[type[RuleState], RuleState]
    subclasses: list[TensorSubclassRules]

    @abc.abstractmethod
    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Interpret a call, and return its result."""

    @abc.abstractmethod
    def optional_attribute(self, owner: Any, name: str) -> Any:
        """Interpret `getattr(owner, name, MISSING)`."""

    @abc.abstractmethod
    def can_restart(self) -> bool:
        """Whether nobody could tell that the call has run this far."""

    @abc.abstractmethod
    def go_native(self) -> None:
        """Give up the trace. From here on the call runs natively."""

    @abc.abstractmethod
    def call_natively(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call once tracing has stopped."""

    @abc.abstractmethod
    def settle(self, roots: Iterable[Any]) -> list[Any]:
        """These objects as eager has them, with none of the interpreter's own inside."""

    def state(self, kind: type[_State]) -> _State:
        return self.states[kind]  # type: ignore[return-value]

    def subclass_rules(self, kind: type) -> TensorSubclassRules | None:
        return next((each for each in self.subclasses if each.is_its_class(kind)), None)


class RuleState:
    """What a group of rules keeps during one capture, and its callbacks.

    Each capture has one instance of every direct subclass, which `capture.state(kind)` gives.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture = capture

    def on_call(self) -> None:
        """Before the function runs: guard what the whole call depends on."""

    def on_return(self) -> None:
        """Where the trace ends: raise `GraphBreak` if it has left something unfinished."""

    def before_epilogue(self) -> None:
        """The side effects are complete, and are about to become a program."""

    def has_effects(self) -> bool:
        """Whether the call has changed something by now, other than through `SideEffects`."""
        return False

    def discard(self) -> None:
        """The call will be made again: give back what it still holds."""

    def is_reusable(self) -> bool:
        """Whether the compiled program may serve later calls too."""
        return True

    def in_backward(self) -> AbstractContextManager[None]:
        """Around the tracing of a custom backward, which must leave nothing behind."""
        return nullcontext()

    def in_custom_operator(self, operator: Any) -> AbstractContextManager[None]:
        """Around the real run of an operator that is not ATen's."""
        return nullcontext()
