"""Tracks which of a region's loops run along each dimension of a value.

That is all the planner needs to know of an index: whether a value is read at the very point that
the region is working on, and along which loops it repeats.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from thunderlab import ops
from thunderlab.executors.fusion.size_symbols import is_one, same
from thunderlab.ir import Kind, Node, Shape, TensorType, Value, divides


class LoopVar:
    """One loop of a region or, if `shifted`, an index computed from its loops, as by a slice.

    It is refined in place: once it has `parts`, they stand for it, the slowest first.
    """

    __slots__ = ("parts", "shifted", "size")

    def __init__(self, size: int, shifted: bool = False) -> None:
        self.size = size
        self.shifted = shifted
        self.parts: tuple[LoopVar, ...] = ()

    def split(self, fast_size: int) -> tuple[LoopVar, ...]:
        self.parts = LoopVar(self.size // fast_size, self.shifted), LoopVar(fast_size, self.shifted)
        return self.parts


LoopVars: TypeAlias = tuple[LoopVar, ...]
Placement: TypeAlias = tuple[LoopVars, ...]  # for each dimension; one of size 1 has none


_PARTS, _SIZE = operator.attrgetter("parts"), operator.attrgetter("size")


def refined(loop_vars: Iterable[LoopVar]) -> LoopVars:
    found = tuple(loop_vars)
    if not any(map(_PARTS, found)):
        return found
    result, pending = [], list(found[::-1])
    while pending:
        loop_var = pending.pop()
        if loop_var.parts:
            pending += loop_var.parts[::-1]
        else:
            result.append(loop_var)
    return tuple(result)


def flatten(placement: Iterable[LoopVars]) -> LoopVars:
    return refined(sum(placement, ()))


def extent(loop_vars: Iterable[LoopVar]) -> int:
    return math.prod(map(_SIZE, loop_vars))


def fresh(shape: Iterable[int], shifted: bool = False) -> Placement:
    return tuple([() if is_one(size) else (LoopVar(size, shifted),) for size in shape])


def regroup(loop_vars: LoopVars, sizes: Sequence[int]) -> Placement | None:
    """Distribute `loop_vars` over dimensions of `sizes`, splitting some, or return None."""
    pending = list(refined(loop_vars))[::-1]
    placement = []
    for size in sizes:
        taken = []
        while not is_one(size):
            loop_var = pending.pop()
            if not divides(loop_var.size, size):
                if not divides(size, loop_var.size):
                    return None
                loop_var, rest = loop_var.split(loop_var.size // size)
                pending.append(rest)
            taken.append(loop_var)
            size //= loop_var.size
        placement.append(tuple(taken))
    return tuple(placement)


def pair_up(first: LoopVars, second: LoopVars) -> dict[LoopVar, LoopVar] | None:
    """Split two runs of loop variables over the same elements until they match one to one."""
    if regroup(first, [loop_var.size for loop_var in refined(second)]) is None:
        return None
    if regroup(second, [loop_var.size for loop_var in refined(first)]) is None:
        return None
    return dict(zip(refined(first), refined(second), strict=True))


def _reshaped(placement: Placement, shape: Shape, source: Shape) -> Placement:
    result: list[LoopVars] = []
    start = end = 0
    pending: list[int] = []
    for size in source:
        pending.append(size)
        while not divides(math.prod(pending), math.prod(shape[start:end])):
            end += 1
        if same(math.prod(shape[start:end]), math.prod(pending)):
            loop_vars = flatten(placement[start:end])
            result += regroup(loop_vars, pending) or fresh(pending, shifted=True)
            start, pending = end, []
    return tuple(result)


def _broadcast(placement: Placement, x: TensorType, result: TensorType) -> Placement:
    if x is result or (len(x.shape) == len(placement) and same(x.numel, result.numel)):
        return placement
    trailing = placement[len(placement) - len(x.shape) :]
    return tuple(
        [() if is_one(n) else loop_vars for loop_vars, n in zip(trailing, x.shape, strict=True)]
    )


def _where_sizes_agree(placement: Placement, shape: Shape, x: Value, *moved: int) -> Placement:
    shifted = fresh(x.shape, shifted=True)
    return tuple(
        placement[dim] if same(shape[dim], size) and dim not in moved else shifted[dim]
        for dim, size in enumerate(x.shape)
    )


def operand_placements(node: Node, placement: Placement) -> list[tuple[Value, Placement]]:
    """Where a node that combines no elements reads its inputs, if evaluated at `placement`."""
    op, result = node.op, node.outputs[0].tensor_type
    if op.kind in (Kind.POINTWISE, Kind.FACTORY) or op in (ops.expand, ops.detach):
        return [(x, _broadcast(placement, x.tensor_type, result)) for x in node.inputs]
    shape = result.shape
    if op in (ops.slice, ops.cat, ops.pad):
        return [(x, _where_sizes_agree(placement, shape, x)) for x in node.inputs]
    x, *options = node.args
    if op is ops.reshape or op.kind is Kind.REDUCTION:
        return [(x, _reshaped(placement, shape, x.shape))]
    if op is ops.permute:
        return [(x, tuple([placement[options[0].index(dim)] for dim in range(x.ndim)]))]
    if op is ops.flip:
        return [(x, _where_sizes_agree(placement, shape, x, *options[0]))]
    dim, index = options
    if op is ops.gather:
        return [(x, _where_sizes_agree(placement, shape, x, dim)), (index, placement)]
    end = dim + index.ndim
    taken = (*placement[:dim], *fresh([x.shape[dim]], shifted=True), *placement[end:])
    return [(x, taken), (index, placement[dim:end])]
