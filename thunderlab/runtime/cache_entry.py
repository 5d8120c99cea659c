"""What a compiled function keeps about its compilations."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from thunderlab.capture import Captured, GeneratedFunction, Prologue
from thunderlab.capture.fallback import GraphBreak
from thunderlab.executors.updates.early import follows_update
from thunderlab.ir import Kind, Sizes, SourceLine
from thunderlab.runtime.example_inputs import ExampleInputs
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.runtime.usage import Usage
from thunderlab.util.interrupts import is_interrupt
from thunderlab.util.replay import Received, follows_communication
from thunderlab.util.rng import generator_states, restore_generators


@dataclass(frozen=True)
class Event:
    """Why a call was compiled again, or not at all; or, for a "break", why one step was not."""

    kind: Literal["recompile", "break", "fallback", "limit", "fault"]
    message: str
    line: SourceLine | None = None
    guard: str = ""
    old: str = ""
    new: str = ""
    advice: str = ""
    affects_modules: bool = False  # Compiling the modules inside by themselves would not help.
    at_wrapper: bool = False  # It met DDP, FSDP2 or an inner `jit`, whose callers run natively.


@dataclass(eq=False)
class CacheEntry:
    """One compilation, valid for the calls that its prologue and its value checks accept."""

    prologue: Prologue
    program: Program
    epilogue: GeneratedFunction
    capture_seconds: float
    usage: Usage
    reusable: bool = True
    # For each input that is written differentiably: its new value's position among the outputs,
    # and its own among what the prologue holds for the epilogue.
    rewritten: tuple[tuple[int, int], ...] = ()
    ends_at: GraphBreak | None = None  # Its epilogue then returns the suspended call.
    is_idle: bool = False  # It lies before or after a graph break, and computes nothing.
    has_checks: bool = False
    has_several_effects: bool = False  # An interrupt must not come between them.
    communicates: bool = False
    is_plain: bool = False  # Unless its program draws random numbers, `run` adds nothing to that.
    calls: int = 0
    previous_program: Program | None = None  # Kept, as a switch is often switched back.

    @staticmethod
    def of(captured: Captured, program: Program, usage: Usage, *, is_whole: bool) -> CacheEntry:
        kinds = {node.op.kind for node in captured.trace.nodes}
        writes = len(program.written_inputs)
        communicates = any(node.op.communicates for node in captured.trace.nodes)
        return CacheEntry(
            captured.prologue,
            program,
            captured.epilogue,
            captured.seconds,
            usage,
            captured.reusable,
            captured.rewritten,
            captured.ends_at,
            is_idle=not is_whole and kinds <= {Kind.VIEW},
            has_checks=Kind.CHECK in kinds,
            has_several_effects=writes > 1 or (writes > 0 and captured.has_effects),
            communicates=communicates,
            is_plain=not (communicates or captured.rewritten),
        )

    @property
    def example_inputs(self) -> ExampleInputs:
        return self.usage.example_inputs

    def sizes(self, example_inputs: ExampleInputs | None = None) -> Sizes:
        """The symbols' values on its example inputs. Unbacked ones keep the capture's."""
        hints = {each.name: each.hint for each in self.prologue.shape_env.symbols}
        return Sizes(hints | (example_inputs or self.example_inputs).sizes)

    def keep_inputs(self, call: tuple[Any, Any, Any], inputs: Sequence[Any]) -> ExampleInputs:
        kept = ExampleInputs(
            *call, inputs, is_pure=self.example_inputs.is_pure, program=self.program
        )
        kept.cache_entry = weakref.ref(self)
        return kept

    def program_for(self, setup: Setup) -> Program:
        previous = self.previous_program
        if previous is not None and previous.setup == setup:
            return previous
        return self.program.with_setup(setup)

    def run(
        self,
        inputs: Sequence[Any],
        held: Sequence[Any] = (),
        program: Program | None = None,
        received: Received | None = None,
    ) -> Sequence[Any]:
        """The outputs of its program, or of an earlier one.

        If it raises, nothing has changed, unless the error `is_final`.
        """
        program = program or self.program
        run = program.run
        if self.rewritten and held and program.backward is not None:
            run = functools.partial(run, into={output: held[at] for output, at in self.rewritten})
        if self.communicates:
            run = functools.partial((received or Received()).run, run)
        return _drawing_once(run, inputs) if program.is_random else run(*inputs)


def is_final(error: BaseException) -> bool:
    """Whether a program raised it too late for the call to be made again."""
    return follows_communication(error) or follows_update(error)


def _drawing_once(run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
    states = generator_states(inputs)
    try:
        return run(*inputs)
    except Exception as error:
        if not (is_interrupt(error) or is_final(error)):
            restore_generators(states)  # The call will be made again, and must draw the same.
        raise
