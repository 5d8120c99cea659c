"""The form in which a report leaves the session: as a file, a figure or a notebook's output.

It keeps the source, numbers given in Python, sizes and truth values. Every string in the report is
treated, so a field that is added later is covered too.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from thunderlab.ir.origins import CALLER
from thunderlab.ir.redaction import HIDDEN, Redactor, are_truth_values
from thunderlab.report.schema import Report

Path = tuple[str | int, ...]
Redactions = list[tuple[Path, Any]]

_NO_DATA = frozenset(
    {
        "format",
        "environment",
        "magic_line",
        "jit_arguments",
        "nodes",
        "origins",
        "lines",
        "reads",
        "slots",
        "work",
    }
)
_MAY_QUOTE_NUMBERS = frozenset({"reason", "equals", "fault", "problem"})
# A version 1 report has no `read_numbers`. Its traces tell, and their names can no longer change.
_VERSION_1_READS = re.compile(
    r"\bread_size\w*\(|\bcheck_value(?:_\d+)?\(\w+, \[*(?![\[\]]|True|False)"
)
_CHECKED = ("the value of ", "the result of ")
_INDEX = re.compile(r"(?<!\bf\d\d)(?<=[\w\]])\[-?\d+\]")
_NO_KERNEL_SOURCE = "Left out: it may hold numbers that the program read from tensors."


def redacted(report: Report) -> Report:
    """Every way out goes through this. `report` itself is not changed."""
    return with_redactions(report, redactions(report))


def redactions(report: Report) -> Redactions:
    """Each place that differs in the redacted report, with what it holds there."""
    if "profile" in report:  # It holds only names from a file that has left its process already.
        return []
    found = list(_Search(report).within(report, ()))
    return [*found, (("redacted",), True)] if found else []


def with_redactions(report: Report, changes: Redactions) -> Report:
    copies: dict[Path, Any] = {(): dict(report)}
    for path, content in changes:
        for depth in range(1, len(path)):
            if (part := path[:depth]) not in copies:
                owner = copies[part[:-1]]
                owner[part[-1]] = copies[part] = copy.copy(owner[part[-1]])
        copies[path[:-1]][path[-1]] = content
    return copies[()] if changes else report


def redacted_error(text: str) -> str:
    """An error as `Type: message`, or a sentence that may quote one."""
    return Redactor().prose(re.sub(r"^(\w+): .*", rf"\1: {HIDDEN}", text, flags=re.S))


class _Search:
    def __init__(self, report: Report) -> None:
        stages = report["stages"]
        captured = (each for each in report["sources"] if each["function"] != CALLER)
        known = [*(each["text"] for each in captured), *(repr(s["name"]) for s in stages)]
        self._redactor = Redactor(known)
        # Python may have done anything with a number that it read, so none can be vouched for.
        self._read_numbers = _has_read_numbers(report)

    def within(self, item: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            place = (*path, key)
            if key in _NO_DATA:
                continue
            if place == ("sources",):  # A calling line may spell its arguments.
                callers = (at for at, s in enumerate(part) if s["function"] == CALLER and s["text"])
                yield from (((key, at, "text"), "") for at in callers)
            elif key == "others":
                for position, other in enumerate(part):
                    inner = _Search(other).within(other, ())
                    yield from (((key, position, *at), content) for at, content in inner)
            elif isinstance(part, str):
                if (text := self._text(part, place, item)) != part:
                    yield place, text
            elif key == "symbols" and any(map(_is_read, part)):
                others = [each for each in part if not _is_read(each)]
                yield place, others
                yield from self.within(others, place)
            elif part and isinstance(part, dict | list) and not _holds_numbers(part):
                yield from self.within(part, place)

    def _text(self, text: str, path: Path, owner: Any) -> str:
        key, hide = path[-1], self._read_numbers
        if path[-2:-1] == ("sources",):  # A kernel's, which quotes nothing but numbers.
            return _NO_KERNEL_SOURCE if hide else text
        if key == "text":
            return self._redactor.code(text, hide_numbers=hide)
        if key in ("old", "new") and owner.get("guard", "").startswith(_CHECKED):
            return text if are_truth_values(text) else HIDDEN
        if key == "fault":
            text = redacted_error(text)
        if hide and key in ("name", "path", "guard", "message"):
            text = _INDEX.sub(f"[{HIDDEN}]", text)
        return self._redactor.prose(text, hide_numbers=hide and key in _MAY_QUOTE_NUMBERS)


def _has_read_numbers(report: Report) -> bool:
    if "read_numbers" in report:
        return report["read_numbers"]
    return any(_VERSION_1_READS.search(stage.get("text", "")) for stage in report["stages"])


def _holds_numbers(items: Any) -> bool:
    return isinstance(items, list) and type(items[0]) is int


def _is_read(symbol: dict[str, Any]) -> bool:
    """Whether it stands for an `.item()`, which need not be any tensor's size."""
    return bool(symbol["source"].startswith(_CHECKED))
