"""Several ranks' reports as one: a common clock, and the rank that the others wait for."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from thunderlab.report import schema
from thunderlab.report.document import verdict, wording
from thunderlab.report.ranks.periods import Periods, Stretch

# A straggler holds the others up for this share of the time, and this much longer than any other.
MIN_SHARE, MIN_LEAD = 0.05, 2.0
# No rank leaves one of these before all have entered it.
MEETINGS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")

# Each rank's part in one collective, with its kind.
Meeting = dict[int, tuple[str, schema.Transfer]]


def _stretch(interval: schema.Interval) -> Stretch:
    return interval["start"], interval["start"] + interval["seconds"]


def _waits(rank: schema.Rank) -> list[Stretch]:
    return [_stretch(each["wait"]) for each in rank["transfers"] if each["wait"]]


def compiling_steps(rank: schema.Rank) -> Periods:
    """Each lasts until the next call, as the backward pass is compiled when it first runs."""
    calls = [each for each in rank["calls"] if each["kind"] != "backward"]
    ends = [*(each["start"] for each in calls[1:]), math.inf]
    pairs = zip(calls, ends, strict=False)
    return Periods((call["start"], end) for call, end in pairs if call["kind"] == "compiling")


def _extent(rank: schema.Rank) -> Stretch:
    stretches = [*map(_stretch, rank["calls"]), *_waits(rank)]
    moments = [*itertools.chain(*stretches), *(each["start"] for each in rank["transfers"])]
    return min(moments, default=0.0), max(moments, default=0.0)


def steady_seconds(rank: schema.Rank) -> float:
    return (Periods([_extent(rank)]) - compiling_steps(rank)).seconds


def _meetings(ranks: Sequence[schema.Rank]) -> list[Meeting]:
    """Those that each opened rank of the group still has in its log."""
    found: dict[tuple[int, int], Meeting] = defaultdict(dict)
    groups: dict[Hashable, int] = {}
    opened, sizes = {rank["rank"] for rank in ranks}, {}
    for rank in ranks:
        own = [groups.setdefault((g["name"], *g["ranks"]), len(groups)) for g in rank["groups"]]
        for number, group in zip(own, rank["groups"], strict=True):
            sizes[number] = len(opened.intersection(group["ranks"]))
        for each in rank["transfers"]:
            if each["sequence"] is not None:
                row = rank["collectives"][each["collective"]]
                found[own[row["group"]], each["sequence"]][rank["rank"]] = row["kind"], each
    return [each for (group, _), each in found.items() if len(each) == sizes[group] > 1]


def _clock_errors(ranks: Sequence[schema.Rank], meetings: Sequence[Meeting]) -> dict[str, float]:
    """How far each host's clock is ahead of the first's, for the hosts where that can be told.

    Ranks leave a meeting together. One that starts to wait late only seems to leave later, so
    the meetings in which both were blocked longest count.
    """
    by_number = {rank["rank"]: rank for rank in ranks}
    samples: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for meeting in meetings:
        ends = {
            by_number[number]["host"]: (
                wait["seconds"],
                by_number[number]["epoch"] + _stretch(wait)[1],
            )
            for number, (kind, each) in meeting.items()
            if kind in MEETINGS and (wait := each["wait"])
        }
        for one, other in itertools.pairwise(sorted(ends)):
            blocked, gap = min(ends[one][0], ends[other][0]), ends[other][1] - ends[one][1]
            samples[one, other].append((blocked, gap))
            samples[other, one].append((blocked, -gap))
    errors = {ranks[0]["host"]: 0.0}
    while pair := next((p for p in samples if p[0] in errors and p[1] not in errors), None):
        best = sorted(samples[pair])[len(samples[pair]) // 2 :]
        errors[pair[1]] = errors[pair[0]] + statistics.median(gap for _, gap in best)
    return errors


def _move(rank: schema.Rank, seconds: float) -> None:
    waits = (each["wait"] for each in rank["transfers"] if each["wait"])
    for each in (*rank["calls"], *waits):
        each["start"] = round(each["start"] + seconds, 7)
    for transfer in rank["transfers"]:
        transfer["start"] = round(transfer["start"] + seconds, 7)


def _delays(
    ranks: Sequence[schema.Rank], meetings: Sequence[Meeting]
) -> Iterator[tuple[int, Stretch]]:
    """A rank, and a stretch for which another was blocked on something it had yet to start."""

    def until_last(
        arrivals: list[tuple[float, int]], wait: schema.Interval
    ) -> Iterator[tuple[int, Stretch]]:
        began, ended = _stretch(wait)
        if at := bisect.bisect_right(arrivals, ended, key=lambda arrival: arrival[0]):
            yield arrivals[at - 1][1], (began, arrivals[at - 1][0])

    for meeting in meetings:
        arrivals = sorted((each["start"], number) for number, (_, each) in meeting.items())
        for _, each in meeting.values():
            if each["wait"]:
                yield from until_last(arrivals, each["wait"])
    messages: dict[tuple[str, int, int | None], list[schema.Transfer]] = defaultdict(list)
    for rank in ranks:
        for each in rank["transfers"]:
            if each["peer"] is not None:
                kind = rank["collectives"][each["collective"]]["kind"]
                messages[kind, rank["rank"], each["peer"]].append(each)
    for (kind, number, peer), own in messages.items():
        assert peer is not None
        theirs = messages.get(("send" if kind == "recv" else "recv", peer, number), ())
        arrivals = sorted((each["start"], peer) for each in theirs)
        for each in own:
            if each["wait"]:
                yield from until_last(arrivals, each["wait"])


def _judge(ranks: Sequence[schema.Rank], meetings: Sequence[Meeting]) -> tuple[int | None, str]:
    """Fills in `held_up`, and returns the straggler with the reason."""
    extents = [_extent(rank) for rank in ranks]
    common = Periods([(max(each[0] for each in extents), min(each[1] for each in extents))])
    steady = common - Periods(s for rank in ranks for s in compiling_steps(rank).stretches)
    if not any(map(_waits, ranks)):
        return None, "No wait was measured, so no rank can be named."
    if not steady.seconds:
        return None, "Some rank compiled in every recorded step. Run more steps, then save."
    delays: dict[int, list[Stretch]] = defaultdict(list)
    for number, stretch in _delays(ranks, meetings):
        delays[number].append(stretch)
    for rank in ranks:
        # A rank that is late because it is itself blocked only passes a delay on.
        late = Periods(delays[rank["rank"]]) - Periods(_waits(rank))
        rank["held_up"] = (late - (late - steady)).seconds
    worst, second, *_ = sorted(ranks, key=lambda rank: -rank["held_up"])
    share = worst["held_up"] / steady.seconds
    amount = f"{wording.duration(worst['held_up'])} of {wording.duration(steady.seconds)}"
    if share >= MIN_SHARE and worst["held_up"] >= MIN_LEAD * second["held_up"]:
        return worst[
            "rank"
        ], f"Rank {worst['rank']} kept the others waiting for {amount} ({share:.0%})."
    return None, f"No rank stands out: the most that one kept the others waiting is {amount}."


def _checked(reports: Sequence[tuple[str, schema.Report]]) -> dict[int, schema.Report]:
    by_rank: dict[int, schema.Report] = {}
    for name, report in reports:
        if (own := report.get("communication")) is None:
            raise ValueError(f"{name} records no collective, so it is no rank's report")
        if [rank["rank"] for rank in own["ranks"]] != [own["rank"]]:
            raise ValueError(f"{name} holds several ranks already: give each rank's own report")
        if own["rank"] in by_rank:
            raise ValueError(f"{name} is a second report of rank {own['rank']}")
        if own["world_size"] != reports[0][1]["communication"]["world_size"]:
            raise ValueError(f"{name} and {reports[0][0]} come from worlds of different sizes")
        by_rank[own["rank"]] = report
    return dict(sorted(by_rank.items()))


def _align(ranks: Sequence[schema.Rank], meetings: Sequence[Meeting]) -> bool:
    """Puts all times on one clock. False if some host's clock had to be taken on trust."""
    errors = _clock_errors(ranks, meetings)
    epochs = [rank["epoch"] - errors.get(rank["host"], 0.0) for rank in ranks]
    for rank, epoch in zip(ranks, epochs, strict=True):
        _move(rank, epoch - min(epochs))
        rank["epoch"] = min(epochs)
    return all(rank["host"] in errors for rank in ranks)


def together(reports: Sequence[tuple[str, schema.Report]]) -> schema.Report:
    """Takes each report with its file's name. The result describes the straggler, if any."""
    if not reports:
        raise ValueError("there is no report to load: the list of files is empty")
    if len(reports) == 1:
        return reports[0][1]
    by_rank = _checked(reports)
    parts = [report["communication"] for report in by_rank.values()]
    ranks = [copy.deepcopy(part["ranks"][0]) for part in parts]
    meetings = _meetings(ranks)
    is_aligned = _align(ranks, meetings)
    extents = [_extent(rank) for rank in ranks if rank["transfers"]]
    are_apart = is_aligned and any(a[1] < b[0] for a in extents for b in extents)
    if are_apart or any(len({kind for kind, _ in each.values()}) > 1 for each in meetings):
        raise ValueError("these reports do not come from the same steps of one run")
    straggler, message = None, "The machines' clocks cannot be compared, so no rank can be named."
    if is_aligned:
        straggler, message = _judge(ranks, meetings)
    world_size, note = parts[0]["world_size"], max((part["note"] for part in parts), key=len)
    if len(ranks) < world_size:
        message += f" Only {len(ranks)} of the {world_size} ranks are open."
    if is_aligned and len({rank["host"] for rank in ranks}) > 1:
        note += " The machines' clocks are aligned by the ends of collectives, so only roughly."
    shown = ranks[0]["rank"] if straggler is None else straggler
    for rank in ranks:
        for row in rank["collectives"] if rank["rank"] != shown else ():
            row["nodes"], row["line"] = [], None
    communication: schema.Communication = {
        "world_size": world_size,
        "rank": shown,
        "ranks": ranks,
        "straggler": straggler,
        "message": message,
        "note": note,
    }
    report = by_rank[shown]
    facts = [fact for fact in report["verdict"] if fact["view"] != "ranks"]
    return {
        **report,
        "name": f"rank {shown}: {report['name']}",
        "verdict": [*facts, verdict.ranks_fact(communication)],
        "communication": communication,
    }


def lanes(communication: schema.Communication) -> list[schema.Lane]:
    """One for each rank, with its calls and its waits."""
    found: list[schema.Lane] = []
    for rank in communication["ranks"]:
        spans: list[schema.Span] = [
            {"name": f"{c['name']} ({c['kind']})", "start": c["start"], "seconds": c["seconds"]}
            for c in rank["calls"]
        ]
        for each in rank["transfers"]:
            if wait := each["wait"]:
                name = f"wait for {rank['collectives'][each['collective']]['kind']}"
                spans.append({"name": name, "start": wait["start"], "seconds": wait["seconds"]})
        found.append({"name": f"rank {rank['rank']}", "kind": "host", "spans": spans})
    return found
