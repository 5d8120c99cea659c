"""Finds the runs of a trace that a CUDA graph can hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from thunderlab.executors.updates.replacing import only_writes
from thunderlab.ir import Kernel, Kind, Node, Trace, Value
from thunderlab.ops.autograd_operators import AUTOGRAD_BACKWARD, OR_ZEROS, UnderAutograd
from thunderlab.ops.differentiation import UNSHARED

# A replay and its copies cost about as much as this many launches.
MIN_LAUNCHES = 4
# A failed recording can leave torch's CUDA state broken, so unknown operators are never tried.
_RECORDABLE_OPAQUE = frozenset((
    "_foreach_norm", "argmax", "argmin", "cumsum", "index_copy", "native_dropout_backward", "roll",
    "scatter", "scatter_add", "topk", "tril", "triu",
    # A replay draws the numbers that these would draw if they were launched.
    "bernoulli", "bernoulli_", "native_dropout", "rand", "rand_like", "randn", "randn_like",
    "scaled_dot_product_attention",
))  # fmt: skip
# They take or pass on the gradient of an operator that torch differentiates.
_OF_A_GRADIENT = (AUTOGRAD_BACKWARD, OR_ZEROS, UNSHARED)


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


def parts_of(node: Node) -> Sequence[Node]:
    return node.op.region.nodes if isinstance(node.op, Kernel) else (node,)


def _devices(node: Node) -> set[torch.device]:
    found = {value.device for value in (*node.inputs, *node.outputs) if value.type is not None}
    return found | {arg.device for arg in node.args if isinstance(arg, torch.Tensor)}


def device_of(node: Node) -> torch.device:
    """Of a node whose tensors are all on one."""
    return _devices(node).pop()


def refusal(node: Node, device_type: str) -> str | None:
    op = node.op.recorded if isinstance(node.op, UnderAutograd) else node.op
    if op.kind is Kind.CHECK:
        return "a check waits for the device"
    if op.effect and not only_writes(node) and not (op.random and op.kind is Kind.OPAQUE):
        return "it has an effect outside the trace"
    if [device.type for device in _devices(node)] != [device_type]:
        return "its tensors are not all on one GPU"
    is_known = op.name.removeprefix("aten_") in _RECORDABLE_OPAQUE or op in _OF_A_GRADIENT
    if op.kind is Kind.OPAQUE and not is_known:
        return "it is not known never to wait for the device"
    return None


def _runs(trace: Trace, declined: dict[Node, str]) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in trace.nodes:
        if run and (node in declined or device_of(node) != device_of(run[0])):
            yield run
            run = []
        if node not in declined:
            run.append(node)
    yield run


def _runs_without_objects(trace: Trace, declined: dict[Node, str]) -> list[list[Node]]:
    """A Python object may only be made and used within one run, as a replay makes none."""
    users, returned = trace.users(), set(trace.outputs)
    while True:
        runs, crossing = list(_runs(trace, declined)), []
        for members in map(set, runs):
            for node in members:
                made = [value for value in node.outputs if value.type is None]
                if any(x.type is None and x.producer not in members for x in node.inputs) or any(
                    x in returned or not members.issuperset(users.get(x, ())) for x in made
                ):
                    crossing.append(node)
        if not crossing:
            return runs
        declined.update(dict.fromkeys(crossing, "it handles a Python object"))


def _launches(run: list[Node]) -> int:
    return sum(node.op.kind is not Kind.VIEW and node.op not in _OF_A_GRADIENT for node in run)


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
    for run in _runs_without_objects(trace, declined):
        if _launches(run) < MIN_LAUNCHES:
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
