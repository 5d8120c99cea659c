"""A profile's events as sorted columns, with what encloses each one and what it answers to."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from thunderlab.report import schema
from thunderlab.report.kineto.intervals import Intervals, Ints, Mask
from thunderlab.report.kineto.labels import Label
from thunderlab.report.kineto.parsing import Parsed, Track

MAX_DEPTH = 200
BACKWARD_PREFIX = "autograd::engine::evaluate_function"

_MAX_DAYS = 30
# Older profiles round to microseconds, so a child may seem to outlast its parent by one.
_ROUNDING_NS = 1000
_FLOAT_ERROR_NS = 2
# Among events with the same start and end, the outer kinds come first.
_OUTER_FIRST = {"step": 0, "annotation": 1, "module": 2, "operator": 3}


def at(column: Ints, positions: Ints, default: int = -1) -> Ints:
    """`column[positions]`, where a position of -1 stands for no event."""
    return np.where(positions >= 0, column[positions], default)


class Events:
    """Sorted by track, then by start, outer events first. Times are nanoseconds from the first.

    `parent` is the event around each on its thread, `launch` the host's call that queued a piece
    of device work, and `forward` the operator that a backward function differentiates, or -1.
    """

    def __init__(self, path: Path, parsed: Parsed) -> None:
        self.labels, self.tracks = list(parsed.labels), sorted(parsed.tracks, key=_in_order)
        self.positions = {track: position for position, track in enumerate(self.tracks)}
        starts, durations = np.asarray(parsed.starts), np.maximum(parsed.durations, 0)
        self._zero = float(starts.min())
        if (starts + durations).max() - self._zero > _MAX_DAYS * 86400e6:
            raise ValueError(f"{path} is damaged: its events span over {_MAX_DAYS} days")
        self.epoch_ns = round(parsed.header.base_time_nanoseconds) + round(self._zero * 1000)
        start = self._since_zero(starts)
        end = start + np.rint(durations * 1000).astype(np.int64)
        label = np.asarray(parsed.label)
        track = np.array([self.positions[each] for each in parsed.tracks], np.int32)[parsed.track]
        outerness = np.array([_OUTER_FIRST.get(each.kind, 4) for each in self.labels])
        order = np.lexsort((outerness[label], -end, start, track))
        self.start, self.end = start[order], end[order]
        self.label, self.track = label[order], track[order]
        self.bounds = np.searchsorted(self.track, np.arange(len(self.tracks) + 1))
        self.on_device = self.on_tracks(lambda each: each.kind == "stream")
        self._end_open_ranges(parsed.recording_end)
        self.length = int(self.end.max())
        self.parent, self.depth = self._nest()
        self.launch = self._launches(np.asarray(parsed.correlation)[order])
        self.is_backward = self.where(lambda each: each.name.startswith(BACKWARD_PREFIX))
        self.forward = self._forward_operators(parsed)
        self.main = self._main_thread()

    def __len__(self) -> int:
        return len(self.start)

    def label_of(self, event: int | np.integer) -> Label:
        label: Label = self.labels[self.label[event]]
        return label

    def where(self, test: Callable[[Label], object]) -> Mask:
        return np.array([bool(test(each)) for each in self.labels])[self.label]

    def of_kind(self, *kinds: schema.SpanKind) -> Mask:
        return self.where(lambda each: each.kind in kinds)

    def on_tracks(self, test: Callable[[Track], bool]) -> Mask:
        return np.array([test(each) for each in self.tracks])[self.track]

    def intervals(self, chosen: Mask | Ints) -> Intervals:
        return Intervals(self.start[chosen], self.end[chosen])

    def nearest(self, chosen: Mask) -> Ints:
        """For each event, the innermost of the chosen among itself and those around it."""
        found = np.where(chosen, np.arange(len(self)), self.parent)
        while (pending := (found >= 0) & ~chosen[found]).any():
            found[pending] = found[found[pending]]
        return found

    def around(self, track: int, moments: Ints) -> Ints:
        """The innermost event of a track at each moment."""
        first, last = self.bounds[track : track + 2]
        found = np.searchsorted(self.start[first:last], moments, "right") - 1
        found = np.where(found >= 0, found + first, -1)
        pending = np.arange(len(found))
        while len(pending):
            pending = pending[(found[pending] >= 0) & (self.end[found[pending]] < moments[pending])]
            found[pending] = self.parent[found[pending]]
        return found

    def _since_zero(self, microseconds: np.ndarray) -> Ints:
        return np.rint(np.clip((microseconds - self._zero) * 1000, -1, 2**62)).astype(np.int64)

    def _end_open_ranges(self, recording_end: float | None) -> None:
        """A range that was open when the recording stopped is given the time of the export."""
        if recording_end is not None:
            (stop,) = self._since_zero(np.array([recording_end]))
            if stop >= self.start[~self.on_device].max(initial=0):
                self.end = np.where(self.on_device, self.end, np.minimum(self.end, stop))

    def _nest(self) -> tuple[Ints, Ints]:
        parent, depth = np.empty(len(self), np.int64), np.empty(len(self), np.int64)
        for first, last in zip(self.bounds, self.bounds[1:], strict=False):
            inner, depth[first:last] = _nest(self.start[first:last], self.end[first:last])
            parent[first:last] = np.where(inner >= 0, inner + first, -1)
        parent[self.on_device] = -1
        return parent, depth

    def _launches(self, correlation: Ints) -> Ints:
        calls = np.flatnonzero(self.of_kind("runtime") & (correlation >= 0))
        if not len(calls):
            return np.full(len(self), -1)
        calls = calls[np.argsort(correlation[calls], kind="stable")]
        found = calls[np.minimum(np.searchsorted(correlation[calls], correlation), len(calls) - 1)]
        return np.where(self.on_device & (correlation[found] == correlation), found, -1)

    def _forward_operators(self, parsed: Parsed) -> Ints:
        arrows = [key for key in parsed.backward if key in parsed.forward]

        def events_at(ends: list[tuple[Track, float]]) -> Ints:
            tracks = np.array([self.positions.get(track, -1) for track, _ in ends], np.int64)
            moments = self._since_zero(np.array([moment for _, moment in ends]))
            found = np.full(len(ends), -1)
            for track in np.unique(tracks[tracks >= 0]):
                found[tracks == track] = self.around(track, moments[tracks == track])
            return found

        sources = events_at([parsed.forward[key] for key in arrows])
        targets = at(
            self.nearest(self.is_backward), events_at([parsed.backward[k] for k in arrows])
        )
        forward = np.full(len(self), -1)
        forward[targets[targets >= 0]] = sources[targets >= 0]
        return forward

    def _main_thread(self) -> int:
        """The track of the thread that runs the loop, or -1 if the host was not recorded."""

        def counts(chosen: Mask) -> Ints:
            return np.bincount(self.track[chosen], minlength=len(self.tracks))

        work = counts(self.of_kind("operator", "runtime", "module"))
        loops = counts(self.where(lambda e: e.kind == "step" or e.name.startswith("Optimizer.")))
        scores = [
            (work[i] > 0, loops[i] > 0, track.process == track.thread, work[i], i)
            for i, track in enumerate(self.tracks)
            if track.kind == "host"
        ]
        return max(scores)[-1] if scores else -1


def _in_order(track: Track) -> tuple[str, ...]:
    """Ids are numbers or texts."""
    return track.kind, f"{track.process!s:>20}", f"{track.thread!s:>20}"


def _nest(start: Ints, end: Ints) -> tuple[Ints, list[int]]:
    """Each event's parent, and the first row under the parent's in which it overlaps nothing."""
    ends, row_ends = end.tolist(), [0] * MAX_DEPTH
    parents: list[int] = []
    depths: list[int] = []
    stack: list[int] = []
    for position, (begin, finish) in enumerate(zip(start.tolist(), ends, strict=True)):
        while stack and (excess := finish - ends[stack[-1]]) > 0:
            if excess <= _ROUNDING_NS and excess <= ends[stack[-1]] - begin:
                break
            stack.pop()
        row = min(depths[stack[-1]] + 1, MAX_DEPTH - 1) if stack else 0
        while row_ends[row] > begin + _FLOAT_ERROR_NS and row < MAX_DEPTH - 1:
            row += 1
        row_ends[row] = finish
        parents.append(stack[-1] if stack else -1)
        depths.append(row)
        stack.append(position)
    return np.array(parents, np.int64), depths
