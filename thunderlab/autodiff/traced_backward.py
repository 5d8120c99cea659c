"""Puts the traced backward of a user's function into the joint trace."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, emit, map_values
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.functionalization.functionalize import functionalize

_usable: weakref.WeakKeyDictionary[Trace, Trace | None] = weakref.WeakKeyDictionary()


def traced_backward(node: Node) -> Trace | None:
    """The functionalized backward of a `custom_gradient` node, unless it has to run as Python."""
    traced = node.kwargs.get("traced")
    if traced is None:
        return None
    if traced not in _usable:
        pure = functionalize(traced, training=False)
        nodes = tuple(each for each in pure.nodes if each.op.kind is not Kind.WRITE)
        pure = Trace(pure.name, pure.inputs, nodes, pure.outputs)
        _usable[traced] = pure if _collectives_carry_gradients(pure) else None
    return _usable[traced]


def _collectives_carry_gradients(trace: Trace) -> bool:
    """The backward pass holds only what leads from a cotangent to a gradient."""
    late, needed = {trace.inputs[-1]}, set(trace.outputs)
    for node in trace.nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    for node in reversed(trace.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    effects = (n for n in trace.nodes if n.op.communicates)
    on_the_way = all(late & needed & set(node.outputs) for node in effects)
    return on_the_way and late.issuperset(filter(lambda each: each is not None, trace.outputs))


def may_communicate(node: Node) -> bool:
    """Whether the backward of a `custom_gradient` node may."""
    if (backward := traced_backward(node)) is not None:
        return any(each.op.communicates for each in backward.nodes)
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def may_give_none(node: Node) -> bool:
    backward = traced_backward(node)
    return backward is None or any(each is None for each in backward.outputs)


def inline_backward(
    rewriter: Rewriter, node: Node, backward: Trace, saved: Sequence[Value], grad: Value
) -> Sequence[Value | None]:
    """Emit it, and return a gradient or None for each of the node's differentiable inputs."""
    values: dict[Value, Value] = {}
    for own, given in zip(backward.inputs, (*saved, grad), strict=True):
        fits = same_layout(own.shape, own.strides, given.strides) or own is not backward.inputs[-1]
        values[own] = given if fits else ops.clone(given, own.strides)
    outer = rewriter.origins
    for part in backward.nodes:
        rewriter.origins = tuple(o._replace(forward_node=node.id) for o in part.origins) or outer
        args, kwargs = map_values(values.__getitem__, (part.args, part.kwargs))
        types = [output.type for output in part.outputs]
        made = emit(part.op, args, types if part.unpacks else types[0], kwargs)
        for before, after in zip(part.outputs, made if part.unpacks else [made], strict=True):
            values[before], after.name = after, before.name
    rewriter.origins = outer
    return map_values(values.__getitem__, backward.outputs)  # type: ignore[no-any-return]
