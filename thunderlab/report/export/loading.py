"""Reads saved reports and profiles, and says what is wrong with one that cannot be shown."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from thunderlab.report import schema
from thunderlab.report.export.reading import json_chunks, too_large
from thunderlab.report.kineto import assembly
from thunderlab.report.kineto.analysis import Analysis, analyze
from thunderlab.report.ranks import merging

LARGEST_FILE = 256 * 2**20
_ALWAYS_PARSED = 2**22
# Without their zeros at the end, these are in big-endian text too.
_FORMAT_SPELLINGS = [
    schema.FORMAT.encode(encoding).rstrip(b"\0") for encoding in ("utf-8", "utf-16-le", "utf-32-le")
]

# Inside a string, the quotes would be escaped.
_PROFILE_KEY = re.compile(rb'"traceEvents"\s*:')
_JSON_NAME = re.compile(r"[^.].*\.json(\.gz)?", re.I)


class _Damage(Exception):
    def __init__(self, problem: str, place: str) -> None:
        self.problem, self.place = problem, place


def read_report(*paths: Path) -> schema.Report:
    """Of one file, or of one file for each rank. A folder stands for the JSON files in it."""
    reports: list[tuple[str, schema.Report]] = []
    profiles: list[Analysis] = []
    for file in (file for path in paths for file in _files(path)):
        if isinstance(found := _read(file), Analysis):
            profiles.append(found)
            assembly.limit_spans(profiles)
        else:
            reports.append((str(file), found))
        if reports and profiles:
            raise ValueError(
                f"{reports[0][0]} is a report and {profiles[0].path} a profile from "
                "torch.profiler: open them one at a time"
            )
    return assembly.assemble(profiles) if profiles else merging.together(reports)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(each for each in path.iterdir() if _JSON_NAME.fullmatch(each.name))
    if not files:
        raise ValueError(f"{path} is a folder with no .json or .json.gz file")
    return files


def _read(path: Path) -> schema.Report | Analysis:
    content = bytearray()
    with contextlib.closing(json_chunks(path)) as chunks:
        for chunk in chunks:
            content += chunk
            if _PROFILE_KEY.search(content[-2 * len(chunk) - 64 :].replace(b"\0", b"")):
                return analyze(path, itertools.chain([bytes(content)], chunks))
            if len(content) > LARGEST_FILE:
                raise too_large(path, "a report", LARGEST_FILE)
    # Parsing a large file of another kind would take seconds, and ten times its size.
    if len(content) > _ALWAYS_PARSED and not any(each in content for each in _FORMAT_SPELLINGS):
        raise _of_another_kind(path)
    return _checked(path, _parse(path, content))


def _of_another_kind(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not a thunderlab report or a profile from torch.profiler: it has neither "
        f'"format": "{schema.FORMAT}" nor "traceEvents"'
    )


def _checked(path: Path, document: Any) -> schema.Report:
    if not isinstance(document, dict) or document.get("format") != schema.FORMAT:
        raise _of_another_kind(path)
    version = document.get("version")
    if type(version) is int and version > schema.VERSION:
        raise ValueError(
            f"{path} is a version {version} report, from a newer thunderlab. "
            f"This one reads version {schema.VERSION}: upgrade it to open the file"
        )
    report = typing.cast(schema.Report, document)
    try:
        msgspec.convert(document, schema.Report)
        _check_report(report)
    except msgspec.ValidationError as error:
        problem = str(error).replace(" - at `$", " at `report")
        raise ValueError(f"{path} is damaged: {problem}") from None
    except _Damage as damage:
        raise ValueError(f"{path} is damaged: report{damage.place} {damage.problem}") from None
    except RecursionError:
        raise ValueError(f"{path} is damaged: its JSON is nested too deeply") from None
    return report


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise OverflowError(text)
    return number


def _parse(path: Path, content: bytearray) -> Any:
    if not content or content.isspace():
        raise ValueError(f"{path} is empty")
    try:
        return json.loads(content, parse_float=_finite, parse_constant=_finite)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not {error.encoding.upper()} text"
    except json.JSONDecodeError as error:
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        place = f"line {error.lineno}, column {error.colno}"
        problem = "its JSON is cut short" if cut else f"invalid JSON at {place} ({error.msg})"
    except RecursionError:
        problem = "its JSON is nested too deeply"
    except OverflowError as error:
        problem = f"its numbers should be finite, and one is {error!s:.40}"
    except ValueError:
        problem = "a number in it has too many digits"
    raise ValueError(f"{path} is damaged: {problem}")


def _check_report(report: schema.Report) -> None:
    if report["version"] < 1:
        raise _Damage(f"is {report['version']}, and versions start at 1", ".version")
    _check_references(report)
    if "profile" in report and (problem := assembly.damage(report["profile"])):
        raise _Damage(problem, ".profile")
    for position, other in enumerate(report.get("others", ())):
        try:
            _check_report(other)
        except _Damage as damage:
            raise _Damage(damage.problem, f".others[{position}]{damage.place}") from None


def _check_references(report: schema.Report) -> None:
    tables: dict[str, typing.Container[int]] = {
        "source": range(len(report["sources"])),
        "line": range(len(report["lines"])),
        "module": range(len(report["modules"])),
        "origin": range(len(report["origins"])),
        "node": {node["id"] for node in report["nodes"]},
        "call": {call["id"] for call in report.get("calls", ())},
    }

    def require(place: str, table: str, references: Iterable[int | None]) -> None:
        for reference in references:
            if reference is not None and reference not in tables[table]:
                raise _Damage(f"refers to {table} {reference}, which it does not list", place)

    def require_graph(place: str, graph: schema.Graph) -> None:
        if len(graph["reads"]) != len(graph["nodes"]):
            raise _Damage("has not as many entries as there are nodes", f"{place}.reads")
        require(place, "node", graph["nodes"])
        known = {*graph["nodes"], *range(-len(graph["inputs"]), 0)}
        if not all(known.issuperset(reads) for reads in (*graph["reads"], graph["returns"])):
            raise _Damage("reads a node or an input that it does not hold", place)
        lengths = [len(reads) for reads in (*graph["reads"], graph["returns"])]
        if "slots" in graph and [len(slots) for slots in graph["slots"]] != lengths:
            raise _Damage("has not one entry for each read", f"{place}.slots")

    require(".lines", "source", (line["source"] for line in report["lines"]))
    for position, module in enumerate(report["modules"]):
        if module["parent"] is not None and not 0 <= module["parent"] < position:
            raise _Damage("has a parent that is not listed before it", f".modules[{position}]")
    require(".origins", "line", (line for each in report["origins"] for line in each["stack"]))
    require(".origins", "module", (origin["module"] for origin in report["origins"]))
    require(".nodes", "origin", (each for node in report["nodes"] for each in node["origins"]))
    require(".events", "line", (event["line"] for event in report["events"]))
    require(".constraints", "line", (each["line"] for each in report.get("constraints", ())))
    for position, rank in enumerate(
        report["communication"]["ranks"] if "communication" in report else ()
    ):
        place, rows = f".communication.ranks[{position}]", rank["collectives"]
        tables |= {"group": range(len(rank["groups"])), "collective": range(len(rows))}
        require(place, "group", (row["group"] for row in rows))
        require(place, "line", (row["line"] for row in rows))
        require(place, "node", (node for row in rows for node in row["nodes"]))
        require(place, "collective", (each["collective"] for each in rank["transfers"]))
    require(".kernels", "node", (kernel["node"] for kernel in report["kernels"]))
    for each in report.get("extensions", ()):
        places = *each.get("matches", ()), *each.get("near_misses", ())
        require(".extensions", "node", (place["node"] for place in places))
    for position, stage in enumerate(report["stages"]):
        if "graph" in stage:
            require_graph(f".stages[{position}].graph", stage["graph"])
    for position, flow in enumerate(report.get("dataflow", ())):
        require_graph(f".dataflow[{position}].graph", flow["graph"])
        require(f".dataflow[{position}].work", "node", (n for work in flow["work"] for n in work))
    outer: set[int] = set()
    for position, kernel in enumerate(report["kernels"]):
        outer.add(kernel["node"])
        if not outer.isdisjoint(kernel["region"]["nodes"]):
            raise _Damage("holds itself or an earlier kernel", f".kernels[{position}].region")
        require_graph(f".kernels[{position}].region", kernel["region"])
    if timings := report["timings"]:
        require(".timings.nodes", "node", (each["node"] for each in timings["nodes"]))
        parts = [part for each in timings["nodes"] for part in each.get("parts", ())]
        require(".timings.nodes", "node", (part["operation"] for part in parts))
        require(".timings.nodes", "origin", (part["origin"] for part in parts))
        lines = *timings["lines"], *timings.get("inclusive_lines", ())
        modules = *timings["modules"], *timings.get("inclusive_modules", ())
        require(".timings.lines", "line", (each["index"] for each in lines))
        require(".timings.modules", "module", (each["index"] for each in modules))
    if memory := report["memory"]:
        require(".memory.steps", "node", (step["node"] for step in memory["steps"]))
        require(".memory", "line", (each["line"] for each in memory["at_peak"] + memory["saved"]))
        owned = *memory["at_peak"], *memory["saved"], *memory.get("modules", ())
        require(".memory", "module", (each.get("module") for each in owned))
    require(".call", "call", [report.get("call")])
    require(".findings", "call", (finding.get("call") for finding in report["findings"]))
    if run := report.get("run"):
        require(".run.events", "line", (event["line"] for event in run["events"]))
        require(".run.hot_lines", "line", (each["line"] for each in run["hot_lines"]))
        calls = (each["call"] for bar in run["timeline"] for each in bar["calls"])
        require(".run.timeline", "call", calls)
        if first_nan := run["first_nan"]:
            require(".run.first_nan", "line", [first_nan["line"]])
            require(".run.first_nan", "call", [first_nan["call"]])
