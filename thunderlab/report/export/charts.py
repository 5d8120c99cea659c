"""A report's timings as a Plotly figure and as a Chrome trace."""

from __future__ import annotations

import html
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.costs import PHASES, cost_of
from thunderlab.report.kineto import costs as profiled
from thunderlab.report.kineto.assembly import shown_rank
from thunderlab.report.ranks import merging

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MAX_BARS = 25
_SERIES = {
    "forward": "#2563eb",
    "backward": "#f59e0b",
    "optimizer": "#d4737f",
    "overhead": "#94a3b8",
}


def _timings(report: schema.Report) -> schema.Timings:
    if report["timings"] is None:
        raise ValueError(f"the report of {report['name']} holds no timings")
    return report["timings"]


def _bars(report: schema.Report, by: str) -> list[tuple[str, dict[str, float]]]:
    timings = _timings(report)
    bars: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    estimates = set()
    if by == "kernel":
        names = {node["id"]: node["op"] for node in report["nodes"]}
        for time in timings["nodes"]:
            shares = [(p.get("phase", time["phase"]), p["share"]) for p in time.get("parts", ())]
            for phase, fraction in shares or [(time["phase"], 1.0)]:
                bars[names[time["node"]]][phase] += time["seconds"] * fraction
    elif by in ("module", "line"):
        describe = wording.module_name if by == "module" else wording.line_place
        parents = {module["parent"] for module in report["modules"] if by == "module"} - {None}
        for share in timings["modules"] if by == "module" else timings["lines"]:
            name = f"no {by}" if share["index"] is None else describe(report, share["index"])
            name += ", without submodules" if share["index"] in parents else ""
            for phase in PHASES:
                bars[name][phase] += share.get(phase, 0.0)
            if cost_of(share).estimated:
                estimates.add(name)
    else:
        raise ValueError(f'by must be "kernel", "module" or "line", not {by!r}')
    ranked = sorted(bars, key=lambda name: -sum(bars[name].values()))
    groups = [(name, [name]) for name in ranked[:_MAX_BARS]]
    if rest := ranked[_MAX_BARS:]:
        groups.append((wording.counted(len(rest), "other"), rest))
    shown = [
        (
            label + ("" if estimates.isdisjoint(group) else " (estimate)"),
            {series: sum(bars[name][series] for name in group) for series in _SERIES},
        )
        for label, group in groups
    ]
    return shown + [(each["label"], {"overhead": each["seconds"]}) for each in timings["remainder"]]


def _profile_bars(report: schema.Report, by: str) -> list[tuple[str, dict[str, float]]]:
    if not (groups := profiled.groups(report, by)):
        known = ", ".join(f'"{each["by"]}"' for each in shown_rank(report["profile"])["groupings"])
        raise ValueError(f"this profile has its times by {known}, and not by {by!r}")
    bars = [(each["name"] or f"no {by}", [each]) for each in groups[:_MAX_BARS]]
    bars += [("the others", rest)] if (rest := groups[_MAX_BARS:]) else []
    return [
        (
            name,
            {
                "outside backward": sum(each["seconds"] - each["backward"] for each in members),
                "backward": sum(each["backward"] for each in members),
            },
        )
        for name, members in bars
    ]


def timings_figure(report: schema.Report, by: str) -> Figure:
    from plotly import graph_objects

    title, colours = report["name"], _SERIES
    if "profile" in report:
        bars, device = _profile_bars(report, by), report["environment"]["device"]
        colours = {"outside backward": _SERIES["forward"], "backward": _SERIES["backward"]}
    else:
        timings = _timings(report)
        bars, device = _bars(report, by), timings["device"]
        title += f": {wording.spread(timings['compiled'])}"
        if timings["eager"]:
            title += f", eager {wording.spread(timings['eager'])}"
    figure = graph_objects.Figure()
    for series, colour in colours.items():
        milliseconds = [parts.get(series, 0.0) * 1e3 for _, parts in bars]
        if any(milliseconds):
            labels = [html.escape(name, quote=False) for name, _ in bars]
            figure.add_bar(
                x=milliseconds, y=labels, name=series, orientation="h", marker_color=colour
            )
    figure.update_layout(
        title=html.escape(title, quote=False),
        barmode="stack",
        template="plotly_white",
        height=200 + 22 * len(bars),
        xaxis={"title": f"ms on {html.escape(device)}"},
        yaxis={"autorange": "reversed", "type": "category"},
    )
    return figure


def chrome_trace(report: schema.Report) -> dict[str, Any]:
    """The timeline in the form that Perfetto and chrome://tracing open."""
    if "profile" in report:
        raise ValueError("a profile's own file is a Chrome trace already: save as .html or .json")
    nodes = {node["id"]: node for node in report["nodes"]}

    def place(node: schema.Node | None) -> dict[str, str]:
        if node is None or not node["origins"]:
            return {}
        origin, details = report["origins"][node["origins"][0]], {}
        if origin["stack"]:
            details["line"] = wording.line_place(report, origin["stack"][-1])
        if origin["module"] is not None:
            details["module"] = wording.module_name(report, origin["module"])
        return details

    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": report["name"]}}
    ]
    lanes = merging.lanes(report["communication"]) if "communication" in report else []
    if len(lanes) < 2 and (report["timings"] or not lanes):
        lanes = _timings(report)["lanes"]
    for number, lane in enumerate(lanes, start=1):
        thread = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": lane["name"]}, **thread})
        events += [
            {
                "ph": "X",
                "name": span["name"],
                "cat": lane["kind"],
                "ts": span["start"] * 1e6,
                "dur": span["seconds"] * 1e6,
                "args": place(nodes.get(span["node"]) if "node" in span else None),
                **thread,
            }
            for span in lane["spans"]
        ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
