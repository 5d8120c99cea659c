"""Finds the runs of a trace that a CUDA graph can hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from thunderlab.ir import Kind, Node, Trace, Value

# A replay and its copies cost about as much as this many launches.
MIN_LAUNCHES = 4
# A failed recording can leave torch's CUDA state broken, so unknown operators are never tried.
_RECORDABLE_OPAQUE = frozenset((
    "argmax", "argmin", "cumsum", "index_copy", "native_dropout_backward", "roll", "scatter",
    "scatter_add", "topk", "tril", "triu",
))  # fmt: skip


@dataclass(frozen=True)
class GraphPartition:
    """The nodes that one graph holds.

    `views` are the nodes to run after it: a view that is read outside is made outside, so that
    no weight is copied out of the graph just because its transpose is saved for the backward pass.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    views: tuple[Node, ...]


def refusal(node: Node, device_type: str) -> str | None:
    op, values = node.op, (*node.inputs, *node.outputs)
    if op.random:
        return "torch draws the random numbers, so that they are eager's"
    if op.kind is Kind.CHECK:
        return "a check waits for the device"
    if op.effect:
        return "it has an effect outside the trace"
    if any(value.type is None for value in values):
        return "it handles a Python object"
    devices = {value.device for value in values}
    devices.update(arg.device for arg in node.args if isinstance(arg, torch.Tensor))
    if len(devices) != 1 or devices.pop().type != device_type:
        return "its tensors are not all on one GPU"
    if op.kind is Kind.OPAQUE and op.name.removeprefix("aten_") not in _RECORDABLE_OPAQUE:
        return "it is not known never to wait for the device"
    return None


def _runs(trace: Trace, declined: dict[Node, str]) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in trace.nodes:
        if run and (node in declined or node.outputs[0].device != run[0].outputs[0].device):
            yield run
            run = []
        if node not in declined:
            run.append(node)
    yield run


def _partition(run: list[Node], read_outside: set[Value]) -> GraphPartition:
    escaping, needed = set(read_outside), set[Value]()
    nodes, views = [], []
    for node in reversed(run):
        is_view = node.op.kind is Kind.VIEW
        if is_view and not escaping.isdisjoint(node.outputs):
            views.append(node)
            escaping.difference_update(node.outputs)
            escaping.update(node.inputs)
        if not is_view or not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    nodes.reverse()
    made = [value for node in nodes for value in node.outputs]
    inputs = dict.fromkeys(value for node in nodes for value in node.inputs)
    for value in made:
        inputs.pop(value, None)
    outputs = tuple(value for value in made if value in escaping)
    return GraphPartition(tuple(nodes), tuple(inputs), outputs, tuple(reversed(views)))


def find_partitions(
    trace: Trace, declined: dict[Node, str]
) -> Iterator[tuple[list[Node], GraphPartition]]:
    """Each run of nodes that is worth a graph, and its partition. The rest join `declined`."""
    users = trace.users()
    for run in list(_runs(trace, declined)):
        if sum(node.op.kind is not Kind.VIEW for node in run) < MIN_LAUNCHES:
            reason = f"a graph of fewer than {MIN_LAUNCHES} launches would save nothing"
            declined.update(dict.fromkeys(run, reason))
            continue
        members, returned = set(run), set(trace.outputs)
        read_outside = {
            value
            for node in run
            for value in node.outputs
            if value in returned or not members.issuperset(users.get(value, ()))
        }
        yield run, _partition(run, read_outside)
