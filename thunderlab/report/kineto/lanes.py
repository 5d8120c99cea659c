"""The events in the columns that the viewer draws."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from thunderlab.report import schema
from thunderlab.report.kineto.events import Events
from thunderlab.report.kineto.gpu import IDLE, PART_NAMES, Device
from thunderlab.report.kineto.intervals import Ints, seconds
from thunderlab.report.kineto.work import Owners


def described(events: Events, owners: Owners, devices: Sequence[Device]) -> schema.Spans:
    """Positions in the columns are those in `events`. Each GPU's idle stretches come after."""
    names, (sites, site) = owners.names, _sites(owners)
    labels: list[schema.SpanLabel] = [
        {"name": names.number(each.name), "kind": each.kind, "detail": names.number(each.detail)}
        for each in events.labels
    ]
    link = np.where(events.on_device, events.launch, events.forward)
    blocks = [[events.start, events.end, events.depth, events.label, site, link]]
    (lanes, other_threads), count = _thread_lanes(events), len(events)
    for device in devices:
        parts, first_label = device.parts, len(labels)
        labels += [
            {"name": names.number(PART_NAMES[part]), "kind": "idle", "detail": 0, "cause": part}
            for part in parts.names
        ]
        idle = np.isin(parts.owners, [*map(parts.names.index, IDLE)]) & (parts.ends > parts.starts)
        starts, ends, none = parts.starts[idle], parts.ends[idle], np.full(idle.sum(), -1)
        blocks.append([starts, ends, none + 1, parts.owners[idle] + first_label, none, none])
        lanes += _stream_lanes(events, device)
        name, total = f"GPU {device.number} idle", seconds((ends - starts).sum())
        lanes.append(
            {"name": name, "kind": "idle", "first": count, "count": len(starts), "seconds": total}
        )
        count += len(starts)
    start, end, depth, label, site, link = map(np.concatenate, zip(*blocks, strict=True))
    return {
        "lanes": lanes + other_threads,
        "names": names.texts,
        "labels": labels,
        "sites": sites,
        "start_delta_ns": np.diff(start, prepend=0).tolist(),
        "duration_ns": (end - start).tolist(),
        "depth": depth.tolist(),
        "label": _shared(label),
        "site": _shared(site),
        "link": link.tolist(),
    }


def _shared(column: Ints) -> list[int]:
    """A list with one `int` object for each value, where `tolist` makes one for each item."""
    numbers = np.array([*range(column.max() + 1), -1], object)
    return numbers[column].tolist()  # type: ignore[no-any-return]


def _sites(owners: Owners) -> tuple[list[schema.Site], Ints]:
    site = first = np.zeros(len(owners.name), np.int64)
    for column in (owners.operator, owners.module, owners.line, owners.annotation):
        key = site * len(owners.names.texts) + column
        _, first, site = np.unique(key, return_index=True, return_inverse=True)
    sites: list[schema.Site] = [
        {
            "operator": int(owners.operator[event]),
            "module": int(owners.module[event]),
            "line": int(owners.line[event]),
            "annotation": int(owners.annotation[event]),
        }
        for event in first
    ]
    return sites, site


def _lane(events: Events, track: int, name: str) -> schema.SpanLane:
    first, last = events.bounds[track : track + 2].tolist()
    return {
        "name": name,
        "kind": events.tracks[track].kind,
        "first": first,
        "count": last - first,
        "seconds": seconds(events.intervals(np.arange(first, last)).total),
    }


def _thread_lanes(events: Events) -> tuple[list[schema.SpanLane], list[schema.SpanLane]]:
    """Of the loop's thread and autograd's, and of the others. Python's frames go above a thread."""
    in_backward = set(events.track[events.is_backward].tolist())
    ranked = []
    for position, track in enumerate(events.tracks):
        if track.kind == "stream":
            continue
        thread = events.positions.get(track._replace(kind="host"), position)
        role = 0 if thread == events.main else 1 if thread in in_backward else 2
        name = ("Main thread", "Backward thread", f"Thread {track.thread}")[role]
        if track.kind == "python":
            name = "Python stack" if role == 0 else f"Python, {name.lower()}"
        ranked.append((role, thread, track.kind == "host", position, name))
    lanes = [_lane(events, position, name) for *_, position, name in sorted(ranked)]
    in_loop = sum(role < 2 for role, *_ in ranked)
    return lanes[:in_loop], lanes[in_loop:]


def _stream_lanes(events: Events, device: Device) -> list[schema.SpanLane]:
    return [
        _lane(events, position, f"GPU {device.number} stream {track.thread}")
        for position, track in enumerate(events.tracks)
        if track.kind == "stream" and track.process == device.number
    ]
