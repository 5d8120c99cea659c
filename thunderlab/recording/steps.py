"""Decides where a run's steps end, and adds each to the timeline."""

from __future__ import annotations

from collections.abc import Callable

from thunderlab.recording.timeline import Bar, CallTimes, Timeline
from thunderlab.runtime.pipeline import Program
from thunderlab.util.phases import Phase, PhaseClock


def reads_gradients(program: Program) -> bool:
    """Whether it takes the `.grad` of a tensor, as an optimizer's step does."""
    return any(value.name.endswith(".grad") for value in program.shared.captured.inputs)


class StepCounter:
    """A step ends at an optimizer's step. Until there is one, it ends with each outermost call.

    Optimizers that step one after another share a step, and so does a call that carries on from
    the one before it, as a loss does.
    """

    def __init__(self, clock: PhaseClock, on_restart: Callable[[], None]) -> None:
        """`on_restart` is called when all the steps so far turn out to be part of step 0."""
        self.timeline = Timeline()
        self.has_optimizer = False
        self.is_steady = True
        self._clock, self._on_restart = clock, on_restart
        self._calls: CallTimes = {}
        self._callees: set[int] = set()
        self._last_was_module = False
        # The step that an optimizer has ended, while another may still join it.
        self._ended: Bar | None = None
        self._ended_steadily = False
        self._optimizers: set[int] = set()

    @property
    def current(self) -> int:
        return self.timeline.steps + (self._ended is not None)

    @property
    def has_just_ended(self) -> bool:
        return self._ended is not None

    def charge(self, usage_id: int, calls: int, seconds: float) -> None:
        before = self._calls.get(usage_id, (0, 0.0))
        self._calls[usage_id] = before[0] + calls, before[1] + seconds

    def work_starts(self) -> None:
        """A batch is loaded, or a forward or backward pass begins."""
        if (ended := self._ended) is not None:
            self._ended = None
            self._optimizers.clear()
            is_steady = self._ended_steadily and not ended.seconds["compile"]
            self.timeline.add_step(ended.seconds, ended.calls, is_steady)

    def batch_starts(self) -> None:
        if self._callees:
            self._end_with_calls()

    def call_starts(self, callee: int, is_module: bool, has_graph: Callable[[], bool]) -> None:
        """`has_graph` says whether an argument comes from a differentiable call."""
        if callee in self._callees or (is_module and self._last_was_module and not has_graph()):
            self._end_with_calls()

    def call_ends(self, callee: int, is_module: bool) -> None:
        if not self.has_optimizer:
            self._callees.add(callee)
            self._last_was_module = is_module

    def _end_with_calls(self) -> None:
        seconds = self._clock.lap()
        self.timeline.add_step(seconds, self._calls, self.is_steady and not seconds["compile"])
        self._calls, self._callees, self.is_steady, self._last_was_module = {}, set(), True, False

    def optimizer_ends(self, optimizer: int) -> None:
        if optimizer in self._optimizers:
            self.work_starts()
        if self._ended is None:
            self._ended_steadily = True
        if not self.has_optimizer:
            self.has_optimizer, self._callees, self._last_was_module = True, set(), False
            self._ended, self.timeline = self.timeline.total(), Timeline()
            self._on_restart()
        self._optimizers.add(optimizer)
        if self._ended is None:
            self._ended = Bar(0, seconds=self._clock.lap(), calls=self._calls)
        else:
            self._ended.add(self._clock.lap(), self._calls)
        self._ended_steadily &= self.is_steady
        self._calls, self.is_steady = {}, True

    def finish(self, seconds: dict[Phase, float]) -> Timeline:
        """`seconds` are those since the last lap."""
        self.work_starts()
        if self._callees:
            self.timeline.add_step(seconds, self._calls, False)
        else:
            self.timeline.add_rest(seconds, self._calls)
        return self.timeline
