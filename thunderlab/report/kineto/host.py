"""The host's side of a profile: which phase each moment belongs to, and the steps."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from thunderlab.report import schema
from thunderlab.report.kineto.events import Events, at
from thunderlab.report.kineto.intervals import Intervals, Ints, Mask, Partition, seconds
from thunderlab.report.kineto.labels import STEP
from thunderlab.report.run.steps import step_statistics

MAX_BARS = 256
# From this ratio of the GPU's time per step to the host's, the host is only running ahead.
_RUNS_AHEAD = 1.1
_ALLOCATION = re.compile(r"(?:cuda|hip|cu)(?:Malloc|Free|Host(?:Alloc|Register)|Mem(?:Create|Map))")
_LAUNCH = re.compile(r"(?:cuda|hip|cu)\w*(?:Launch\w*Kernel|GraphLaunch)")


class Host:
    """What the loop's thread did. While autograd's threads work, it is blocked on them."""

    def __init__(self, events: Events) -> None:
        self._events = events
        on_main = events.track == events.main
        in_loop = on_main | np.isin(events.track, np.unique(events.track[events.is_backward]))
        self.data = self._named(on_main, "enumerate(DataLoader)#")
        self.compile = events.intervals(events.where(lambda e: e.name.endswith("(dynamo_timed)")))
        self.allocation = events.intervals(
            in_loop & events.where(lambda e: e.kind == "runtime" and _ALLOCATION.match(e.name))
        )
        self.operators = events.intervals(in_loop & events.of_kind("operator", "runtime", "sync"))
        self.syncs: Mask = in_loop & (events.of_kind("sync") | self._blocking_reads())
        self.launch_count, self.lost_launches = self._launches()
        self.backward = self._backward_passes(on_main)
        self.optimizer_steps = self._without_closures(self._named(on_main, "Optimizer.step#"))
        self.phases = self._phases(on_main)

    def _named(self, among: Mask, prefix: str) -> Intervals:
        events = self._events
        return events.intervals(among & events.where(lambda each: each.name.startswith(prefix)))

    def _launches(self) -> tuple[int, Ints]:
        """Their number, and the starts of those with no kernel, as after CUPTI's buffers filled."""
        events = self._events
        launches = events.where(lambda e: e.kind == "runtime" and _LAUNCH.match(e.name))
        is_inner = launches & (events.parent >= 0) & launches[events.parent]  # the driver's call
        launches &= ~is_inner
        count, found = int(launches.sum()), events.launch[events.launch >= 0]
        launches[np.where(is_inner[found], events.parent[found], found)] = False
        return count, np.sort(events.start[launches])

    def _blocking_reads(self) -> Mask:
        """A copy to pageable memory returns only when it is done, though it is called async."""
        events = self._events
        reads = events.where(lambda each: each.kind == "copy" and "DtoH" in each.name)
        blocking = np.zeros(len(events), bool)
        blocking[events.launch[reads & (at(events.end, events.launch) >= events.end)]] = True
        return blocking

    def _backward_passes(self, on_main: Mask) -> Intervals:
        """With the engine's own time between two functions, if no other operator runs there."""
        events = self._events
        functions = events.intervals(events.is_backward)
        others = events.start[on_main & events.of_kind("operator", "annotation", "step")]
        before_next = np.searchsorted(others, functions.starts[1:])
        is_one_pass = before_next == np.searchsorted(others, functions.ends[:-1])
        ends = functions.ends.copy()
        ends[:-1][is_one_pass] = functions.starts[1:][is_one_pass]
        return Intervals(functions.starts, ends)

    def _without_closures(self, steps: Intervals) -> Intervals:
        """Lightning runs the forward and backward passes inside the optimizer's step."""
        ends = np.concatenate([[0], self.backward.ends])
        last_backward = ends[np.searchsorted(ends, steps.ends, "right") - 1]
        return Intervals(np.maximum(steps.starts, last_backward), steps.ends)

    def _phases(self, on_main: Mask) -> Partition[schema.Part]:
        events = self._events
        forward = events.intervals(on_main & events.of_kind("operator", "module", "runtime"))
        transfers = events.intervals(events.of_kind("communication") & ~events.on_device)
        alone = Partition({"busy": self.operators, "blocked": transfers}, "rest", events.length)
        layers: dict[schema.Part, Intervals] = {
            "compile": self.compile,
            "data": self.data,
            "waiting": events.intervals(self.syncs) | alone.of("blocked"),
            "backward": self.backward,
            "optimizer": self.optimizer_steps | self._named(on_main, "Optimizer.zero_grad#"),
            "forward": forward,
        }
        return Partition(layers, "other", events.length)


@dataclass
class Steps:
    starts: Ints
    ends: Ints
    ends_at: Literal["profiler", "optimizer", "call"]
    first: int = 0

    def bars(self) -> list[range]:
        """The steps of each bar of the timeline."""
        count = len(self.starts)
        size = max(-(-count // MAX_BARS), 1)
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def bar_windows(self) -> tuple[Ints, Ints]:
        bars = self.bars()
        return self.starts[[bar[0] for bar in bars]], self.ends[[bar[-1] for bar in bars]]


def find_steps(events: Events, host: Host) -> Steps:
    """The profiler's own, or else those of the optimizer, or else the calls of a repeated range."""
    marks = np.flatnonzero(events.of_kind("step"))
    if len(marks):
        marks = marks[events.track[marks] == np.bincount(events.track[marks]).argmax()]
        work = events.start[events.of_kind("operator", "module", "annotation", "runtime")]
        if len(marks) > 1 and 0 <= work.max(initial=-1) < events.start[marks[-1]]:
            marks = marks[:-1]  # The loop's last `step()` began a step that never ran.
        number = STEP.fullmatch(events.label_of(marks[0]).name)
        assert number is not None
        return Steps(events.start[marks], events.end[marks], "profiler", int(number[1]))
    if len(ends := host.optimizer_steps.ends):
        passes = np.searchsorted(host.backward.starts, ends)
        if passes.any():  # Several optimizers in a row end one step.
            ends = ends[np.diff(passes, append=-1) != 0]
        return Steps(np.concatenate([[0], ends[:-1]]), ends, "optimizer")
    calls = _repeated_calls(events)
    starts = events.start[calls]
    return Steps(starts, np.concatenate([starts[1:], events.end[calls[-1:]]]), "call")


def _repeated_calls(events: Events) -> Ints:
    """Those of the outermost range or module that takes most of the host's recorded time."""
    outermost = (events.track == events.main) & (events.parent < 0) & ~events.of_kind("sync")
    is_call = events.where(
        lambda e: e.kind in ("annotation", "module") or e.name.startswith("Torch-Compiled Region")
    )
    candidates, duration = np.flatnonzero(outermost & is_call), events.end - events.start
    totals = np.bincount(events.label[candidates], duration[candidates], 1)
    calls = candidates[events.label[candidates] == totals.argmax()]
    is_loop = len(calls) > 1 and totals.max() >= duration[outermost].sum() / 2
    return calls if is_loop else calls[:0]


def timeline(host: Host, steps: Steps) -> list[schema.Steps]:
    lengths = steps.ends - steps.starts
    return [
        {
            "first": steps.first + bar[0],
            "count": len(bar),
            "seconds": cast(schema.Seconds, parts),
            "longest": seconds(lengths[bar].max()),
            "calls": [],
        }
        for bar, parts in zip(
            steps.bars(), host.phases.seconds_in(*steps.bar_windows()), strict=True
        )
    ]


def step_time(events: Events, host: Host, steps: Steps) -> tuple[schema.StepTime | None, bool]:
    """The steps that compiled nothing, and whether the GPU's pace had to stand for the host's."""
    steady = host.compile.within(steps.starts, steps.ends) == 0
    if steps.ends_at != "profiler" and len(steady) > 1:
        steady[0] = False  # No schedule has skipped the set-up and the warm-up.
    if not steady.any():
        return None, False
    wholes, paces = (steps.ends - steps.starts)[steady], _gpu_paces(events, steps)[steady]
    runs_ahead = bool(np.median(paces) > _RUNS_AHEAD * np.median(wholes))
    rows = host.phases.seconds_in(steps.starts[steady], steps.ends[steady])
    parts: dict[str, list[float]] = {part: [row[part] for row in rows] for part in rows[0]}
    whole = [*map(seconds, paces if runs_ahead else wholes)]
    return step_statistics(whole, parts, len(whole)), runs_ahead


def _gpu_paces(events: Events, steps: Steps) -> Ints:
    """The time from the end of one step's work, the device's included, to the end of the next's."""
    work = np.flatnonzero(events.launch >= 0)
    launched = events.start[events.launch[work]]
    step = np.searchsorted(steps.starts, launched, "right") - 1
    inside = launched < at(steps.ends, step)
    done = steps.ends.copy()
    np.maximum.at(done, step[inside], events.end[work[inside]])
    done = np.maximum.accumulate(done)
    return done - np.maximum(steps.starts, np.concatenate([[0], done[:-1]]))
