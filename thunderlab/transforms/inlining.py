"""Turns a small function in ordinary PyTorch into nodes, for the types of given values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.capture import Ended, Raised, capture_call
from thunderlab.ir import Kind, TensorType, Trace, Value, dense_strides, emit, map_values
from thunderlab.transforms.pure_values import pure_values


class Untraceable(ValueError):
    """The function is not a pure computation on its arguments. The message says why."""


def _results(function: Callable[..., Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    result = function(*arguments)
    # Copies, as capture leaves views and repeated results to the epilogue.
    return [each.clone() for each in (result if isinstance(result, tuple | list) else [result])]


def _example(form: TensorType, differentiable: bool) -> torch.Tensor:
    strides = dense_strides(form.shape, form.strides)
    tensor = torch.empty_strided(form.shape, strides, dtype=form.dtype, device=form.device)
    if form.dtype.is_floating_point:
        return tensor.fill_(1).requires_grad_(differentiable)
    return tensor.zero_()


def traced(
    function: Callable[..., Any], signature: Sequence[Any], *, differentiable: bool = False
) -> Trace:
    """`signature` holds a type for each tensor argument, which becomes an input, and the others
    as they are. Only if `differentiable` does the trace say where gradients stop.
    """
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        arguments = [_example(a, differentiable) if type(a) is TensorType else a for a in signature]
        call = _results, (function, arguments), {}
        captured = capture_call(*call, name="region")
        if isinstance(captured, Raised):
            raise Untraceable(f"it raises {captured.error!r}")
        if isinstance(captured, Ended):
            raise Untraceable(captured.reason)
        fetched, _ = captured.prologue.run(*call)
    trace = pure_values(captured.trace)
    read = {id(real): value for real, value in zip(fetched, trace.inputs, strict=True)}
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    inputs = [read.pop(id(each), Value(TensorType.of(each))) for each in tensors]
    if read:
        raise Untraceable("it reads a tensor or a hook that is not one of its arguments")
    if any(node.op.kind is Kind.CHECK for node in trace.nodes):
        raise Untraceable("it reads a tensor's values in Python")
    if any(node.op.kind is Kind.WRITE for node in trace.nodes):
        raise Untraceable("it writes to an argument")
    copies = [value.producer for value in trace.outputs if value is not None and value.producer]
    nodes = tuple(node for node in trace.nodes if node not in copies)
    return Trace("region", tuple(inputs), nodes, tuple(copy.inputs[0] for copy in copies))


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(each.tensor_type if type(each) is Value else each for each in arguments)


def emit_trace(trace: Trace, inputs: Sequence[Value]) -> list[Value]:
    """Emit a copy of its nodes that reads `inputs`, and return what stands for its outputs."""
    values: dict[Any, Value] = dict(zip(trace.inputs, inputs, strict=True))
    for node in trace.nodes:
        args, kwargs = map_values(values.__getitem__, (node.args, node.kwargs))
        types = [output.type for output in node.outputs]
        made = emit(node.op, args, types if node.unpacks else next(iter(types), None), kwargs)
        values.update(zip(node.outputs, made if node.unpacks else [made], strict=False))
    return [values[output] for output in trace.outputs]


def inline(function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Inside a rule: apply a PyTorch function to trace values, and return its result as values."""
    try:
        trace = traced(function, signature_of(arguments), differentiable=True)
    except Untraceable as error:
        name = getattr(function, "__name__", "the function")
        raise ValueError(f"{name} cannot become part of a trace: {error}") from None
    results = emit_trace(trace, [each for each in arguments if type(each) is Value])
    return results[0] if len(results) == 1 else tuple(results)
