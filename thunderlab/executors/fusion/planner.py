"""Groups a trace's primitives into regions, each of which is one loop nest.

It walks the trace backwards once, so every reader of a node is placed before the node is. The node
joins a reader's group if it fits, and else starts a group. Cycles cannot form: a group gets its
time as soon as something outside it feeds it, and takes in only what is not needed before then.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field

from thunderlab import ops
from thunderlab.executors.fusion.groups import COSTLY, FusionGroup, is_reduction
from thunderlab.executors.fusion.loop_vars import Placement, extent, flatten, operand_placements
from thunderlab.executors.fusion.size_symbols import is_one, same, typical
from thunderlab.ir import Kernel, Kind, Node, Operator, TensorType, Trace, Value, hints
from thunderlab.ops.layout import view_strides

_MAX_PARTS = 24
_MERGE_ATTEMPTS = 4
_MAX_COPIES = 3
_FREE = frozenset((ops.reshape, ops.permute, ops.expand, ops.slice, ops.detach, ops.full, ops.iota))
_INDEXING = _FREE | {ops.cat, ops.pad, ops.flip, ops.take, ops.gather}
_NOT_PRIMITIVE = {
    Kind.COMPOSITE: "it was kept whole, for torch's own kernel",
    Kind.LIBRARY: "a tuned library runs it",
    Kind.CHECK: "it checks a value that Python read",
    Kind.WRITE: "it writes to an existing tensor",
    Kind.FACTORY: "it copies a constant",
}


@dataclass(frozen=True)
class Policy:
    """What one executor can fuse.

    `declines` is asked about primitives on non-empty tensors, and returns a reason or None.
    `totals` says whether its kernels can combine values across rows.
    """

    name: str
    declines: Callable[[Node], str | None]
    totals: bool = True


@dataclass
class FusionPlan:
    """`boundaries` says why a node did not join a group that reads it, by the node's id."""

    groups: list[FusionGroup] = field(default_factory=list)
    declined: dict[Node, str] = field(default_factory=dict)
    boundaries: dict[tuple[int, FusionGroup], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reach:
    """The `offsets` of a region's nodes may differ by at `most` so many bytes."""

    offsets: Mapping[Node, int]
    most: int


def is_free(node: Node) -> bool:
    """Whether it is only index arithmetic, which each region that reads it repeats."""
    if node.op is ops.reshape:
        x, shape = node.args
        return view_strides(x.shape, x.strides, shape) is not None
    return node.op in _FREE


@functools.lru_cache(maxsize=4096)
def _size_refusal(op: Operator, result: TensorType, *operands: TensorType) -> str | None:
    if any(0 in hints(each.shape) for each in (*operands, result)):
        return "it has an empty tensor"
    if op is ops.reshape:
        lines_up = same(operands[0].numel, result.numel)
    elif op.kind is Kind.POINTWISE or op is ops.expand:
        pairs = (zip(x.shape[::-1], result.shape[::-1], strict=False) for x in operands)
        lines_up = all(is_one(size) or same(size, full) for sizes in pairs for size, full in sizes)
    else:
        lines_up = True
    if not lines_up:
        return "its sizes are equal only under a guard, so its loops cannot be lined up"
    return f"it joins more than {_MAX_PARTS} tensors" if len(operands) > _MAX_PARTS else None


def _why_not_fusible(node: Node, policy: Policy, unfused: Container[int]) -> str | None:
    op = node.op
    if isinstance(op, Kernel):
        return f"the {op.executor} executor runs it"
    if op.kind not in (Kind.POINTWISE, Kind.REDUCTION) and op not in _INDEXING:
        if op.random:
            return "torch draws the random numbers, so that they are eager's"
        return _NOT_PRIMITIVE.get(op.kind, "only torch knows what it computes")
    if node.id in unfused:
        return "it was taken out of fusion"
    types = [value.type for value in node.outputs + node.inputs]
    return _size_refusal(op, *types) or policy.declines(node)


def _row_values(trace: Trace) -> set[Value]:
    """The results of reductions, and what is computed from them without growing."""
    found: set[Value] = set()
    for node in trace.nodes:
        if node.op.kind is Kind.REDUCTION or (
            node.op.kind in (Kind.POINTWISE, Kind.VIEW)
            and not found.isdisjoint(node.inputs)
            and any(x in found and same(x.numel, node.output.numel) for x in node.inputs)
        ):
            found.update(node.outputs)
    return found


class Survey:
    """What holds for every plan of a trace, however far its regions may reach."""

    def __init__(self, trace: Trace, policy: Policy, unfused: Container[int]) -> None:
        self.trace, self.policy, self.row_values = trace, policy, _row_values(trace)
        self.refusals = [_why_not_fusible(node, policy, unfused) for node in trace.nodes]


def _largest_first(groups: Collection[FusionGroup]) -> Iterable[FusionGroup]:
    if len(groups) < 2:
        return groups
    return sorted(groups, key=lambda group: -typical(extent(group.loop_vars)))


class _Planner:
    def __init__(self, survey: Survey, reach: Reach | None) -> None:
        self.policy, self.reach = survey.policy, reach
        self.offset = 0  # of the node that is being placed
        self.plan = FusionPlan()
        self.row_values = survey.row_values
        self.clock = 0
        self.epoch = 0  # counts the effects passed, which no group reaches across
        self.reads: dict[Value, list[tuple[FusionGroup, Placement]]] = defaultdict(list)
        # When the first reader that needs a real tensor runs.
        self.needed: dict[Value, int] = {x: 0 for x in survey.trace.outputs if x is not None}

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def need(self, value: Value, time: int) -> None:
        self.needed[value] = max(self.needed.get(value, 0), time)

    def reaches(self, *groups: FusionGroup, node_too: bool = False) -> bool:
        """Whether one region may hold the nodes of these groups, and the one being placed."""
        if self.reach is None:
            return True
        first = self.offset if node_too else min(group.first_offset for group in groups)
        return max(group.last_offset for group in groups) - first <= self.reach.most

    def feed_from_outside(self, value: Value, group: FusionGroup) -> None:
        if group.time is None:
            group.time = self.tick()
        self.need(value, group.time)

    def readers(self, value: Value) -> dict[FusionGroup, list[Placement]]:
        """The groups that read `value`, each with the distinct places where it does."""
        reads = self.reads.get(value, ())
        if len(reads) < 2:
            return {reads[0][0].current(): [reads[0][1]]} if reads else {}
        found: dict[FusionGroup, dict[object, Placement]] = defaultdict(dict)
        for group, placement in reads:
            found[group.current()].setdefault(flatten(placement), placement)
        return {group: list(places.values()) for group, places in found.items()}

    def merged_readers(self, value: Value) -> dict[FusionGroup, list[Placement]]:
        """Siblings that loop over `value` alike become one group, which reads it once."""
        readers = self.readers(value)
        if len(readers) < 2:
            return readers
        per_row = value in self.row_values
        kept: list[FusionGroup] = []
        for group in _largest_first(readers):
            if not any(
                other.absorb(group, here, there, per_row)
                for other in reversed(kept[-_MERGE_ATTEMPTS:])
                if self.reaches(other, group)
                for here in readers[other][:_MERGE_ATTEMPTS]
                for there in readers[group][:_MERGE_ATTEMPTS]
            ):
                kept.append(group)
        return readers if len(kept) == len(readers) else self.readers(value)

    def leave_to_others(self, node: Node) -> None:
        for value in node.outputs:
            for group in self.merged_readers(value):
                self.feed_from_outside(value, group)
        time = self.tick()
        for value in node.inputs:
            self.need(value, time)
        self.epoch += node.op.effect and not node.op.random

    def add(self, group: FusionGroup, node: Node, placements: list[Placement]) -> None:
        group.nodes.append(node)
        if is_reduction(node):
            self.reads[node.args[0]].append((group, group.reductions[node]))
            return
        if not is_free(node):
            group.evaluations += len(placements)
        for placement in placements:
            for value, place in operand_placements(node, placement):
                self.reads[value].append((group, place))
                group.last_read[value.shape] = place

    def repeat_in_readers(self, node: Node) -> None:
        for group, placements in self.readers(node.output).items():
            self.add(group, node, placements)
        if node.output in self.needed:
            for value in node.inputs:
                self.need(value, self.needed[node.output])

    def place(self, node: Node) -> None:
        value = node.outputs[0]
        readers = self.merged_readers(value)
        stored = value in self.needed or len(readers) > 1
        if not readers and not stored:
            self.plan.declined[node] = "nothing reads its result"
            self.leave_to_others(node)
            return
        if stored and self.is_cheaper_repeated(node, readers):
            self.repeat_in_readers(node)
            return
        host = self.find_host(node, readers, stored)
        for group in readers:
            if group is not host:
                self.feed_from_outside(value, group)
        if host is None:
            host = FusionGroup(node, self.epoch, self.policy.totals)
            host.last_offset = self.offset
            self.plan.groups.append(host)
            readers[host] = [host.anchors[node]]
        if value in self.needed:
            host.outputs.append(value)
            host.needed = max(host.needed, self.needed[value])
        host.first_offset = self.offset
        self.add(host, node, readers[host])

    def is_cheaper_repeated(self, node: Node, readers: dict[FusionGroup, list[Placement]]) -> bool:
        """Whether its readers had better read its operands than its result, as for a widening."""
        value = node.output
        if node.op.kind is not Kind.POINTWISE or node.op.name in COSTLY or node.op is ops.clone:
            return False
        if value in self.needed or value in self.row_values or len(readers) > _MAX_COPIES:
            return False
        large = [x for x in set(node.inputs) if typical(x.numel) * 8 > typical(value.numel)]
        read = sum(typical(x.tensor_type.nbytes) for x in large)
        return read <= typical(value.tensor_type.nbytes) and all(
            group.epoch == self.epoch
            and self.reaches(group, node_too=True)
            and group.admit(node, places, False, False) is None
            for group, places in readers.items()
        )

    def find_host(
        self, node: Node, readers: dict[FusionGroup, list[Placement]], stored: bool
    ) -> FusionGroup | None:
        """The reader that computes `node`. It has to run before all the others."""
        value = node.outputs[0]
        first = self.needed.get(value, 0)
        for group in readers:
            first = max(first, self.clock + 1 if group.time is None else group.time)
        host = None
        for group in _largest_first(readers):
            if group.epoch != self.epoch:
                reason: str | None = "a check or a write stands between them"
            elif host is not None or (group.time is not None and group.time < first):
                reason = "its result is needed before this region can run"
            elif not self.reaches(group, node_too=True):
                reason = "one kernel for both would keep too many tensors alive until it runs"
            else:
                reason = group.admit(node, readers[group], stored, value in self.row_values)
            if reason is None:
                host = group
            else:
                self.plan.boundaries[node.id, group] = reason
        return host


def plan(survey: Survey, reach: Reach | None) -> FusionPlan:
    trace, planner = survey.trace, _Planner(survey, reach)
    result = planner.plan
    for node, reason in zip(reversed(trace.nodes), reversed(survey.refusals), strict=True):
        planner.offset = reach.offsets[node] if reach else 0
        if reason:
            result.declined[node] = reason
            planner.leave_to_others(node)
        elif is_free(node):
            planner.repeat_in_readers(node)
        else:
            planner.place(node)
    for value in trace.inputs:
        planner.merged_readers(value)
    result.groups = [group for group in result.groups if group.merged_into is None]
    result.boundaries = {
        (node, group.current()): reason for (node, group), reason in result.boundaries.items()
    }
    return result
