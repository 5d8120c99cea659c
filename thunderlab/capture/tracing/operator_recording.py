"""Records a dispatched operator: as operators of `ops/`, as its decomposition, or as opaque."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.native_calls import call_guarded
from thunderlab.capture.tracing.opaque_operators import (
    DEPEND_ON_LAYOUT,
    emit_on_copies,
    record_opaque,
)
from thunderlab.capture.tracing.operator_call import OperatorCall
from thunderlab.capture.tracing.schemas import decompose
from thunderlab.capture.tracing.tensors import require_ordinary, view_chain
from thunderlab.capture.vm.rule_tables import OPERATOR_NAMESPACES
from thunderlab.ir import Kind, TensorType, Value, dense_strides, emit, hinted, map_exprs
from thunderlab.ops import opaque
from thunderlab.util.extents import span
from thunderlab.util.trees import leaves, tensors_in

aten = torch.ops.aten
_PRIVATE_MEMORY = {"set_", "set_data", "record_stream", "_backward", "retain_grad", "_make_dual"}
_COPY_IF_THEY_MUST = {"reshape", "reshape_as", "contiguous", "clone", "_to_copy", "to"}


def record_operator(call: OperatorCall) -> Any:
    """Emit its nodes, and return its real result."""
    return _SPECIAL.get(call.func, _record)(call)


def _record(call: OperatorCall) -> Any:
    schema = call.schema
    if rule := OPERATOR_NAMESPACES.get(schema.namespace):
        map_exprs(int, call.given)  # Specializes the numbers, but not the tensors' sizes.
        return rule(call.capture, call.func, call.args, call.kwargs)
    if call.name in _PRIVATE_MEMORY:
        raise GraphBreak(f"the program calls `{call.func}`")
    call.guard_settings()
    for position in schema.read_directly:
        for tensor in tensors_in(schema.argument(position, call.args, call.kwargs)):
            call.tensors.check_contents(tensor)
    if schema.changes_metadata or call.name in DEPEND_ON_LAYOUT:
        call.sizes.specialize(call.given)
    call.convert_arguments()
    if schema.changes_metadata:
        return _change_metadata(call)
    written = schema.written_in(call.args, call.kwargs)
    is_left = (written and schema.written) or _ignores_a_differentiable_input(call)
    values = None if is_left or call.own_flags else call.recognise(call.func, call.keywords)
    if values is None and written:
        return _record_write(call, written)
    if values is None and schema.is_composite and not call.own_flags:
        return _decomposed(call)
    for position in written:
        call.tensors.before_write(call.args[position], tracked=False)
    result = call.run(writes=bool(written))
    if values is not None and _adopt(call, values, leaves(result)):
        for node in call.nodes[call.start :]:
            if node.op.kind is Kind.LIBRARY:
                call.capture.options.on_library_node(node)
        return result
    del call.nodes[call.start :]
    if written:
        raise GraphBreak(f"`{call.func}` gave an unexpected result")
    if schema.is_composite and not call.own_flags and not schema.is_random:  # Or it draws twice.
        return _decomposed(call)
    record_opaque(call, result)
    return result


def _decomposed(call: OperatorCall) -> Any:
    del call.nodes[call.start :]
    blank_before = set(call.tensors.blank)
    torch.clear_autocast_cache()  # The operator may have run whole already, unrecorded.
    with call.mode, call.tensors.dispatch_keys(with_autograd=False):
        may_specialize = bool(call.schema.written_in(call.args, call.kwargs))
        args = call.func, *call.given
        result = call.capture.symbolic.call(decompose, args, {}, may_specialize=may_specialize)
    if result is NotImplemented:  # Left whole, it keeps its symbols.
        record_opaque(call, result := call.run())
        return result
    if "empty" in call.name or call.tensors.blank <= blank_before:
        return result
    # It filled a tensor through a pointer, so its parts do not say what it does.
    if any(node.op.random for node in call.nodes[call.start :]) or call.schema.written:
        raise GraphBreak(f"`{call.func}` writes memory that the dispatcher does not see")
    del call.nodes[call.start :]
    call.schema = dataclasses.replace(call.schema, shape_depends_on_data=True)
    record_opaque(call, result := call.run())
    return result


_as_captured = functools.lru_cache(maxsize=1024)(hinted)


def _adopt(call: OperatorCall, values: list[Value], results: list[Any]) -> bool:
    """Take the table's values for the real results, if they agree in type and in aliasing."""
    if len(values) != len(results):
        return False
    if len(results) == 1 and call.is_operand(results[0]):
        del call.nodes[call.start :]
        return True
    new = {output for node in call.nodes[call.start :] for output in node.outputs}
    pairs = []
    for value, result in zip(values, results, strict=True):
        if value is None and result is None:
            continue
        if type(value) is not Value or not isinstance(result, torch.Tensor):
            return False
        real, source = TensorType.of(result), call.aliased_operand(result)
        agrees = real is value.type or real.agrees_with(_as_captured(value.tensor_type))
        if not agrees or call.is_operand(result):
            return False
        if call.is_symbolic:
            real = call.sizes.fitted(value.tensor_type, result)
            if source is None and call.name in _COPY_IF_THEY_MUST:
                call.sizes.copies.append((value, call.values[0]))
        if source is not None:
            if call.tensors.value(source) not in view_chain(value):
                return False
            if value not in new:
                value = emit(ops.reshape, (value, real.shape), real)
        elif value not in new or view_chain(value)[-1] is not value:
            value = ops.clone(value, dense_strides(real.shape, real.strides))
        new.discard(value)
        if source is None and call.loses_gradient([result]):
            value = ops.clone(ops.detach(value))
        value.type = real
        pairs.append((result, value))
    for result, value in pairs:
        call.tensors.bind(result, value)
    return True


def _ignores_a_differentiable_input(call: OperatorCall) -> bool:
    """The table's form would not read it at all, but eager gives it a gradient of zeros."""
    if call.name == "fill":
        return call.is_differentiated()
    is_unscaled = call.kwargs.get("beta") == 0 and call.args[0].requires_grad
    return is_unscaled and torch.is_grad_enabled()


def _record_write(call: OperatorCall, written: tuple[int, ...]) -> Any:
    schema, tensors = call.schema, call.tensors
    targets = tensors_in([schema.argument(at, call.args, call.kwargs) for at in written])
    values = None
    if schema.functional is not None and len(targets) == 1 and not call.own_flags:
        keywords = {k: v for k, v in call.keywords.items() if k != schema.names[written[0]]}
        values = call.recognise(schema.functional, keywords)
    if values is None and schema.is_composite:
        return _decomposed(call)
    shapes = [target.shape for target in targets]
    is_out = call.is_symbolic and not schema.names[written[0]].startswith("self")
    if is_out and not (values and values[0].shape == call.sizes.type_of(targets[0]).shape):
        call.sizes.specialize(call.given)  # At other sizes, torch would resize an `out` argument.
    statistics = [schema.argument(at, call.args, call.kwargs) for at in schema.statistics]
    for target in targets:
        is_float = target.is_floating_point() or target.is_complex()
        tracked = is_float and call.is_differentiated() and all(target is not s for s in statistics)
        tensors.before_write(target, tracked=tracked)
    result = call.run(writes=True)
    shape = call.sizes.type_of(targets[0]).shape if targets else None
    if values is not None and len(values) == 1 and values[0].shape == shape:
        same_device = values[0].device == targets[0].device
        values = [ops.convert(values[0], targets[0].dtype)] if same_device else None
    else:
        values = None
    if values is None:
        del call.nodes[call.start :]
        values = emit_on_copies(call, written, targets, leaves(result))
    for target, shape, value in zip(targets, shapes, values, strict=True):
        if target.shape == shape:
            tensors.write(target, value)
        elif shape.numel() == 0 and not call.capture.sources.knows(target):
            tensors.bind(target, ops.clone(value, target.stride()))
        else:
            raise GraphBreak(f"`{call.func}` resizes its `out` argument")
    return result


def _change_metadata(call: OperatorCall) -> Any:
    """`t_`, `unsqueeze_` and the like: the tensor now stands for a view of what it was."""
    tensor, tensors = call.args[0], call.tensors
    is_input = call.capture.sources.knows(tensor)
    if call.name == "detach_" and not tensor.requires_grad:
        return call.run(writes=True)
    if call.name.startswith("resize") or call.schema.functional is None:
        raise GraphBreak(f"the program calls `{call.name}`")
    if is_input and (tensor.requires_grad or call.name == "as_strided_"):
        raise GraphBreak(f"the program calls `{call.name}` on a tensor from outside")
    with call.mode, call.tensors.dispatch_keys(with_autograd=False):
        view = native(call.schema.functional, *call.args, **call.kwargs)
    if is_input:
        tensors.before_write(tensor, tracked=False)
        tensors.keep_as_given(tensor)
        call.capture.side_effects.note_effect()
        call.capture.side_effects.defer(call.func, *call.args, **call.kwargs)
    result = call.run(writes=True)
    tensors.bind(tensor, tensors.value(view))
    return result


def _constant(call: OperatorCall) -> Any:
    """`torch.tensor` has built this from Python data."""
    (tensor,) = call.args
    require_ordinary(tensor)
    if call.tensors.known_value(tensor) is None and not call.capture.sources.knows(tensor):
        if tensor.is_cuda:  # The program may have said only "cuda".
            call_guarded(call.capture, torch.cuda.current_device, (), {})
        call.tensors.bind(tensor, ops.constant(tensor.detach().clone()))
    return tensor


def _read_number(call: OperatorCall) -> Any:
    (tensor,) = call.args
    call.convert_arguments()
    result = call.run()
    if call.func is aten.is_nonzero.default and tensor.dtype is not torch.bool:
        with call.mode, call.tensors.dispatch_keys(with_autograd=False):
            tensor = tensor != 0
    call.tensors.check_contents(tensor)
    return result


def _strided_window(call: OperatorCall) -> Any:
    source, tensors = call.args[0], call.tensors
    call.sizes.specialize(call.given)
    call.convert_arguments()
    result = call.run()
    offset = result.storage_offset() - source.storage_offset()
    is_dense = span(source) == source.nbytes and _torch.debug_has_internal_overlap(source) == 0
    if not is_dense or offset < 0 or offset * source.element_size() + span(result) > source.nbytes:
        raise GraphBreak("`as_strided` reaches memory outside the tensor that it is given")
    if call.schema.argument(3, call.args, call.kwargs) is not None:
        call.capture.tensors.guard_base_of(source, "storage_offset()")
    arguments = call.values[0], tuple(result.shape), result.stride(), offset
    window = opaque.strided_window(source.stride())
    tensors.bind(result, emit(window, arguments, TensorType.of(result)))
    return result


_SPECIAL: dict[Any, Callable[[OperatorCall], Any]] = {
    aten.lift_fresh.default: _constant,
    aten.item.default: _read_number,
    aten._local_scalar_dense.default: _read_number,
    aten.is_nonzero.default: _read_number,
    aten.as_strided.default: _strided_window,
}
