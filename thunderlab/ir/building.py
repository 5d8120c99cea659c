"""Collects the nodes that operators emit when they are called on values."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, Self

from thunderlab.ir.nodes import Node, Operator
from thunderlab.ir.origins import Origin, SourceLine
from thunderlab.ir.values import TensorType, Value


class _Active(threading.local):
    def __init__(self) -> None:
        self.builders: list[Builder] = []


_active = _Active()


class Builder:
    """While entered, it receives every node that this thread emits, and stamps `origins` on it."""

    def __init__(self, origins: tuple[Origin, ...] = ()) -> None:
        self.nodes: list[Node] = []
        self.origins = origins
        self.templates: dict[Any, Any] = {}  # See `templates.py`.

    def __enter__(self) -> Self:
        _active.builders.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.builders.pop()


def open_builders() -> list[Builder]:
    """This thread's, innermost last."""
    return _active.builders


def building_line() -> SourceLine | None:
    """The user's line that the nodes now being emitted stand for."""
    origins = _active.builders[-1].origins if _active.builders else ()
    return origins[0].line if origins else None


def emit(
    op: Operator,
    args: Sequence[Any],
    types: TensorType | Sequence[TensorType | None] | None,
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Append a node, and return its result.

    One type gives a value, None gives nothing, and a sequence gives a tuple of values (in which
    None stands for a Python object).
    """
    if not _active.builders:
        raise RuntimeError(f"{op.name} was called on trace values outside a trace")
    builder = _active.builders[-1]
    if types is None or isinstance(types, TensorType):
        outputs, unpacks = [] if types is None else [Value(types)], False
    else:
        outputs, unpacks = [Value(each) for each in types], True
    node = Node(op, tuple(args), kwargs or {}, outputs, unpacks=unpacks, origins=builder.origins)
    builder.nodes.append(node)
    return node.result
