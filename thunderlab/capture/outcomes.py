"""What a capture gives: a program, an eager fallback, or the program's own error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.capture.fallback import BreakKind
from thunderlab.capture.guards.prologue import Prologue
from thunderlab.capture.tracing.eager_saves import Differentiation
from thunderlab.ir import SourceLine, Trace
from thunderlab.util.extents import Overlaps
from thunderlab.util.generated_code import GeneratedFunction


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
    """Capture met a graph break. The prologue tells which calls would stop at the same place."""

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
