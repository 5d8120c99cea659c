"""For each operator, the windows of its operands from which a window of its result is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Value, concrete, dense_strides, map_values
from thunderlab.ops.pooling import max_pool2d_forward
from thunderlab.ops.quantised import int8_linear

Window: TypeAlias = tuple[range, ...]  # Consecutive positions in each dimension.

ATTENTIONS = (ops.attention, ops.attention_forward, ops.attention_backward)


@dataclass(frozen=True)
class ValueWindow:
    value: Value
    window: Window


class WindowCall(NamedTuple):
    """`run(*args)`, with a tensor for each `ValueWindow`, gives `covers` of the result.

    That is the window that was asked for, unless it says otherwise. `hidden` counts the elements
    of any larger tensor that it makes on the way.
    """

    run: Callable[..., Any]
    args: Sequence[Any]
    covers: Window | None = None
    hidden: int = 0


def whole(value: Value) -> Window:
    return tuple(map(range, concrete(value.shape)))


def shape_of(window: Window) -> tuple[int, ...]:
    return tuple(map(len, window))


def count(window: Window) -> int:
    return math.prod(shape_of(window))


def narrowed(tensor: torch.Tensor, window: Window, within: Window | None = None) -> torch.Tensor:
    """A view of `tensor`, which itself holds the window `within`, or else everything."""
    for dim, span in enumerate(window):
        if len(span) != tensor.shape[dim]:
            tensor = tensor.narrow(
                dim, span.start - (within[dim].start if within else 0), len(span)
            )
    return tensor


def replaced(window: Window, dim: int, *spans: range) -> Window:
    return (*window[:dim], *spans, *window[dim + 1 :])


def step_for(value: Value, node: Node, window: Window) -> WindowCall:
    """`value` is an output of `node`, which is no reduction."""
    args, position = concrete(node.args), node.outputs.index(value)
    if node.op is ops.clone or node.op is ops.detach:
        return WindowCall(lambda x: x, [ValueWindow(args[0], window)])
    if node.op.kind is Kind.POINTWISE:
        return WindowCall(node.op.run, [_broadcast(each, window) for each in args])
    if node.op in _RULES:
        step = _RULES[node.op](node, position, window, *args)
    else:
        step = WindowCall(node.op.run, map_values(_entire, args), whole(value))
    return step._replace(run=lambda *a: step.run(*a)[position]) if node.unpacks else step


def _entire(value: Value) -> ValueWindow:
    return ValueWindow(value, whole(value))


def _broadcast(operand: Any, window: Window) -> Any:
    if type(operand) is not Value:
        return operand
    pairs = zip(concrete(operand.shape), window[len(window) - operand.ndim :], strict=True)
    return ValueWindow(operand, tuple(range(1) if size == 1 else span for size, span in pairs))


def _leading(value: Value | None, *spans: range) -> ValueWindow | None:
    """`spans` of the first dimensions, and all of the others."""
    return None if value is None else ValueWindow(value, (*spans, *whole(value)[len(spans) :]))


def _clipped(start: int, stop: int, size: int) -> range:
    return range(min(max(start, 0), size), min(max(stop, 0), size))


def _full(node: Node, _: int, window: Window, shape: Any, *rest: Any) -> WindowCall:
    return WindowCall(node.op.run, [shape_of(window), *rest])


def _iota(node: Node, _: int, window: Window, length: int, dtype: Any, device: Any) -> WindowCall:
    (span,) = window
    return WindowCall(lambda: torch.arange(span.start, span.stop, device=device).to(dtype), [])


def _permute(node: Node, _: int, window: Window, x: Value, order: Sequence[int]) -> WindowCall:
    return WindowCall(
        node.op.run, [ValueWindow(x, tuple(window[order.index(d)] for d in range(x.ndim))), order]
    )


def _expand(node: Node, _: int, window: Window, x: Value, shape: Any) -> WindowCall:
    return WindowCall(node.op.run, [_broadcast(x, window), shape_of(window)])


def _slice(node: Node, _: int, window: Window, x: Value, dim: int, *bounds: int) -> WindowCall:
    taken = range(*bounds)[window[dim].start : window[dim].stop]
    span = range(taken[0], taken[-1] + 1)
    return WindowCall(
        node.op.run, [ValueWindow(x, replaced(window, dim, span)), dim, 0, len(span), taken.step]
    )


def _flip(node: Node, _: int, window: Window, x: Value, dims: Sequence[int]) -> WindowCall:
    pairs = enumerate(zip(concrete(x.shape), window, strict=True))
    source = tuple(range(n - s.stop, n - s.start) if d in dims else s for d, (n, s) in pairs)
    return WindowCall(node.op.run, [ValueWindow(x, source), dims])


def _cat(node: Node, _: int, window: Window, tensors: Sequence[Value], dim: int) -> WindowCall:
    parts, start, stop = [], window[dim].start, window[dim].stop
    for x in tensors:
        size = concrete(x.shape[dim])
        if span := _clipped(start, stop, size):
            parts.append(ValueWindow(x, replaced(window, dim, span)))
        start, stop = start - size, stop - size
    return WindowCall(lambda *pieces: torch.cat(pieces, dim), parts)


def _pad(node: Node, _: int, window: Window, x: Value, padding: Any, value: Any) -> WindowCall:
    source, margins = [], []
    for span, size, (before, _after) in zip(window, concrete(x.shape), padding, strict=True):
        source.append(inside := _clipped(span.start - before, span.stop - before, size))
        first = inside.start + before - span.start
        margins.append((first, len(span) - len(inside) - first))
    if not all(source):
        return WindowCall(ops.full.run, [shape_of(window), value, x.dtype, x.device])
    return WindowCall(node.op.run, [ValueWindow(x, tuple(source)), margins, value])


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements before and after a reshape."""
    i = j = 0
    while i < len(old) or j < len(new):
        k, n = min(i + 1, len(old)), min(j + 1, len(new))
        while (left := math.prod(old[i:k])) != (right := math.prod(new[j:n])):
            k, n = (k + 1, n) if left < right else (k, n + 1)
        yield slice(i, k), slice(j, n)
        i, j = k, n


def _reshape(node: Node, _: int, window: Window, x: Value, shape: Any) -> WindowCall:
    """Takes, of each run of dimensions, the consecutive elements that span the window."""
    old, source, strides = concrete(x.shape), list[range](), list[int]()
    offset = 0
    for before, after in _groups(old, shape):
        steps = dense_strides(shape[after])
        first, last = (
            sum(span[end] * step for span, step in zip(window[after], steps, strict=True))
            for end in (0, -1)
        )
        start, length = 0, 1
        for size, step in zip(old[before], dense_strides(old[before]), strict=True):
            ends = first // step % size, last // step % size + 1
            source.append(span := range(size) if length > 1 else range(*ends))
            start, length = start + span.start * step, length * len(span)
        strides = [*(stride * length for stride in strides), *steps]
        offset = offset * length + first - start

    def run(part: torch.Tensor) -> torch.Tensor:
        dense = part.contiguous()
        return dense.as_strided(shape_of(window), strides, int(dense.storage_offset()) + offset)

    return WindowCall(run, [ValueWindow(x, tuple(source))], hidden=count(tuple(source)))


def _take(node: Node, _: int, window: Window, x: Value, dim: int, index: Value) -> WindowCall:
    end = dim + index.ndim
    table = ValueWindow(x, (*window[:dim], whole(x)[dim], *window[end:]))
    # Unlike `index_select`, indexing never copies the table.
    return WindowCall(
        lambda t, i: t[(slice(None),) * dim + (i,)], [table, ValueWindow(index, window[dim:end])]
    )


def _gather(node: Node, _: int, window: Window, x: Value, dim: int, index: Value) -> WindowCall:
    table = ValueWindow(x, replaced(window, dim, whole(x)[dim]))
    return WindowCall(node.op.run, [table, dim, ValueWindow(index, window)])


def _linear(
    node: Node, _: int, window: Window, x: Value, weight: Value, bias: Any = None
) -> WindowCall:
    *rows, outputs = window
    return WindowCall(
        node.op.run, [_leading(x, *rows), *(_leading(t, outputs) for t in (weight, bias))]
    )


def _matmul(node: Node, _: int, window: Window, a: Value, b: Value) -> WindowCall:
    (*batch, rows, columns), depth = window, whole(a)[-1]
    parts = _broadcast(a, (*batch, rows, depth)), _broadcast(b, (*batch, depth, columns))
    broadcast = count((*batch, depth)) * max(len(rows), len(columns))
    return WindowCall(node.op.run, parts, hidden=broadcast)


def _embedding_backward(
    node: Node, _: int, window: Window, grad: Value, index: Value, rows: int, padding: int
) -> WindowCall:
    kept, columns = window

    def run(grads: torch.Tensor, places: torch.Tensor) -> Any:
        is_kept = (places >= kept.start) & (places < kept.stop) & (places != padding)
        moved = torch.where(is_kept, places - kept.start, len(kept))
        return node.op.run(grads, moved, len(kept) + 1, len(kept))[:-1]

    return WindowCall(run, [ValueWindow(grad, (*whole(grad)[:-1], columns)), _entire(index)])


def mask_position(attention: Node) -> int:
    """Among its arguments. The tensors with a row for each query or key come before it."""
    return 6 if attention.op is ops.attention_backward else 3


def _attention(node: Node, position: int, window: Window, *args: Any) -> WindowCall:
    """Takes whole heads: one batch entry's, and all the query heads that share a key head."""
    is_backward = node.op is ops.attention_backward
    tensors, settings = args[: mask_position(node)], args[mask_position(node) :]
    query, key, value = tensors[is_backward:][:3]
    result, is_of_keys = node.outputs[position], is_backward and position in (1, 2)
    queries = keys = window[: query.ndim - 2]
    if queries:
        sharing, heads = len(whole(query)[-3]) // len(whole(key)[-3]), queries[-1]
        if not is_of_keys:
            heads = range(heads.start // sharing, -(-heads.stop // sharing))
        keys = (*queries[:-1], heads)
        queries = (*queries[:-1], range(heads.start * sharing, heads.stop * sharing))
    first_key = 2 if is_backward else 1
    parts = [
        _leading(x, *(keys if at - first_key in (0, 1) else queries))
        for at, x in enumerate(tensors)
    ]
    scores = (*queries, whole(query)[-2], whole(key)[-2])
    leading = keys if is_of_keys else queries
    covers = (*leading, *whole(result)[len(leading) :])
    args = (*parts, *(_broadcast(each, scores) for each in settings))
    # Torch's flash kernel never holds the scores. They count all the same, to keep the work
    # small, until the window is down to one key head.
    is_flash = query.ndim == 4 and whole(query)[-1] == whole(value)[-1]
    is_flash &= not any(type(each) is Value for each in settings[1:]) and len(node.outputs) < 4
    return WindowCall(
        node.op.run, args, covers, 0 if is_flash and count(keys) == 1 else count(scores)
    )


def _in_groups(span: range, size: int, other: int, groups: int) -> tuple[range, range, int]:
    """Whole groups around `span` of `size` channels, their share of `other`, and their number."""
    if groups == 1:
        return span, range(other), 1
    each, others = size // groups, other // groups
    first, end = span.start // each, -(-span.stop // each)
    return range(first * each, end * each), range(first * others, end * others), end - first


def _convolution(
    node: Node, _: int, window: Window, x: Value, weight: Value, bias: Any, *settings: Any
) -> WindowCall:
    stride, padding, dilation, transposed, unpadded, groups = settings
    if transposed:
        return _transposed_convolution(node, window, x, weight, bias, settings)
    (images, filters, *pixels), shape, taps = window, concrete(x.shape), concrete(weight.shape)
    filters, channels, groups = _in_groups(filters, taps[0], shape[1], groups)
    source, margins = [], list[int]()
    for at, span in enumerate(pixels):
        start = span.start * stride[at] - padding[at]
        stop = start + (len(span) - 1) * stride[at] + (taps[at + 2] - 1) * dilation[at] + 1
        # At least one element, which negative margins cut off again if it is not needed.
        first = min(max(start, 0), shape[at + 2] - 1)
        source.append(range(first, max(min(stop, shape[at + 2]), first + 1)))
        margins[:0] = first - start, stop - source[-1].stop

    def run(part: torch.Tensor, *others: Any) -> Any:
        grown = F.pad(part, [max(n, 0) for n in margins])
        padded = F.pad(grown, [min(n, 0) for n in margins])
        return node.op.run(padded, *others, stride, unpadded, dilation, False, unpadded, groups)

    parts = (
        ValueWindow(x, (images, channels, *source)),
        _leading(weight, filters),
        _leading(bias, filters),
    )
    return WindowCall(run, parts, (images, filters, *pixels))


def _transposed_convolution(
    node: Node, window: Window, x: Value, weight: Value, bias: Any, settings: Sequence[Any]
) -> WindowCall:
    (*steps, groups), (_, everywhere, *pixels) = settings, whole(node.output)
    filters, channels, kept = _in_groups(window[1], len(everywhere), len(whole(x)[1]), groups)
    parts = (
        _leading(x, window[0], channels),
        _leading(weight, channels, filters if groups == 1 else whole(weight)[1]),
        _leading(bias, filters),
    )
    return WindowCall(node.op.run, (*parts, *steps, kept), (window[0], filters, *pixels))


def _convolution_backward(
    node: Node, position: int, window: Window, grad: Value, x: Value, weight: Value, *rest: Any
) -> WindowCall:
    (*settings, groups), needed = rest
    filters, channels, transposed = len(whole(grad)[1]), len(whole(x)[1]), settings[3]
    if is_for_x := needed[0] and position == 0:
        images = window[0]
        ins, outs, kept = _in_groups(window[1], channels, filters, groups)
    elif transposed:
        images = whole(x)[0]
        ins, outs, kept = _in_groups(window[0], channels, filters, groups)
        outs = window[1] if groups == 1 else outs
    else:
        images = whole(x)[0]
        outs, ins, kept = _in_groups(window[0], filters, channels, groups)
        ins = window[1] if groups == 1 else ins
    rows, columns = (ins, outs) if transposed else (outs, ins)
    parts: Any = (
        _leading(grad, images, outs),
        _leading(x, images, ins),
        _leading(weight, rows, columns if groups == 1 else whole(weight)[1]),
    )

    def run(*tensors: torch.Tensor) -> Any:
        return node.op.run(*tensors, (*settings, kept), (is_for_x, not is_for_x)) * 2

    return WindowCall(run, parts, parts[1 if is_for_x else 2].window)


def _max_pool(node: Node, position: int, window: Window, x: Value, *settings: Any) -> WindowCall:
    covers = (*window[:-2], *whole(node.outputs[position])[-2:])
    return WindowCall(node.op.run, [_leading(x, *window[:-2]), *settings], covers)


_RULES: dict[Operator, Callable[..., WindowCall]] = {
    ops.full: _full,
    ops.iota: _iota,
    ops.permute: _permute,
    ops.expand: _expand,
    ops.slice: _slice,
    ops.reshape: _reshape,
    ops.flip: _flip,
    ops.cat: _cat,
    ops.pad: _pad,
    ops.take: _take,
    ops.gather: _gather,
    ops.linear: _linear,
    int8_linear: _linear,
    ops.matmul: _matmul,
    ops.embedding_backward: _embedding_backward,
    ops.convolution: _convolution,
    ops.convolution_backward: _convolution_backward,
    max_pool2d_forward: _max_pool,
    **dict.fromkeys(ATTENTIONS, _attention),
}
