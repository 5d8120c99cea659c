"""Skips the guards on classes and imported modules while those have not changed.

They are nearly half of a small model's. A dict's version changes whenever one of its items does.
"""

from __future__ import annotations

import re
import types
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from thunderlab import _torch
from thunderlab.util.generated_code import Scope

Note = TypeVar("Note")

# Reading a version costs about as much as two guards, and comparing them all as much as ten.
_MIN_FOR_A_NAMESPACE, _MIN_IN_ALL = 3, 24

_KEY = r"'[^'\\]*'"
_HAS_KEY = re.compile(rf"if (?:not )?{_KEY} in (\w+): raise ")
_ITEM_IS = re.compile(rf"if \(found := (\w+)\[{_KEY}\]\) is not (\w+): raise ")
_FETCH = re.compile(rf"(\w+) = (\w+)\[{_KEY}\]$")
# A function keeps its class and its globals, but its code can be replaced.
_TYPE_IS = re.compile(r"if type\((\w+)\) is not (\w+): raise ")
_GLOBALS_ARE = re.compile(r"if \(found := (\w+)\.__globals__\) is not (\w+): raise ")


def _is_steady(names: Any) -> bool:
    """A script's own globals change at each turn of its loops."""
    if type(names) is not dict:
        return False
    name = names.get("__name__")
    return name != "__main__" if type(name) is str else "__module__" in names


def _settled_by(texts: Sequence[str], constants: dict[str, Any]) -> dict[int, tuple[str, int]]:
    """The lines that depend on the items of one constant dict alone, by their positions.

    Each has that dict's name, and the position of the line that fetches its subject, or its own.
    """
    settled: dict[int, tuple[str, int]] = {}
    fetched: dict[str, tuple[str, int]] = {}
    functions: set[str] = set()
    for at, text in enumerate(texts):
        if match := _FETCH.match(text):
            if match[2] in constants:
                fetched[match[1]] = match[2], at
        elif match := _HAS_KEY.match(text):
            settled[at] = match[1], at
        elif match := _ITEM_IS.match(text):
            if match[2] in constants or match[2] in ("None", "True", "False"):
                settled[at] = match[1], at
        elif match := _TYPE_IS.match(text):
            if match[1] in fetched and constants.get(match[2]) is types.FunctionType:
                functions.add(match[1])
                settled[at] = fetched[match[1]]
        elif (match := _GLOBALS_ARE.match(text)) and match[1] in functions:
            settled |= {at: fetched[match[1]]} if match[2] in constants else {}
    return {at: found for at, found in settled.items() if _is_steady(constants.get(found[0]))}


def behind_versions(
    lines: list[tuple[str, Note]], scope: Scope, note: Note
) -> tuple[list[tuple[str, Note]], list[int]]:
    """The lines, with those guards in one block. Also the list of versions for which it passed.

    The block stands where the first of them stood, so none runs later than it did.
    """
    settled = _settled_by([text for text, _ in lines], scope.namespace)
    counts = Counter(name for name, _ in settled.values())
    names = [name for name, count in counts.items() if count >= _MIN_FOR_A_NAMESPACE]
    moved = {at: fetch for at, (name, fetch) in settled.items() if name in names}
    passed: list[int] = []
    if len(moved) < _MIN_IN_ALL:
        return lines, passed
    namespaces = scope.constant([scope.namespace[name] for name in names], "namespaces")
    read = f"{scope.constant(map)}({scope.constant(_torch.dict_version)}, {namespaces})"
    versions, known = scope.names.fresh("versions"), scope.constant(passed, "checked_versions")
    inside = sorted({*moved, *moved.values()})
    block = [
        (f"if ({versions} := [*{read}]) != {known}:", note),
        *((f"    {lines[at][0]}", lines[at][1]) for at in inside),
        (f"    {known}[:] = {versions}", note),
    ]
    rest = [line for at, line in enumerate(lines) if at >= inside[0] and at not in moved]
    return [*lines[: inside[0]], *block, *rest], passed
