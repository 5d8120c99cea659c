"""Keeps the images between convolutions channels-last, which is how the kernels read and write.

Pointwise operations, views and copies tie values into groups that had better share a layout. A
convolution can change the layout, so each group is decided by itself. Results, and the operands of
every other operator, keep eager's layout: a random draw or `as_strided` depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from thunderlab import ops
from thunderlab.ir import (
    Builder,
    Kind,
    Node,
    Rewriter,
    Shape,
    TensorType,
    Trace,
    Value,
    emit,
    hint,
    map_values,
    rewired,
    surely_equal,
)
from thunderlab.ops.definition import Defined
from thunderlab.ops.layout import has_strides, layout_keywords, strides_with_innermost
from thunderlab.ops.opaque import Opaque
from thunderlab.ops.pooling import avg_pool2d_backward, max_pool2d_backward, max_pool2d_forward
from thunderlab.passes.aliasing import Owners

# The axes of a value that run along the channels. A group norm splits them in two.
Channels: TypeAlias = tuple[int, ...]

_MIN_CHANNELS = 16  # A loop along fewer would not fill a vector.
# For each element: a convolution transposing its input, or its result; a fused kernel doing so.
_READING_COST, _WRITING_COST, _MIXING_COST = 2, 1, 4
# A group norm walks each group's pixels in strides, which is slow once an image has more elements.
_CACHED_IMAGE = 1 << 20

_VIEWS = frozenset((ops.reshape, ops.permute, ops.expand, ops.slice))
_POOLS = frozenset((max_pool2d_forward, max_pool2d_backward, avg_pool2d_backward))
_COPIES = frozenset((ops.cat, ops.pad, ops.flip))
# Opaque operators whose CPU kernels take either layout, and answer in it.
_RESAMPLERS = frozenset(
    f"aten_{name}2d"
    for name in (
        *("avg_pool", "max_pool", "adaptive_avg_pool", "reflection_pad", "replication_pad"),
        *("upsample_nearest", "upsample_bilinear", "upsample_bicubic"),
    )
)


def channels_last(trace: Trace, wanted: Callable[[Node], bool]) -> Trace:
    """`wanted` tells the convolutions, and gradients of them, whose kernels gain by it."""
    convolutions = dict.fromkeys(filter(wanted, trace.nodes))
    if not convolutions:
        return trace
    chosen = _Grouping(trace, convolutions).chosen()
    if not chosen:
        return trace
    with _Relayout(trace, convolutions, chosen) as rewriter:
        for node in trace.nodes:
            rewriter.lay_out(node)
        return rewriter.finish(outputs=map_values(rewriter.as_in_eager, trace.outputs))


def _images(convolution: Node) -> list[tuple[Value, int]]:
    """With the cost of each being in another layout."""
    if convolution.op is ops.convolution:
        return [(convolution.args[0], _READING_COST), (convolution.output, _WRITING_COST)]
    grad, x, *_, (x_needed, _) = convolution.args
    written = [(convolution.outputs[0], _WRITING_COST)] if x_needed else []
    return [(grad, _READING_COST), (x, _WRITING_COST), *written]


def _resamples(node: Node) -> bool:
    return node.op in _POOLS or (type(node.op) is Opaque and node.op.name in _RESAMPLERS)


def _follows(node: Node) -> bool:
    """Whether its last operand decides on its result's layout."""
    return node.op in _VIEWS or _resamples(node)


def _ties_layouts(node: Node) -> bool:
    return node.op.kind is Kind.POINTWISE or node.op in _COPIES or _follows(node)


def _reads_any_layout(node: Node) -> bool:
    """Whether its result, and that result's layout, are the same for any."""
    return node.op.kind is Kind.REDUCTION or node.op is ops.linear or node.op is ops.matmul


def _is_innermost(value: Value, channels: Channels) -> bool:
    long = [axis for axis in channels if not surely_equal(value.shape[axis], 1)]
    return not long or hint(value.strides[long[-1]]) <= 1


def _is_slow_on_groups(node: Node, channels: Channels) -> bool:
    """Whether it sums split channels over a large image, or over the batch as in training."""
    if node.op.kind is not Kind.REDUCTION or len(channels) == 1:
        return False
    x, dims, _ = node.args
    return 0 in dims or hint(math.prod(x.shape[1:])) > _CACHED_IMAGE


def _reshaped(channels: Channels, shape: Shape, target: Shape) -> Channels | None:
    first, end = channels[0], channels[-1] + 1
    if channels != tuple(range(first, end)):
        return None
    counts = [math.prod(target[:axis]) for axis in range(len(target) + 1)]
    starts, ends = (
        [axis for axis, count in enumerate(counts) if surely_equal(count, math.prod(shape[:stop]))]
        for stop in (first, end)
    )
    return (tuple(range(starts[-1], ends[0])) or None) if starts and ends else None


def _carried(node: Node, channels: Channels, source: Value, target: Value) -> Channels | None:
    """Where the `channels` of `source` are in `target`. One is an operand, the other a result."""
    if node.op is ops.reshape:
        return _reshaped(channels, source.shape, target.shape)
    if node.op is ops.permute:
        order = node.args[1]
        is_forward = target.producer is node
        return tuple(order.index(axis) if is_forward else order[axis] for axis in channels)
    if _resamples(node):
        return channels if channels == (1,) and source.ndim == 4 else None
    if node.op is ops.slice or node.op in _COPIES:
        return channels
    added = target.ndim - source.ndim
    lines_up = all(
        axis + added >= 0 and surely_equal(source.shape[axis], target.shape[axis + added])
        for axis in channels
    )
    return tuple(axis + added for axis in channels) if lines_up else None


class _Grouping:
    """Finds the groups of values around the convolutions, and weighs each."""

    def __init__(self, trace: Trace, convolutions: dict[Node, None]) -> None:
        self.convolutions = convolutions
        self.users, self.returned = trace.users(), set(trace.outputs)
        self.producers = {value: node for node in trace.nodes for value in node.outputs}
        self.seen: set[Value] = set()
        self.gains: dict[Value, int] = {}
        for node in convolutions:
            for image, cost in _images(node):
                self.gains[image] = self.gains.get(image, 0) + cost

    def chosen(self) -> dict[Value, Channels]:
        found: dict[Value, Channels] = {}
        for image in self.gains:
            if image not in self.seen and hint(image.shape[1]) >= _MIN_CHANNELS:
                group = self.group_of(image)
                if sum(self.balance(value, group) for value in group) > 0:
                    found |= group
        return found

    def neighbours(self, value: Value) -> Iterator[tuple[Node, Value]]:
        if (producer := self.producers.get(value)) is not None and _ties_layouts(producer):
            yield from ((producer, operand) for operand in producer.inputs)
        for user in filter(_ties_layouts, self.users.get(value, ())):
            yield from ((user, result) for result in user.outputs)

    def group_of(self, image: Value) -> dict[Value, Channels]:
        group: dict[Value, Channels] = {image: (1,)}
        self.seen.add(image)
        waiting = [image]
        while waiting:
            value = waiting.pop()
            for node, other in self.neighbours(value):
                if other in self.seen or other.type is None:
                    continue
                channels = _carried(node, group[value], value, other)
                if channels and (other not in self.gains or channels == (1,)):
                    group[other] = channels
                    self.seen.add(other)
                    waiting.append(other)
        return group

    def can_change(self, value: Value, group: dict[Value, Channels]) -> bool:
        while (node := self.producers.get(value)) is not None and _follows(node):
            if (value := node.inputs[-1]) not in group:
                return False
        if node in self.convolutions:
            return value in self.gains
        return node is not None and _ties_layouts(node)

    def balance(self, value: Value, group: dict[Value, Channels]) -> int:
        """What it saves, or else costs, to have the group channels-last."""
        if _is_innermost(value, group[value]):
            return 0
        size = hint(value.numel)
        users = [
            user
            for user in self.users.get(value, ())
            if user not in self.convolutions and not _reads_any_layout(user)
        ]
        tied = [user for user in users if _ties_layouts(user) and user.outputs[0] in group]
        if not self.can_change(value, group):
            return -size * _MIXING_COST * (not all(map(_follows, tied)))
        is_copied_back = len(tied) < len(users) or value in self.returned
        slow = sum(_is_slow_on_groups(user, group[value]) for user in self.users.get(value, ()))
        return size * (self.gains.get(value, 0) - _MIXING_COST * (is_copied_back + slow))


class _Relayout(Rewriter):
    def __init__(
        self, trace: Trace, convolutions: dict[Node, None], chosen: dict[Value, Channels]
    ) -> None:
        super().__init__(trace, "channels last")
        self.convolutions, self.chosen = convolutions, chosen
        self.owners = Owners(trace.nodes)
        self.changed: set[Value] = set()  # old values that now lie otherwise in memory
        self.copies: dict[Value, Value] = {}

    def as_in_eager(self, value: Value) -> Value:
        """What stands for an old value, in its old layout. A view is one of such a copy."""
        views: list[Node] = []
        while value in self.changed and value not in self.copies and (node := value.producer):
            if node.op in _VIEWS:
                views.append(node)
                value = node.inputs[0]
                continue
            with self.replacing([], "eager's layout", node.origins):
                self.copies[value] = ops.clone(self.lookup(value), value.strides)
        result = self.copies.get(value, self.lookup(value))
        for view in reversed(views):
            with self.replacing([], "eager's layout", view.origins):
                result = emit(view.op, (result, *view.args[1:]), view.output.type)
            self.copies[view.output] = result
        return result

    def wanted_type(self, value: Value) -> TensorType:
        channels = self.chosen.get(value)
        if channels is None or _is_innermost(value, channels):
            return value.tensor_type
        return replace(value.tensor_type, strides=strides_with_innermost(value.shape, channels))

    def lay_out(self, node: Node) -> None:
        reads_changed = not self.changed.isdisjoint(node.inputs)
        if node in self.convolutions:
            images = dict(_images(node))
            types = [self.wanted_type(v) if v in images else v.tensor_type for v in node.outputs]
            self.retype(node, types, reads_changed)
        elif not (_ties_layouts(node) and node.outputs[0] in self.chosen):
            reads = self.lookup if _reads_any_layout(node) else self.as_in_eager
            self.adopt(node, rewired(node, reads))
        elif not _follows(node):
            self.lay_out_copy(node, reads_changed)
        elif reads_changed:
            self.retype(node, self.followed_types(node), reads_changed)
            self.changed.update(node.outputs)
        else:
            self.keep(node)

    def followed_types(self, node: Node) -> list[TensorType]:
        if not isinstance(node.op, Defined):
            return list(map(self.wanted_type, node.outputs))
        with Builder() as builder:
            node.op(*map_values(self.lookup, node.args))
        return [value.tensor_type for value in builder.nodes[-1].outputs]

    def lay_out_copy(self, node: Node, reads_changed: bool) -> None:
        """A clone goes if it would no longer rearrange anything. One of an input has to stay."""
        wanted = self.wanted_type(node.output)
        if node.op is ops.clone and self.owners[node.args[0]].producer is not None:
            source = self.lookup(node.args[0])
            if has_strides(source, wanted.strides):
                self.log([node], [], "its operand is laid out so already")
                self.bind(node.output, source)
                self.changed.add(node.output)
                return
        self.retype(node, [wanted], reads_changed)

    def retype(self, node: Node, types: Sequence[TensorType], reads_changed: bool) -> None:
        changed = [v for v, new in zip(node.outputs, types, strict=True) if new is not v.type]
        if not changed and not reads_changed:
            self.keep(node)
            return
        is_told = node.op is ops.clone or node in self.convolutions
        kwargs = layout_keywords(node, types) if is_told else node.kwargs
        outputs = [Value(new, v.name) for v, new in zip(node.outputs, types, strict=True)]
        args = map_values(self.lookup, node.args)
        self.adopt(
            node,
            Node(
                node.op,
                args,
                kwargs,
                outputs,
                unpacks=node.unpacks,
                origins=node.origins,
                id=node.id,
            ),
        )
        self.changed.update(changed)
