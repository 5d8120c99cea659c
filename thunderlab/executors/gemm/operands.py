"""Where a kernel finds an operand: in the tensor behind its views, which then need not run."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TypeAlias

from thunderlab import ops
from thunderlab.ir import Node, Shape, Value
from thunderlab.ops.layout import Strides, expanded_strides, view_strides, with_size

_VIEWS = (ops.permute, ops.reshape, ops.expand, ops.slice, ops.detach)


@dataclass(frozen=True)
class Operand:
    """Elements of `source`, which the nodes in `views` would have selected and arranged."""

    source: Value
    offset: int
    shape: Shape
    strides: Strides
    views: tuple[Node, ...] = ()

    def strides_in(self, shape: Shape) -> Strides:
        """Its strides when broadcast to `shape`."""
        return expanded_strides(self.shape, self.strides, shape)


Locate: TypeAlias = Callable[[Value], Operand]


def as_it_is(value: Value) -> Operand:
    return Operand(value, 0, value.shape, value.strides)


def behind_views(value: Value, nodes: Container[Node]) -> Operand:
    """Looks through the views that are among `nodes`."""
    node = value.producer
    if node is None or node not in nodes or node.op not in _VIEWS:
        return as_it_is(value)
    inner = behind_views(node.args[0], nodes)
    offset = inner.offset
    strides: Strides | None = inner.strides
    if node.op is ops.permute:
        strides = tuple(inner.strides[axis] for axis in node.args[1])
    elif node.op is ops.reshape:
        strides = view_strides(inner.shape, inner.strides, value.shape)
    elif node.op is ops.expand:
        strides = inner.strides_in(value.shape)
    elif node.op is ops.slice:
        _, axis, start, _, step = node.args
        offset += start * inner.strides[axis]
        strides = with_size(inner.strides, axis, step * inner.strides[axis])
    if strides is None:
        return as_it_is(value)
    return Operand(inner.source, offset, value.shape, strides, (*inner.views, node))
