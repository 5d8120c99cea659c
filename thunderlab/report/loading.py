"""Reads a saved report, and says what is wrong with one that cannot be shown."""

from __future__ import annotations

import functools
import json
import math
import os
import types
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from thunderlab.report import schema

LARGEST_FILE = 256 * 2**20

_Check: typing.TypeAlias = Callable[[Any], None]
_JSON_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class _Damage(Exception):
    def __init__(self, problem: str, place: str = "") -> None:
        self.problem, self.place = problem, place


def read_report(path: str | os.PathLike[str]) -> schema.Report:
    path = Path(path)
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ValueError(f"{path} is too large: a report has at most {LARGEST_FILE // 2**20} MiB")
    document = _parse(path, content)
    if not isinstance(document, dict) or document.get("format") != schema.FORMAT:
        raise ValueError(f'{path} is not a thunderlab report: no "format": "{schema.FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > schema.VERSION:
        raise ValueError(
            f"{path} is a version {version} report, from a newer thunderlab. "
            f"This one reads version {schema.VERSION}: upgrade it to open the file"
        )
    report = typing.cast(schema.Report, document)
    try:
        _check_for(schema.Report)(report)
        if report["version"] < 1:
            raise _Damage(f"is {version}, and versions start at 1", ".version")
        _check_references(report)
    except _Damage as damage:
        raise ValueError(f"{path} is damaged: report{damage.place} {damage.problem}") from None
    return report


def _parse(path: Path, content: bytes) -> Any:
    start = content[:200].lstrip(b"\xef\xbb\xbf \t\r\n")
    if not content.strip():
        raise ValueError(f"{path} is empty")
    if start.startswith(b"<"):
        raise ValueError(f"{path} is HTML or SVG: open it in a browser. load() reads .json reports")
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not {error.encoding.upper()} text"
    except json.JSONDecodeError as error:
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        place = f"line {error.lineno}, column {error.colno}"
        problem = "its JSON is cut short" if cut else f"invalid JSON at {place} ({error.msg})"
    except RecursionError:
        problem = "its JSON is nested too deeply"
    except ValueError:
        problem = "a number in it has too many digits"
    raise ValueError(f"{path} is damaged: {problem}")


def _check_within(place: str, check: _Check, item: Any) -> None:
    try:
        check(item)
    except _Damage as damage:
        raise _Damage(damage.problem, place + damage.place) from None


def _require_type(item: Any, expected: type) -> None:
    if type(item) is not expected and not (expected is float and type(item) is int):
        found = item if type(item) is float else _JSON_NAMES[type(item)]
        raise _Damage(f"should be {_JSON_NAMES[expected]}, not {found}")
    if type(item) is float and not math.isfinite(item):
        raise _Damage(f"should be finite, not {item}")


@functools.cache
def _check_for(annotation: Any) -> _Check:
    """A function that raises `_Damage` unless its argument has this type of the schema."""
    form, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if typing.is_typeddict(annotation):
        return _check_for_record(annotation)
    if form is None:
        return lambda item: _require_type(item, annotation)
    if form is Literal:

        def check_choice(item: Any) -> None:
            if item not in parts:
                raise _Damage(f"should be one of {', '.join(parts)}, not {item!r:.40}")

        return check_choice
    if form in (types.UnionType, typing.Union):
        (present,) = (_check_for(part) for part in parts if part is not type(None))
        return lambda item: None if item is None else present(item)
    check_member = _check_for(parts[-1])

    def check_members(item: Any) -> None:
        _require_type(item, form)
        for key, member in item.items() if form is dict else enumerate(item):
            _check_within(f"[{key!r}]", check_member, member)

    return check_members


def _check_for_record(record: Any) -> _Check:
    checks = {name: _check_for(hint) for name, hint in typing.get_type_hints(record).items()}
    # `__required_keys__` cannot see `NotRequired` in postponed annotations.
    required = [
        name
        for name, hint in typing.get_type_hints(record, include_extras=True).items()
        if record.__total__ and typing.get_origin(hint) is not typing.NotRequired
    ]

    def check_record(item: Any) -> None:
        _require_type(item, dict)
        for name in required:
            if name not in item:
                raise _Damage("is missing", f".{name}")
        for name, check in checks.items():
            if name in item:
                _check_within(f".{name}", check, item[name])

    return check_record


def _check_references(report: schema.Report) -> None:
    tables: dict[str, typing.Container[int]] = {
        "source": range(len(report["sources"])),
        "line": range(len(report["lines"])),
        "module": range(len(report["modules"])),
        "origin": range(len(report["origins"])),
        "node": {node["id"] for node in report["nodes"]},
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
    outer: set[int] = set()
    for position, kernel in enumerate(report["kernels"]):
        outer.add(kernel["node"])
        if not outer.isdisjoint(kernel["region"]["nodes"]):
            raise _Damage("holds itself or an earlier kernel", f".kernels[{position}].region")
        require_graph(f".kernels[{position}].region", kernel["region"])
    if timings := report["timings"]:
        require(".timings.nodes", "node", (each["node"] for each in timings["nodes"]))
        require(".timings.lines", "line", (each["index"] for each in timings["lines"]))
        require(".timings.modules", "module", (each["index"] for each in timings["modules"]))
    if memory := report["memory"]:
        require(".memory.steps", "node", (step["node"] for step in memory["steps"]))
        require(".memory", "line", (each["line"] for each in memory["at_peak"] + memory["saved"]))
