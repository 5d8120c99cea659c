"""`torch.distributed`: its Python is interpreted, down to the process group's own methods."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from thunderlab import _torch
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import BACKWARD_HAS_EFFECTS, GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import try_call_guarded
from thunderlab.capture.tracing.numbers import plain
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.calls import unknown_c_code
from thunderlab.capture.vm.rule_tables import C_FUNCTIONS, calls_of, instead_of, methods_of
from thunderlab.distributed import collectives, transfers
from thunderlab.distributed.collectives import Collective, Group
from thunderlab.distributed.native_collectives import intercepting
from thunderlab.distributed.transfers import Transfer
from thunderlab.ir import TensorType, Value, hinted
from thunderlab.util.trees import tensors_in

_OPTIONS = (
    "Allreduce", "Reduce", "Broadcast", "Allgather", "ReduceScatter", "AllToAll", "Gather",
    "Scatter", "Barrier",
)  # fmt: skip
_KNOWN_OPTIONS = {"reduceOp", "rootRank", "rootTensor", "asyncOp", "device", "device_ids"}


class Options(types.SimpleNamespace):
    """Stands for torch's classes of options."""


class Work:
    """Stands for torch's. One that outlives the call has been waited for."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the handle of a compiled collective has no `{name}`")


class Collectives(RuleState):
    """The collectives that the call has started and not yet waited for."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.in_flight: dict[Work, tuple[Value, Transfer, list[torch.Tensor]]] = {}
        self.started: list[Transfer] = []

    def discard(self) -> None:
        while self.started:
            transfers.give_back(self.started.pop())

    def on_return(self) -> None:
        if self.in_flight:
            advice = "Call `wait()` on its handle inside the compiled function."
            raise GraphBreak("the call returns with a collective under way", advice)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        outer, self.in_flight = self.in_flight, {}
        try:
            with transfers.silenced():
                yield
            if self.in_flight:
                raise GraphBreak(BACKWARD_HAS_EFFECTS)
        finally:
            self.in_flight = outer

    def in_custom_operator(self, operator: Any) -> AbstractContextManager[None]:
        """It runs in capture and again in the compiled program, so it must not communicate."""

        def refuse(family: str, _: Any) -> None:
            reason = f"`{operator}` communicates with other ranks"
            advice = f"Call `{family}` outside the operator."
            raise self.capture.breaks.note(GraphBreak(reason, advice))

        is_distributed = dist.is_available() and dist.is_initialized()
        return intercepting(refuse) if is_distributed else nullcontext()


def group_of(capture: Capture, group: Any) -> Group:
    """The group as a trace holds it, guarded by identity: a new one may take an old name."""
    source = capture.sources.source(group)
    if source is None or type(group) is not dist.ProcessGroup:
        raise GraphBreak(f"the program communicates through a `{type(group).__name__}`")
    if "group" not in source.reads:
        held = source.reads["group"] = Group(group)
        expected = f"{capture.sources.constant(held.reference, 'group')}()"
        capture.guards.is_object(source.name, expected, source.label, group)
    return source.reads["group"]  # type: ignore[no-any-return]


def begin(
    capture: Capture,
    op: Collective,
    sent: Sequence[torch.Tensor],
    received: Sequence[TensorType],
    group: Group,
    /,
    **options: Any,
) -> tuple[Value, Transfer]:
    """Emit the start of a collective, and really start it."""
    tensors = capture.tensors
    capture.stack.tensor_free_steps = 0
    capture.origins.update()
    work = collectives.start(op, [tensors.value(t) for t in sent], received, group, **options)
    assert work.producer is not None
    _, shapes, dtype, device, _ = work.producer.args
    with tensors.paused():
        # Copies, as undoing the capture may overwrite a tensor that is still being sent.
        copies = [each.detach().clone() for each in sent]
        shapes, options = hinted((shapes, options))
        (transfer,) = native(op.run, copies, shapes, dtype, device, group, **options)
    if not transfers.ledger.is_silent:
        capture.state(Collectives).started.append(transfer)
        capture.stack.progress += 1
    if transfer.error is not None:
        finish(capture, work, transfer)
    return work, transfer


def finish(
    capture: Capture, work: Value, transfer: Transfer
) -> tuple[Sequence[Value], Sequence[torch.Tensor]]:
    """Emit the wait, and really wait. Returns the values and the tensors that were received."""
    capture.origins.update()
    try:
        with capture.tensors.paused():
            results = native(transfer.wait)
    except Exception:
        capture.breaks.at_return(f"the program catches an error from `{transfer.signature.kind}`")
        raise
    return collectives.wait(work), results


def _start(
    capture: Capture, op: Collective, group: Any, sent: Any, into: Any, /, **options: Any
) -> Work:
    guard_deeply(capture, (sent, into), "data")
    sent, into = tensors_in(sent), tensors_in(into)
    # Backends send memory as it lies, so a rank that runs natively would disagree with the others.
    if not all(each.is_contiguous() for each in (*sent, *into)):
        raise GraphBreak(
            f"the program gives `{op.family}` a tensor that is not contiguous",
            "Call `contiguous()` on it first.",
        )
    if len({(each.dtype, each.device) for each in (*sent, *into)}) > 1:
        raise GraphBreak(f"the program gives `{op.family}` tensors of several dtypes or devices")
    received = [capture.tensors.value(each).tensor_type for each in into]
    handle = Work()
    started = begin(capture, op, sent, received, group_of(capture, group), **options)
    capture.state(Collectives).in_flight[handle] = *started, into
    return handle


@instead_of(__name__, "Work.wait")
def wait_for(capture: Capture, _: Any, handle: Work, timeout: Any = None) -> bool:
    if timeout is not None:
        raise GraphBreak("the program waits for a collective with a timeout of its own")
    if handle not in capture.state(Collectives).in_flight:
        return True
    work, transfer, into = capture.state(Collectives).in_flight.pop(handle)
    tensors = capture.tensors
    for target, value, result in zip(into, *finish(capture, work, transfer), strict=True):
        # Autograd does not see a collective's write, and would read the new contents.
        if view_chain(tensors.value(target))[-1] in tensors.kept_for_backward:
            raise GraphBreak(
                f"`{transfer.signature.kind}` overwrites a tensor that backward will read",
                "Give the collective a clone.",
            )
        with tensors.paused(), torch.no_grad():
            tensors.before_write(target, tracked=False)
            target.data.copy_(result)
            tensors.write(target, value)
    return True


@instead_of(__name__, "Work.is_completed", "Work.__getattr__")
def ask_work(capture: Capture, function: Any, handle: Work, name: str = "is_completed") -> bool:
    if name != "is_completed" or handle in capture.state(Collectives).in_flight:
        raise GraphBreak(f"the program uses `{name}` of a collective's handle", "Use `wait()`.")
    return True


def _read(capture: Capture, options: Any) -> dict[str, Any]:
    found = vars(options) if type(options) is Options else {"options": None}
    if unknown := found.keys() - _KNOWN_OPTIONS:
        raise GraphBreak(f"the program gives a collective its own `{min(unknown)}`")
    return found


def _reduction(capture: Capture, options: Any) -> str:
    op = _read(capture, options).get("reduceOp", dist.ReduceOp.SUM)
    if type(op) is not dist.ReduceOp.RedOpType or op == dist.ReduceOp.PREMUL_SUM:
        raise GraphBreak("the program reduces with an operation that it has built itself")
    return str(capture.sources.c_attribute(op, "name")).lower()


def _constant(capture: Capture, item: Any) -> Any:
    guard_deeply(capture, item, "data")
    return tuple(map(plain, item)) if isinstance(item, list | tuple) else plain(item)


def _root(capture: Capture, options: Any) -> Any:
    return _constant(capture, _read(capture, options).get("rootRank", 0))


_METHODS: dict[str, Callable[..., Work]] = {}


def _method(*names: str) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        _METHODS.update(dict.fromkeys(names, rule))
        return rule

    return register


def _only(capture: Capture, tensors: Any) -> Any:
    """Groups take a list with an item for each device, of which torch allows one."""
    if type(tensors) is not list or capture.sources.length(tensors) > 1:
        raise GraphBreak("the program calls a process group's method in a form of its own")
    return tensors


@_method("allreduce")
def _all_reduce(capture: Capture, group: Any, tensors: Any, opts: Any) -> Work:
    op, tensors = _reduction(capture, opts), _only(capture, tensors)
    return _start(capture, collectives.all_reduce, group, tensors, tensors, op=op)


@_method("reduce")
def _reduce(capture: Capture, group: Any, tensors: Any, opts: Any) -> Work:
    op, root, tensors = _reduction(capture, opts), _root(capture, opts), _only(capture, tensors)
    return _start(capture, collectives.reduce, group, tensors, tensors, op=op, root=root)


@_method("broadcast")
def _broadcast(capture: Capture, group: Any, tensors: Any, opts: Any) -> Work:
    root, tensors = _root(capture, opts), _only(capture, tensors)
    if root == group_of(capture, group).rank:
        return _start(capture, collectives.broadcast, group, tensors, [], root=root)
    return _start(capture, collectives.broadcast, group, [], tensors, root=root)


def _exchange(op: Collective, *, reduces: bool = False, rooted: bool = False) -> Any:
    def rule(capture: Capture, group: Any, into: Any, sent: Any, opts: Any) -> Work:
        _read(capture, opts)
        options = {"op": _reduction(capture, opts)} if reduces else {}
        options |= {"root": _root(capture, opts)} if rooted else {}
        return _start(capture, op, group, sent, into, **options)

    return rule


_method("allgather")(_exchange(collectives.all_gather))
_method("all_gather_single", "_allgather_base")(_exchange(collectives.all_gather_single))
_method("reduce_scatter")(_exchange(collectives.reduce_scatter, reduces=True))
_method("reduce_scatter_single", "_reduce_scatter_base")(
    _exchange(collectives.reduce_scatter_single, reduces=True)
)
_method("alltoall")(_exchange(collectives.all_to_all))
_method("gather")(_exchange(collectives.gather, rooted=True))
_method("scatter")(_exchange(collectives.scatter, rooted=True))


@_method("all_to_all_single", "alltoall_base")
def _all_to_all_single(
    capture: Capture, group: Any, into: Any, sent: Any, incoming: Any, outgoing: Any, opts: Any
) -> Work:
    _read(capture, opts)
    splits = {"incoming": _constant(capture, incoming), "outgoing": _constant(capture, outgoing)}
    return _start(capture, collectives.all_to_all_single, group, sent, into, **splits)


@_method("send")
def _send(capture: Capture, group: Any, tensors: Any, peer: int, tag: int) -> Work:
    peer, tag = _constant(capture, (peer, tag))
    return _start(capture, collectives.send, group, tensors, [], peer=peer, tag=tag)


@_method("recv")
def _recv(capture: Capture, group: Any, tensors: Any, peer: int, tag: int) -> Work:
    peer, tag = _constant(capture, (peer, tag))
    return _start(capture, collectives.recv, group, [], tensors, peer=peer, tag=tag)


@_method("barrier")
def _barrier(capture: Capture, group: Any, opts: Any) -> Work:
    found = _read(capture, opts)
    ids = _constant(capture, found.get("device_ids", ()))
    return _start(capture, collectives.barrier, group, [], [], on=found.get("device"), ids=ids)


def _call_group_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Work:
    rule = _METHODS[method.__name__]
    args = (*args, kwargs.pop("opts")) if "opts" in kwargs else args
    if kwargs or len(args) != rule.__code__.co_argcount - 1:
        raise unknown_c_code(method)
    return rule(capture, *args)


def _query(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    answer = try_call_guarded(capture, function, args, kwargs)
    if answer is MISSING:
        raise unknown_c_code(function)
    return answer


def _call_bound(capture: Capture, call: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """pybind11 wraps each method of a class in one of these."""
    if call.__name__ != "__call__" or method.__func__ not in C_FUNCTIONS:
        raise unknown_c_code(method.__func__)
    return capture.call(method.__func__, args, kwargs)


def _register() -> None:
    c10d: Any = _torch.distributed_c10d
    group, backend, reduction = c10d.ProcessGroup, c10d.Backend, c10d.ReduceOp.RedOpType
    methods_of(type(vars(group)["size"]))(_call_bound)
    calls_of(*(getattr(c10d, f"{name}Options") for name in _OPTIONS))(lambda *_: Options())
    methods = (getattr(group, name) for name in _METHODS if hasattr(group, name))
    calls_of(*(getattr(each, "__func__", each) for each in methods))(_call_group_method)
    queries = (
        group.size,
        group.rank,
        group.name,
        group._get_backend,
        group._get_backend_name,
        group.group_name.fget,
        group.group_desc.fget,
        group.bound_device_id.fget,
        group._device_types.fget,
        backend.supports_coalescing.fget,
        reduction.__eq__,
        reduction.__ne__,
        c10d._resolve_process_group,
    )
    calls_of(*(getattr(each, "__func__", each) for each in queries))(_query)


if dist.is_available():
    _register()
