"""Exact simplifications. None changes a result by a bit, NaN and the sign of zero included.

Gradients have been taken by now, so what only concerns autograd goes too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Rule, Trace, Value, hint, rewrite
from thunderlab.ops.differentiation import REACHING
from thunderlab.ops.layout import view_strides
from thunderlab.ops.state import CUSTOM_GRADIENT, GRADIENT_HOOK
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.functionalization.markers import OVERWRITING, WITH_GRADIENT_OF


def simplify(trace: Trace) -> Trace:
    return rewrite(trace, _RULES, name="simplify")


def _made_by(value: Any, op: Operator) -> tuple[Any, ...] | None:
    """The arguments of the node that made `value`, if its operator is `op`."""
    producer = value.producer if type(value) is Value else None
    return producer.args if producer is not None and producer.op is op else None


def _in_place_of(node: Node, same: Value) -> Value | None:
    """`same`, if it can stand for the node's result, which holds the same elements.

    A copy of an input stays: the user may write to the input while a backward pass needs the copy.
    """
    result, owner = node.output, same
    if not (same.shape == result.shape and same_layout(same.shape, same.strides, result.strides)):
        return None
    while owner.producer is not None and owner.producer.op.kind is Kind.VIEW:
        owner = owner.producer.inputs[0]
    return None if owner.producer is None else same


def _only_autograd_needs_it(node: Node) -> Value | Sequence[Value]:
    if node.op is GRADIENT_HOOK:
        return ()
    return node.args[2 if node.op is CUSTOM_GRADIENT else 0]  # type: ignore[no-any-return]


def _merge_reshapes(node: Node) -> Value | None:
    x, shape = node.args
    if x.shape == shape:
        return x  # type: ignore[no-any-return]
    inner = _made_by(x, ops.reshape)
    # An inner reshape that has to copy stays, as other readers may share that copy.
    if not inner or view_strides(inner[0].shape, inner[0].strides, x.shape) is None:
        return None
    return ops.reshaped(inner[0], shape)


def _merge_permutes(node: Node) -> Any:
    x, order = node.args
    inner = _made_by(x, ops.permute)
    if inner:
        x, order = inner[0], tuple(inner[1][axis] for axis in order)
    if order == tuple(range(len(order))):
        return x
    return ops.permute(x, order) if inner else None


def _merge_expands(node: Node) -> Value | None:
    x, shape = node.args
    if x.shape == shape:
        return x  # type: ignore[no-any-return]
    inner = _made_by(x, ops.expand)
    return ops.expanded(inner[0], shape) if inner else None


def _merge_slices(node: Node) -> Any:
    x, dim, start, _, step = node.args
    count = node.output.shape[dim]
    if count == x.shape[dim]:
        return x
    inner = _made_by(x, ops.slice)
    if not count or not inner or inner[1] != dim:
        return None
    start, step = inner[2] + start * inner[4], step * inner[4]
    return ops.slice(inner[0], dim, start, start + (count - 1) * step + 1, step)


def _needless_cast(node: Node) -> Value | None:
    x, dtype = node.args[:2]
    if x.dtype == dtype:
        return _in_place_of(node, x)
    inner = _made_by(x, ops.cast)
    there_and_back = inner and inner[0].dtype == dtype and dtype.is_floating_point
    if inner and there_and_back and torch.promote_types(dtype, x.dtype) == x.dtype:
        return _in_place_of(node, inner[0])
    return None


def _needless_copy(node: Node) -> Value | None:
    return _in_place_of(node, node.args[0])


def _neutral_operand(node: Node) -> Value | None:
    x, number = node.args
    if type(x) is not Value or type(number) is Value or x.dtype is torch.bool:
        return None
    if node.op in (ops.mul, ops.div, ops.pow):
        neutral = number == 1
    elif x.dtype.is_floating_point:
        # Adding 0.0 would turn -0.0 into 0.0.
        neutral = repr(number) == ("0.0" if node.op is ops.sub else "-0.0")
    else:
        neutral = number == 0
    return _in_place_of(node, x) if neutral else None


def _double_negation(node: Node) -> Value | None:
    inner = _made_by(node.args[0], node.op)
    return _in_place_of(node, inner[0]) if inner else None


def _pick_before_widening(node: Node) -> Any:
    """Else a whole widened tensor is stored to pick a few of its elements, as a loss does."""
    x, dim, index = node.args
    cast = _made_by((_made_by(x, ops.reshape) or (x,))[0], ops.cast)
    if (
        not cast
        or cast[0].dtype.itemsize >= x.dtype.itemsize
        or hint(node.output.numel) >= hint(x.numel)
    ):
        return None
    pick = ops.take if node.op is ops.take else ops.gather
    return ops.cast(pick(ops.reshaped(cast[0], x.shape), dim, index), x.dtype)


_RULES: dict[Operator, Rule] = {
    **dict.fromkeys(
        (ops.detach, OVERWRITING, REACHING, WITH_GRADIENT_OF, CUSTOM_GRADIENT, GRADIENT_HOOK),
        _only_autograd_needs_it,
    ),
    ops.reshape: _merge_reshapes,
    ops.permute: _merge_permutes,
    ops.expand: _merge_expands,
    ops.slice: _merge_slices,
    ops.cast: _needless_cast,
    ops.clone: _needless_copy,
    **dict.fromkeys((ops.take, ops.gather), _pick_before_widening),
    **dict.fromkeys((ops.add, ops.sub, ops.mul, ops.div, ops.pow), _neutral_operand),
    **dict.fromkeys((ops.neg, ops.bitwise_not), _double_negation),
}
