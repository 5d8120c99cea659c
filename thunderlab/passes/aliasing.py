"""Which values may share memory when torch runs a trace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from thunderlab.ir import Kind, Node, TensorType, Trace, Value, dense_strides, values_in
from thunderlab.ops.autograd_operators import UnderAutograd
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.ops.state import CHECK_SHAPE

_ALIASING = Kind.VIEW, Kind.WRITE


def is_alias(node: Node) -> bool:
    """Whether its results may be views of its first argument."""
    op = node.op.recorded if type(node.op) is UnderAutograd else node.op
    return op.kind in _ALIASING or op is CHECK_SHAPE


class Owners:
    """Maps a value to the one whose memory it may share: itself, unless it is a view."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._owners: dict[Value, Value] = {}
        for node in filter(is_alias, nodes):
            for output in node.outputs:
                if output.type is not None:
                    self._owners[output] = self[node.inputs[0]]

    def __getitem__(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def of(self, values: Iterable[Any]) -> Iterator[Value]:
        """The owner of each. None stays None."""
        values = tuple(values)
        return map(self._owners.get, values, values)


def written_inputs(trace: Trace) -> tuple[int, ...]:
    """The positions of the inputs that a functionalized trace overwrites."""
    writes = [node for node in trace.nodes if node.op.kind is Kind.WRITE]
    owners = Owners(trace.nodes if writes else ())
    targets = {owners[node.inputs[0]] for node in writes}
    return tuple(position for position, value in enumerate(trace.inputs) if value in targets)


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides differ only where they are never used."""
    return 0 in shape or all(
        size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True)
    )


def fresh_type(like: Value) -> TensorType:
    """The type of a copy: dense, with the dimensions in the same order in memory."""
    return TensorType(like.shape, like.dtype, like.device, dense_strides(like.shape, like.strides))


def private_users(trace: Trace) -> dict[Value, list[Node]]:
    """The readers of each value that the trace does not return.

    A backward pass does not read the values of which it only frees the graph.
    """
    returned = set(trace.outputs)
    return {
        value: [n for n in nodes if n.op is not GRADIENTS or value in values_in(n.args)]
        for value, nodes in trace.users().items()
        if value not in returned
    }
