"""Decides what becomes of a graph break, given all that the call has already done.

There are three ways on, and none repeats or undoes an effect:

- The instruction in hand has changed nothing. The trace ends before it.
- The whole capture has changed nothing. It starts again, knowing where to end.
- Otherwise the trace is given up and the call goes on natively. The next capture knows.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from thunderlab.capture.breaks.early_checks import EarlyChecks
from thunderlab.capture.breaks.handlers import may_catch
from thunderlab.capture.breaks.sites import KnownBreaks, candidates, library_function, site_of
from thunderlab.capture.breaks.value_loops import ValueLoops
from thunderlab.capture.fallback import GraphBreak, Site
from thunderlab.capture.vm.call_stack import line_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def side_exit(reason: str) -> GraphBreak:
    return GraphBreak(reason, "", kind="exit")


class GraphBreaks:
    """The graph breaks of one capture. Without `known`, tracing does not resume after one."""

    def __init__(self, capture: Capture, known: KnownBreaks | None) -> None:
        self.capture, self.stack, self.known = capture, capture.stack, known
        self.is_speculative = False
        self.first: GraphBreak | None = None  # Kept, in case C code or a finaliser swallows it.
        self.pending: GraphBreak | None = None
        self.made_at: dict[int, Site] = {}  # By address, what the epilogue could not make again.
        self.declined: set[Site] = set()  # Optional exits at which tracing could not resume.

    @contextlib.contextmanager
    def speculating(self) -> Iterator[None]:
        """Around code that is only looked at, ahead of its real run. Each break in it is raised."""
        outer = self.is_speculative, self.first, self.pending
        self.is_speculative, self.first, self.pending = True, None, None
        try:
            yield
            self.raise_any()
        finally:
            self.is_speculative, self.first, self.pending = outer

    # Where

    def _candidates(self) -> Iterator[Site]:
        frames = self.stack.frames[: self.stack.resumable]
        if frames and frames[-1].code.co_flags & inspect.CO_GENERATOR:
            frames = frames[:-1]  # It is only making its generator.
        return candidates(frames, self.capture.tensors.operators_seen) if self.known else iter(())

    def best_site(self, *, outside: int | None = None) -> Site:
        """For the instruction in hand. With `outside`, it lies within so many frames."""
        ruled_out = self.known.unresumable if self.known else set()
        usable = (each for each in self._candidates() if each not in ruled_out)
        return next((each for each in usable if outside is None or len(each) <= outside), ())

    def place(self, graph_break: GraphBreak) -> GraphBreak:
        """Give it its site, and the user's line and words."""
        if graph_break.is_placed or self.is_speculative:
            return graph_break
        frames, seen = self.stack.frames, self.capture.tensors.operators_seen
        graph_break.is_placed = True
        graph_break.entry_line = frames[0].instruction.line if frames else None
        if graph_break.kind in ("fallback", "exit"):
            busy = sum(frame.is_resumed or seen > frame.operators_before for frame in frames)
            outside = min(busy, len(frames) - 1) if graph_break.spans_frames else None
            graph_break.site = self.best_site(outside=outside)
        depth = len(graph_break.site)
        if graph_break.names_internals and depth and (name := library_function(frames[depth:])):
            graph_break.reason = f"the program calls {name}, which cannot be traced"
        if graph_break.line is None:
            graph_break.line = self.stack.current_line(depth or None)
        return graph_break

    def note(self, graph_break: GraphBreak) -> GraphBreak:
        """Remember it, if it is the first. The caller raises it."""
        if self.first is None:
            self.first = self.place(graph_break)
        return graph_break

    def note_made(self, value: object) -> None:
        """If it has to outlive a trace, the instruction that makes it will run natively."""
        if self.known is not None:
            self.made_at[id(value)] = next(self._candidates(), ())

    def known_here(self) -> GraphBreak | None:
        """The break that an earlier capture found under the instruction in hand."""
        assert self.known is not None
        return self.known.sites.get(site_of(self.stack.frames))

    # What then

    def can_unwind(self) -> bool:
        """Whether it is safe to raise: the instruction, or the whole call, can be run again."""
        if self.is_speculative:
            return True
        is_unchanged = self.stack.progress == self.stack.progress_before
        return self.capture.is_live and (is_unchanged or self.capture.can_restart())

    def takes_over(self, graph_break: GraphBreak, progress: int) -> bool:
        """Whether the caller should make its step natively. It began at that `progress`."""
        self.note(graph_break)
        if self.can_unwind() or self.stack.progress != progress:
            return False
        self.capture.go_native()
        return True

    def stop(self, graph_break: GraphBreak) -> None:
        """For a rule that can finish its step natively. If it returns, tracing has stopped."""
        if self.capture.is_live:
            self.note(graph_break)
            if self.can_unwind():
                raise graph_break
            self.capture.go_native()

    def at_return(self, reason: str) -> None:
        """Break here, but only once the call has shown that it does not end in its own error."""
        if self.pending is None and self.capture.is_live:
            self.pending = self.place(GraphBreak(reason))

    def raise_any(self) -> None:
        if graph_break := self.first or self.pending:
            raise graph_break

    def may_be_caught(self) -> bool:
        """Whether the user's code would go on after an error in the instruction in hand."""
        return not self.is_speculative and any(
            frame.is_users and may_catch(frame) for frame in self.stack.frames
        )

    def exit_if_caught(self) -> None:
        """For a trace that communicates. It cannot run again, to take an error to its handler."""
        if self.may_be_caught():
            raise side_exit("the program may catch an error after it has communicated")

    def exit_if_communicated(self, checked: Sequence[torch.Tensor] = ()) -> None:
        """Before a check, which would have the trace run again if it failed.

        One that reads only the tensors `checked` may be able to come before every collective.
        """
        tensors = self.capture.tensors
        if not (tensors.has_communicated and self.capture.is_live):
            return
        values = [tensors.value(each) for each in checked]
        if not (values and EarlyChecks(tensors).can_read(values)):
            raise side_exit("the program depends on a tensor's contents after it has communicated")

    def before_check(self, checked: Sequence[torch.Tensor] = ()) -> None:
        """A failed check runs its trace again. Where that is slow or would show, end the trace."""
        known, tensors = self.known, self.capture.tensors
        self.exit_if_communicated(checked)
        if known is None or self.is_speculative or not self.capture.is_live:
            return
        self.capture.state(ValueLoops).note_read(self._candidates())
        # An exit in training would part the backward pass from its forward pass.
        would_show = tensors.has_custom_operators or (
            tensors.has_draws and not tensors.differentiable
        )
        if known.exits_at_checks or would_show:
            self.try_exit("Python reads the contents of a tensor", insists=known.exits_at_checks)

    def try_exit(self, reason: str, *, insists: bool = False) -> None:
        """End the trace here if that is easy. If it `insists`, also at the cost of a capture."""
        site = next(self._candidates(), ())
        if not site or site in self.declined or (self.known and site in self.known.unresumable):
            return
        is_at_hand = (
            len(site) == len(self.stack.frames)
            and self.stack.progress == self.stack.progress_before
        )
        if insists or is_at_hand:
            graph_break = side_exit(reason)
            graph_break.is_optional = not insists
            graph_break.line = line_of(self.stack.frames[len(site) - 1])
            raise graph_break
