"""Where a kernel finds an operand: in the tensor behind its views, which then need not run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container
from dataclasses import dataclass

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Shape, Trace, Value, surely_at_most, surely_equal
from thunderlab.ops.layout import Strides, expanded_strides, view_strides, with_size

_VIEWS = (ops.permute, ops.reshape, ops.expand, ops.slice, ops.detach)


@dataclass(frozen=True)
class Operand:
    """Elements of `source`, which the nodes in `views` would have arranged, and maybe rounded."""

    source: Value
    offset: int
    shape: Shape
    strides: Strides
    views: tuple[Node, ...] = ()

    def strides_in(self, shape: Shape) -> Strides:
        """Its strides when broadcast to `shape`."""
        return expanded_strides(self.shape, self.strides, shape)


def as_it_is(value: Value) -> Operand:
    return Operand(value, 0, value.shape, value.strides)


def effects_up_to(trace: Trace) -> dict[Node, int]:
    """Work can move between two nodes with the same count, as no effect lies between them."""
    counts = itertools.accumulate(node.op.effect for node in trace.nodes)
    return dict(zip(trace.nodes, counts, strict=True))


def _leaves_inputs_alone(node: Node) -> bool:
    return node.op.kind is not Kind.WRITE


class Neighbours:
    """What a job may take in of the trace around its node. Without a trace, nothing."""

    def __init__(self, trace: Trace | None = None, unfused: Container[int] = ()) -> None:
        self._unfused, self._in_order = unfused, trace.nodes if trace else ()
        self._nodes = set(trace.nodes) if trace else set()
        self._before_writes = set(
            itertools.takewhile(_leaves_inputs_alone, trace.nodes if trace else ())
        )
        self._users = trace.users() if trace else {}
        self._returned = set(trace.outputs) if trace else set()

    def sees_inputs_unchanged(self, node: Node) -> bool:
        """Else it must not read an input in place of a copy that was made earlier."""
        return node in self._before_writes

    def operand(self, value: Value, *, through_casts: bool = False) -> Operand:
        """`through_casts` also folds in autocast's rounding of a weight to bf16."""
        node = value.producer
        if node is None or node not in self._nodes:
            return as_it_is(value)
        if node.op not in _VIEWS and not (through_casts and self._rounds_an_input(node)):
            return as_it_is(value)
        inner = self.operand(node.args[0], through_casts=through_casts)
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

    def zero_padding(self, value: Value, reader: Node) -> Node | None:
        """The node that made `value` by adding zeros around an image, if `reader` can do so."""
        if (nodes := self.producers(value, reader, ops.pad)) is None:
            return None
        _, margins, filling = nodes[0].args
        is_zero = type(filling) in (int, float) and filling == 0
        is_spatial = all(surely_equal(margin, 0) for pair in margins[:2] for margin in pair)
        grows = all(surely_at_most(0, margin) for pair in margins for margin in pair)
        return nodes[0] if is_zero and is_spatial and grows else None

    def producers(self, value: Value, reader: Node, *wanted: Operator) -> tuple[Node, ...] | None:
        """The nodes that made `value`, each from the one before, if `reader` can take them in."""
        nodes: list[Node] = []
        for op in reversed(wanted):
            node = value.producer
            if node is None or node not in self._nodes or node.op is not op:
                return None
            nodes.insert(0, node)
            value = node.args[0]
        is_free = all(node.id not in self._unfused for node in nodes)
        return tuple(nodes) if is_free and self.sees_inputs_unchanged(reader) else None

    def growing_cache(self, value: Value, reader: Node) -> Node | None:
        """The `cat` that made `value` by adding rows, if nothing reads it before `reader`."""
        node = value.producer
        if node is None or node not in self._nodes or node.op is not ops.cat:
            return None
        parts, axis = node.args
        first, last = self._position[node], self._position[reader]
        is_read_earlier = any(self._position[user] < last for user in self._users[value])
        has_write = any(not _leaves_inputs_alone(each) for each in self._in_order[first:last])
        is_free = node.id not in self._unfused and not (is_read_earlier or has_write)
        return node if is_free and len(parts) == 2 and axis == value.ndim - 2 else None

    @functools.cached_property
    def _position(self) -> dict[Node, int]:
        return {node: at for at, node in enumerate(self._in_order)}

    def _rounds_an_input(self, node: Node) -> bool:
        """Any other cast fuses with what computes its operand, and so costs nothing."""
        if not self._is_cast(node, torch.float32, torch.bfloat16) or node.output in self._returned:
            return False
        return self.operand(node.args[0]).source.producer not in self._nodes

    def final_widening(self, value: Value) -> Node | None:
        """The cast to f32 that is the only use of `value`, if its result is only returned."""
        users = self._users.get(value, [])
        if len(users) != 1 or value in self._returned:
            return None
        (node,) = users
        is_final = (
            self._is_cast(node, torch.bfloat16, torch.float32) and node.output not in self._users
        )
        return node if is_final else None

    def _is_cast(self, node: Node, source: torch.dtype, target: torch.dtype) -> bool:
        if node.op is not ops.cast or node.id in self._unfused:
            return False
        return (node.args[0].dtype, node.output.dtype) == (source, target)
