"""What a tensor holds after a write through one of its views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Shape, TensorType, Value, emit
from thunderlab.passes.aliasing import fresh_type
from thunderlab.util.extents import element_span

# Where a tensor lies in a storage: its strides and offset, in elements.
Placement = tuple[tuple[int, ...], int]


def _through_view(
    base: torch.Tensor, source: torch.Tensor, strides: Shape, view: Any, args: Any, kwargs: Any
) -> torch.Tensor:
    result = base.new_empty_strided(base.shape, strides).copy_(base)
    view(result, *args, **kwargs).copy_(source)
    return result


def _at_positions(
    base: torch.Tensor, positions: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    result = base.clone(memory_format=torch.contiguous_format)
    result.view(-1)[positions] = source
    return result


def _span(shape: Shape, placement: Placement) -> range:
    strides, offset = placement
    if 0 in shape:
        return range(0)
    return range(offset, offset + element_span(shape, strides))


def _overlay(
    under: torch.Tensor, under_at: Placement, over: torch.Tensor, over_at: Placement
) -> torch.Tensor:
    spans = _span(tuple(under.shape), under_at), _span(tuple(over.shape), over_at)
    start, stop = min(span.start for span in spans), max(span.stop for span in spans)
    scratch = under.new_empty(stop - start)
    for tensor, (strides, offset) in ((under, under_at), (over, over_at)):
        # An expanded dimension can't be written to, and holds one element anyway.
        once = tensor[tuple(slice(None if stride else 1) for stride in strides)]
        scratch.as_strided(once.shape, strides, offset - start).copy_(once)
    return scratch.as_strided(under.shape, under_at[0], under_at[1] - start).clone()


WRITTEN_THROUGH_VIEW = Operator("written_through_view", Kind.OPAQUE, _through_view)
WRITTEN_AT = Operator("written_at", Kind.OPAQUE, _at_positions)
OVERLAY = Operator("overlay", Kind.OPAQUE, _overlay)


def may_repeat_elements(view: Node) -> bool:
    """Whether several elements of the view can be one element of its base."""
    if view.op is ops.expand:
        return view.output.numel != view.inputs[0].numel
    return view.op not in (ops.reshape, ops.permute, ops.slice, ops.detach)


def written_through(view: Value, base: Value, source: Value) -> Value:
    """`base` once `source` has been written to `view`, which one node made of such a tensor."""
    node = view.producer
    assert node is not None
    if node.op is ops.reshape or node.op is ops.expand:
        return ops.reshaped(source, base.shape)
    if node.op is ops.permute:
        order = node.args[1]
        return ops.permute(source, tuple(order.index(axis) for axis in range(len(order))))
    if node.op is ops.slice:
        if source.shape == base.shape:
            return source
        return ops.slice_scatter(base, source, *node.args[1:])
    # In the layout that the view was taken of, as otherwise it might be a copy.
    laid_out = fresh_type(node.inputs[0])
    args = (base, source, laid_out.strides, node.op.run, node.args[1:], node.kwargs)
    return emit(WRITTEN_THROUGH_VIEW, args, laid_out)  # type: ignore[no-any-return]


def written_through_chain(views: Sequence[Value], base: Value, source: Value) -> Value:
    """The same for views of views, outermost first, that repeat elements on the way.

    Undoing them one by one would let an element's stale twin overwrite it, so the views are taken
    of the elements' positions.
    """
    positions = ops.reshaped(ops.iota(base.numel, torch.int64, base.device), base.shape)
    for view in views:
        node = view.producer
        assert node is not None
        if getattr(node.op, "overload", None) is torch.ops.aten.view.dtype:
            continue  # It keeps the dtype, and so every element's place.
        as_positions = TensorType.dense(view.shape, torch.int64, view.device)
        positions = emit(node.op, (positions, *node.args[1:]), as_positions, node.kwargs)
    result_type = TensorType.dense(base.shape, base.dtype, base.device)
    return emit(WRITTEN_AT, (base, positions, source), result_type)  # type: ignore[no-any-return]


def overlaid(under: Value, under_at: Placement, over: Value, over_at: Placement) -> Value | None:
    """`under` once `over` has been written to the storage they share, or None if they are apart."""
    below, above = _span(under.shape, under_at), _span(over.shape, over_at)
    if max(below.start, above.start) >= min(below.stop, above.stop):
        return None
    if under.shape == over.shape and under_at == over_at:
        return over
    args = (under, under_at, over, over_at)
    return emit(OVERLAY, args, fresh_type(under))  # type: ignore[no-any-return]
