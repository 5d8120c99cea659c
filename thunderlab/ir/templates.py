"""Works out what an operator emits once for equal arguments, and copies it for the other layers.

A template lives as long as its builder: one capture, or one pass. So no other thread sees it, and
no trace holds it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from thunderlab.ir.building import Builder, open_builders
from thunderlab.ir.nodes import Node, new_node_id
from thunderlab.ir.symbolic.bindings import symbols_in
from thunderlab.ir.symbolic.expressions import SymExpr
from thunderlab.ir.symbolic.shape_env import ShapeEnv
from thunderlab.ir.values import Value, map_values

Result = TypeVar("Result")

_BY_VALUE = frozenset((
    int, str, type(None), SymExpr, torch.dtype, torch.device, torch.layout, torch.memory_format,
))  # fmt: skip


def emit_once(key: Hashable, arguments: Sequence[Any], emit_nodes: Callable[[], Result]) -> Result:
    """`emit_nodes()`, or a copy of what that did for an equal `key` and equal `arguments`.

    It may read the key, the default dtype, and `arguments`: of a value, only its type. Its result
    holds values in plain tuples and lists. A copy has new ids, and the builder's present origins.
    """
    parts: list[Any] = [key, torch.get_default_dtype()]
    given: dict[Value, int] = {}
    builders = open_builders()
    if not (builders and _describe(arguments, parts, given)):
        return emit_nodes()
    builder, description = builders[-1], tuple(parts)
    template: _Template | None = builder.templates.get(description)
    if template is not None and template.is_current():
        return template.stamp(builder, list(given))  # type: ignore[no-any-return]
    versions = {symbol.owner: symbol.owner.version for symbol in symbols_in(parts)}
    start, result = len(builder.nodes), emit_nodes()
    kept = map_values(lambda value: value, result)  # The caller may change a list.
    builder.templates[description] = _Template(given, builder.nodes[start:], kept, versions)
    return result


def _describe(items: Iterable[Any], parts: list[Any], given: dict[Value, int]) -> bool:
    """Adds to `parts`, and numbers the values in `given`. False if an item has no description."""
    for item in items:
        kind = type(item)
        if kind is Value:
            parts += (Value, item.type, given.setdefault(item, len(given)))
        elif kind in _BY_VALUE:
            parts.append(item)
        elif kind is float or kind is bool:
            parts += (kind, repr(item))  # 1.0 equals 1 and True, and 0.0 equals -0.0.
        elif kind is tuple or kind is list or kind is dict:
            parts += (kind, len(item))
            if item and not _describe(item.items() if kind is dict else item, parts, given):
                return False
        else:
            return False
    return True


class _Template:
    """Values go by their position: the arguments' come first, and then each node's results."""

    __slots__ = ("_positions", "_result", "_steps", "_versions")

    def __init__(
        self,
        positions: dict[Value, int],
        nodes: Sequence[Node],
        result: Any,
        versions: dict[ShapeEnv, int],
    ) -> None:
        self._positions, self._result, self._versions = positions, result, versions
        self._steps = []
        for node in nodes:
            reads = [positions[value] for value in node.inputs]
            # The types are noted now, as capture goes on to fit them to the real tensors.
            self._steps.append((node, reads, [value.type for value in node.outputs]))
            for value in node.outputs:
                positions[value] = len(positions)

    def is_current(self) -> bool:
        """A new constraint on sizes may change an answer that the operator was given."""
        return not self._versions or all(e.version == v for e, v in self._versions.items())

    def stamp(self, builder: Builder, values: list[Value]) -> Any:
        for node, reads, types in self._steps:
            outputs = list(map(Value, types))
            copy = node.reading(tuple(map(values.__getitem__, reads)), outputs)
            copy.id, copy.origins = new_node_id(), builder.origins
            builder.nodes.append(copy)
            values += outputs
        positions = self._positions
        if type(self._result) is Value:
            return values[positions[self._result]]
        return map_values(lambda value: values[positions[value]], self._result)
