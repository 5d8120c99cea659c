"""Generators that a call leaves in a reference cycle, for the garbage collector to close."""

from __future__ import annotations

import weakref
from collections.abc import Generator
from typing import Any

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import Outlives
from thunderlab.capture.vm.frames import Frame


class AbandonedGenerators(RuleState):
    """Closing one runs its handlers after the trace has ended, so no cache hit would run them."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._bodies: weakref.WeakKeyDictionary[Generator[Any, Any, Any], weakref.ref[Frame]]
        self._bodies = weakref.WeakKeyDictionary()

    def note(self, generator: Generator[Any, Any, Any], body: Frame) -> None:
        self._bodies[generator] = weakref.ref(body)

    def refuse(self) -> None:
        """For when the epilogue is written, as that refuses the ones that are still in use."""
        for generator, reference in list(self._bodies.items()):
            if (body := reference()) and body.suspended and _is_in_try(body):
                name = body.code.co_qualname
                raise Outlives(f"the call leaves the generator `{name}` unfinished", generator)


def _is_in_try(body: Frame) -> bool:
    """From Python 3.12, all of a generator lies under one handler, which is not the program's."""
    handler = body.instruction.handler
    while handler and body.instructions[handler.target].name == "CLEANUP_THROW":
        handler = body.instructions[handler.target].handler
    return handler is not None and body.instructions[handler.target].name != "STOPITERATION_ERROR"
