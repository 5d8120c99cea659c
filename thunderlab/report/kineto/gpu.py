"""Where a GPU's time went: into which kind of work, or why it was idle."""

from __future__ import annotations

from typing import cast

import numpy as np

from thunderlab.report import schema
from thunderlab.report.kineto.events import Events, at
from thunderlab.report.kineto.host import Host, Steps
from thunderlab.report.kineto.intervals import Intervals, Ints, Partition, interval
from thunderlab.report.kineto.work import Owners

PART_NAMES: dict[schema.GpuPart, str] = {
    "compute": "computing",
    "communication": "communicating",
    "copy": "copying",
    "launch": "waiting for launches",
    "sync": "restarting after a sync",
    "data": "waiting for data",
    "compile": "waiting for the compiler",
    "allocation": "waiting for the allocator",
    "operator": "waiting for slow host calls",
    "python": "waiting for other host code",
    "queued": "between queued kernels",
    "unknown": "idle for an unknown cause",
}
BUSY: tuple[schema.GpuPart, ...] = ("compute", "communication", "copy")
IDLE = tuple(part for part in PART_NAMES if part not in BUSY)

MAX_GAPS = 20
# A host that is later than this was doing more than getting from one launch to the next.
LONGEST_LAUNCH_NS = 500_000
# From a launch's return to its kernel's start on an idle GPU, with room for the clocks' error.
_LATENCY_NS = 20_000


class Device:
    """One GPU. `parts` gives each moment of the profile to one of `PART_NAMES`."""

    def __init__(self, events: Events, host: Host, number: int | str | None) -> None:
        self.number, self._events = number, events
        own = events.on_tracks(lambda each: each.kind == "stream" and each.process == number)
        self.compute = events.intervals(own & events.of_kind("kernel"))
        self.busy = events.intervals(own)
        # A gap comes before each busy stretch, and one after the last.
        self._gap_starts = starts = np.concatenate([[0], self.busy.ends])
        self._gap_ends = ends = np.concatenate([self.busy.starts, [events.length]])
        work = np.flatnonzero(own & (events.end > events.start))
        work = work[np.argsort(events.start[work], kind="stable")]
        self._next = np.append(work[np.searchsorted(events.start[work], self.busy.starts)], -1)

        launch = at(events.launch, self._next)
        is_unknown = (launch < 0) & ((self._next >= 0) | (events.main < 0))
        lost = np.append(host.lost_launches, events.length)
        unknown_from = np.where(is_unknown, starts, lost[np.searchsorted(lost, starts)])
        returned = np.where(launch >= 0, events.end[launch], ends)
        late_until = np.where(returned > starts, np.minimum(returned + _LATENCY_NS, ends), starts)
        is_short = (late_until - starts < LONGEST_LAUNCH_NS) & (self._next >= 0)
        syncs = Intervals(events.start[host.syncs], events.end[host.syncs] + _LATENCY_NS)
        is_drained = is_short & syncs.hold(starts)
        layers: dict[schema.GpuPart, Intervals] = {
            "compute": self.compute,
            "communication": events.intervals(own & events.of_kind("communication")),
            "copy": self.busy,
            "unknown": Intervals(unknown_from, ends),
            "queued": Intervals(late_until, ends),
            "compile": host.compile,
            "data": host.data,
            "allocation": host.allocation,
            "sync": Intervals(starts[is_drained], ends[is_drained]),
            "launch": Intervals(starts[is_short], ends[is_short]),
            "operator": host.operators,
        }
        self.parts: Partition[schema.GpuPart] = Partition(layers, "python", events.length)

    def described(self, name: str, steps: Steps, owners: Owners) -> schema.Gpu:
        return {
            "name": name,
            "seconds": cast(schema.GpuSeconds, self.parts.totals()),
            "steps": cast(list[schema.GpuSeconds], self.parts.seconds_in(*steps.bar_windows())),
            "gaps": self._longest_gaps(owners),
        }

    def _longest_gaps(self, owners: Owners) -> list[schema.Gap]:
        lengths = self._gap_ends - self._gap_starts
        longest = np.argsort(-lengths, kind="stable")[:MAX_GAPS]
        longest = longest[lengths[longest] > 0]
        starts, ends = self._gap_starts[longest], self._gap_ends[longest]
        gaps: list[schema.Gap] = []
        for gap, parts in zip(longest, self.parts.seconds_in(starts, ends), strict=True):
            start, end, work = self._gap_starts[gap], self._gap_ends[gap], self._next[gap]
            cause = max(parts, key=parts.__getitem__)
            is_hosts = cause not in ("queued", "unknown")
            gaps.append(
                {
                    **interval(start, end),
                    "cause": cause,
                    "during": host_activity(self._events, start, end) if is_hosts else "",
                    "before": owners.names.texts[owners.operator[work] or owners.name[work]]
                    if work >= 0
                    else "",
                }
            )
        return gaps


def host_activity(events: Events, start: int, end: int) -> str:
    """The shortest event of the loop's threads that fills half of a stretch, or "" if none does."""
    if events.main < 0:
        return ""
    overlap = np.minimum(events.end, end) - np.maximum(events.start, start)
    found: Ints = np.flatnonzero((2 * overlap >= end - start) & ~events.on_device)
    main = events.tracks[events.main]
    for event in found[np.argsort((events.end - events.start)[found], kind="stable")]:
        label, track = events.label_of(event), events.tracks[events.track[event]]
        if track.kind == "python":
            if label.line and track.thread == main.thread:
                return label.line
        elif label.kind != "step" and track.process == main.process:
            return label.name
    return ""


def find_devices(events: Events, host: Host) -> list[Device]:
    """The busiest first."""
    numbers = dict.fromkeys(each.process for each in events.tracks if each.kind == "stream")
    return sorted((Device(events, host, each) for each in numbers), key=lambda d: -d.busy.total)
