"""Communication between ranks: one node starts a collective, and another waits for its results.

Both are effects. Neither writes to a value: what arrives is the result of the wait.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.distributed import transfers
from thunderlab.distributed.transfers import Transfer
from thunderlab.ir import Kind, Node, Operator, Shape, TensorType, Trace, Value, emit
from thunderlab.util import replay

Tensors = list[torch.Tensor]


class Group:
    """A process group, which a trace does not keep alive once it has been destroyed."""

    def __init__(self, group: Any) -> None:
        self.reference = weakref.ref(group)
        self.name: str = group.group_name
        self.size: int = group.size()
        self.rank: int = group.rank()
        self.ranks = tuple(torch.distributed.get_process_group_ranks(group))
        self.__name__ = f"group_{self.name[:8]}"  # How a trace prints it.


class Collective(Operator):
    """`launch(group, sent, received, **options)` starts it, and returns torch's `Work`.

    With `in_place`, `received` starts as a copy of what is sent.
    """

    communicates = True

    def __init__(
        self, name: str, family: str, launch: Callable[..., Any], *, in_place: bool = False
    ) -> None:
        super().__init__(name, Kind.OPAQUE, self._start, effect=True)
        self.family, self._launch, self._in_place = family, launch, in_place

    def _start(
        self,
        sent: Sequence[torch.Tensor],
        shapes: Sequence[Shape],
        dtype: torch.dtype,
        device: torch.device,
        group: Group,
        **options: Any,
    ) -> tuple[Transfer]:
        def buffers() -> Tensors:
            if self._in_place:
                return [each.detach().clone(memory_format=torch.contiguous_format) for each in sent]
            make = torch.zeros if transfers.thread.is_silent else torch.empty
            return [make(shape, dtype=dtype, device=device) for shape in shapes]

        def begin() -> Transfer:
            if (process_group := group.reference()) is None:
                raise RuntimeError(f"the process group {group.name!r} has been destroyed")
            dense = [] if self._in_place else [each.detach().contiguous() for each in sent]
            results = buffers()
            return Transfer(results).start(
                lambda: self._launch(process_group, dense, results, **options)
            )

        return (Transfer(buffers()) if transfers.thread.is_silent else replay.transfer(begin),)


def _options(name: str, op: str | None = None, root: int | None = None) -> Any:
    options = getattr(_torch.distributed_c10d, f"{name}Options")()
    if op is not None:
        options.reduceOp = getattr(torch.distributed.ReduceOp, op.upper())
    if root is not None:
        options.rootRank = root
    return options


def _collective(family: str, *, in_place: bool = False) -> Callable[[Any], Collective]:
    return lambda launch: Collective(launch.__name__, family, launch, in_place=in_place)


@_collective("all_reduce", in_place=True)
def all_reduce(group: Any, sent: Tensors, received: Tensors, op: str) -> Any:
    return group.allreduce(received, _options("Allreduce", op))


@_collective("reduce", in_place=True)
def reduce(group: Any, sent: Tensors, received: Tensors, op: str, root: int) -> Any:
    return group.reduce(received, _options("Reduce", op, root))


@_collective("broadcast")
def broadcast(group: Any, sent: Tensors, received: Tensors, root: int) -> Any:
    return group.broadcast(sent or received, _options("Broadcast", root=root))


@_collective("all_gather")
def all_gather(group: Any, sent: Tensors, received: Tensors) -> Any:
    return group.allgather([received], sent, _options("Allgather"))


@_collective("all_gather")
def all_gather_single(group: Any, sent: Tensors, received: Tensors) -> Any:
    return _method(group, "all_gather_single", "_allgather_base")(*received, *sent)


@_collective("reduce_scatter")
def reduce_scatter(group: Any, sent: Tensors, received: Tensors, op: str) -> Any:
    return group.reduce_scatter(received, [sent], _options("ReduceScatter", op))


@_collective("reduce_scatter")
def reduce_scatter_single(group: Any, sent: Tensors, received: Tensors, op: str) -> Any:
    method = _method(group, "reduce_scatter_single", "_reduce_scatter_base")
    return method(*received, *sent, _options("ReduceScatter", op))


@_collective("all_to_all")
def all_to_all(group: Any, sent: Tensors, received: Tensors) -> Any:
    return group.alltoall(received, sent, _options("AllToAll"))


@_collective("all_to_all")
def all_to_all_single(
    group: Any, sent: Tensors, received: Tensors, incoming: Sequence[int], outgoing: Sequence[int]
) -> Any:
    method = _method(group, "all_to_all_single", "alltoall_base")
    return method(*received, *sent, list(incoming), list(outgoing), _options("AllToAll"))


@_collective("gather")
def gather(group: Any, sent: Tensors, received: Tensors, root: int) -> Any:
    return group.gather([received] if received else [], sent, _options("Gather", root=root))


@_collective("scatter")
def scatter(group: Any, sent: Tensors, received: Tensors, root: int) -> Any:
    return group.scatter(received, [sent] if sent else [], _options("Scatter", root=root))


@_collective("send")
def send(group: Any, sent: Tensors, received: Tensors, peer: int, tag: int) -> Any:
    return group.send(sent, peer, tag)


@_collective("recv")
def recv(group: Any, sent: Tensors, received: Tensors, peer: int, tag: int) -> Any:
    return group.recv(received, peer, tag)


@_collective("barrier")
def barrier(
    group: Any, sent: Tensors, received: Tensors, on: torch.device | None, ids: Sequence[int]
) -> Any:
    options = _options("Barrier")
    options.device_ids = list(ids)
    if on is not None:
        options.device = on
    return group.barrier(options)


def _method(group: Any, name: str, older_name: str) -> Any:
    return getattr(group, name, None) or getattr(group, older_name)


WAIT = Operator("wait", Kind.OPAQUE, Transfer.wait, effect=True)
WAIT.communicates = True


def start(
    op: Collective,
    sent: Sequence[Value],
    received: Sequence[TensorType],
    group: Group,
    /,
    **options: Any,
) -> Value:
    """Emit the start. The tensors that it will receive share one dtype and device."""
    like = received[0] if received else sent[0].type if sent else None
    dtype, device = (None, None) if like is None else (like.dtype, like.device)
    args = tuple(sent), tuple(each.shape for each in received), dtype, device, group
    work: Value = emit(op, args, [None], options)[0]
    work.name = "work"
    return work


def wait(work: Value) -> tuple[Value, ...]:
    """Emit the wait, and return what was received."""
    assert work.producer is not None
    return emit(WAIT, (work,), _received(work.producer) or None) or ()


def _received(node: Node) -> list[TensorType]:
    _, shapes, dtype, device, _ = node.args
    return [TensorType.dense(shape, dtype, device) for shape in shapes]


@dataclass(frozen=True)
class Communication:
    """What a start or a wait stands for. The bytes are those of this rank's own tensors."""

    start: Node
    kind: str
    group: Group
    bytes_sent: int
    bytes_received: int


def communication(node: Node) -> Communication | None:
    """The facts about a collective's start or its wait, and None for any other node."""
    begun = node.inputs[0].producer if node.op is WAIT else node
    if begun is None or not isinstance(begun.op, Collective):
        return None
    sent = sum(value.type.nbytes for value in begun.args[0])
    received = sum(each.nbytes for each in _received(begun))
    return Communication(begun, begun.op.family, begun.args[4], sent, received)


def communicates(trace: Trace) -> bool:
    return any(isinstance(node.op, Collective) for node in trace.nodes)
