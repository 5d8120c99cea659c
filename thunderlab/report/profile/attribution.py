"""Reads torch.profiler's Chrome trace: which annotated range launched each piece of device work."""

from __future__ import annotations

import bisect
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_DEVICE_WORK = {"kernel": "kernel", "gpu_memcpy": "copy", "gpu_memset": "memset"}
# Triton launches through the driver, everything else through the runtime.
_LAUNCHES = ("cuda_runtime", "cuda_driver")


@dataclass(frozen=True, slots=True)
class ProfilerEvent:
    """Something that took time on one lane: a host thread or a device stream. In seconds.

    `kind` is "range" or "launch" on the host and "kernel", "copy" or "memset" on the device.
    `owner` is the range that it is credited to. `gap` is how long the device had been idle.
    """

    name: str
    kind: str
    lane: str
    start: float
    seconds: float
    owner: str | None
    gap: float = 0.0

    @property
    def on_device(self) -> bool:
        return self.kind not in ("range", "launch")


@dataclass
class Totals:
    kernels: int = 0
    kernel_seconds: float = 0.0
    transfer_seconds: float = 0.0
    host_seconds: float = 0.0
    gap_seconds: float = 0.0

    @property
    def device_seconds(self) -> float:
        return self.kernel_seconds + self.transfer_seconds


def totals_by_owner(spans: Iterable[ProfilerEvent]) -> dict[str | None, Totals]:
    """Work that no range launched is kept under None."""
    totals: dict[str | None, Totals] = defaultdict(Totals)
    for span in spans:
        total = totals[span.owner]
        total.gap_seconds += span.gap
        if span.kind == "kernel":
            total.kernels += 1
            total.kernel_seconds += span.seconds
        elif span.kind == "range":
            total.host_seconds += span.seconds
        elif span.on_device:
            total.transfer_seconds += span.seconds
    return dict(totals)


class _Ranges:
    """One thread's annotations, which nest."""

    def __init__(self, events: list[dict[str, Any]]) -> None:
        self.events = sorted(events, key=lambda event: (event["ts"], -event["dur"]))
        self.starts = [event["ts"] for event in self.events]
        self.parents: list[int] = []
        for index, start in enumerate(self.starts):
            self.parents.append(self._open_at(start, index - 1))

    def _open_at(self, moment: float, index: int) -> int:
        while index >= 0 and self.starts[index] + self.events[index]["dur"] < moment:
            index = self.parents[index]
        return index

    def innermost(self, moment: float) -> str | None:
        index = self._open_at(moment, bisect.bisect_right(self.starts, moment) - 1)
        return self.events[index]["name"] if index >= 0 else None


def attribute(chrome_trace: Mapping[str, Any], prefix: str = "") -> list[ProfilerEvent]:
    """Credit device work to the innermost annotation around its *launch*, on the same thread.

    A kernel's own timestamp says nothing: it may run long after the host has moved on. Only
    annotations that start with `prefix` count. Spans come in order of their start, from zero.
    """
    annotations: dict[tuple[Any, Any], list[dict[str, Any]]] = defaultdict(list)
    launches, work = {}, []
    for event in chrome_trace["traceEvents"]:
        category = event.get("cat")
        if event.get("ph") != "X":
            continue
        if category == "user_annotation" and event["name"].startswith(prefix):
            annotations[event["pid"], event["tid"]].append(event)
        elif category in _LAUNCHES and "correlation" in event.get("args", {}):
            launches[event["args"]["correlation"]] = event
        elif category in _DEVICE_WORK:
            work.append(event)
    ranges = {thread: _Ranges(events) for thread, events in annotations.items()}
    host_lanes: dict[tuple[Any, Any], str] = {}

    def host_lane(event: dict[str, Any]) -> str:
        name = f"host thread {len(host_lanes) + 1}" if host_lanes else "host"
        return host_lanes.setdefault((event["pid"], event["tid"]), name)

    found: list[tuple[dict[str, Any], str, str, str | None, float]] = [
        (event, "range", host_lane(event), event["name"], 0.0)
        for events in annotations.values()
        for event in events
    ]
    busy_until: dict[Any, float] = {}
    launch_owners: dict[int, str | None] = {}
    for event in sorted(work, key=lambda event: event["ts"]):
        details = event.get("args", {})
        correlation = details.get("correlation")
        # A graph replay is one launch of many kernels.
        if correlation in launches and correlation not in launch_owners:
            launch = launches[correlation]
            around = ranges.get((launch["pid"], launch["tid"]))
            launch_owners[correlation] = around.innermost(launch["ts"]) if around else None
            found.append((launch, "launch", host_lane(launch), launch_owners[correlation], 0.0))
        device = details.get("device", event["pid"])
        idle_since = busy_until.get(device, event["ts"])
        busy_until[device] = max(idle_since, event["ts"] + event["dur"])
        lane = f"GPU {device} stream {details.get('stream', event['tid'])}"
        gap = max(event["ts"] - idle_since, 0.0)
        found.append((event, _DEVICE_WORK[event["cat"]], lane, launch_owners.get(correlation), gap))

    found.sort(key=lambda item: item[0]["ts"])
    zero = found[0][0]["ts"] if found else 0.0
    return [
        ProfilerEvent(
            e["name"], kind, lane, (e["ts"] - zero) / 1e6, e["dur"] / 1e6, owner, gap / 1e6
        )
        for e, kind, lane, owner, gap in found
    ]


def profile_call(
    call: Callable[[], object], device: torch.device, prefix: str = ""
) -> list[ProfilerEvent]:
    """Run `call` once under the profiler. It marks its ranges with `record_function`."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
        # Else CUPTI stays attached, and slows every later launch. Its thread reads this afterwards.
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
        torch.cuda.synchronize(device)
    with torch.profiler.profile(activities=activities) as profiler:
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        profiler.export_chrome_trace(str(path))
        text = path.read_text(encoding="utf-8", errors="replace")
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # CUPTI detaches in the next call to CUDA.
    return attribute(json.loads(text, strict=False), prefix)
