"""Builds the joint trace: the forward computation, and then the gradients of each segment.

It takes the inputs, then a cotangent for each exit of each segment. It returns the outputs, then a
gradient or None for each entry of each segment.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from thunderlab import ops
from thunderlab.autodiff.accumulation import GradientSum
from thunderlab.autodiff.segments import Segment, gradient_sources
from thunderlab.autodiff.traced_backward import inline_backward, traced_backward
from thunderlab.ir import Kind, Node, Origin, Rewriter, Trace, Value, emit
from thunderlab.ops.autograd_operators import (
    AUTOGRAD_BACKWARD,
    CALL_HOOK,
    CUSTOM_BACKWARD,
    UnderAutograd,
    or_zeros,
)
from thunderlab.ops.differentiation import REACHING, pullback
from thunderlab.ops.state import CHECK_SHAPE, CUSTOM_GRADIENT, GRADIENT_HOOK
from thunderlab.passes.aliasing import fresh_type
from thunderlab.passes.functionalization.markers import (
    OVERWRITING,
    WITH_GRADIENT_OF,
    as_autograd_sees,
    carries_gradient,
)


def add_gradients(
    trace: Trace, segments: Sequence[Segment], grad_dtypes: Mapping[Value, torch.dtype]
) -> Trace:
    """`trace` comes from `prepare_gradients`. `grad_dtypes` holds the inputs that set their own."""
    hooks: dict[Value, list[Node]] = {}
    for node in trace.nodes:
        if node.op is GRADIENT_HOOK:
            hooks.setdefault(as_autograd_sees(node.args[0]), []).append(node)

    cotangents: list[Value] = []
    gradients: list[Value | None] = []
    with Rewriter(trace, "gradients") as rewriter:
        rewriter.nodes += [node for node in trace.nodes if node.op.kind is not Kind.WRITE]
        for segment in reversed(segments):
            seeds = [Value(fresh_type(value), f"grad_{value.name}") for value in segment.exits]
            cotangents[:0] = seeds
            gradients[:0] = differentiate(rewriter, segment, seeds, hooks, grad_dtypes)
        rewriter.nodes += [node for node in trace.nodes if node.op.kind is Kind.WRITE]
        return rewriter.finish(
            inputs=[*trace.inputs, *cotangents], outputs=[*trace.outputs, *gradients]
        )


def backward_origins(node: Node) -> tuple[Origin, ...]:
    """The origins of a node that the backward pass runs on behalf of `node`."""
    origins = []
    for origin in node.origins or (Origin(),):
        stack, modules, forward_node, *rest = origin
        origins.append(origin if forward_node else Origin(stack, modules, node.id, *rest))  # type: ignore[arg-type]
    return tuple(origins)


def differentiate(
    rewriter: Rewriter,
    segment: Segment,
    seeds: Sequence[Value],
    hooks: dict[Value, list[Node]],
    grad_dtypes: Mapping[Value, torch.dtype],
    *,
    order: int = 1,
) -> list[Value | None]:
    """Emit the gradient of each of the segment's entries, given a seed for each of its exits.

    An `order` of 2 says that the gradients will be differentiated, and 3 that theirs will too.
    """
    wanted = set(segment.entries)
    wanted.update(out for node in segment.nodes for out in node.outputs if carries_gradient(out))
    sums = {value: GradientSum(value, grad_dtypes.get(value)) for value in wanted}
    for value, seed in zip(segment.exits, seeds, strict=True):
        if value in wanted:
            sums[value].add(seed)

    def total(value: Value) -> Value | None:
        grad = sums[value].total() if value in sums else None
        if grad is not None:
            for hook in hooks.get(value, ()):
                grad = emit(CALL_HOOK, (hook.args[1], or_zeros(grad, value)), fresh_type(value))
        return grad

    for node in reversed(segment.nodes):
        with rewriter.replacing([], f"gradient of {node.op.name}", backward_origins(node)):
            grads = [total(output) for output in node.outputs]
            if any(grad is not None for grad in grads):
                for value, grad in _contributions(rewriter, node, grads, wanted, order):
                    if value in wanted:
                        sums[value].add(grad)
                for value in wanted.intersection(node.args[1]) if node.op is REACHING else ():
                    sums[value].is_reached = True

    readers = {value: node for node in reversed(segment.nodes) for value in gradient_sources(node)}
    gradients = []
    for value in segment.entries:
        origins = backward_origins(readers[value]) if value in readers else rewriter.origins
        with rewriter.replacing([], "sum of gradients", origins):
            gradients.append(result := sums[value].total())
        if result is not None and value.name and not result.name:
            result.name = f"grad_{value.name}"
    return gradients


def _contributions(
    rewriter: Rewriter, node: Node, grads: Sequence[Value | None], wanted: set[Value], order: int
) -> Iterable[tuple[Value, Value]]:
    op = node.op
    if isinstance(op, UnderAutograd):
        inputs = [node.inputs[position] for position in op.wanted]
        args = (node.outputs[-1], tuple(grads[:-1]))
        return zip(inputs, emit(AUTOGRAD_BACKWARD, args, [None] * len(inputs)), strict=True)
    tensors = [
        None if grad is None else or_zeros(grad, output)
        for grad, output in zip(grads, node.outputs, strict=True)
    ]
    if op is CUSTOM_GRADIENT:
        backward, inputs, plain, saved = node.args
        if (traced := traced_backward(node)) is not None:
            assert tensors[0] is not None
            if order > 1:  # A second derivative goes through a saved result's own backward.
                saved = [node.output if each is plain[0] else each for each in saved]
            found = inline_backward(rewriter, node, traced, saved, tensors[0])
            return [(x, grad) for x, grad in zip(inputs, found, strict=True) if grad is not None]
        results = emit(CUSTOM_BACKWARD, (backward, saved, tuple(tensors)), [None] * len(inputs))
        return zip(inputs, results, strict=True)
    if op is OVERWRITING:
        assert tensors[0] is not None
        return [(node.args[0], tensors[0]), (node.args[1], ops.zeros_like(node.output))]
    if op in (CHECK_SHAPE, REACHING, WITH_GRADIENT_OF):
        assert tensors[0] is not None
        return [(gradient_sources(node)[0], tensors[0])]
    if ops.has_gradient(op, order):
        return ops.gradients(node, tensors, wanted) or ()
    inputs = [value for value in dict.fromkeys(node.inputs) if value in wanted]
    return zip(inputs, pullback(node, tensors, inputs), strict=True)
