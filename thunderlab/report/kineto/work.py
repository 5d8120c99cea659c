"""Who a kernel or an operator belongs to, and time added up by each kind of owner."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.kineto.events import Events, at
from thunderlab.report.kineto.intervals import Ints, Mask, seconds

MAX_GROUPS = 500
MAX_PARTS = 8
_MODULES_IN_A_PATH = 4
# It only carries the arguments of the collective around it.
_NOT_AN_OWNER = "record_param_comms"


class Names:
    """Numbers each text once. 0 is the empty text, which stands for no owner."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.texts: list[str] = []
        self.number("")

    def number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]


class Owners:
    """For each event, the numbers in `names` of its operator, module, line and annotation.

    Device work belongs to whatever was open around its launch: it may run long after the host has
    moved on. Work of the backward pass belongs to the module and line of its forward operator.
    """

    def __init__(self, events: Events) -> None:
        self._events, self.names = events, Names()
        self.name = self._by_label("name")
        on_host = np.where(events.on_device, events.launch, np.arange(len(events)))
        is_operator = events.where(lambda e: e.kind == "operator" and e.name != _NOT_AN_OWNER)
        operator = events.nearest(is_operator)
        annotation = events.nearest(events.of_kind("annotation"))
        function = events.nearest(events.is_backward)
        forward = at(events.forward, function)

        enclosing = events.nearest(events.of_kind("module"))
        module = at(self._module_paths(enclosing), enclosing, 0)
        is_recomputed = enclosing > function
        module = np.where((forward >= 0) & ~is_recomputed, module[forward], module)

        own_line = self._by_label("line")
        traced, line = at(own_line, events.nearest(own_line > 0), 0), self._frames(own_line)
        line = np.where(traced > 0, traced, np.where(forward >= 0, line[forward], line))

        self.operator = at(at(self.name, operator, 0), on_host, 0)
        self.shapes = at(at(self._by_label("detail"), operator, 0), on_host, 0)
        self.annotation = at(at(self.name, annotation, 0), on_host, 0)
        self.module, self.line = at(module, on_host, 0), at(line, on_host, 0)
        self.in_backward: Mask = at(function, on_host) >= 0

    def _by_label(self, field: str) -> Ints:
        numbers = [self.names.number(getattr(each, field)) for each in self._events.labels]
        return np.array(numbers)[self._events.label]

    def _module_paths(self, enclosing: Ints) -> Ints:
        events, paths = self._events, np.zeros(len(enclosing), np.int64)
        calls = np.flatnonzero(events.of_kind("module"))
        callers = at(enclosing, events.parent[calls])
        for call, caller in zip(calls.tolist(), callers.tolist(), strict=True):
            outer = self.names.texts[paths[caller]].split("/") if caller >= 0 else []
            path = [*outer, events.label_of(call).name][-_MODULES_IN_A_PATH:]
            paths[call] = self.names.number("/".join(path))
        return paths

    def _frames(self, own_line: Ints) -> Ints:
        """The innermost frame of the user's when each event of the host began."""
        events, lines = self._events, np.zeros(len(own_line), np.int64)
        users = at(own_line, events.nearest(own_line > 0), 0)
        for track, position in events.positions.items():
            frames = events.positions.get(track._replace(kind="python"))
            if track.kind == "host" and frames is not None:
                own = slice(*events.bounds[position : position + 2])
                lines[own] = at(users, events.around(frames, events.start[own]), 0)
        return lines


def groupings(events: Events, owners: Owners) -> list[schema.Grouping]:
    """Those that the profile has the data for. Kernels if it has any, and else operators."""
    duration = events.end - events.start
    is_child = events.parent >= 0
    inside = np.bincount(events.parent[is_child], duration[is_child], len(events))
    own = np.maximum(duration - inside.astype(np.int64), 0)
    kernels = events.on_device & events.of_kind("kernel", "communication")
    on_gpu = bool(kernels.any())
    work = kernels if on_gpu else events.of_kind("operator")
    on_host = events.of_kind("operator", "runtime", "sync") & on_gpu
    tables: list[tuple[schema.GroupedBy, Mask, Ints, Ints]] = [
        ("operator", work, owners.operator, owners.name if on_gpu else owners.shapes),
        ("kernel", kernels, owners.name, owners.operator),
        ("module", work, owners.module, owners.operator),
        ("line", work, owners.line, owners.operator),
        ("annotation", work, owners.annotation, owners.operator),
        ("copy", events.of_kind("copy", "memset"), owners.name, owners.operator),
        ("host", on_host, owners.name, np.where(events.of_kind("operator"), 0, owners.operator)),
    ]
    return [
        {"by": by, "groups": _groups(np.flatnonzero(chosen), owner, part, own, owners)}
        for by, chosen, owner, part in tables
        if owner[chosen].any()
    ]


def _groups(
    chosen: Ints, owner: Ints, part: Ints, own: Ints, owners: Owners
) -> list[schema.WorkGroup]:
    texts, owner, time = owners.names.texts, owner[chosen], own[chosen]
    counts, totals = np.bincount(owner), np.bincount(owner, time)
    backward = np.bincount(owner, time * owners.in_backward[chosen])
    by_owner = np.lexsort((time, owner))
    longest = chosen[by_owner[np.cumsum(counts) - 1]]

    pairs, pair = np.unique(owner * len(texts) + part[chosen], return_inverse=True)
    pair_counts, pair_totals = np.bincount(pair), np.bincount(pair, time)
    parts: dict[int, list[schema.WorkPart]] = defaultdict(list)
    for each in np.argsort(-pair_totals, kind="stable").tolist():
        group, name = divmod(int(pairs[each]), len(texts))
        if name and len(parts[group]) < MAX_PARTS:
            count, total = int(pair_counts[each]), seconds(pair_totals[each])
            parts[group].append({"name": texts[name], "count": count, "seconds": total})

    def row(name: str, members: list[int]) -> schema.WorkGroup:
        is_one = len(members) == 1
        return {
            "name": name,
            "count": int(counts[members].sum()),
            "seconds": seconds(totals[members].sum()),
            "backward": seconds(backward[members].sum()),
            "longest": int(longest[members[0]]) if is_one else None,
            "parts": parts[members[0]] if is_one else [],
        }

    ranked = sorted(np.flatnonzero(counts).tolist(), key=lambda each: -totals[each])
    shown = len(ranked) if len(ranked) <= MAX_GROUPS else MAX_GROUPS - 1
    rows, rest = [row(texts[each], [each]) for each in ranked[:shown]], ranked[shown:]
    return [*rows, row(wording.counted(len(rest), "other"), rest)] if rest else rows


def groups_by(rank: schema.ProfiledRank, by: str) -> list[schema.WorkGroup]:
    return next((each["groups"] for each in rank["groupings"] if each["by"] == by), [])
