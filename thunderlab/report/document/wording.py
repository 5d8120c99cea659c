"""Quantities and places, as the report words them."""

from __future__ import annotations

from thunderlab.report import schema


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size * 0.9995:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{_three_digits(seconds * 1e6)} µs"


def size(count: int) -> str:
    for unit, step in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step * 0.9995:
            return f"{_three_digits(count / step)} {unit}"
    return f"{count} B"


def _three_digits(number: float) -> str:
    return f"{number:.3g}" if number < 999 else f"{number:.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def spread(time: schema.Spread) -> str:
    return f"{duration(time['median'])} ({duration(time['low'])} to {duration(time['high'])})"


def line_place(report: schema.Report, position: int) -> str:
    line = report["lines"][position]
    return f"{report['sources'][line['source']]['file']}:{line['number']}"


def line_text(report: schema.Report, position: int) -> str:
    line = report["lines"][position]
    source = report["sources"][line["source"]]
    text, offset = source["text"].split("\n"), line["number"] - source["first_line"]
    return text[offset].strip() if 0 <= offset < len(text) else ""


def module_name(report: schema.Report, position: int) -> str:
    module = report["modules"][position]
    return f"{module['path']} ({module['type']})" if module["path"] else module["type"]
