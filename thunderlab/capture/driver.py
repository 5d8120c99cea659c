"""Makes a call for real while tracing it, and keeps what it did as a program."""

from __future__ import annotations

import copy
import time
from typing import Any, cast

from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.breaks.sites import site_of
from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.ending import end_at_break, end_at_return, guards_so_far
from thunderlab.capture.fallback import (
    REPORT_IT,
    GraphBreak,
    Outlives,
    Site,
    as_graph_break,
    is_program_error,
    unmarked,
)
from thunderlab.capture.guards.arguments import guard_call, guard_resumed
from thunderlab.capture.guards.torch_modes import Modes
from thunderlab.capture.outcomes import Captured, EagerFallback, Raised
from thunderlab.capture.session import CaptureOptions, Session, thread
from thunderlab.capture.vm import calls
from thunderlab.capture.vm.execution import UNFINISHED, trace_frames
from thunderlab.capture.vm.frames import Frame
from thunderlab.ir.faults import log_fault

Outcome = Captured | EagerFallback | Raised
MAX_RESTARTS = 16


def capture_call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    name: str,
    automatic_dynamic: AutomaticDynamic | None = None,
    options: CaptureOptions | None = None,
) -> Outcome:
    """Each effect of the call happens once. An outcome without a `rest` has had none.

    `automatic_dynamic` says which sizes and numbers should be symbolic, and learns from the call.
    """
    automatic_dynamic, options = (
        automatic_dynamic or AutomaticDynamic(),
        options or CaptureOptions(),
    )
    outer, with_symbols, restarts = thread.session, True, 0
    while True:
        attempt = copy.deepcopy(automatic_dynamic)
        capture = Session(attempt, options, with_symbols=with_symbols)
        try:
            thread.session = capture
            outcome = _Attempt(capture, name).run(function, args, kwargs)
            has_symbols = bool(capture.sizes.shape_env.symbols)
        except BaseException:  # An interrupt, outside the program's own frames.
            capture.abort()
            capture.settle([])
            raise
        finally:
            thread.session = outer
            capture.release()
        is_fault = type(outcome) is EagerFallback and outcome.kind == "fault"
        can_restart = not isinstance(outcome, Captured) and outcome.rest is None
        if has_symbols and with_symbols and can_restart and (is_fault or type(outcome) is Raised):
            with_symbols = False  # The symbols may be to blame.
        elif can_restart and getattr(outcome, "prologue", 0) is None and restarts < MAX_RESTARTS:
            restarts += 1
        else:
            if has_symbols and is_fault and isinstance(outcome, EagerFallback):
                automatic_dynamic.dynamic, outcome.prologue, outcome.kind = False, None, "exit"
            automatic_dynamic.layouts = attempt.layouts
            return outcome


class _Attempt:
    """Takes one capture to its outcome."""

    def __init__(self, capture: Session, name: str) -> None:
        self.capture, self.name, self.started = capture, name, time.perf_counter()
        self.frames = cast("list[Frame]", capture.stack.frames)
        self.result: Any = UNFINISHED
        self.is_before = False  # The innermost frame stands before the instruction of a break.
        self.is_midway = False  # That instruction has had an effect, and could not finish.

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        capture = self.capture
        try:
            self._begin(function, args, kwargs)
            outcome = self._trace()
        except BaseException as error:
            if (graph_break := as_graph_break(error)) is not None:
                capture.breaks.note(graph_break)
                return self._stopped()
            if is_program_error(error) and capture.can_restart() and not capture.breaks.first:
                capture.discard()
                return Raised(error.with_traceback(None))
            if self.frames or not (is_program_error(error) or not capture.is_live):
                raise
            capture.go_native()
            capture.close()
            capture.settle([error])
            if capture.breaks.first is not None:
                return self._fallback(capture.breaks.first, Suspension.finished(error=error))
            return Raised(error, Suspension.finished(error=unmarked(error)))
        return outcome or self._stopped()

    def _begin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        capture = self.capture
        capture.function = function
        capture.state(Modes).guard()
        for state in capture.states.values():
            state.on_call()
        if type(function) is ResumePoint:
            self.frames += guard_resumed(capture, function, args)
            capture.switch_on()
            return
        args, kwargs = guard_call(capture, function, args, kwargs)
        capture.switch_on()
        begun = calls.begin(capture, function, args, kwargs)
        if type(begun) is Frame:
            capture.share_variables(begun)
            self.frames.append(begun)
        else:
            self.result = begun

    def _trace(self) -> Captured | None:
        """None if the call has gone on natively."""
        capture = self.capture
        while self.frames and capture.is_live:
            try:
                self.result = trace_frames(capture, 0, None, is_resumable=True)
            except GraphBreak:
                self.is_before = capture.stack.progress == capture.stack.progress_before
                self.is_midway = not self.is_before
                if (captured := self._end_at_break()) is not None:
                    return captured
        if not capture.is_live:
            return None
        try:
            return end_at_return(capture, self.name, self.result, self.started)
        except Outlives as graph_break:
            graph_break.site = self._maker_of(graph_break)
            graph_break.is_placed = bool(graph_break.site)
            raise

    def _resumes_after(self, graph_break: GraphBreak) -> bool:
        is_allowed = graph_break.kind == "exit" or not self.capture.options.is_strict
        return bool(graph_break.site) and is_allowed

    def _end_at_break(self) -> Captured | None:
        """End the trace before the instruction in hand. None if tracing should go on instead."""
        breaks = self.capture.breaks
        graph_break = breaks.first
        assert graph_break is not None
        is_here = self.is_before and graph_break.site == site_of(self.frames, ahead=1)
        if not (is_here and self.capture.is_live and self._resumes_after(graph_break)):
            raise graph_break
        breaks.first = None
        obstacle, depth = end_at_break(self.capture, self.name, graph_break, self.started)
        if isinstance(obstacle, Captured):
            return obstacle
        if graph_break.is_optional:
            breaks.declined.add(graph_break.site)
            self.is_before = False
            return None
        breaks.first = self._around(graph_break, obstacle, depth)
        raise breaks.first

    def _maker_of(self, obstacle: GraphBreak) -> Site:
        known = self.capture.breaks.known
        site = self.capture.breaks.made_at.get(getattr(obstacle, "address", 0), ())
        return () if not known or site in known.unresumable or site in known.sites else site

    def _around(self, graph_break: GraphBreak, obstacle: GraphBreak, depth: int) -> GraphBreak:
        """The break to take when the frames from `depth` on cannot be rebuilt at this one."""
        breaks, known = self.capture.breaks, self.capture.breaks.known
        assert known is not None
        if obstacle is breaks.pending and obstacle.site:
            known.learn(obstacle)
            return graph_break
        if self._maker_of(obstacle):
            # All that the frames hold of that kind, to save a capture for each.
            held = (id(each) for frame in self.frames for each in (*frame.stack, *frame.slots))
            for address in (getattr(obstacle, "address", 0), *held):
                if (site := breaks.made_at.get(address)) and site not in known.unresumable:
                    maker = side_exit("it makes an object that outlives a graph break")
                    maker.site, maker.is_placed, maker.line = site, True, graph_break.line
                    known.learn(maker)
            return graph_break
        depth = depth or 1
        known.rule_out(graph_break.site, depth)
        outer = copy.copy(graph_break)
        outer.site = breaks.best_site(outside=depth - 1)
        outer.is_optional = graph_break.kind == "exit"
        return outer

    def _stopped(self) -> EagerFallback:
        """There is no trace to keep. With no break, the program has caught an interrupt."""
        capture, graph_break = self.capture, self.capture.breaks.first
        if capture.can_restart() and graph_break is not None:
            capture.discard()
            return self._fallback(graph_break, None)
        capture.go_native()
        capture.close()
        if not self.frames and self.result is not UNFINISHED:
            rest = Suspension.finished(*capture.settle([self.result]))
        else:
            resumes = graph_break is not None and self._resumes_after(graph_break)
            cause = graph_break if resumes else None
            rest = Suspension(self.frames[:], cause, is_before=self.is_before)
            rest.labels = capture.origins.module_labels()
            if self.is_midway or not self.frames:
                rest.error = _lost(graph_break)
        return self._fallback(graph_break or side_exit("it was interrupted"), rest)

    def _fallback(self, graph_break: GraphBreak, rest: Suspension | None) -> EagerFallback:
        known, prologue = self.capture.breaks.known, None
        if graph_break.kind == "fault":
            log_fault(graph_break.reason, graph_break.__cause__ or graph_break)
        if known is not None and self._resumes_after(graph_break):
            if not graph_break.is_optional:
                known.learn(graph_break)
        elif graph_break.is_placed and not graph_break.is_optional:
            prologue = guards_so_far(self.capture)
        graph_break.without_frames()
        kind = "fallback" if prologue and graph_break.kind == "exit" else graph_break.kind
        facts = graph_break.reason, graph_break.advice, graph_break.line
        return EagerFallback(kind, *facts, prologue, graph_break.entry_line, rest)


def _lost(graph_break: GraphBreak | None) -> RuntimeError:
    reason = graph_break.reason if graph_break else "it was interrupted"
    return RuntimeError(
        f"thunderlab could not finish a step that had already had an effect: {reason}. {REPORT_IT}"
    )
