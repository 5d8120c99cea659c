"""The loop-level description of a region, from which the C and Triton writers work.

A `LoopNest` means:

    for each point of the `outer` axes (a "row"; rows are independent):
        for each point of the `inner` axes:
            evaluate the steps, and make the stores and checks

A step is one scalar, and a function of the axes in its `axes`. A `Reduce` combines its operand over
all the inner axes, so what reads it needs a later pass over the row: `depth` counts those passes.
Without inner axes the nest is pointwise. Views are gone: they became index arithmetic. Axes come
in memory order, the fastest last, and none has size 1.

Any size, factor, offset, divisor or limit may be a `SymExpr` in the symbols of `sizes`. Such an
axis may have a single point at run time. The inner axes of a nest with totals are never symbolic,
unless the totals are `per_row`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

from thunderlab.executors.fusion.size_symbols import KernelSizes
from thunderlab.ir import Scalar, TensorType

Combine: TypeAlias = Literal["sum", "amax", "amin"]


@dataclass(eq=False)
class Step:
    """Identity is the object: equal steps of a nest are one object."""

    dtype: torch.dtype
    axes: frozenset[Axis] = field(init=False, repr=False)
    depth: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.axes = frozenset().union(*(step.axes for step in self.reads))
        self.depth = max((step.depth for step in self.reads), default=0)

    @property
    def reads(self) -> tuple[Step, ...]:
        """The steps that this one is computed from."""
        return ()


@dataclass(eq=False)
class Axis(Step):
    """A loop's int64 counter, from 0 to `size` - 1."""

    size: int

    def __post_init__(self) -> None:
        self.axes, self.depth = frozenset((self,)), 0


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@dataclass(frozen=True)
class Index:
    """`offset` + the sum of step * factor. Each step is an `Axis`, a `Divide` or a `Clamp`."""

    terms: tuple[tuple[Step, int], ...] = ()
    offset: int = 0

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for step, _ in self.terms)

    def factor(self, step: Step) -> int:
        return next((factor for term, factor in self.terms if term is step), 0)


@dataclass(eq=False)
class Constant(Step):
    """For a half-precision `dtype`, `value` is to be held in float32 without more rounding."""

    value: Scalar


@dataclass(eq=False)
class Parameter(Step):
    """Entry `number` of the nest's `numbers`: a `Constant` that the kernel is passed."""

    number: int


@dataclass(eq=False)
class IndexStep(Step):
    index: Index

    @property
    def reads(self) -> tuple[Step, ...]:
        return self.index.steps


@dataclass(eq=False)
class Position(IndexStep):
    """`index` as an int64 value. A symbolic operand is one without terms, and then a cast."""


@dataclass(eq=False)
class Divide(IndexStep):
    """`index // divisor`, or `index % divisor` if `remainder`. `index` is never negative."""

    divisor: int
    remainder: bool


@dataclass(eq=False)
class Below(IndexStep):
    """The bool `index < limit`, which selects among the parts of a cat or pad."""

    limit: int


@dataclass(eq=False)
class Load(IndexStep):
    """Element `index` of input number `input`, counted from its entry in the nest's `starts`.

    Where the bool `guard` is false the address may be out of bounds and must not be read. Any
    value will do there.
    """

    input: int
    guard: Step | None

    @property
    def reads(self) -> tuple[Step, ...]:
        return self.index.steps if self.guard is None else (*self.index.steps, self.guard)


@dataclass(eq=False)
class Clamp(Step):
    """The integer `operand` as an int64 if it is in [0, `size`), else 0: safe to index with."""

    operand: Step
    size: int

    @property
    def reads(self) -> tuple[Step, ...]:
        return (self.operand,)


@dataclass(eq=False)
class Apply(Step):
    """The pointwise primitive named `op` ("add", "where", ...). "cast" converts to `dtype`.

    Operands share one dtype, but for the condition of "where", and for a symbolic number in
    half-precision arithmetic, which is a float32. There is no "clone".
    """

    op: str
    operands: tuple[Step, ...]

    @property
    def reads(self) -> tuple[Step, ...]:
        return self.operands


@dataclass(eq=False)
class Reduce(Step):
    """`operand` combined over every point of the inner axes, even those it does not vary with."""

    op: Combine
    operand: Step
    over: tuple[Axis, ...]

    def __post_init__(self) -> None:
        self.axes = self.operand.axes.difference(self.over)
        self.depth = self.operand.depth + 1

    @property
    def reads(self) -> tuple[Step, ...]:
        return (self.operand,)


@dataclass(frozen=True)
class Store:
    """Writes `value` to element `index` of output number `output`.

    It is made once for each row if `per_row`, else at each point. With `total`, the values of all
    rows are combined, and `index` has no outer axis: a bias gradient, or a sum of everything.
    """

    output: int
    index: Index
    value: Step
    per_row: bool
    total: Combine | None = None


@dataclass(frozen=True)
class LoopNest:
    """`inputs` and `outputs` match the region's, with the strides that the indices assume.

    `steps` lists every step but the axes, each after those that it reads. `checks` are bools: if
    one is true anywhere, an index was out of range and the call must raise. `starts` says,
    by input, how many elements past its data pointer the indices begin, where that is not 0.
    A kernel takes those and the `numbers` as parameters.
    """

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    checks: tuple[Step, ...]
    sizes: KernelSizes = field(default_factory=KernelSizes)
    starts: dict[int, int] = field(default_factory=dict)
    numbers: tuple[Scalar, ...] = ()
