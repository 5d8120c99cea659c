"""Turns a region into a loop nest, by asking each output for its element at the loops' position."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from thunderlab import ops
from thunderlab.executors.fusion.groups import is_reduction
from thunderlab.executors.fusion.indices import (
    ZERO,
    SplitWanted,
    Steps,
    bounds,
    index_of,
    last_offset,
)
from thunderlab.executors.fusion.loops import (
    Clamp,
    Constant,
    Index,
    Load,
    LoopNest,
    Position,
    Reduce,
    Step,
    Store,
)
from thunderlab.executors.fusion.ordering import arranged
from thunderlab.executors.fusion.regions import Region
from thunderlab.executors.fusion.spans import Placement, flatten, refined
from thunderlab.ir import Kind, Node, Shape, TensorType, Value, dense_strides

_HALF = (torch.float16, torch.bfloat16)

Point: TypeAlias = tuple[Index, ...]


class _Element(NamedTuple):
    """Where `guard` is false, `point` may lie outside the value, and the result is not used."""

    value: Value
    point: Point
    guard: Step


# A rule yields each element that it needs, and is sent its step. Regions are too deep to recurse.
Rule: TypeAlias = Generator[_Element, Step, Step]


def lower(region: Region) -> LoopNest:
    while True:
        lowering = _Lowering(region)
        try:
            return arranged(lowering.nest(), lowering.steps)
        except SplitWanted as wanted:
            (span,) = (span for span, axis in lowering.axes.items() if axis is wanted.axis)
            span.split(wanted.fast_size)


def _replaced(point: Point, dim: int, index: Index, count: int = 1) -> Point:
    return (*point[:dim], index, *point[dim + count :])


def _stored_type(value: Value) -> TensorType:
    """Its own type, unless that is a layout with gaps or overlaps."""
    dense = dense_strides(value.shape, like=value.strides)
    if all(a == b or n == 1 for a, b, n in zip(dense, value.strides, value.shape, strict=True)):
        return value.tensor_type
    return TensorType(value.shape, value.dtype, value.device, dense)


class _Lowering:
    def __init__(self, region: Region) -> None:
        self.trace, self.group = region.trace, region.group
        self.steps = Steps()
        self.always = self.steps.constant(torch.bool, True)
        self.axes = {span: self.steps.axis(span.size) for span in refined(self.group.spans)}
        self.rows = set(self.axes if self.group.rows is None else refined(self.group.rows))
        self.inner = tuple([axis for span, axis in self.axes.items() if span not in self.rows])
        self.producers = {node.output: node for node in self.trace.nodes}
        self.known: dict[_Element, Step] = {}

    def nest(self) -> LoopNest:
        outputs = [value for value in self.trace.outputs if value is not None]
        stores = [self.store(number, value) for number, value in enumerate(outputs)]
        checks = [self.check(node) for node in self.trace.nodes if node.op.may_raise]
        return LoopNest(
            tuple([value.tensor_type for value in self.trace.inputs]),
            tuple(map(_stored_type, outputs)),
            tuple([axis for span, axis in self.axes.items() if span in self.rows]),
            self.inner,
            (),
            tuple(stores),
            tuple(dict.fromkeys(checks)),
        )

    def point(self, placement: Placement) -> Point:
        point = []
        for spans in map(refined, placement):
            indices = [index_of(self.axes[span]) for span in spans]
            point.append(self.offset(indices, dense_strides([span.size for span in spans])))
        return tuple(point)

    def offset(self, point: Sequence[Index], strides: Sequence[int]) -> Index:
        return self.steps.combine(zip(point, strides, strict=True))

    def store(self, number: int, value: Value) -> Store:
        node = self.producers[value]
        placement = self.group.anchors[node]
        point, spans = self.point(placement), set(flatten(placement))
        index = self.offset(point, _stored_type(value).strides)
        if not is_reduction(node) or spans == self.rows:
            step = self.evaluate(_Element(value, point, self.always))
            return Store(number, index, step, per_row=spans == self.rows)
        op: Any = node.op.name
        step = self.widened(self.evaluate(self.reduced_element(node)))
        if not spans and set(flatten(self.group.reductions[node])) != self.rows:
            step = self.steps.make(Reduce, step.dtype, op, step, self.inner)
        return Store(number, index, step, per_row=not spans, total=op)

    def check(self, node: Node) -> Step:
        x, dim, index = node.args
        point = self.point(self.group.anchors[node])
        if node.op is ops.take:
            point = point[dim : dim + index.ndim]
        steps = self.steps
        position = steps.cast(self.evaluate(_Element(index, point, self.always)), torch.int64)
        under = steps.apply("lt", torch.bool, position, steps.constant(torch.int64, 0))
        over = steps.apply("ge", torch.bool, position, steps.constant(torch.int64, x.shape[dim]))
        return steps.apply("bitwise_or", torch.bool, under, over)

    def evaluate(self, wanted: _Element) -> Step:
        pending = [(wanted, self.rule(wanted))]
        answer: Any = None
        while pending:
            element, rule = pending[-1]
            try:
                value, point, guard = rule.send(answer)
            except StopIteration as finished:
                answer = self.known[element] = finished.value
                pending.pop()
                continue
            trailing = zip(point[len(point) - value.ndim :], value.shape, strict=True)
            needed = _Element(value, tuple([i if n > 1 else ZERO for i, n in trailing]), guard)
            if (answer := self.known.get(needed)) is None:
                pending.append((needed, self.rule(needed)))
        return answer  # type: ignore[no-any-return]

    def rule(self, element: _Element) -> Rule:
        value, point, guard = element
        node, steps = self.producers.get(value), self.steps
        if node is None:
            return self.load(element)
        if node.op is ops.full:
            return steps.constant(value.dtype, ops.pointwise.rounded_to(value.dtype, node.args[1]))
        if node.op is ops.iota:
            return steps.cast(steps.make(Position, torch.int64, point[0]), value.dtype)
        if node.op is ops.cat:
            return (yield from self.cat(node, point, guard))
        if node.op is ops.pad:
            return (yield from self.pad(node, point, guard))
        if node.op in (ops.take, ops.gather):
            return (yield from self.indexed(node, point, guard))
        if node.op.kind is Kind.REDUCTION:
            return (yield from self.reduction(node, point, guard))
        if node.op.kind is Kind.POINTWISE and node.op is not ops.clone:
            return (yield from self.pointwise(node, point, guard))
        return (yield _Element(node.args[0], self.moved(node, point), guard))

    def load(self, element: _Element) -> Step:
        value, point, guard = element
        index = self.offset(point, value.strides)
        low, high = bounds(index)
        is_safe = guard is self.always or (low >= 0 and high <= last_offset(value.tensor_type))
        number = self.trace.inputs.index(value)
        return self.steps.make(Load, value.dtype, index, number, None if is_safe else guard)

    def moved(self, node: Node, point: Point) -> Point:
        """Where a view, a flip or a copy finds the element at `point`."""
        x, *options = node.args
        combine = self.steps.combine
        if node.op is ops.reshape:
            return self.reshaped(point, node.output.shape, x.shape)
        if node.op is ops.permute:
            return tuple([point[options[0].index(dim)] for dim in range(x.ndim)])
        if node.op is ops.slice:
            dim, start, _, step = options
            return _replaced(point, dim, combine([(point[dim], step)], start))
        if node.op is ops.flip:
            for dim in options[0]:
                point = _replaced(point, dim, combine([(point[dim], -1)], x.shape[dim] - 1))
        return point

    def reshaped(self, point: Point, shape: Shape, source: Shape) -> Point:
        """Each run of dimensions with equal products is done apart, to keep divisions local."""
        result: list[Index] = []
        remaining = list(zip(point, shape, strict=True))
        flat, available = ZERO, 1
        for size in reversed(source):
            while available % size:
                index, count = remaining.pop()
                flat = self.steps.combine([(flat, 1), (index, available)])
                available *= count
            available //= size
            if size == 1:
                index = ZERO
            elif available == 1:
                flat, index = ZERO, flat
            else:
                flat, index = self.steps.divide(flat, size)
            result.append(index)
        return tuple(reversed(result))

    def pointwise(self, node: Node, point: Point, guard: Step) -> Rule:
        if node.op is ops.cast:
            operand = yield _Element(node.args[0], point, guard)
            return self.steps.apply("cast", node.output.dtype, operand)
        number_dtype = node.output.dtype if node.op is ops.where else node.inputs[0].dtype
        operands = []
        for argument in node.args:
            if type(argument) is Value:
                operands.append((yield _Element(argument, point, guard)))
            else:
                operands.append(self.steps.constant(number_dtype, argument))
        return self.steps.apply(node.op.name, node.output.dtype, *operands)

    def widened(self, step: Step) -> Step:
        return self.steps.cast(step, torch.float32) if step.dtype in _HALF else step

    def reduced_element(self, node: Node) -> _Element:
        return _Element(node.args[0], self.point(self.group.reductions[node]), self.always)

    def reduction(self, node: Node, point: Point, guard: Step) -> Rule:
        x, steps = node.args[0], self.steps
        if not is_reduction(node):
            step = yield _Element(x, self.reshaped(point, node.output.shape, x.shape), guard)
            if node.op is not ops.sum or not x.dtype.is_floating_point:
                return step
            return steps.apply("add", x.dtype, step, steps.constant(x.dtype, 0.0))  # -0.0 sums to 0
        # The planner admits a reduction only where it is read at the row that is being worked on.
        step = self.widened((yield self.reduced_element(node)))
        return steps.cast(steps.make(Reduce, step.dtype, node.op.name, step, self.inner), x.dtype)

    def inside(self, index: Index, start: int, size: int) -> tuple[Index, Step]:
        """`index` counted from `start`, and whether that is in [0, size)."""
        steps = self.steps
        reached = steps.negation(steps.below(index, start))
        within = steps.both(reached, steps.below(index, start + size))
        return steps.combine([(index, 1)], -start), within

    def cat(self, node: Node, point: Point, guard: Step) -> Rule:
        tensors, dim = node.args
        starts = itertools.accumulate([x.shape[dim] for x in tensors], initial=0)
        result = None
        for x, start in reversed(list(zip(tensors, starts, strict=False))):
            index, within = self.inside(point[dim], start, x.shape[dim])
            if not isinstance(within, Constant) or within.value:
                there = _replaced(point, dim, index)
                part = yield _Element(x, there, self.steps.both(guard, within))
                before_end = self.steps.below(point[dim], start + x.shape[dim])
                result = part if result is None else self.steps.select(before_end, part, result)
        return result or self.steps.constant(node.output.dtype, 0)

    def pad(self, node: Node, point: Point, guard: Step) -> Rule:
        x, padding, number = node.args
        filler = self.steps.constant(x.dtype, ops.pointwise.rounded_to(x.dtype, number))
        within = self.always
        for dim, (before, after) in enumerate(padding):
            if before or after:
                index, condition = self.inside(point[dim], before, x.shape[dim])
                point, within = _replaced(point, dim, index), self.steps.both(within, condition)
        if isinstance(within, Constant) and not within.value:
            return filler
        inside = yield _Element(x, point, self.steps.both(guard, within))
        return self.steps.select(within, inside, filler)

    def indexed(self, node: Node, point: Point, guard: Step) -> Rule:
        x, dim, index = node.args
        is_take = node.op is ops.take
        count = index.ndim if is_take else 1
        position = yield _Element(index, point[dim : dim + count] if is_take else point, guard)
        clamped = self.steps.make(Clamp, torch.int64, position, x.shape[dim])
        return (yield _Element(x, _replaced(point, dim, index_of(clamped), count), guard))
