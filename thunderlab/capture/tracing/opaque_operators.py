"""Records an operator that `ops/` does not know, as a node that calls torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from thunderlab import ops
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.backend_flags import under_flags
from thunderlab.capture.tracing.operator_call import OperatorCall
from thunderlab.capture.tracing.saved_tensors import storage_id
from thunderlab.ir import Builder, Shape, TensorType, Value, dense_strides, emit, hints, map_values
from thunderlab.ops import opaque
from thunderlab.ops.layout import with_size
from thunderlab.util.trees import leaves, tensors_in

DEPEND_ON_LAYOUT = {"as_strided_copy", "as_strided_scatter"}
# The shape of their result is their first argument's, so it needs no check.
_KEEP_THE_SHAPE = {
    "cumsum", "cumprod", "sort", "bernoulli", "native_dropout", "rand_like", "randn_like",
    "scatter", "scatter_add", "index_put", "index_add", "index_copy", "_to_copy",
}  # fmt: skip


def _unfolded(shape: Shape, strides: Shape, dim: int, size: int, step: int) -> tuple[Shape, Shape]:
    dim %= len(shape)
    windows = with_size(shape, dim, (shape[dim] - size) // step + 1)
    return (*windows, size), (*with_size(strides, dim, strides[dim] * step), strides[dim])


# The shape and strides of these views, from their source's.
_VIEW_LAYOUTS: dict[str, Callable[..., tuple[Shape, Shape]]] = {
    "view_as_real": lambda shape, strides: ((*shape, 2), (*(2 * n for n in strides), 1)),
    "view_as_complex": lambda shape, strides: (shape[:-1], tuple(n // 2 for n in strides[:-1])),
    "unfold": _unfolded,
}


def record_opaque(call: OperatorCall, result: Any) -> None:
    results = leaves(result)
    if isinstance(result, list | tuple) and call.schema.returns_a_list:
        call.sizes.specialize(call.given)  # Its length may depend on a size.
    if call.loses_gradient(results):
        call.values = map_values(lambda v: v if v.type is None else ops.detach(v), call.values)
    if any(
        isinstance(each, torch.Tensor) and call.aliased_operand(each) is not None
        for each in results
    ):
        _record_views(call, results)
    elif isinstance(result, bool | int | float):
        with torch.no_grad():
            dtype = torch.float64 if isinstance(result, float) else torch.tensor(result).dtype
        answer = TensorType.dense((), dtype, torch.device("cpu"))
        value = emit(opaque.opaque_answer(call.func), call.values, answer, call.keywords)
        call.capture.guards.keys.has_read_numbers |= type(result) is not bool
        ops.state.check_value(value, result, f"the result of {call.name}")
    elif isinstance(result, torch.Tensor):
        op = opaque.opaque_call(call.func, None, layout=_layout(call), random=call.schema.is_random)
        op = _with_settings(op, call)
        _bind_fresh(call, result, emit(op, call.values, TensorType.of(result), call.keywords))
    else:
        if result is None and not call.schema.is_builtin:
            raise GraphBreak(f"`{call.func}` returns nothing, so it must have a side effect")
        emit_on_copies(call, (), [], results)


def emit_on_copies(
    call: OperatorCall, written: tuple[int, ...], targets: list[torch.Tensor], results: list[Any]
) -> list[Value]:
    """Emit the operator, bind its results, and return the new contents of its targets."""
    if not all(each is None or isinstance(each, torch.Tensor) for each in results):
        raise GraphBreak(f"`{call.func}` returns Python objects")
    kept = tuple(
        at for at, each in enumerate(results) if each is not None and not call.is_operand(each)
    )
    if any(call.aliased_operand(results[at]) is not None for at in kept):
        raise GraphBreak(f"`{call.func}` both writes and returns a view")
    op = opaque.opaque_call(
        call.func,
        kept,
        tuple(call.schema.locate(position, call.args) for position in written),
        layout=_layout(call),
        random=call.schema.is_random,
        effect=not kept and not written,
    )
    op = _with_settings(op, call)
    types = [
        dataclasses.replace(form, strides=dense_strides(form.shape, form.strides))
        for form in map(call.sizes.type_of, targets)
    ]
    types += [TensorType.of(results[at]) for at in kept]
    values = emit(op, call.values, types or None, call.keywords) or ()
    for at, value in zip(kept, values[len(targets) :], strict=True):
        _bind_fresh(call, results[at], value)
    return list(values[: len(targets)])


def _with_settings(op: opaque.Opaque, call: OperatorCall) -> opaque.Opaque:
    for device_type in call.autocast:
        op = opaque.under_autocast(op, device_type, torch.get_autocast_dtype(device_type))
    return under_flags(op, call.own_flags) if call.own_flags else op


def _bind_fresh(call: OperatorCall, result: torch.Tensor, value: Value) -> None:
    unbacked = call.has_unbacked_result()
    if call.is_symbolic and call.name in _KEEP_THE_SHAPE:
        value.type = call.sizes.like(call.sizes.type_of(call.args[0]).shape, result)
    elif call.tensors.has_communicated and not unbacked:  # A guard takes the place of the check.
        call.sizes.specialize(call.given)
    elif unbacked or call.is_symbolic:
        axis = _axis_from_data(call) if unbacked and call.schema.is_builtin else None
        value = call.sizes.checked_result(value, result, call.name, call.given, axis)
    call.tensors.bind(result, value)


def _axis_from_data(call: OperatorCall) -> int:
    indices = call.args[1] if call.name == "index" else ()
    return next((axis for axis, each in enumerate(indices) if each is not None), 0)


def _record_views(call: OperatorCall, results: list[Any]) -> None:
    source = call.args[0]
    if call.is_symbolic and len(results) == 1 and (layout := _view_layout(call, results[0])):
        (result,), (shape, strides) = results, layout
        form = call.sizes.fitted(TensorType(shape, result.dtype, result.device, strides), result)
        op = opaque.opaque_view(call.func, 0, source.stride())
        call.tensors.bind(result, emit(op, call.values, form, call.keywords))
        return
    if any(each.numel() for each in tensors_in(results)):
        call.sizes.specialize(call.given)  # Nothing tells the strides of the result.
    for position, result in enumerate(results):
        if call.is_operand(result):
            continue
        if not isinstance(source, torch.Tensor) or storage_id(result) != storage_id(source):
            raise GraphBreak(f"`{call.func}` returns views together with other results")
        op = opaque.opaque_view(call.func, position, source.stride())
        view = emit(op, call.values, TensorType.of(result), call.keywords)
        if call.sizes.are_in(call.given):
            call.sizes.checked_result(view, result, call.name, call.given, None)
        call.tensors.bind(result, view)


def _view_layout(call: OperatorCall, result: torch.Tensor) -> tuple[Shape, Shape] | None:
    """The symbolic shape and strides of a view, where they are known."""
    source = call.args[0]
    if not (isinstance(source, torch.Tensor) and source.ndim and result.numel()):
        return None
    if call.is_operand(result) or storage_id(result) != storage_id(source):
        return None
    form = call.sizes.type_of(source)
    if call.name in _VIEW_LAYOUTS:
        return _VIEW_LAYOUTS[call.name](form.shape, form.strides, *call.args[1:])
    if not (source.is_complex() and result.dtype is source.dtype):
        return None
    # `ops/` has no complex numbers, but knows the same view of real ones.
    real = Value(dataclasses.replace(form, dtype=torch.float32))
    with Builder():
        view = ops.recognise(call.func, (real, *call.values[1:]), call.keywords)
    is_known = type(view) is Value and hints(view.shape) == result.shape
    return (view.shape, view.strides) if is_known else None


def _layout(call: OperatorCall) -> tuple[int, ...] | None:
    matters = call.schema.is_random or call.name in DEPEND_ON_LAYOUT
    if matters and call.args and isinstance(call.args[0], torch.Tensor):
        return call.args[0].stride()
    return None
