"""Several ranks' profiles on one clock, and the rank that the others wait for."""

from __future__ import annotations

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from thunderlab.report.document import wording
from thunderlab.report.kineto.analysis import Analysis
from thunderlab.report.kineto.collectives import Transfer
from thunderlab.report.kineto.intervals import seconds
from thunderlab.report.ranks.merging import MEETINGS, MIN_LEAD, MIN_SHARE
from thunderlab.report.run.verdict import percent

# Each rank's part in one collective, by the rank's position.
Meeting = dict[int, Transfer]


def checked(analyses: Sequence[Analysis]) -> list[Analysis]:
    """In the order of their ranks."""
    by_rank: dict[int, Analysis] = {}
    for each in analyses:
        world = each.header.distributed_info
        if world.rank is None:
            raise ValueError(
                f"{each.path} names no rank, so it cannot be opened with other files. "
                "To set two profiles side by side, use compare"
            )
        if world.rank in by_rank:
            raise ValueError(
                f"{each.path} and {by_rank[world.rank].path} are both of rank {world.rank}. "
                "Give one file for each rank, or use compare"
            )
        if world.world_size != analyses[0].header.distributed_info.world_size:
            raise ValueError(
                f"{each.path} and {analyses[0].path} come from worlds of different sizes"
            )
        by_rank[world.rank] = each
    return [by_rank[rank] for rank in sorted(by_rank)]


def combine(analyses: Sequence[Analysis]) -> tuple[int | None, str]:
    """Fills in `offset`, `waited` and `held_up`. Returns the straggler, and that in words."""
    groups: dict[str, dict[int, list[Transfer]]] = defaultdict(lambda: defaultdict(list))
    for position, analysis in enumerate(analyses):
        for each in analysis.transfers:
            if each.message.kind in MEETINGS:
                groups[each.message.group][position].append(each)
    shared = [group for group in groups.values() if len(group) > 1]
    meetings = [each for group in shared if _are_in_step(group) for each in _in_order(group)]
    epochs, moved = _epochs(analyses, meetings)
    meetings += [m for group in shared if not _are_in_step(group) for m in _by_time(group, epochs)]
    for analysis, epoch in zip(analyses, epochs, strict=True):
        analysis.rank["offset"] = seconds(epoch - min(epochs))
    first = min(analyses, key=lambda each: each.rank["offset"] + each.rank["run"]["wall"])
    last = max(analyses, key=lambda each: each.rank["offset"])
    if last.rank["offset"] > first.rank["offset"] + first.rank["run"]["wall"]:
        raise ValueError(
            f"{first.path} ends before {last.path} begins, so they are not of the same steps "
            "of one run. To set two profiles side by side, use compare"
        )
    straggler, message = _judge(analyses, meetings)
    if (size := analyses[0].header.distributed_info.world_size or 0) > len(analyses):
        message += f" Only {len(analyses)} of the {size} ranks are open."
    if moved:
        message += f" Clocks were moved by up to {wording.duration(seconds(moved))}, "
        message += "so that collectives end together."
    return straggler, message


def _signature(transfer: Transfer) -> tuple[str, int | None]:
    """What is equal on all ranks. Other kinds may send another size from each."""
    kind, size, _ = transfer.message
    return kind, size if kind == "all_reduce" else None


def _are_in_step(group: dict[int, list[Transfer]]) -> bool:
    """A profile may begin or end between two ranks' collectives, or have dropped some."""
    return len({tuple(map(_signature, transfers)) for transfers in group.values()}) == 1


def _in_order(group: dict[int, list[Transfer]]) -> Iterator[Meeting]:
    return (dict(zip(group, parts, strict=True)) for parts in zip(*group.values(), strict=True))


def _by_time(group: dict[int, list[Transfer]], epochs: list[int]) -> Iterator[Meeting]:
    """Parts of one collective overlap, and end closer together than half the shorter one lasts."""
    ends = {
        position: sorted((epochs[position] + each.end, each) for each in transfers)
        for position, transfers in group.items()
    }
    for end, own in ends[min(group)]:
        meeting: Meeting = {}
        for position, theirs in ends.items():
            near = bisect.bisect(theirs, end, key=lambda each: each[0])
            candidates = theirs[max(near - 1, 0) : near + 1]
            other_end, other = min(candidates, key=lambda each: abs(each[0] - end))
            shorter = min(own.end - own.start, other.end - other.start)
            if _signature(other) == _signature(own) and 2 * abs(other_end - end) <= shorter:
                meeting[position] = other
        if len(meeting) == len(group):
            yield meeting


def _epochs(analyses: Sequence[Analysis], meetings: Sequence[Meeting]) -> tuple[list[int], int]:
    """When each rank began on the first one's clock, and the largest correction.

    Ranks leave a collective together, which shows how far another machine's clock is ahead.
    """
    hosts = [each.header.host or position for position, each in enumerate(analyses)]
    leads: dict[tuple[str | int, str | int], list[int]] = defaultdict(list)
    for meeting in meetings:
        (one, end), *others = {
            hosts[position]: analyses[position].epoch_ns + each.end
            for position, each in meeting.items()
        }.items()
        for other, other_end in others:
            leads[one, other].append(other_end - end)
            leads[other, one].append(end - other_end)
    errors = {hosts[0]: 0}
    while pair := next((p for p in leads if p[0] in errors and p[1] not in errors), None):
        errors[pair[1]] = errors[pair[0]] + statistics.median_low(leads[pair])
    epochs = [e.epoch_ns - errors.get(host, 0) for e, host in zip(analyses, hosts, strict=True)]
    return epochs, max(map(abs, errors.values()))


def _judge(analyses: Sequence[Analysis], meetings: Sequence[Meeting]) -> tuple[int | None, str]:
    """The last to arrive has the shortest part, so no clocks need to agree."""
    if not meetings:
        return None, "The profiles have no collective in common, so no rank can be named."
    waited, held_up = [0] * len(analyses), [0] * len(analyses)
    for meeting in meetings:
        lengths = {position: each.end - each.start for position, each in meeting.items()}
        last = min(lengths, key=lengths.__getitem__)
        held_up[last] += max(lengths.values()) - lengths[last]
        for position, length in lengths.items():
            waited[position] += length - lengths[last]
    for position, analysis in enumerate(analyses):
        analysis.rank["waited"] = seconds(waited[position])
        analysis.rank["held_up"] = seconds(held_up[position])
    worst, second, *_ = sorted(range(len(analyses)), key=lambda position: -held_up[position])
    rank, time = analyses[worst].rank, seconds(held_up[worst])
    share = time / (rank["run"]["wall"] or 1)
    amount = f"{wording.duration(time)}, {percent(share)} of the profile"
    amount += f", in the {wording.counted(len(meetings), 'collective')} that the profiles share"
    if share >= MIN_SHARE and held_up[worst] >= MIN_LEAD * held_up[second]:
        return rank["rank"], f"Rank {rank['rank']} kept the others waiting for {amount}."
    return None, f"No rank stands out: the most that one kept the others waiting is {amount}."
