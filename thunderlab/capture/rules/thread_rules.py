"""Locks and context variables."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any

from thunderlab.capture.breaks.planned_exits import plan_exit
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import BACKWARD_HAS_EFFECTS, GraphBreak, Outlives, Site, native
from thunderlab.capture.guards.native_calls import specialized
from thunderlab.capture.rules.builtin_rules import structural
from thunderlab.capture.vm import calls
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.rule_tables import calls_of, methods_of

_LOCKS = type(threading.Lock()), type(threading.RLock())

calls_of(threading.Lock, _LOCKS[1], contextvars.ContextVar)(structural)


class ThreadState(RuleState):
    """The locks that the call holds, and how many times it has set each context variable."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.held_locks: list[Any] = []
        self.acquired_at: list[Site] = []
        self.context_depth: dict[contextvars.ContextVar[Any], int] = {}
        # Each token that has yet to be reset, and the value that it set.
        self.tokens: list[tuple[contextvars.Token[Any], Any]] = []
        # The variables that have been reset other than by undoing the latest `set` of the trace.
        self.restored: set[contextvars.ContextVar[Any]] = set()

    def sets_up_to(self, token: Any) -> list[tuple[contextvars.Token[Any], Any]]:
        """What the epilogue has to set, in order, for a token like this. Empty if it cannot."""
        alike = [pair for pair in self.tokens if pair[0].var is token.var]
        ends = (at + 1 for at, (each, _) in enumerate(alike) if each is token)
        return [] if token.var in self.restored else alike[: next(ends, 0)]

    def on_return(self) -> None:
        if self.held_locks:
            raise Outlives("the call returns with a lock held", self.held_locks[0])
        defer = self.capture.side_effects.defer
        for variable, depth in self.context_depth.items():
            if depth:
                defer(contextvars.ContextVar.set, variable, variable.get(MISSING))

    def before_epilogue(self) -> None:
        """An exit is planned the second time, as a lock often protects what is done only once."""
        if (known := self.capture.breaks.known) is not None and not self.is_reusable():
            for site in known.locked_writes.intersection(self.acquired_at):
                plan_exit(self.capture, site, "it writes under a lock")
            known.locked_writes.update(self.acquired_at)

    def has_effects(self) -> bool:
        return any(self.context_depth.values())

    def discard(self) -> None:
        while self.held_locks:
            self.held_locks.pop().release()

    def is_reusable(self) -> bool:
        # The compiled program takes no lock, so it cannot stand for writes that one protected.
        return not (self.acquired_at and self.capture.side_effects.deferred)

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        inner = self.capture.states[ThreadState] = ThreadState(self.capture)
        try:
            yield
        finally:
            inner.discard()
            self.capture.states[ThreadState] = self
        if inner.acquired_at or inner.context_depth:
            raise GraphBreak(BACKWARD_HAS_EFFECTS)


def _exit_at_users_lock(capture: Capture, lock: Any) -> None:
    """A trace takes no lock. So the lock is taken natively, around a trace of what it protects."""
    breaks, stack = capture.breaks, capture.stack
    site = breaks.best_site()
    if (
        capture.sources.knows(lock)
        and 0 < len(site) == len(stack.frames)
        and stack.progress == stack.progress_before
        and not (breaks.is_speculative or site in breaks.declined)
    ):
        graph_break = side_exit("it takes a lock")
        graph_break.is_optional = True
        raise graph_break


@methods_of(*_LOCKS)
def lock_method(capture: Capture, method: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = capture.state(ThreadState)
    held = state.held_locks
    if method.__name__ in ("acquire", "__enter__"):
        _exit_at_users_lock(capture, lock)
        # Waiting while tracing could deadlock: its holder may be waiting for this compilation.
        if not lock.acquire(False):
            raise GraphBreak("the program waits for a lock")
        held.append(lock)
        state.acquired_at.append(capture.breaks.best_site())
        capture.stack.progress += 1
        capture.breaks.note_made(lock)
        return True
    if method.__name__ not in ("release", "__exit__"):
        raise calls.unknown_c_code(method)
    if lock not in held:
        raise side_exit("it releases a lock that was taken before")
    held.remove(lock)
    capture.stack.progress += 1
    return native(method, lock, *args)


def context_value(variable: contextvars.ContextVar[Any], with_default: bool) -> Any:
    try:
        return variable.get() if with_default else variable.get(MISSING)
    except LookupError:
        return MISSING


@methods_of(contextvars.ContextVar)
def context_variable(capture: Capture, method: Any, variable: Any, *args: Any) -> Any:
    state = capture.state(ThreadState)
    depth = state.context_depth
    if method.__name__ == "get" and not depth.get(variable):
        if variable in state.restored:
            raise side_exit("it reads a context variable that it has reset out of order")
        sources, with_default = capture.sources, not args
        arguments = f"{sources.constant(variable)}, {with_default}"
        expression = f"{sources.constant(context_value)}({arguments})"
        sources.read(context_value(variable, with_default), expression, variable.name)
    if method.__name__ == "reset" and capture.sources.knows(*args):
        if type(capture.function) is not ResumePoint or depth.get(variable):
            raise side_exit("it resets a context variable that was set before")
        state.restored.add(variable)
        return capture.side_effects.perform(method, variable, *args)
    if method.__name__ == "set":  # Nothing could take a varying number out of it later.
        args = specialized(capture, args)
    result = native(method, variable, *args)
    if method.__name__ == "set":
        state.tokens.append((result, *args))
    elif method.__name__ == "reset" and state.tokens and state.tokens.pop()[0] is not args[0]:
        state.tokens.clear()  # Out of order, which the epilogue could not follow.
        state.restored.add(variable)
    if step := {"set": 1, "reset": -1}.get(method.__name__, 0):
        capture.stack.progress += 1
        capture.breaks.note_made(result)
    depth[variable] = depth.get(variable, 0) + step
    return result
