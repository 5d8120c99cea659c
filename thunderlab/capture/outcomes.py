"""What a capture gives: a program, an eager fallback, or the program's own error.

Each has a `rest` if the call has had effects, and so cannot be made again. That finishes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.capture.effects.earlier_state import EarlierState
from thunderlab.capture.fallback import BreakKind, GraphBreak
from thunderlab.capture.guards.prologue import Prologue
from thunderlab.capture.tracing.eager_saves import Differentiation
from thunderlab.ir import SourceLine, Trace
from thunderlab.util.extents import Overlaps
from thunderlab.util.generated_code import GeneratedFunction


@dataclass
class RealCall:
    """A captured call that has had its effects. Its program first runs on the next call.

    With `earlier`, the program can be run from the state before the call. `adopt` must then be
    called once, with its outputs or with None, to put them in the place of capture's own.
    """

    rest: Suspension
    inputs: list[Any]
    outputs: list[torch.Tensor | None]
    earlier: EarlierState | None
    adopt: Callable[[Sequence[Any] | None], None]
    # By position among the inputs, what the small integer ones held before they were written.
    positions: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass
class Captured:
    """A call as a program. `eager_outputs` holds what capture computed for the trace's outputs.

    If it `ends_at` a graph break, its epilogue returns a `Suspension`.
    """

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
    ends_at: GraphBreak | None
    real: RealCall | None

    @property
    def rest(self) -> Suspension | None:
        return None if self.real is None else self.real.rest


@dataclass
class EagerFallback:
    """Capture has no trace to give. The prologue tells which calls would stop at the same place.

    It has none if the next capture will do better.
    """

    kind: BreakKind
    reason: str
    advice: str
    line: SourceLine | None
    prologue: Prologue | None
    entry_line: int | None = None
    rest: Suspension | None = None


@dataclass
class Raised:
    """The program itself raised."""

    error: BaseException
    rest: Suspension | None = None
