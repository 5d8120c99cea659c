"""The trace interpreter: runs nodes one at a time, for an observer that sees or replaces each.

A compiled call does not come here. It runs the printed trace, `Trace.to_callable`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from thunderlab.ir import Kernel, Kind, Node, Trace, Value, concrete, map_values

# Each node, with the values that nothing reads after it.
Schedule: TypeAlias = list[tuple[Node, list[Value]]]


class Observer:
    """Sees each node run. Every `hold` of an item is followed by a `drop`, unless it is kept."""

    phase: Literal["forward", "backward"] = "forward"

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return node.op.run(*args, **kwargs)

    def hold(self, value: Value, item: Any) -> None:
        """`item` now stands for `value`."""

    def finished(self, node: Node) -> None:
        """The node's results are held, and its arguments not yet dropped."""

    def drop(self, item: Any) -> None:
        """One holder let go of `item`."""


def results_of(node: Node, returned: Any) -> Sequence[Any]:
    return returned if node.unpacks else (returned,) * len(node.outputs)


def schedule(nodes: Iterable[Node], kept: Container[Value | None]) -> Schedule:
    seen: set[Value] = set()
    steps: Schedule = []
    for node in reversed([node for node in nodes if node.op.kind is not Kind.FREE]):
        values = dict.fromkeys(node.inputs + node.outputs)
        steps.append((node, [v for v in values if v not in seen and v not in kept]))
        seen.update(values)
    return steps[::-1]


def is_graph_replay(node: Node) -> bool:
    """A CUDA graph is one launch, which would hide the kernels inside it."""
    return isinstance(node.op, Kernel) and node.op.executor == "cudagraphs"


class Interpreter:
    """Holds the tensor or object that each value has now, in `items`."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.items: dict[Value, Any] = {}

    def bind(self, values: Iterable[Value], items: Iterable[Any]) -> None:
        for value, item in zip(values, items, strict=True):
            self.items[value] = item
            self.observer.hold(value, item)

    def release(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.items:
                self.observer.drop(self.items.pop(value))

    def read(self, values: Iterable[Value | None]) -> list[Any]:
        return [None if value is None else self.items[value] for value in values]

    def run(self, steps: Schedule) -> None:
        for node, dying in steps:
            self.run_node(node)
            self.release(dying)

    def run_node(self, node: Node) -> None:
        lookup = self.items.__getitem__
        args = map_values(lookup, concrete(node.args))
        if isinstance(node.op, Kernel) and is_graph_replay(node):
            region, inner = node.op.region, Interpreter(self.observer)
            inner.bind(region.inputs, args)
            inner.run(schedule(region.nodes, region.outputs))
            self.bind(node.outputs, inner.read(region.outputs))
            inner.release(list(inner.items))
            return
        returned = self.observer.call(node, args, map_values(lookup, concrete(node.kwargs)))
        self.bind(node.outputs, results_of(node, returned))
        self.observer.finished(node)


def run_trace(trace: Trace, arguments: Iterable[Any], observer: Observer) -> list[Any]:
    """The inputs and outputs stay held."""
    interpreter = Interpreter(observer)
    interpreter.bind(trace.inputs, arguments)
    interpreter.run(schedule(trace.nodes, {*trace.inputs, *trace.outputs}))
    return interpreter.read(trace.outputs)
