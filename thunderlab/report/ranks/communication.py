"""One rank's collectives: those of its traces, and what its log says of the real calls."""

from __future__ import annotations

import hashlib
import socket
import statistics
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

from thunderlab.distributed.activity import MAX_ENTRIES, Call, Exchange, Issuer, Log
from thunderlab.distributed.collectives import WAIT, communication
from thunderlab.distributed.plugin import log_of
from thunderlab.ir import SourceLine, Trace, hint
from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.ranks import merging
from thunderlab.runtime.compiled import CompiledFunction

_NOTE = (
    "A wait is the time for which the rank's thread was blocked in a real call, the transfer "
    f"included. The log holds the process's last {MAX_ENTRIES:,} calls and collectives."
)
_OFF = (
    "No real call was logged. That takes several ranks, and gloo or "
    "THUNDERLAB_RECORD_COLLECTIVES=1."
)
_UNMEASURED = (
    " Waits are not measured on a GPU, nor where native code waits for a handle of its own."
)
_PHASES: tuple[schema.Phase, ...] = ("forward", "backward")


def _log_of(functions: Sequence[CompiledFunction]) -> Log | None:
    return next(filter(None, map(log_of, functions)), None)


def state(functions: Sequence[CompiledFunction]) -> object:
    """Changes whenever the log does."""
    log = _log_of(functions)
    return replace(log.entries[-1]) if log and log.entries else None


class _Rows:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.groups: dict[tuple[str, tuple[int, ...]], int] = {}
        self.positions: dict[Hashable, int] = {}
        self.rows: list[schema.Collective] = []
        self._like_nodes: dict[Hashable, int] = {}  # A node's id, by what capture knows of it.

    def _add(
        self,
        key: Hashable,
        kind: str,
        group: tuple[str, tuple[int, ...]],
        size: int,
        phase: schema.Phase,
        issuer: Issuer,
        line: SourceLine | None,
    ) -> int:
        if key not in self.positions:
            self.positions[key] = len(self.rows)
            self.rows.append(
                {
                    "kind": kind,
                    "group": self.groups.setdefault(group, len(self.groups)),
                    "bytes": size,
                    "phase": phase,
                    "issuer": issuer,
                    "place": line.place if line else "",
                    "count": 0,
                    "wait": None,
                    "waited": 0.0,
                    "nodes": [],
                    "line": self._catalog.line(line) if issuer == "trace" else None,
                }
            )
        return self.positions[key]

    def add_trace(self, trace: Trace, phase: schema.Phase) -> None:
        for node in trace.nodes:
            if found := communication(node):
                group, start = (found.group.name, found.group.ranks), found.start
                size = max(hint(found.bytes_sent), hint(found.bytes_received))
                line = start.origins[0].line if start.origins else None
                row = self.rows[self._add(start.id, found.kind, group, size, phase, "trace", line)]
                for known in (line, None):
                    self._like_nodes.setdefault((found.kind, group, size, phase, known), start.id)
                row["nodes"].insert(node.op is WAIT, node.id)

    def add_exchange(self, each: Exchange) -> int:
        facts = each.kind, each.group, each.bytes, _PHASES[each.in_backward], each.issuer, each.line
        key = facts if each.node is None else each.node
        if each.node is None and each.issuer == "trace":  # Capture ran it, before it had a node.
            key = self._like_nodes.get(facts[:4] + facts[5:], key)
        position = self._add(key, *facts)
        self.rows[position]["bytes"] = each.bytes  # The latest call's, if sizes vary.
        return position


def _spread(samples: Sequence[float]) -> schema.Spread:
    low, high = min(samples), max(samples)
    if len(samples) >= 5:
        low, _, high = statistics.quantiles(samples, method="inclusive")
    return {"median": statistics.median(samples), "low": low, "high": high, "runs": len(samples)}


def _rank(log: Log, entries: Sequence[Call | Exchange], rows: _Rows) -> schema.Rank:
    origin = entries[0].start if entries else time.perf_counter()

    def since(moment: float) -> float:
        return round(moment - origin, 7)

    def interval(start: float, end: float) -> schema.Interval:
        return {"start": since(start), "seconds": round(end - start, 7)}

    calls: list[schema.Call] = []
    transfers: list[schema.Transfer] = []
    for each in entries:
        if isinstance(each, Exchange):
            transfers.append(
                {
                    "collective": rows.add_exchange(each),
                    "sequence": each.sequence,
                    "peer": each.peer,
                    "start": since(each.start),
                    "wait": interval(*each.wait) if each.wait else None,
                }
            )
        elif each.end is not None:
            calls.append({**interval(each.start, each.end), "name": each.name, "kind": "call"})
            if each.key is None or each.compiled:
                calls[-1]["kind"] = "compiling" if each.compiled else "backward"
    return {
        "rank": log.rank,
        "host": hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8],
        "epoch": time.time() - (time.perf_counter() - origin),
        "groups": [{"name": name, "ranks": list(members)} for name, members in rows.groups],
        "collectives": rows.rows,
        "calls": calls,
        "transfers": transfers,
        "waited": None,
    }


def _add_up(rank: schema.Rank) -> str:
    """Fills in the counts and the waits, and returns them in words."""
    compiling = merging.compiling_steps(rank)
    steady = [each for each in rank["transfers"] if not compiling.holds(each["start"])]
    counted = steady or rank["transfers"]
    waits: dict[int, list[float]] = {}
    for each in counted:
        rank["collectives"][each["collective"]]["count"] += 1
        if each["wait"]:
            waits.setdefault(each["collective"], []).append(each["wait"]["seconds"])
    for position, samples in waits.items():
        row = rank["collectives"][position]
        row["wait"], row["waited"] = _spread(samples), sum(samples)
    if not counted:
        return "no collective was recorded"
    if not waits:
        return f"none of {wording.counted(len(counted), 'collective')} has a measured wait"
    rank["waited"] = sum(map(sum, waits.values()))
    text = f"in {wording.counted(sum(map(len, waits.values())), 'collective')}"
    if not steady:
        return f"{text}, while ranks were compiling"
    return f"{text} over {wording.duration(merging.steady_seconds(rank))} of real calls"


def described(
    functions: Sequence[CompiledFunction], finals: Sequence[Trace], catalog: Catalog
) -> schema.Communication | None:
    """Since the first call of one of `functions`. None if there is no collective to tell of."""
    if (log := _log_of(functions)) is None:
        return None
    entries, keys = list(log.entries), {each.key for each in functions}
    own = (at for at, each in enumerate(entries) if isinstance(each, Call) and each.key in keys)
    rows = _Rows(catalog)
    for trace, phase in zip(finals, _PHASES, strict=False):
        rows.add_trace(trace, phase)
    rank = _rank(log, entries[next(own, 0) :], rows)
    if not rank["collectives"]:
        return None
    message, note = _add_up(rank), _NOTE if log.is_on or entries else _OFF
    return {
        "world_size": log.world_size,
        "rank": log.rank,
        "ranks": [rank],
        "straggler": None,
        "message": message,
        "note": note + _UNMEASURED * any(each["wait"] is None for each in rank["transfers"]),
    }
