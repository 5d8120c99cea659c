"""One rank's communication, and how much of it computation hides."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from thunderlab.report import schema
from thunderlab.report.kineto.events import Events, at
from thunderlab.report.kineto.intervals import Intervals, seconds
from thunderlab.report.kineto.labels import Message

MAX_ROWS = 200


class Transfer(NamedTuple):
    """One collective on one rank, in nanoseconds since that rank's first event."""

    message: Message
    start: int
    end: int
    event: int


def find_transfers(events: Events) -> list[Transfer]:
    """In the order in which the host issued them."""
    found = np.flatnonzero(events.of_kind("communication"))
    launches = events.launch[found]
    ranges = at(events.nearest(events.where(lambda each: each.message)), launches)
    issued = np.where(launches >= 0, events.start[launches], events.start[found])
    transfers = []
    for position in np.argsort(issued, kind="stable"):
        event = int(found[position])
        message = events.label_of(event).message
        # An older kernel has no arguments, and one kernel serves several kinds of collective.
        if message and message.bytes is None and not message.group and ranges[position] >= 0:
            message = events.label_of(ranges[position]).message
        assert message is not None
        transfers.append(Transfer(message, int(events.start[event]), int(events.end[event]), event))
    return transfers


def described(
    events: Events, transfers: list[Transfer], compute: Intervals
) -> schema.Overlap | None:
    if not transfers:
        return None
    chosen = np.array([each.event for each in transfers])
    starts, ends = events.start[chosen], events.end[chosen]
    hidden, running = compute.within(starts, ends), Intervals(starts, ends)
    alike: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for position, each in enumerate(transfers):
        alike[each.message.kind, each.message.bytes].append(position)
    if len(alike) > MAX_ROWS:  # Sizes that change from call to call would make a row of each.
        alike.clear()
        for position, each in enumerate(transfers):
            alike[each.message.kind, None].append(position)
    lengths = ends - starts
    rows: list[schema.CollectiveRow] = [
        {
            "kind": kind,
            "bytes": size,
            "count": len(members),
            "seconds": seconds(lengths[members].sum()),
            "overlapped": seconds(hidden[members].sum()),
            "longest": int(chosen[members[lengths[members].argmax()]]),
        }
        for (kind, size), members in alike.items()
    ]
    overlapped = int(compute.within(running.starts, running.ends).sum())
    return {
        "count": len(transfers),
        "seconds": seconds(lengths.sum()),
        "overlapped": seconds(overlapped),
        "exposed": seconds(running.total - overlapped),
        "collectives": sorted(rows, key=lambda row: row["overlapped"] - row["seconds"]),
    }
