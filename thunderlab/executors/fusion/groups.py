"""A region while the planner grows it, and the rules for what fits in one loop nest.

Each method that may refuse returns its reason, in words for the user, and then has changed nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from thunderlab import ops
from thunderlab.executors.fusion.loop_vars import (
    LoopVars,
    Placement,
    extent,
    flatten,
    fresh,
    pair_up,
    refined,
    regroup,
)
from thunderlab.executors.fusion.size_symbols import is_one, may_exceed, same, typical
from thunderlab.ir import Kind, Node, Shape, Value, is_symbolic

# Larger kernels take long to build, and run out of registers.
_MAX_EVALUATIONS = 320
_MAX_OUTPUTS = 12
_MAX_REPEATS = 4
_WORTH_THREADS = 1 << 15
_NARROW_ROW = 8192
_MANY_ROWS = 256
_BEYOND_THE_CACHE = 3 << 18
COSTLY = frozenset((
    "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "pow"
))  # fmt: skip

FULL = "the region is as large as one kernel should be"


def is_reduction(node: Node) -> bool:
    """Reducing single elements is a copy."""
    return node.op.kind is Kind.REDUCTION and not same(node.output.numel, node.args[0].numel)


def _sums_columns(node: Node) -> bool:
    """Whether a reduction is best done by adding whole rows to a running total."""
    x, dims, _ = node.args
    columns = node.output.numel
    if is_symbolic(columns):
        return False  # each task would need a running total of unknown length
    strides = [(typical(x.strides[d]), d in dims) for d in range(x.ndim) if not is_one(x.shape[d])]
    is_reduced = [reduced for _, reduced in sorted(strides)]
    reduces_slowest = is_reduced == sorted(is_reduced)
    rows = typical(x.numel // columns)
    return reduces_slowest and (columns <= _NARROW_ROW or rows >= _MANY_ROWS)


def _is_too_tall(node: Node) -> bool:
    """Whether a CPU would wait for memory if it summed one strip of columns at a time."""
    size, columns = typical(node.args[0].numel), typical(node.output.numel)
    is_tall = size >= max(_BEYOND_THE_CACHE, _MANY_ROWS * columns)
    return is_tall and node.output.device.type == "cpu"


def pads_outer_axes(node: Node) -> bool:
    """Such a pad, as that of a channels-last pooling, costs nothing in the innermost loop.

    Along symbolic sizes, too many of its conditions would stay open.
    """
    if node.op is not ops.pad or any(map(is_symbolic, node.output.shape[1:])):
        return False
    x, margins, _ = node.args
    fastest = _slowest_first(x, [dim for dim in range(x.ndim) if not is_one(x.shape[dim])])[-1:]
    return any(all(same(margin, 0) for margin in margins[dim]) for dim in fastest)


def _slowest_first(x: Value, dims: Iterable[int]) -> list[int]:
    return sorted(dims, key=lambda dim: -typical(x.strides[dim]))


def _in_memory_order(placement: Placement, x: Value) -> LoopVars:
    return flatten(placement[dim] for dim in _slowest_first(x, range(x.ndim)))


def _operand_placement(node: Node, kept: Placement, reduced: Placement) -> Placement:
    x, dims, keepdim = node.args
    kept_dims = iter(
        [loop_vars for dim, loop_vars in enumerate(kept) if not (keepdim and dim in dims)]
    )
    reduced_dims = iter(reduced)
    return tuple([next(reduced_dims if dim in dims else kept_dims) for dim in range(x.ndim)])


def _reduced_sizes(node: Node) -> list[int]:
    x, dims, _ = node.args
    return [x.shape[dim] for dim in dims]


class FusionGroup:
    """`loop_vars` are its loops. Once something is computed per row, `rows` are the outer ones.

    `anchors` say where each output and each bounds check is evaluated, and `reductions` where each
    reduction reads its operand. The planner's clock runs backwards through the program: `time` is
    when the group runs, or None while it may still move earlier; `needed` is when its first reader
    runs.
    """

    def __init__(self, root: Node, epoch: int, totals: bool) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.evaluations = 0
        self.anchors: dict[Node, Placement] = {}
        self.reductions: dict[Node, Placement] = {}
        self.last_read: dict[Shape, Placement] = {}
        self.rows: LoopVars | None = None
        self.epoch, self.totals = epoch, totals
        self.time: int | None = None
        self.needed = 0
        self.first_offset = self.last_offset = 0  # see `Reach`
        self.merged_into: FusionGroup | None = None

        placement = self.anchors[root] = fresh(root.output.shape)
        self.loop_vars = _in_memory_order(placement, root.output)
        if is_reduction(root):
            reduced = fresh(_reduced_sizes(root))
            self.reductions[root] = _operand_placement(root, placement, reduced)
            self.loop_vars = _in_memory_order(self.reductions[root], root.args[0])
            if not (totals and _sums_columns(root)):
                self.rows = flatten(placement)
            elif root.output.numel > 1:
                self.rows = flatten(reduced)

    def current(self) -> FusionGroup:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    def _covers(self, loop_vars: LoopVars) -> bool:
        return same(extent(loop_vars), extent(self.loop_vars)) and not any(
            loop_var.shifted for loop_var in loop_vars
        )

    def _takes_rows(self, loop_vars: LoopVars) -> bool:
        if self.rows is not None:
            return set(loop_vars) == set(refined(self.rows))
        # A single row is a single thread's work.
        is_parallel = bool(loop_vars) or not may_exceed(extent(self.loop_vars), _WORTH_THREADS)
        return is_parallel and not any(loop_var.shifted for loop_var in loop_vars)

    def admit(
        self, node: Node, placements: Sequence[Placement], stored: bool, per_row: bool
    ) -> str | None:
        """Make room for `node`, which members read at `placements`.

        `per_row` says that it is computed from a reduction's result, and no larger.
        """
        too_long = self.evaluations + len(placements) > _MAX_EVALUATIONS
        if too_long or (stored and len(self.outputs) >= _MAX_OUTPUTS):
            return FULL
        if is_reduction(node):
            return self._admit_reduction(node, placements)
        if len(placements) > _MAX_REPEATS and not pads_outer_axes(node):
            return f"its result is read at {len(placements)} positions, and would be recomputed"
        if not per_row and node.op.name in COSTLY and self._repeats(node, placements):
            return "its result is broadcast, and is cheaper to compute once"
        if not stored and not node.op.may_raise:
            return None
        for placement in placements:
            loop_vars = flatten(placement)
            if not self._covers(loop_vars):
                if not ((per_row or self.rows is not None) and self._takes_rows(loop_vars)):
                    continue
                self.rows = loop_vars
            self.anchors[node] = placement
            return None
        if stored:
            return "its result is also needed whole, and this region reads it in another shape"
        return "all its indices must be checked, and this region reads it in another shape"

    def _repeats(self, node: Node, placements: Sequence[Placement]) -> bool:
        points = extent(self.loop_vars)
        if not may_exceed(points, _WORTH_THREADS - 1):
            return False
        if typical(points) * len(placements) < _MAX_REPEATS * typical(node.output.numel):
            return False
        fastest = refined(self.loop_vars)[-1]
        return any(
            loop_var is fastest or loop_var.shifted for p in placements for loop_var in flatten(p)
        )

    def _admit_reduction(self, node: Node, placements: Sequence[Placement]) -> str | None:
        kept = flatten(placements[0])
        if len(placements) > 1 or any(loop_var.shifted for loop_var in kept):
            return "its result is read across rows, so all rows must be finished first"
        inner = tuple([loop_var for loop_var in refined(self.loop_vars) if loop_var not in kept])
        is_large = may_exceed(node.args[0].numel, _WORTH_THREADS)
        by_rows = not inner or typical(node.output.numel) < _MANY_ROWS or _is_too_tall(node)
        if is_large and (not kept or (self.totals and by_rows and _sums_columns(node))):
            return "all threads add to this reduction, so it must be finished first"
        if not self._takes_rows(kept):
            return "the region already reduces along other dimensions"
        reduced = self._reduced_along(inner, node) if inner else fresh(_reduced_sizes(node))
        if reduced is None:
            return "it reduces rows of another length than the region's"
        if not inner:
            self.loop_vars += flatten(reduced)
        self.rows = kept
        self.anchors[node] = placements[0]
        self.reductions[node] = _operand_placement(node, placements[0], reduced)
        return None

    def _reduced_along(self, inner: LoopVars, node: Node) -> Placement | None:
        """Which inner loops run along each reduced dimension. Any choice gives the same sum."""
        x, dims, _ = node.args
        if not same(extent(inner) * node.output.numel, x.numel):
            return None
        if x.shape in self.last_read:
            as_before = tuple([self.last_read[x.shape][dim] for dim in dims])
            if set(flatten(as_before)) == set(inner):
                return as_before
        slowest_first = _slowest_first(x, dims)
        placement = regroup(inner, [x.shape[dim] for dim in slowest_first])
        return placement and tuple([placement[slowest_first.index(dim)] for dim in dims])

    def absorb(self, other: FusionGroup, here: Placement, there: Placement, per_row: bool) -> bool:
        """Merge `other` in, lining the loops up by a value that they read `here` and `there`."""
        if not self._may_run_with(other) or not other._covers(flatten(there)):
            return False
        as_rows = not self._covers(flatten(here))
        if as_rows and not (per_row and other.rows is None and self._takes_rows(flatten(here))):
            return False
        pairs = pair_up(flatten(there), flatten(here))
        if pairs is None:
            return False
        if as_rows:
            self.rows = flatten(here)
        elif other.rows is not None:
            rows = tuple([pairs[loop_var] for loop_var in refined(other.rows)])
            if self.rows is not None and not self._takes_rows(rows):
                return False
            self.rows = rows
        for loop_var, partner in pairs.items():
            loop_var.parts = (partner,)
        self.nodes += other.nodes
        self.outputs += other.outputs
        self.evaluations += other.evaluations
        self.last_read |= other.last_read
        self.anchors |= other.anchors
        self.reductions |= other.reductions
        self.time = min((t for t in (self.time, other.time) if t is not None), default=None)
        self.needed = max(self.needed, other.needed)
        self.first_offset = min(self.first_offset, other.first_offset)
        self.last_offset = max(self.last_offset, other.last_offset)
        other.merged_into = self
        return True

    def _may_run_with(self, other: FusionGroup) -> bool:
        """The earlier of the two moves to the later's time, so nothing may read it before that."""
        times = [time for time in (self.time, other.time) if time is not None]
        return (
            self.epoch == other.epoch
            and (not times or max(self.needed, other.needed) < min(times))
            and self.evaluations + other.evaluations <= _MAX_EVALUATIONS
            and len(self.outputs) + len(other.outputs) <= _MAX_OUTPUTS
        )
