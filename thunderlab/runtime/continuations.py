"""Takes a call on from a graph break: a native step, then the compiled continuation, in turns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunderlab.capture.breaks.resume_points import ResumePoint, key_of, layout_of, values_of
from thunderlab.capture.breaks.sites import KnownBreaks
from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.capture.vm.tracebacks import has_passed_through
from thunderlab.runtime.cache_entry import Event, is_final
from thunderlab.runtime.interception import compiling_modules
from thunderlab.util.interrupts import is_interrupt

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction

MAX_CONTINUATIONS = 256
# A continuation costs some tens of microseconds, which only tensor work can repay.
MAX_IDLE_STEPS, IDLE_STEPS_FOR_EACH_WORKING = 64, 8
_TOO_MANY_BREAKS = Event(
    "fallback",
    "it meets graph breaks far more often than it computes on tensors",
    advice="Compile the function that does the tensor work, and call that from the loop.",
)


class Continuations:
    """What one compiled function knows of its graph breaks, and has compiled after them."""

    def __init__(self) -> None:
        self.known_breaks = KnownBreaks()
        self._functions: dict[object, tuple[ResumePoint, CompiledFunction]] = {}

    def functions(self) -> list[CompiledFunction]:
        return [function for _, function in list(self._functions.values())]

    def finish(self, root: CompiledFunction, rest: Suspension, target: Any) -> tuple[Any, bool]:
        """The call's result, and whether every continuation was a cache hit."""
        idle, is_hit = 0, True
        outcome: Any = rest
        with compiling_modules(root.call_child):
            while type(outcome) is Suspension:
                rest, outcome = outcome, None
                try:
                    self._step(root, rest, target)
                    if not rest.frames:
                        return rest.result, is_hit
                    point, function, values = self._continuation(root, rest)
                except BaseException as error:
                    if not (rest.frames and is_interrupt(error)):
                        raise
                    return _raising(rest, error).finish(), False
                if function is None or idle > MAX_IDLE_STEPS:
                    root.cache_entries = ()
                    root.give_up(_TOO_MANY_BREAKS)
                    return rest.finish(), False
                rest.frames.clear()  # They hold dead tensors too.
                misses = function.misses
                outcome = _unwinding(point, function.call, values)
                del values
                is_hit &= function.misses == misses
                is_idle = function.last is None or function.last.is_idle
                idle += 1 if is_idle else -IDLE_STEPS_FOR_EACH_WORKING
        return outcome, is_hit

    @staticmethod
    def _step(root: CompiledFunction, rest: Suspension, target: Any) -> None:
        cause = rest.cause
        if cause is not None and cause.kind != "exit":
            event = Event("break", cause.reason, cause.line, advice=cause.advice)
            root.note_break(event, target)
        if cause is None or cause.compiles_modules:
            rest.step()
        else:
            with compiling_modules(None):
                rest.step()

    def _continuation(
        self, root: CompiledFunction, rest: Suspension
    ) -> tuple[Any, CompiledFunction | None, tuple[Any, ...]]:
        layouts = [layout_of(frame) for frame in rest.frames]
        values: list[Any] = []
        for frame, layout in zip(rest.frames, layouts, strict=True):
            values += values_of(frame, layout)
        if (known := self._functions.get(key := key_of(layouts))) is None:
            if len(self._functions) >= MAX_CONTINUATIONS:
                return None, None, ()
            point = ResumePoint(layouts, values, rest.labels)
            function = root.continuation(f"{root.name} from {point.line.place}")
            known = self._functions.setdefault(key, (point, function))
        return *known, tuple(values)


def _unwinding(point: ResumePoint, call: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    """An interrupt in a compiled program has yet to meet the call's `with` and `finally` blocks."""
    try:
        return call(point, values, {})
    except BaseException as error:
        if has_passed_through(error, point.layouts[0].code):
            raise
        rest = Suspension(point.frames(iter(values)), None)
        if is_final(error):  # No handler is waiting for it, and none may go on.
            rest.abandon()
            raise
        return _raising(rest, error)


def _raising(rest: Suspension, error: BaseException) -> Suspension:
    """The error comes from the next instruction. The one before may be in another block."""
    rest.frames[-1].position += 1
    rest.error = error
    return rest
