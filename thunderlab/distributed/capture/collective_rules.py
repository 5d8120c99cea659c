"""`torch.distributed`: its Python is interpreted, down to the process group's own methods.

Those are called as eager calls them, with torch's own options and handles. So tracing can stop at
any point, even with a collective under way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from thunderlab import _torch
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import try_call_guarded
from thunderlab.capture.tracing.numbers import plain
from thunderlab.capture.tracing.symbolic_calls import map_leaves
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.calls import unknown_c_code
from thunderlab.capture.vm.rule_tables import C_FUNCTIONS, calls_of, methods_of
from thunderlab.distributed import collectives, transfers
from thunderlab.distributed.capture.communication import (
    Collectives,
    InFlight,
    begin,
    finish,
    group_of,
)
from thunderlab.distributed.collectives import Collective
from thunderlab.distributed.transfers import Transfer
from thunderlab.util.trees import tensors_in

_OPTIONS = (
    "Allreduce", "Reduce", "Broadcast", "Allgather", "ReduceScatter", "AllToAll", "Gather",
    "Scatter", "Barrier",
)  # fmt: skip
_KNOWN_OPTIONS = {"reduceOp", "rootRank", "rootTensor", "asyncOp", "device", "device_ids"}


class _Request(NamedTuple):
    """What a call of a group's method asks for."""

    op: Collective
    sent: Any
    into: Any
    options: dict[str, Any]


def _make_options(capture: Capture, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        raise unknown_c_code(kind)
    options = kind()
    capture.state(Collectives).options[id(options)] = options, {}
    capture.breaks.note_made(options)
    return options


def _read(capture: Capture, options: Any) -> dict[str, Any]:
    """What the call has set."""
    if (known := capture.state(Collectives).options.get(id(options))) is None:
        raise GraphBreak("the program gives a collective its own `options`")
    return known[1]


def _get_option(capture: Capture, getter: Any, options: Any) -> Any:
    _read(capture, options)
    return native(getter, options)


def _set_option(name: str, capture: Capture, setter: Any, options: Any, value: Any) -> None:
    found = _read(capture, options)
    if name not in _KNOWN_OPTIONS:
        raise GraphBreak(f"the program gives a collective its own `{name}`")
    value = value if name in ("reduceOp", "device") else _constant(capture, value)
    native(setter, options, value)
    found[name] = value


def _require_unsaved(capture: Capture, op: Collective, into: list[torch.Tensor]) -> None:
    """Autograd does not see a collective's write, and would read the new contents."""
    tensors = capture.tensors
    if any(view_chain(tensors.value(each))[-1] in tensors.kept_for_backward for each in into):
        raise GraphBreak(
            f"`{op.family}` overwrites a tensor that backward will read",
            "Give the collective a clone.",
        )


def _start(capture: Capture, request: _Request, group: Any, launch: Callable[[], Any]) -> Any:
    guard_deeply(capture, (request.sent, request.into), "data")
    op, sent, into = request.op, tensors_in(request.sent), tensors_in(request.into)
    # Backends send memory as it lies, so a rank that runs natively would disagree with the others.
    if not all(each.is_contiguous() for each in (*sent, *into)):
        raise GraphBreak(
            f"the program gives `{op.family}` a tensor that is not contiguous",
            "Call `contiguous()` on it first.",
        )
    if len({(each.dtype, each.device) for each in (*sent, *into)}) > 1:
        raise GraphBreak(f"the program gives `{op.family}` tensors of several dtypes or devices")
    tensors, held = capture.tensors, group_of(capture, group)
    _require_unsaved(capture, op, into)
    with tensors.paused(), torch.no_grad():
        for each in into:
            tensors.before_write(each, tracked=False)
    if transfers.thread.is_silent:
        launch = functools.partial(_pretend, into)
    received = [tensors.value(each).tensor_type for each in into]
    work, transfer = begin(
        capture, op, sent, received, held, request.options, lambda: Transfer().start(launch)
    )
    if (handle := transfer.work) is None:  # NCCL gives none for a synchronous call.
        _arrive(capture, InFlight(op, work, transfer, into))
    else:
        capture.state(Collectives).in_flight[handle] = InFlight(op, work, transfer, into)
        capture.breaks.note_made(handle)
    return handle


def _pretend(into: list[torch.Tensor]) -> Any:
    for each in into:
        each.data.zero_()
    done: torch.futures.Future[None] = torch.futures.Future()
    done.set_result(None)
    c10d: Any = _torch.distributed_c10d
    return c10d._create_work_from_future(done)


def _arrive(capture: Capture, started: InFlight) -> None:
    tensors, (_, work, transfer, into) = capture.tensors, started
    values = finish(capture, work, transfer)
    with tensors.paused(), torch.no_grad():
        if capture.earlier is not None:
            transfer.results = tuple(each.detach().clone() for each in into)
        for target, value in zip(into, values, strict=True):
            tensors.write(target, value)


def _wait(capture: Capture, _: Any, handle: Any, /, *timeout: Any, **keywords: Any) -> bool:
    in_flight = capture.state(Collectives).in_flight
    if capture.sources.knows(handle):
        raise side_exit("the program waits for a collective that began before the trace")
    if timeout or keywords:
        raise GraphBreak("the program waits for a collective with a timeout of its own")
    if (started := in_flight.get(handle)) is not None:
        _require_unsaved(capture, started.op, started.into)
        capture.breaks.exit_if_caught()
        _arrive(capture, in_flight.pop(handle))
    return True


def _is_completed(capture: Capture, _: Any, handle: Any) -> bool:
    if capture.sources.knows(handle) or handle in capture.state(Collectives).in_flight:
        raise GraphBreak("the program asks whether a collective has completed", "Use `wait()`.")
    return True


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


_METHODS: dict[str, Callable[..., _Request]] = {}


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
def _all_reduce(capture: Capture, group: Any, tensors: Any, opts: Any) -> _Request:
    op, tensors = _reduction(capture, opts), _only(capture, tensors)
    return _Request(collectives.all_reduce, tensors, tensors, {"op": op})


@_method("reduce")
def _reduce(capture: Capture, group: Any, tensors: Any, opts: Any) -> _Request:
    op, root, tensors = _reduction(capture, opts), _root(capture, opts), _only(capture, tensors)
    return _Request(collectives.reduce, tensors, tensors, {"op": op, "root": root})


@_method("broadcast")
def _broadcast(capture: Capture, group: Any, tensors: Any, opts: Any) -> _Request:
    root, tensors = _root(capture, opts), _only(capture, tensors)
    if root == group_of(capture, group).rank:
        return _Request(collectives.broadcast, tensors, [], {"root": root})
    return _Request(collectives.broadcast, [], tensors, {"root": root})


def _exchange(op: Collective, *, reduces: bool = False, rooted: bool = False) -> Any:
    def rule(capture: Capture, group: Any, into: Any, sent: Any, opts: Any) -> _Request:
        _read(capture, opts)
        options = {"op": _reduction(capture, opts)} if reduces else {}
        options |= {"root": _root(capture, opts)} if rooted else {}
        return _Request(op, sent, into, options)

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
) -> _Request:
    _read(capture, opts)
    splits = {"incoming": _constant(capture, incoming), "outgoing": _constant(capture, outgoing)}
    return _Request(collectives.all_to_all_single, sent, into, splits)


@_method("send")
def _send(capture: Capture, group: Any, tensors: Any, peer: int, tag: int) -> _Request:
    peer, tag = _constant(capture, (peer, tag))
    return _Request(collectives.send, tensors, [], {"peer": peer, "tag": tag})


@_method("recv")
def _recv(capture: Capture, group: Any, tensors: Any, peer: int, tag: int) -> _Request:
    peer, tag = _constant(capture, (peer, tag))
    return _Request(collectives.recv, [], tensors, {"peer": peer, "tag": tag})


@_method("barrier")
def _barrier(capture: Capture, group: Any, opts: Any) -> _Request:
    found = _read(capture, opts)
    ids = _constant(capture, found.get("device_ids", ()))
    return _Request(collectives.barrier, [], [], {"on": found.get("device"), "ids": ids})


def _call_group_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    rule = _METHODS[method.__name__]
    args = (*args, kwargs.pop("opts")) if "opts" in kwargs else args
    if kwargs or len(args) != rule.__code__.co_argcount - 1:
        raise unknown_c_code(method)
    launch = functools.partial(method, *map_leaves(plain, args))
    return _start(capture, rule(capture, *args), args[0], launch)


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


def _unwrapped(method: Any) -> Any:
    return getattr(method, "__func__", method)


def _register() -> None:
    c10d: Any = _torch.distributed_c10d
    group, backend, reduction = c10d.ProcessGroup, c10d.Backend, c10d.ReduceOp.RedOpType
    methods_of(type(vars(group)["size"]))(_call_bound)
    for kind in (getattr(c10d, f"{name}Options") for name in _OPTIONS):
        calls_of(kind)(_make_options)
        for name in dir(kind):
            if isinstance(field := getattr(kind, name), property):
                calls_of(_unwrapped(field.fget))(_get_option)
                calls_of(_unwrapped(field.fset))(functools.partial(_set_option, name))
    for work in (c10d.Work, c10d.FakeWork):
        calls_of(_unwrapped(work.wait))(_wait)
        calls_of(_unwrapped(work.is_completed))(_is_completed)
    methods = (getattr(group, name) for name in _METHODS if hasattr(group, name))
    calls_of(*map(_unwrapped, methods))(_call_group_method)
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
    calls_of(*map(_unwrapped, queries))(_query)


if dist.is_available():
    _register()
