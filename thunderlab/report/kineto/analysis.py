"""Everything that one file says about its rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from thunderlab.report import schema
from thunderlab.report.kineto import collectives, lanes, verdict
from thunderlab.report.kineto.events import Events
from thunderlab.report.kineto.gpu import find_devices
from thunderlab.report.kineto.host import Host, Steps, find_steps, step_time, timeline
from thunderlab.report.kineto.intervals import interval, seconds
from thunderlab.report.kineto.parsing import Header, parse
from thunderlab.report.kineto.work import Owners, groupings

_NOTE = (
    "Recorded by torch.profiler, which slows the host, most of all with with_stack. Each moment "
    "of the loop's thread is counted once. Forward is every operator and module outside the other "
    "phases. Waiting is syncs with the GPU, and gloo's collectives while no operator runs. "
)
_STEP_NOTES = {
    "profiler": "Steps are the profiler's own, with its numbers.",
    "optimizer": "A step ends at an optimizer's step.",
    "call": "A step is a call of the outermost range or module, if one repeats.",
}


@dataclass
class Analysis:
    path: Path
    header: Header
    epoch_ns: int  # Unix time of its first event
    rank: schema.ProfiledRank
    transfers: list[collectives.Transfer]


def analyze(path: Path, chunks: Iterable[bytes]) -> Analysis:
    parsed = parse(path, chunks)
    header, events = parsed.header, Events(path, parsed)
    del parsed
    owners, host = Owners(events), Host(events)
    steps, devices = find_steps(events, host), find_devices(events, host)
    step, runs_ahead = step_time(events, host, steps)
    transfers = collectives.find_transfers(events)
    compute = events.intervals(events.of_kind("kernel")) if devices else host.operators
    models = {str(each.id): f" ({each.name})" for each in header.device_properties if each.name}
    rank: schema.ProfiledRank = {
        "rank": header.distributed_info.rank,
        "file": path.name,
        "has_stacks": any(each.kind == "python" for each in events.tracks),
        "offset": 0.0,
        "run": _run(events, host, steps, step),
        "step_windows": [*map(interval, *steps.bar_windows())],
        "findings": [],
        "totals": _totals(events),
        "gpus": [
            each.described(f"GPU {each.number}{models.get(str(each.number), '')}", steps, owners)
            for each in devices
        ],
        "groupings": groupings(events, owners),
        "communication": collectives.described(events, transfers, compute),
        "waited": None,
        "held_up": None,
        "spans": lanes.described(events, owners, devices),
    }
    rank["run"]["verdict"] = verdict.facts(rank, runs_ahead)
    busiest = devices[0] if devices else None
    rank["findings"] = verdict.Findings(rank, events, owners, host, busiest).ranked()
    return Analysis(path, header, events.epoch_ns, rank, transfers)


def _totals(events: Events) -> schema.ProfileTotals:
    duration = events.end - events.start
    kernels = events.on_device & events.of_kind("kernel", "communication")
    copies, memsets = events.of_kind("copy"), events.of_kind("memset")
    return {
        "events": len(events),
        "operators": int(events.of_kind("operator").sum()),
        "kernels": int(kernels.sum()),
        "kernel_seconds": seconds(duration[kernels].sum()),
        "copies": int(copies.sum()),
        "copy_seconds": seconds(duration[copies].sum()),
        "memsets": int(memsets.sum()),
        "memset_seconds": seconds(duration[memsets].sum()),
    }


def _run(events: Events, host: Host, steps: Steps, step: schema.StepTime | None) -> schema.Run:
    return {
        "started": seconds(events.epoch_ns),
        "outcome": "finished",
        "error": "",
        "wall": seconds(events.length),
        "seconds": cast(schema.Seconds, host.phases.totals()),
        "compiled_seconds": 0.0,
        "steps": len(steps.starts),
        "step_ends_at": steps.ends_at,
        "step": step,
        "estimate": None,
        "first_nan_step": None,
        "first_nan": None,
        "timeline": timeline(host, steps),
        "events": [],
        "hot_lines": [],
        "loader_workers": None,
        "verdict": [],
        "switched_since": False,
        "note": _NOTE + _STEP_NOTES[steps.ends_at],
    }
