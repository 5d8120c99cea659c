"""The `_c10d_functional` operators, which DTensor and Dynamo use.

Each is recorded together with its wait, which a later pass moves to the first reader.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.native_calls import try_call_guarded
from thunderlab.capture.rules.autograd_rules import Differentiable
from thunderlab.capture.vm.rule_tables import instead_of, operators_of
from thunderlab.distributed import collectives
from thunderlab.distributed.capture.communication import begin, finish, group_of
from thunderlab.distributed.collectives import Collective, Group
from thunderlab.ir import Builder, Shape, Sizes, TensorType, Trace, Value, symbols_in

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class _Exchange(NamedTuple):
    op: Collective
    shape: Shape
    options: dict[str, Any]


# What to run, and what torch's autograd runs on the gradient, if it can.
_Plan = tuple[_Exchange, _Exchange | None]


def _all_reduce(shape: Shape, group: Group, op: str) -> _Plan:
    exchange = _Exchange(collectives.all_reduce, shape, {"op": op})
    return exchange, exchange if op == "sum" else None


def _all_gather(shape: Shape, group: Group, size: int) -> _Plan:
    gathered = _Exchange(collectives.all_gather_single, (shape[0] * size, *shape[1:]), {})
    return gathered, _Exchange(collectives.reduce_scatter_single, shape, {"op": "sum"})


def _reduce_scatter(shape: Shape, group: Group, op: str, size: int) -> _Plan:
    part = _Exchange(collectives.reduce_scatter_single, (shape[0] // size, *shape[1:]), {"op": op})
    return part, _Exchange(collectives.all_gather_single, shape, {}) if op == "sum" else None


def _all_to_all(shape: Shape, group: Group, incoming: Any, outgoing: Any) -> _Plan:
    op, incoming, outgoing = collectives.all_to_all_single, tuple(incoming), tuple(outgoing)
    return (
        _Exchange(op, (sum(incoming), *shape[1:]), {"incoming": incoming, "outgoing": outgoing}),
        _Exchange(op, shape, {"incoming": outgoing, "outgoing": incoming}),
    )


def _broadcast(shape: Shape, group: Group, root: int) -> _Plan:
    return _Exchange(collectives.broadcast, shape, {"root": root}), None


_WAITS = ("wait_tensor", "_wrap_tensor_autograd")
_PLANS: dict[str, Callable[..., _Plan]] = {
    "all_reduce": _all_reduce,
    "all_gather_into_tensor": _all_gather,
    "reduce_scatter_tensor": _reduce_scatter,
    "all_to_all_single": _all_to_all,
    "broadcast": _broadcast,
}


@operators_of("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
def record_collective(capture: Capture, func: Any, args: Sequence[Any], _: Any) -> torch.Tensor:
    """Record an operator of one of the `c10d` namespaces, and return its result."""
    name = func.overloadpacket.__name__
    if name in _WAITS:
        return _arrived(capture, func, args[0])
    if not func.namespace.startswith("_c10d_functional") or name not in _PLANS:
        raise GraphBreak(f"the program calls `{func}`")
    tensor, *options, group = args
    if isinstance(group, str):
        group = try_call_guarded(capture, _torch.resolve_process_group, (group,), {})
    tensors, group = capture.tensors, group_of(capture, group)
    x = tensors.value(tensor)
    if not x.ndim and name not in ("all_reduce", "broadcast"):
        raise GraphBreak(f"the program gives `{name}` a tensor without dimensions")
    exchange, adjoint = _PLANS[name](x.shape, group, *options)
    is_differentiated = tensor.requires_grad and torch.is_grad_enabled()
    if is_differentiated and (adjoint is None or not _has_derivative(func)):
        raise GraphBreak(f"the program differentiates `{name}`, for which torch has no rule")

    sent, received = [tensor], [TensorType.dense(exchange.shape, x.dtype, x.device)]
    if name == "broadcast":
        sent, received = (sent, []) if options[0] == group.rank else ([], received)
    work, transfer = begin(capture, exchange.op, sent, received, group, exchange.options)
    values, results = finish(capture, work, transfer), transfer.results
    value = values[0] if values else ops.clone(ops.detach(x), _dense(x, x.shape).strides)
    with tensors.paused():
        result = (*results, tensor)[0].detach().clone(memory_format=torch.contiguous_format)
    if is_differentiated and adjoint is not None:
        backward = _backward(value, adjoint, group)
        result = with_real_backward(capture, result, tensor, backward)
        value = attach_backward(capture, x, value, backward)
    tensors.bind(result, value)
    return result


def _has_derivative(func: Any) -> bool:
    """In torch 2.10, only the operators of `_c10d_functional_autograd` pass a gradient on."""
    has_kernel = _torch.dispatch_has_kernel_for_dispatch_key(func.name(), "Autograd")
    return bool(has_kernel or func.namespace.endswith("_autograd"))


def with_real_backward(
    capture: Capture, result: torch.Tensor, source: torch.Tensor, backward: Trace
) -> torch.Tensor:
    """As `attach_backward`, for the real tensors."""

    def run(*args: Any) -> Any:
        symbols = symbols_in(backward.inputs, backward.nodes)
        with Sizes({each.name: each.hint for each in symbols}):
            return _run_backward(backward)(*args)

    with capture.tensors.paused():
        return Differentiable.apply((run, [result], (), ()), source)[0]  # type: ignore[no-any-return]


def attach_backward(capture: Capture, source: Value, result: Value, backward: Trace) -> Value:
    """`result` again, whose gradient goes through `backward` to `source`."""
    box = capture.tensors.add_box(_run_backward(backward))
    return ops.state.custom_gradient(box, [source], [result], [], backward)[0]


def _dense(like: Value, shape: Shape) -> TensorType:
    return TensorType.dense(shape, like.dtype, like.device)


def _backward(result: Value, adjoint: _Exchange, group: Group) -> Trace:
    grad = Value(result.type, "grad")
    with Builder() as builder:
        received = [_dense(grad, adjoint.shape)]
        work = collectives.start(adjoint.op, [grad], received, group, **adjoint.options)
        outputs = collectives.wait(work)
    return Trace("backward", (grad,), tuple(builder.nodes), outputs)


def _run_backward(backward: Trace) -> Callable[..., Any]:
    def run(saved: Any, grads: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        if grads[0] is None:
            return (None,)
        if grads[0].requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a compiled collective has no second derivative")
        return backward.to_callable()(*grads)

    return run


def _arrived(capture: Capture, func: Any, tensor: torch.Tensor) -> torch.Tensor:
    if capture.sources.knows(tensor):
        raise GraphBreak(f"the program calls `{func}` on a tensor from outside")
    return tensor


@instead_of("torch.distributed._functional_collectives", "_maybe_wrap_tensor")
def needs_no_wrapper(capture: Capture, _: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@instead_of("torch.distributed._functional_collectives", "_are_we_tracing")
def is_eager(capture: Capture, _: Any) -> bool:
    return False
