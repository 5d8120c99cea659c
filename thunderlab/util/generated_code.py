"""Straight-line Python that capture writes: the prologue and the epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.ir import Names


class GeneratedFunction:
    """A function with its source, which `str` gives."""

    def __init__(self, name: str, text: str, namespace: dict[str, Any]) -> None:
        self.name, self.text = name, text
        scope = dict(namespace)
        exec(compile(text, f"<thunderlab {name}>", "exec"), scope)
        self.run: Callable[..., Any] = scope.pop(name)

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
