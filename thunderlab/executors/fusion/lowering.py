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
    StepBuilder,
    bounds,
    index_of,
    last_offset,
)
from thunderlab.executors.fusion.loop_vars import Placement, flatten, refined
from thunderlab.executors.fusion.loops import (
    Clamp,
    Constant,
    Index,
    Load,
    LoopNest,
    Parameter,
    Position,
    Reduce,
    Step,
    Store,
)
from thunderlab.executors.fusion.ordering import arranged
from thunderlab.executors.fusion.regions import Argument, Region
from thunderlab.executors.fusion.size_symbols import KernelSizes, is_one, typical
from thunderlab.ir import (
    Kind,
    Node,
    Scalar,
    Shape,
    TensorType,
    Value,
    dense_strides,
    divides,
    is_symbolic,
    surely_at_most,
)

_HALF = (torch.float16, torch.bfloat16)

Point: TypeAlias = tuple[Index, ...]


class _Element(NamedTuple):
    """Where `guard` is false, `point` may lie outside the value, and the result is not used."""

    value: Value
    point: Point
    guard: Step


# A rule yields each element that it needs, and is sent its step. Regions are too deep to recurse.
Rule: TypeAlias = Generator[_Element, Step, Step]


def lower(region: Region, parameters: Sequence[Argument] = ()) -> LoopNest:
    """The numbers at `parameters` are left for the caller to put in the nest's `numbers`."""
    sizes = KernelSizes(region.symbols)
    values = [*region.trace.inputs, *(node.output for node in region.trace.nodes)]
    types = {value: sizes.own(value.tensor_type) for value in values}
    for size in dict.fromkeys(size for each in types.values() for size in each.shape):
        sizes.assume(size - 1)
    while True:
        lowering = _Lowering(region, sizes, types, parameters)
        try:
            return arranged(lowering.nest(), lowering.steps)
        except SplitWanted as wanted:
            (loop_var,) = (
                loop_var for loop_var, axis in lowering.axes.items() if axis is wanted.axis
            )
            loop_var.split(sizes.original(wanted.fast_size))


def _replaced(point: Point, dim: int, index: Index, count: int = 1) -> Point:
    return (*point[:dim], index, *point[dim + count :])


def _stored_type(value: TensorType) -> TensorType:
    """Its own type, unless that is a layout with gaps or overlaps."""
    dense = dense_strides(value.shape, like=[typical(stride) for stride in value.strides])
    if all(a == b or n == 1 for a, b, n in zip(dense, value.strides, value.shape, strict=True)):
        return value
    return TensorType(value.shape, value.dtype, value.device, dense)


class _Lowering:
    def __init__(
        self,
        region: Region,
        sizes: KernelSizes,
        types: dict[Value, TensorType],
        parameters: Sequence[Argument],
    ) -> None:
        self.trace, self.group = region.trace, region.group
        self.sizes, self.types = sizes, types
        self.parameters = {argument: number for number, argument in enumerate(parameters)}
        self.steps = StepBuilder()
        self.always = self.steps.constant(torch.bool, True)
        self.axes = {
            loop_var: self.steps.axis(sizes.own(loop_var.size))
            for loop_var in refined(self.group.loop_vars)
        }
        self.rows = set(self.axes if self.group.rows is None else refined(self.group.rows))
        self.inner = tuple(
            [axis for loop_var, axis in self.axes.items() if loop_var not in self.rows]
        )
        self.producers = {node.output: node for node in self.trace.nodes}
        self.known: dict[_Element, Step] = {}

    def nest(self) -> LoopNest:
        outputs = [value for value in self.trace.outputs if value is not None]
        stores = [self.store(number, value) for number, value in enumerate(outputs)]
        checks = [self.check(node) for node in self.trace.nodes if node.op.may_raise]
        return LoopNest(
            tuple([self.types[value] for value in self.trace.inputs]),
            tuple([_stored_type(self.types[value]) for value in outputs]),
            tuple([axis for loop_var, axis in self.axes.items() if loop_var in self.rows]),
            self.inner,
            (),
            tuple(stores),
            tuple(dict.fromkeys(checks)),
            self.sizes,
        )

    def shape(self, value: Value) -> Shape:
        return self.types[value].shape

    def number(self, dtype: torch.dtype, number: Scalar, *, rounded: bool = False) -> Step:
        """A symbolic one is still to be converted to `dtype`, and perhaps `rounded` to it."""
        if not is_symbolic(number):
            return self.steps.constant(dtype, number)
        size: Any = self.sizes.own(number)
        self.sizes.assume_64_bits(size)
        integer = self.steps.make(Position, torch.int64, Index((), size))
        return self.steps.cast(integer, torch.float32 if dtype in _HALF and not rounded else dtype)

    def parameter(self, node: Node, position: int, dtype: torch.dtype) -> Step | None:
        number = self.parameters.get(Argument(node, position))
        return None if number is None else self.steps.make(Parameter, dtype, number)

    def filler(self, dtype: torch.dtype, number: Scalar) -> Step:
        number = number if is_symbolic(number) else ops.pointwise.rounded_to(dtype, number)
        return self.number(dtype, number, rounded=True)

    def point(self, placement: Placement) -> Point:
        point = []
        for loop_vars in map(refined, placement):
            axes = [self.axes[loop_var] for loop_var in loop_vars]
            strides = dense_strides([axis.size for axis in axes])
            point.append(self.offset([index_of(axis) for axis in axes], strides))
        return tuple(point)

    def offset(self, point: Sequence[Index], strides: Sequence[int]) -> Index:
        return self.steps.combine(zip(point, strides, strict=True))

    def store(self, number: int, value: Value) -> Store:
        node = self.producers[value]
        placement = self.group.anchors[node]
        point, loop_vars = self.point(placement), set(flatten(placement))
        index = self.offset(point, _stored_type(self.types[value]).strides)
        if not is_reduction(node) or loop_vars == self.rows:
            step = self.evaluate(_Element(value, point, self.always))
            return Store(number, index, step, per_row=loop_vars == self.rows)
        op: Any = node.op.name
        step = self.widened(self.evaluate(self.reduced_element(node)))
        if not loop_vars and set(flatten(self.group.reductions[node])) != self.rows:
            step = self.steps.make(Reduce, step.dtype, op, step, self.inner)
        return Store(number, index, step, per_row=not loop_vars, total=op)

    def check(self, node: Node) -> Step:
        x, dim, index = node.args
        point = self.point(self.group.anchors[node])
        if node.op is ops.take:
            point = point[dim : dim + index.ndim]
        steps = self.steps
        position = steps.cast(self.evaluate(_Element(index, point, self.always)), torch.int64)
        under = steps.apply("lt", torch.bool, position, steps.constant(torch.int64, 0))
        over = steps.apply("ge", torch.bool, position, self.number(torch.int64, x.shape[dim]))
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
            needed = _Element(value, tuple([ZERO if is_one(n) else i for i, n in trailing]), guard)
            if (answer := self.known.get(needed)) is None:
                pending.append((needed, self.rule(needed)))
        return answer  # type: ignore[no-any-return]

    def rule(self, element: _Element) -> Rule:
        value, point, guard = element
        node, steps = self.producers.get(value), self.steps
        if node is None:
            return self.load(element)
        if node.op is ops.full:
            return self.parameter(node, 1, value.dtype) or self.filler(value.dtype, node.args[1])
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
        index = self.offset(point, self.types[value].strides)
        is_safe = guard is self.always
        if not is_safe:
            low, high = bounds(index)
            is_safe = surely_at_most(0, low) and surely_at_most(
                high, last_offset(self.types[value])
            )
        number = self.trace.inputs.index(value)
        return self.steps.make(Load, value.dtype, index, number, None if is_safe else guard)

    def moved(self, node: Node, point: Point) -> Point:
        """Where a view, a flip or a copy finds the element at `point`."""
        x, *options = self.sizes.own(node.args)
        combine = self.steps.combine
        if node.op is ops.reshape:
            return self.reshaped(point, node.output, x)
        if node.op is ops.permute:
            return tuple([point[options[0].index(dim)] for dim in range(x.ndim)])
        if node.op is ops.slice:
            dim, start, _, step = options
            return _replaced(point, dim, combine([(point[dim], step)], start))
        if node.op is ops.flip:
            for dim in options[0]:
                point = _replaced(point, dim, combine([(point[dim], -1)], self.shape(x)[dim] - 1))
        return point

    def reshaped(self, point: Point, value: Value, source: Value) -> Point:
        """Each run of dimensions with equal products is done apart, to keep divisions local."""
        result: list[Index] = []
        remaining = list(zip(point, self.shape(value), strict=True))
        flat, available = ZERO, 1
        for size in reversed(self.shape(source)):
            while not divides(size, available):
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
        for position, argument in enumerate(node.args):
            if type(argument) is Value:
                operands.append((yield _Element(argument, point, guard)))
            elif parameter := self.parameter(node, position, number_dtype):
                operands.append(parameter)
            else:
                rounded = ops.pointwise.rounds_number(node.op.name, position, node.output.device)
                operands.append(self.number(number_dtype, argument, rounded=rounded))
        return self.steps.apply(node.op.name, node.output.dtype, *operands)

    def widened(self, step: Step) -> Step:
        return self.steps.cast(step, torch.float32) if step.dtype in _HALF else step

    def reduced_element(self, node: Node) -> _Element:
        return _Element(node.args[0], self.point(self.group.reductions[node]), self.always)

    def reduction(self, node: Node, point: Point, guard: Step) -> Rule:
        x, steps = node.args[0], self.steps
        if not is_reduction(node):
            step = yield _Element(x, self.reshaped(point, node.output, x), guard)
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
        sizes = [self.shape(x)[dim] for x in tensors]
        starts = itertools.accumulate(sizes, initial=0)
        result = None
        for x, size, start in reversed(list(zip(tensors, sizes, starts, strict=False))):
            index, within = self.inside(point[dim], start, size)
            if not isinstance(within, Constant) or within.value:
                there = _replaced(point, dim, index)
                part = yield _Element(x, there, self.steps.both(guard, within))
                before_end = self.steps.below(point[dim], start + size)
                result = part if result is None else self.steps.select(before_end, part, result)
        return result or self.steps.constant(node.output.dtype, 0)

    def pad(self, node: Node, point: Point, guard: Step) -> Rule:
        x, padding, number = node.args
        filler = self.filler(x.dtype, number)
        within = self.always
        for dim, (before, after) in enumerate(self.sizes.own(padding)):
            if before or after:
                index, condition = self.inside(point[dim], before, self.shape(x)[dim])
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
        clamped = self.steps.make(Clamp, torch.int64, position, self.shape(x)[dim])
        return (yield _Element(x, _replaced(point, dim, index_of(clamped), count), guard))
