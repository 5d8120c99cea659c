"""The few things in a report that most deserve the user's attention, each with a next step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Literal

from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.costs import cost_of
from thunderlab.report.document.verdict import is_interpreted, nonfinite_results, speed_against
from thunderlab.report.profile.timing import JITTER
from thunderlab.report.run import verdict as run_verdict

_MAX_FINDINGS = 3
_SMALL_NODE = 2e-5  # seconds: about what a few calls from Python cost
_MATMULS = ("linear", "matmul")


def findings(report: schema.Report, random: Container[int]) -> list[schema.Finding]:
    """Faults first, then by the size of the part of the run that they concern.

    `random` holds the nodes that draw random numbers.
    """
    run = report["run"]
    larger, smaller = run_verdict.part_findings(run, report) if run else ([], [])
    found = itertools.chain(
        run_verdict.nan_finding(run) if run else (),
        _faults(report),
        _unavailable(report),
        larger,
        _captures(report),
        _costs(report, random) if run is None or run_verdict.model_matters(run) else (),
        smaller,
        _memory(report),
    )
    return list(itertools.islice(found, _MAX_FINDINGS + (run is not None)))


def _finding(
    tone: schema.Tone,
    message: str,
    next_step: str,
    view: schema.View,
    target: schema.Target | None = None,
    remedies: Iterable[schema.Remedy] = (),
) -> schema.Finding:
    finding: schema.Finding = {
        "tone": tone,
        "message": message,
        "next_step": next_step,
        "view": view,
        "target": target or {},
    }
    if offered := list(remedies):
        finding["remedies"] = offered
    return finding


def _switching(
    report: schema.Report, kind: Literal["executor", "transform"], name: str, *, on: bool
) -> list[schema.Remedy]:
    """Empty if that switch is missing, or is set so already."""
    if kind == "executor":
        usable = (each for each in report["executors"] if not each["unavailable"])
        states = {each["name"]: each["enabled"] for each in usable}
    else:
        listed = (each for each in report.get("extensions", ()) if each["kind"] == kind)
        states = {each["name"]: each["enabled"] for each in listed}
    if states.get(name, on) == on:
        return []
    return [{"kind": kind, "name": name, "on": on, "changes": None}]


def _named(result: schema.Difference) -> str:
    name = result["name"]
    return name.capitalize() if name.startswith("output ") else f"The {name}"


def _faults(report: schema.Report) -> Iterator[schema.Finding]:
    numerics, diagnosis = report["numerics"] or [], report["diagnosis"]
    extensions = report.get("extensions", [])
    own = {each["name"] for each in extensions if each["kind"] == "executor"}
    for each in extensions:
        for check in (check for check in each["checks"] if check["fault"] and each["enabled"]):
            message = (
                f"The {check['phase']} kernel of {each['name']} was dropped: {check['fault']}."
            )
            step = "Torch runs the pattern meanwhile. Mend the kernel, and run its cell again."
            yield _finding("bad", message, step, "executors")
    if (run := report["run"]) and run["first_nan"]:
        pass  # The run's own finding says it.
    elif diagnosis and diagnosis["problem"] != "none":
        step = "Look at the operation's inputs, at the line that it came from."
        remedies = []
        if "executor" in diagnosis:
            step = f"Unfuse that region, or switch {diagnosis['executor']} off."
            remedies = _switching(report, "executor", diagnosis["executor"], on=False)
        elif "stage" in diagnosis:
            step = "Read the edits of that stage."
        yield _finding("bad", diagnosis["message"], step, "numerics", diagnosis["target"], remedies)
    elif wrong := [each for each in numerics if not each["matches"]]:
        message = f"{_named(wrong[0])} differs from eager's: {wrong[0]['note']}."
        on = [e["name"] for e in extensions if e["enabled"] and e["kind"] == "transform"]
        if on:
            step = f"See whether {' or '.join(on)} is worth that."
            remedies = [r for name in on for r in _switching(report, "transform", name, on=False)]
            yield _finding("warning", message, step, "transforms", remedies=remedies)
        else:
            yield _finding("bad", message, "Diagnose it, to find the first drift.", "numerics")
    elif nonfinite := nonfinite_results(numerics):
        message = f"{_named(nonfinite[0])} holds NaN or infinity, in eager too."
        yield _finding("bad", message, "Diagnose it, to find where that begins.", "numerics")
    for kernel in report["kernels"]:
        if "fault" in kernel and kernel["executor"] not in own:
            message = f"{kernel['name']} was dropped: {kernel['fault']}"
            step = "Read its generated source, and report the fault."
            yield _finding("warning", message, step, "fusion", {"node": kernel["node"]})
            break


def _captures(report: schema.Report) -> Iterator[schema.Finding]:
    def of_event(event: schema.Event, message: str, step: str) -> schema.Finding:
        target: schema.Target = {} if event["line"] is None else {"line": event["line"]}
        return _finding("warning", message, event["advice"] or step, "events", target)

    latest = {event["kind"]: event for event in report["events"]}
    for kind in ("fault", "fallback", "limit"):
        if event := latest.get(kind):
            place = (
                "" if event["line"] is None else f"{wording.line_place(report, event['line'])}: "
            )
            yield of_event(event, place + event["message"], "See the line that caused it.")
    # The first, as it may cause later ones: a backward pass cannot be traced across it.
    if breaks := [event for event in report["events"] if event["kind"] == "break"]:
        first = breaks[0]
        which = f"The first of {len(breaks)} graph breaks" if breaks[1:] else "A graph break"
        place = "" if first["line"] is None else f", at {wording.line_place(report, first['line'])}"
        yield of_event(first, f"{which}{place}: {first['message']}", "See the line that caused it.")
    count = sum(event["kind"] == "recompile" for event in report["events"])
    # Only a pin that has cost a compilation: a layer pins its width, which never changes.
    causes = {event["line"] for event in report["events"] if event["kind"] == "recompile"} - {None}
    pins = [each for each in report.get("constraints", ()) if each["pins"]]
    if pin := next((each for each in pins if each["line"] in causes), None):
        assert pin["line"] is not None
        place = wording.line_place(report, pin["line"])
        message = f"{place} pins {pin['text']}, so each other value is a new compilation."
        step = "See what needs the number itself."
        yield _finding("warning", message, step, "events", {"line": pin["line"]})
    elif count > 1:
        message = f"It recompiled {count} times. The last: {latest['recompile']['message']}"
        yield of_event(latest["recompile"], message, "Keep that value the same between calls.")


def _unavailable(report: schema.Report) -> Iterator[schema.Finding]:
    for executor in report["executors"]:
        name, reason = executor["name"], executor["unavailable"]
        if not (executor["enabled"] and reason):
            continue
        if name == "c" and report["environment"]["device"].startswith("cpu"):
            message = f"Nothing is fused on the CPU: {reason}"
            yield _finding("warning", message, "Install gcc or clang.", "executors")
        elif executor["requested"]:
            message = f"You asked for {name}, which is unavailable: {reason}"
            yield _finding("warning", message, "See what ran in its place.", "executors")


def _costs(report: schema.Report, random: Container[int]) -> Iterator[schema.Finding]:
    timings = report["timings"]
    if timings is None or not timings["nodes"]:
        return
    if is_interpreted(report):
        message = "Triton's interpreter ran the kernels, so the times say nothing about a GPU."
        yield _finding("neutral", message, "Read their source, or run on a GPU.", "fusion")
        return
    overhead = sum(each["seconds"] for each in timings["remainder"] if each["label"] != JITTER)
    working = sum(node["seconds"] for node in timings["nodes"])
    whole = working + sum(each["seconds"] for each in timings["remainder"])
    speed, tone = speed_against(timings["compiled"], timings["eager"] or timings["compiled"])
    if overhead > 0.5 * whole and working < _SMALL_NODE * len(timings["nodes"]):
        message = f"{overhead / whole:.0%} of the time is overhead: the operations are very small."
        step = "Compile a larger piece of the program, or use larger batches."
        remedies = []
        if any(lane["kind"] == "stream" for lane in timings["lanes"]):
            message = f"The GPU waits for the host for {overhead / whole:.0%} of the time."
            if remedies := _switching(report, "executor", "cudagraphs", on=True):
                step = "Switch cudagraphs on, or use larger batches."
        tone = "warning" if tone == "warning" else "neutral"
        yield _finding(tone, message, step, "time", remedies=remedies)
    elif tone == "warning":
        step = "Tuning finds the executors that lose, and switches them off."
        tuning: schema.Remedy = {"kind": "tune", "name": "", "on": True, "changes": None}
        yield _finding("warning", f"It runs {speed} than eager.", step, "tune", remedies=[tuning])
    yield from _left_to_torch(report, timings, whole, random)
    yield from _costly_line(report, timings, whole)
    yield from _matmuls(report, timings, whole)


def _left_to_torch(
    report: schema.Report, timings: schema.Timings, whole: float, random: Container[int]
) -> Iterator[schema.Finding]:
    nodes = {node["id"]: node for node in report["nodes"]}
    by_operator: dict[str, list[schema.NodeTime]] = defaultdict(list)
    for time in timings["nodes"]:
        if nodes[time["node"]]["kind"] in ("opaque", "pointwise", "reduction", "composite"):
            by_operator[nodes[time["node"]]["op"]].append(time)
    costs = {name: sum(time["seconds"] for time in times) for name, times in by_operator.items()}
    name = max(costs, key=costs.__getitem__, default=None)
    if name is None or costs[name] < 0.15 * whole:
        return
    node = nodes[max(by_operator[name], key=lambda time: time["seconds"])["node"]]
    step, remedies = "See why each executor declined it.", []
    if node["id"] in random:
        step = "torch draws random numbers, so that they are eager's. Draw fewer, or use eval()."
    elif node["kind"] == "opaque":
        step = "No executor knows this operator. Written with simpler ones, it could be fused."
    else:
        fuser = "c" if report["environment"]["device"].startswith("cpu") else "triton"
        remedies = _switching(report, "executor", fuser, on=True)
    message = f"{name} runs unfused in torch, and takes {costs[name] / whole:.0%} of the time."
    yield _finding("neutral", message, step, "fusion", {"node": node["id"]}, remedies)


def _costly_line(
    report: schema.Report, timings: schema.Timings, whole: float
) -> Iterator[schema.Finding]:
    costs = {each["index"]: cost_of(each) for each in timings["lines"] if each["index"] is not None}
    line = max(costs, key=costs.__getitem__, default=0)
    if len(costs) > 1 and costs[line].seconds > 0.4 * whole:
        share = f"{costs[line].mark}{costs[line].seconds / whole:.0%}"
        message = f"{wording.line_place(report, line)} takes {share} of the time"
        text = wording.line_text(report, line)
        step = "Start there: see its kernels on the roofline."
        yield _finding(
            "neutral", f"{message}: {text}" if text else f"{message}.", step, "time", {"line": line}
        )


def _matmuls(
    report: schema.Report, timings: schema.Timings, whole: float
) -> Iterator[schema.Finding]:
    matmuls = {
        node["id"]
        for node in report["nodes"]
        if node["op"] in _MATMULS and node["type"].startswith("f32")
    }
    matmuls.update(
        kernel["node"]
        for kernel in report["kernels"]
        if not matmuls.isdisjoint(kernel["region"]["nodes"])
    )
    seconds = sum(time["seconds"] for time in timings["nodes"] if time["node"] in matmuls)
    if seconds > 0.6 * whole:
        message = f"Matrix products in fp32 take {seconds / whole:.0%} of the time."
        step = "Fusion cannot shorten them. Try bf16 autocast, if the hardware has bf16 units."
        remedies = _switching(report, "transform", "autocast", on=True)
        yield _finding("neutral", message, step, "time", remedies=remedies)


def _memory(report: schema.Report) -> Iterator[schema.Finding]:
    memory = report["memory"]
    if memory and memory["eager_peak"] and memory["peak"] > 1.2 * memory["eager_peak"] + 1e6:
        peaks = f"{wording.size(memory['peak'])}, and eager's {wording.size(memory['eager_peak'])}"
        step = "See which tensors are live at the peak."
        remedies = _switching(report, "transform", "recompute", on=True) if memory["saved"] else []
        yield _finding("warning", f"Its peak memory is {peaks}.", step, "memory", None, remedies)
