"""Turns a small function in ordinary PyTorch into nodes, for the types of given values.

Symbolic sizes are captured as symbols of their own, which are then exchanged for the caller's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.capture import AutomaticDynamic, EagerFallback, Raised, capture_call
from thunderlab.capture.automatic_dynamic import Layout
from thunderlab.ir import (
    Builder,
    Kind,
    SymExpr,
    TensorType,
    Trace,
    Value,
    dense_strides,
    emit,
    guard_equal,
    hint,
    hinted,
    is_symbolic,
    map_exprs,
    map_values,
    sizes_among,
    symbols_in,
)
from thunderlab.ops.state import CHECK_SHAPE
from thunderlab.passes.functionalization.functionalize import functionalize


class Untraceable(ValueError):
    """The function is not a pure computation on its arguments. The message says why."""


@dataclass(frozen=True)
class Traced:
    """`trace` is the function only while each `(size, relation)` holds of zero."""

    trace: Trace
    assumptions: tuple[tuple[int, str], ...] = ()

    def assume(self) -> None:
        """Make them conditions of the compilation. They hold at present, so asking does that."""
        for size, relation in self.assumptions:
            _ = size >= 0 if relation == ">=" else guard_equal(size, 0)


def _results(function: Callable[..., Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    result = function(*arguments)
    # Copies, as capture leaves views and repeated results to the epilogue.
    return [each.clone() for each in (result if isinstance(result, tuple | list) else [result])]


def example_of(form: TensorType) -> torch.Tensor:
    """An uninitialised tensor of that type, at the sizes of the capture."""
    form = hinted(form)
    strides = dense_strides(form.shape, form.strides)
    return torch.empty_strided(form.shape, strides, dtype=form.dtype, device=form.device)


def _argument(item: Any, differentiable: bool) -> Any:
    if type(item) is not TensorType:
        return hinted(item)
    if item.dtype.is_floating_point:
        return example_of(item).fill_(1).requires_grad_(differentiable)
    return example_of(item).zero_()


def _history(signature: Sequence[Any], arguments: Sequence[Any]) -> AutomaticDynamic:
    """As if just the symbolic sizes had changed since an earlier call, and equal ones in step."""
    history, exprs = AutomaticDynamic(), dict[int, int]()
    for position, (form, tensor) in enumerate(zip(signature, arguments, strict=True)):
        if type(form) is TensorType:
            earlier = [
                -exprs.setdefault(n, len(exprs)) if is_symbolic(n) else n for n in form.shape
            ]
            history.layouts[f"arguments[{position}]", 1] = Layout(tuple(earlier), tensor.stride())
    return history


def _captured(
    function: Callable[..., Any], signature: Sequence[Any], differentiable: bool
) -> tuple[Trace, Any]:
    """The trace, in symbols of its own, and the constraints on those."""
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        arguments = [_argument(each, differentiable) for each in signature]
        call: Any = _results, (function, arguments), {}
        captured = capture_call(
            *call, name="region", automatic_dynamic=_history(signature, arguments)
        )
        if isinstance(captured, Raised):
            raise Untraceable(f"it raises {captured.error!r}")
        if isinstance(captured, EagerFallback):
            raise Untraceable(captured.reason)
        fetched = captured.prologue.run(*call)[0] if captured.real is None else captured.real.inputs
    trace, sizes = functionalize(captured.trace), sizes_among(fetched)
    read = {id(real): v for real, v in zip(fetched, trace.inputs, strict=True) if real is not sizes}
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    inputs = [read.pop(id(each), Value(TensorType.of(each))) for each in tensors]
    if read:
        raise Untraceable("it reads a tensor or a hook that is not one of its arguments")
    if any(node.op.kind is Kind.CHECK and node.op is not CHECK_SHAPE for node in trace.nodes):
        raise Untraceable("it reads a tensor's values in Python")
    if any(node.op.kind is Kind.WRITE for node in trace.nodes):
        raise Untraceable("it writes to an argument")
    copies = [value.producer for value in trace.outputs if value is not None and value.producer]
    nodes = tuple(node for node in trace.nodes if node not in copies)
    outputs = tuple(copy.inputs[0] for copy in copies)
    return Trace("region", tuple(inputs), nodes, outputs), getattr(sizes, "shape_env", None)


def traced(
    function: Callable[..., Any], signature: Sequence[Any], *, differentiable: bool = False
) -> Traced:
    """`signature` holds a type for each tensor argument, which becomes an input, and the others
    as they are. Only if `differentiable` does the trace say where gradients stop.
    """
    trace, shape_env = _captured(function, signature, differentiable)
    forms = {at: form for at, form in enumerate(signature) if type(form) is TensorType}
    outer = {
        f"arguments[{at}].shape[{axis}]": size
        for at, form in forms.items()
        for axis, size in enumerate(form.shape)
    }
    if shape_env is not None and any(each.source not in outer for each in shape_env.symbols):
        trace, shape_env = _captured(function, hinted(tuple(signature)), differentiable)

    def exchanged(tree: Any) -> Any:
        return map_exprs(lambda f: f.substituted(lambda symbol: outer[symbol.source]), tree)

    assumptions = [(exchanged(each.expr), each.relation) for each in shape_env or ()]
    # This specializes what capture took for a plain number, and equates what shared a symbol.
    for form, value in zip(forms.values(), trace.inputs, strict=True):
        pairs = zip(form.shape, exchanged(value.shape), strict=True)
        assumptions += [(given - taken, "==") for given, taken in pairs]
    numbers = symbols_in([each for each in signature if type(each) is not TensorType])
    specialized = (SymExpr({(symbol,): 1}) for symbol in numbers)
    assumptions += [(size - hint(size), "==") for size in specialized]
    inputs = [Value(form) for form in forms.values()]
    with Builder() as builder:
        outputs = emit_trace(trace, inputs, exchanged)
    region = Trace(trace.name, tuple(inputs), tuple(builder.nodes), tuple(outputs))
    return Traced(region, tuple(each for each in assumptions if is_symbolic(each[0])))


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(each.tensor_type if type(each) is Value else each for each in arguments)


def emit_trace(
    trace: Trace, inputs: Sequence[Value], resized: Callable[[Any], Any] = lambda tree: tree
) -> list[Value]:
    """Emit a copy of its nodes that reads `inputs`, and return what stands for its outputs."""
    values: dict[Any, Value] = dict(zip(trace.inputs, inputs, strict=True))
    for node in trace.nodes:
        args, kwargs = resized(map_values(values.__getitem__, (node.args, node.kwargs)))
        types = resized([output.type for output in node.outputs])
        made = emit(node.op, args, types if node.unpacks else next(iter(types), None), kwargs)
        values.update(zip(node.outputs, made if node.unpacks else [made], strict=False))
    return [values[output] for output in trace.outputs]


def inline(function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Inside a rule: apply a PyTorch function to trace values, and return its result as values."""
    try:
        found = traced(function, signature_of(arguments), differentiable=True)
    except Untraceable as error:
        name = getattr(function, "__name__", "the function")
        raise ValueError(f"{name} cannot become part of a trace: {error}") from None
    found.assume()
    results = emit_trace(found.trace, [each for each in arguments if type(each) is Value])
    return results[0] if len(results) == 1 else tuple(results)
