"""The line of facts at the top of a profile, and the findings about its largest parts."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.verdict import NOT_MEASURED, fact, times
from thunderlab.report.kineto import gpu
from thunderlab.report.kineto.events import Events
from thunderlab.report.kineto.gpu import Device, host_activity
from thunderlab.report.kineto.host import Host
from thunderlab.report.kineto.intervals import Intervals, interval, seconds
from thunderlab.report.kineto.work import Owners, groups_by
from thunderlab.report.run.verdict import PART_NAMES, parts_of, percent

MAX_FINDINGS = 4
# A part is worth a finding from this share of the profile.
_NOTABLE = 0.1
_GPU_BOUND = 0.6
_MAX_NAME = 70
_POINTWISE = re.compile(r"elementwise_kernel|reduce_kernel")
_DATA_ADVICE = "Give the DataLoader more workers and pin_memory, or make each item cheaper to load."
_COMPILE_ADVICE = "Profile after the first steps. If it compiles in later ones, find what changes."
_PYTHON_ADVICE = "Profile with with_stack=True, or wrap parts of the loop in record_function."
_OVERLAP_ADVICE = (
    "Start collectives earlier and wait for them later, send less, or open every rank's profile "
    "to see if one is late."
)


def gpu_parts(device: schema.Gpu) -> Mapping[schema.GpuPart, float]:
    return cast(Mapping[schema.GpuPart, float], device["seconds"])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"


def facts(rank: schema.ProfiledRank, runs_ahead: bool) -> list[schema.Fact]:
    run = rank["run"]
    steps = _counted(run["steps"], "step") if run["steps"] else "no steps"
    parts = parts_of(run)
    largest = max(parts, key=parts.__getitem__)
    detail = f"{steps}; host {percent(parts[largest] / (run['wall'] or 1))} {PART_NAMES[largest]}"
    return [
        fact("Profile", wording.duration(run["wall"]), detail, "neutral", "run"),
        _step(run, runs_ahead),
        *(_gpu_facts(rank) if rank["gpus"] else [_operators(rank)]),
        *([_communication(rank["communication"])] if rank["communication"] else []),
    ]


def _step(run: schema.Run, runs_ahead: bool) -> schema.Fact:
    if (step := run["step"]) is None:
        reason = "each step compiled" if run["steps"] else "give the profiler a schedule"
        return fact("Step", NOT_MEASURED, reason, "neutral", "run")
    time = step["whole"]
    detail = f"{wording.duration(time['low'])} to {wording.duration(time['high'])}"
    detail = detail if step["count"] > 1 else "one step only"
    detail += "; the GPU's pace, as the host runs ahead" * runs_ahead
    return fact("Step", wording.duration(time["median"]), detail, "neutral", "run")


def _gpu_facts(rank: schema.ProfiledRank) -> list[schema.Fact]:
    parts, wall, totals = gpu_parts(rank["gpus"][0]), rank["run"]["wall"] or 1, rank["totals"]
    idle, cause = sum(parts[each] for each in gpu.IDLE), max(gpu.IDLE, key=parts.__getitem__)
    detail = f"{wording.duration(idle)}; {percent(parts[cause] / (idle or 1))} of it"
    detail = f"{detail} {gpu.PART_NAMES[cause].removeprefix('idle ')}" if idle else ""
    tone: schema.Tone = "warning" if idle > 2 * _NOTABLE * wall else "neutral"
    counts = [_counted(totals["kernels"], "kernel")]
    if copies := totals["copies"]:
        counts.append(f"{copies:,} {'copy' if copies == 1 else 'copies'}")
    if totals["memsets"]:
        counts.append(_counted(totals["memsets"], "memset"))
    counts[0] += ", with the collectives" * bool(parts["communication"])
    others = f"; also {' and '.join(counts[1:])}" if counts[1:] else ""
    kernels = wording.duration(totals["kernel_seconds"])
    return [
        fact("GPU idle", percent(idle / wall), detail, tone, "run"),
        fact("Kernels", kernels, f"in {counts[0]}{others}", "neutral", "time"),
    ]


def _operators(rank: schema.ProfiledRank) -> schema.Fact:
    time = sum(each["seconds"] for each in groups_by(rank, "operator"))
    detail = f"in {_counted(rank['totals']['operators'], 'call')}; the profile has no GPU work"
    return fact("Operators", wording.duration(time), detail, "neutral", "time")


def _communication(overlap: schema.Overlap) -> schema.Fact:
    share = overlap["overlapped"] / (overlap["overlapped"] + overlap["exposed"] or 1)
    detail = f"in {_counted(overlap['count'], 'call')}; {percent(share)} overlaps computation"
    return fact("Collectives", wording.duration(overlap["seconds"]), detail, "neutral", "ranks")


@dataclass
class Findings:
    """Each method yields findings, with the time that is at stake."""

    rank: schema.ProfiledRank
    events: Events
    owners: Owners
    host: Host
    device: Device | None

    def ranked(self) -> list[schema.Finding]:
        if not self.rank["run"]["wall"]:
            return []
        found = [*(self._on_gpu(self.device) if self.device else self._on_cpu())]
        found += [*self._lost_kernels(), *self._exposed(), *self._slow_step()]
        return [finding for _, finding in sorted(found, key=lambda each: -each[0])][:MAX_FINDINGS]

    def _is_notable(self, time: float, least: float = _NOTABLE) -> bool:
        return time >= least * self.rank["run"]["wall"]

    def _amount(self, time: float) -> str:
        return (
            f"{wording.duration(time)}, {percent(time / self.rank['run']['wall'])} of the profile"
        )

    def _on_gpu(self, device: Device) -> Iterator[tuple[float, schema.Finding]]:
        parts = gpu_parts(self.rank["gpus"][0])
        for cause in gpu.IDLE:
            if cause != "unknown" and self._is_notable(parts[cause]):
                yield parts[cause], self._idle(device, cause, parts[cause])
        if self._is_notable(time := parts["copy"]):
            copies = groups_by(self.rank, "copy")[0]["name"]
            advice = "Keep the data on the GPU, or copy it on a second stream."
            if "Pageable" in copies:
                advice = "Use pinned memory with non_blocking=True, or keep the data on the GPU."
            message = f"The GPU only copies for {self._amount(time)}. The costliest is {copies}."
            yield time, _finding("warning", message, advice, "run", device.parts.of("copy"))
        if self._is_notable(time := parts["compute"], _GPU_BOUND):
            message = f"Bound by the GPU, which computes for {self._amount(time)}.{self._top()}"
            yield time, _finding("neutral", message, "See the costliest kernels.", "time")
        kernels = groups_by(self.rank, "kernel")
        time = sum(each["seconds"] for each in kernels if _POINTWISE.search(each["name"]))
        if self._is_notable(time):
            message = f"Unfused pointwise and reduction kernels take {self._amount(time)}."
            advice = "Compile the model, for example with thunderlab.jit, so that they are fused."
            yield time, _finding("neutral", message, advice, "time")

    def _idle(self, device: Device, cause: schema.GpuPart, time: float) -> schema.Finding:
        stretches, amount = device.parts.of(cause), self._amount(time)
        if cause == "launch":
            message = f"Bound by launches: the GPU waits for the next one for {amount}."
            advice = "Launch fewer kernels: fuse them, replay a CUDA graph, or use a larger batch."
            message += self._launch_pace()
        elif cause == "sync":
            message = f"Syncs empty the GPU's queue, and it idles after them for {amount}."
            advice = "Read results less often, and keep conditions and sizes on the GPU."
            message += self._commonest_sync()
        elif cause == "data":
            message = f"Bound by data loading: the GPU waits for the next batch for {amount}."
            advice = _DATA_ADVICE
        elif cause == "compile":
            message, advice = f"The GPU waits for the compiler for {amount}.", _COMPILE_ADVICE
        elif cause == "allocation":
            message = f"The GPU waits while memory is allocated or freed for {amount}."
            advice = "Profile after a warm-up, as a first call also starts CUDA. If it stays, "
            advice += "avoid empty_cache() and changing sizes."
        elif cause == "queued":
            message = f"The GPU idles with work already queued for {amount}."
            advice = "Look for a stream that waits for another, a second process on the GPU, very "
            advice += "short kernels, or kernels that the profile has dropped."
        elif cause == "operator":
            message = f"The GPU waits for slow calls on the host for {amount}."
            advice = self._slow_call_advice(stretches)
            message += self._longest(stretches)
        else:
            message = f"The GPU waits for host code outside any operator for {amount}."
            message, advice = message + self._longest(stretches), self._python_advice()
        return _finding("warning", message, advice, "run", stretches)

    def _launch_pace(self) -> str:
        events = self.events
        kernels = events.of_kind("kernel") & (events.launch >= 0)
        launches = np.sort(events.start[np.unique(events.launch[kernels])])
        if len(launches) < 2:
            return ""
        length = wording.duration(seconds(np.median((events.end - events.start)[kernels])))
        pace = wording.duration(seconds(np.median(np.diff(launches))))
        return f" The median kernel runs for {length}, and the host launches one every {pace}."

    def _commonest_sync(self) -> str:
        owners, syncs = self.owners, self.host.syncs & self.events.of_kind("sync")
        syncs = syncs if syncs.any() else self.host.syncs
        callers = np.where(owners.operator > 0, owners.operator, owners.name)[syncs]
        places = Counter(zip(callers.tolist(), owners.line[syncs].tolist(), strict=True))
        ((caller, line), count), *_ = places.most_common(1)
        name = _short(owners.names.texts[caller]).replace("aten::_local_scalar_dense", ".item()")
        place = f" at {owners.names.texts[line]}" if line else ""
        return f" The commonest is {name}{place}, {_counted(count, 'time')}."

    def _longest(self, stretches: Intervals) -> str:
        start, end = stretches.longest()
        name, length = (
            host_activity(self.events, start, end),
            wording.duration(seconds(end - start)),
        )
        return f" The longest stretch, {length}, is in {_short(name)}." if name else ""

    def _slow_call_advice(self, stretches: Intervals) -> str:
        name = host_activity(self.events, *stretches.longest())
        if any(each.name == name and each.kind == "runtime" for each in self.events.labels):
            return (
                "A call to the GPU's driver is slow when it starts the GPU, loads a library's "
                "kernels or copies pageable memory. Profile after a warm-up."
            )
        if name.startswith(("Torch-Compiled Region", "TorchDynamo")):
            return "That is torch.compile's own host code. Give each call more work, or use graphs."
        return "Move that work to the GPU or out of the loop, and profile after a warm-up."

    def _python_advice(self) -> str:
        slowed = "Recording the stack slows Python: check it in a profile without with_stack."
        return slowed if self.rank["has_stacks"] else _PYTHON_ADVICE

    def _top(self) -> str:
        groups = groups_by(self.rank, "operator")
        if not groups or (self.device and not groups[0]["name"]):  # as in a graph's replays
            groups = groups_by(self.rank, "kernel")
        top = next((each for each in groups if each["name"]), None)
        if top is None or not (whole := sum(each["seconds"] for each in groups)):
            return ""
        work, share = "kernel" if self.device else "operator", percent(top["seconds"] / whole)
        return f" Of all {work} time, {_short(top['name'])} has the most: {share}."

    def _on_cpu(self) -> Iterator[tuple[float, schema.Finding]]:
        parts, phases = parts_of(self.rank["run"]), self.host.phases
        about: dict[schema.Part, tuple[str, str]] = {
            "data": ("Data loading", _DATA_ADVICE.replace(" and pin_memory", "")),
            "compile": ("Compiling", _COMPILE_ADVICE),
            "optimizer": ("The optimizer", "Use its fused form, or larger batches."),
            "other": ("Code outside any operator", self._python_advice()),
        }
        for part, (subject, advice) in about.items():
            if self._is_notable(parts[part], 2 * _NOTABLE):
                stretches = phases.of(part)
                message = f"{subject} takes {self._amount(parts[part])}."
                message += self._longest(stretches) if part == "other" else ""
                tone: schema.Tone = "warning" if part == "data" else "neutral"
                yield parts[part], _finding(tone, message, advice, "run", stretches)
        if self._is_notable(time := parts["forward"] + parts["backward"], 2 * _NOTABLE):
            passes = "forward and backward passes take" if parts["backward"] else "operators take"
            message = f"The {passes} {self._amount(time)}.{self._top()}"
            yield time, _finding("neutral", message, "See the costliest operators.", "time")

    def _lost_kernels(self) -> Iterator[tuple[float, schema.Finding]]:
        """It comes first, as it qualifies every other figure of the GPU."""
        lost, launches = len(self.host.lost_launches), self.host.launch_count
        if lost and lost >= _NOTABLE * launches:
            message = f"The profile has no kernel for {lost:,} of its "
            message += f"{launches:,} launches, so the GPU may have done more than it shows."
            advice = "Profile fewer steps, synchronize before the end, and look for CUPTI's errors "
            advice += "in the log. Recording a CUDA graph also shows this."
            yield math.inf, _finding("warning", message, advice, "run")

    def _exposed(self) -> Iterator[tuple[float, schema.Finding]]:
        overlap = self.rank["communication"]
        if overlap and self._is_notable(time := overlap["exposed"]):
            kinds: Counter[str] = Counter()
            for row in overlap["collectives"]:
                kinds[row["kind"]] += row["seconds"] - row["overlapped"]  # type: ignore[assignment]
            message = f"Communication that no computation hides takes {self._amount(time)}. "
            message += f"The largest part is {kinds.most_common(1)[0][0]}."
            yield time, _finding("warning", message, _OVERLAP_ADVICE, "ranks")

    def _slow_step(self) -> Iterator[tuple[float, schema.Finding]]:
        run = self.rank["run"]
        if (
            (step := run["step"]) is None
            or step["count"] < 3
            or run["steps"] > len(run["timeline"])
        ):
            return
        skipped = run["step_ends_at"] != "profiler"
        bars = [*zip(run["timeline"], self.rank["step_windows"], strict=True)][skipped:]
        bar, window = max(bars, key=lambda each: each[0]["longest"])
        usual = step["whole"]["median"]
        if bar["longest"] > 2 * usual > 0 and self._is_notable(time := bar["longest"] - usual):
            message = f"Step {bar['first']} takes {wording.duration(bar['longest'])}, "
            message += f"{times(bar['longest'] / usual)} the usual."
            finding = _finding("neutral", message, "See what else ran in it.", "run")
            yield time, {**finding, "window": window}


def _finding(
    tone: schema.Tone, message: str, advice: str, view: schema.View, shown: Intervals | None = None
) -> schema.Finding:
    """The longest of the `shown` intervals is its place on the timeline."""
    finding: schema.Finding = {
        "tone": tone,
        "message": message,
        "next_step": advice,
        "view": view,
        "target": {},
    }
    if shown is not None:
        finding["window"] = interval(*shown.longest())
    return finding
