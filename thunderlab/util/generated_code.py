"""Names and loads the Python that we generate: traces, prologues, epilogues and launchers."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thunderlab.util.paths import GENERATED_CODE

_NOT_IN_NAMES = re.compile(r"[^0-9A-Za-z_]+")


def file_name(label: str) -> str:
    """What tracebacks call a piece of generated code."""
    return f"{GENERATED_CODE}{label}>"


def define(
    name: str, text: str, namespace: Mapping[str, Any], label: str = ""
) -> Callable[..., Any]:
    """The function `name` that `text` defines, with a copy of `namespace` as its globals."""
    scope = dict(namespace)
    exec(compile(text, file_name(label or name), "exec"), scope)
    # Popped, so that the function and its globals form no cycle.
    function: Callable[..., Any] = scope.pop(name)
    return function


class Names:
    """Hands out distinct identifiers that resemble the hints, whatever text those hold."""

    def __init__(self, *reserved: str) -> None:
        self._taken = {*keyword.kwlist, "__debug__", "__builtins__", *reserved}
        self._next_suffix: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        is_plain = not hint or (hint.isascii() and hint.isidentifier())
        stem = (hint if is_plain else _NOT_IN_NAMES.sub("_", hint)).strip("_")
        if stem[:1].isdigit():
            stem = f"_{stem}"
        name, prefix = stem, f"{stem}_" if stem else "t"
        while not name or name in self._taken:
            suffix = self._next_suffix.get(prefix, 1 if stem else 0)
            self._next_suffix[prefix] = suffix + 1
            name = f"{prefix}{suffix}"
        self._taken.add(name)
        return name


class GeneratedFunction:
    """A function with its source, which `str` gives."""

    def __init__(self, name: str, text: str, namespace: dict[str, Any]) -> None:
        self.name, self.text = name, text
        self.run = define(name, text, namespace)

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class Scope:
    """The names in generated code. Whatever has no safe literal is passed in as a global."""

    def __init__(self) -> None:
        reserved = "function args kwargs found outputs held prologue epilogue"
        builtins = "type len id list tuple dict set object int float str"
        self.names = Names(*reserved.split(), *builtins.split())
        self.namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any, hint: str = "") -> str:
        kind = type(value)
        if value is None or kind is bool or (kind is int and value.bit_length() < 128):
            return repr(value)
        if (kind is str and len(value) < 200) or (kind is float and math.isfinite(value)):
            return repr(value)
        if id(value) not in self._constants:
            if kind is torch.dtype:
                hint = str(value)
            name = self.names.fresh(hint or _own_name(value) or kind.__name__.lower())
            self._constants[id(value)], self.namespace[name] = name, value
        return self._constants[id(value)]


def _own_name(value: Any) -> str:
    try:
        name = type.__getattribute__(value, "__name__") if isinstance(value, type) else None
        name = name or object.__getattribute__(value, "__name__")
    except AttributeError:
        return ""
    return name if isinstance(name, str) else ""


def as_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
