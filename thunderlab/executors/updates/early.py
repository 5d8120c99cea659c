"""Updates each parameter once its gradient is complete, so that the gradient can be freed.

The kernel that stood last is divided among the nodes of the backward pass. The first part runs
after all that could fail for the call's data, and after a trial of the memory that the rest needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.autodiff.step_parts import is_gradient
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.updates.finding import find_updates
from thunderlab.executors.updates.replacing import only_writes
from thunderlab.ir import CheckFailed, Kernel, Kind, Node, Operator, Rewriter, Trace, Value, emit
from thunderlab.ops.autograd_operators import AUTOGRAD_BACKWARD, OR_ZEROS
from thunderlab.ops.differentiation import UNSHARED
from thunderlab.ops.state import WRITE
from thunderlab.passes.lay_out_outputs import LAID_OUT
from thunderlab.passes.liveness import Liveness, bytes_of

# One kernel call takes gradients until they have this size, or this share of all.
_MIN_BYTES, _MAX_CALLS = 1 << 20, 32
# The peak has to fall by this much.
_MIN_SAVED_BYTES, _MIN_SAVED_SHARE = 4 << 20, 0.05
_NEVER_ALIAS = (Kind.KERNEL, Kind.LIBRARY, Kind.POINTWISE, Kind.REDUCTION, Kind.MOVEMENT)
# On a GPU, torch differentiates these in every layer of a transformer.
_TAKE_ANY_NUMBERS = ("aten_scaled_dot_product_attention", "aten_native_dropout")
_HALF_UPDATED = (
    "The compiled step had already updated some parameters, as it frees each gradient early. So "
    "thunderlab has not run it again in eager, and its other side effects have not happened."
)


def _begin_updates(first_target: torch.Tensor, nbytes: int) -> None:
    """Memory that is lacking shows here, before anything is written."""
    if nbytes:
        first_target.new_empty(nbytes, dtype=torch.uint8)


_BEGIN_UPDATES = Operator("begin_updates", Kind.OPAQUE, _begin_updates, effect=True)


@dataclass(eq=False)
class _Part:
    """Writes that belong together, or a check. `nodes` are the region's, and the rest the trace's.

    It can run before the node at the position `ready`.
    """

    nodes: set[Node]
    reads: list[Value]
    targets: list[Value]
    ready: int = 0

    @property
    def nbytes(self) -> int:
        return sum(bytes_of(x) for x in self.reads if x.producer is not None)


def update_early(trace: Trace, executors: Sequence[Executor]) -> Trace:
    """`trace` itself unless that lowers its peak. None of its inputs may share memory."""
    by_name = {executor.name: executor for executor in executors}
    kernels = [node for node in trace.nodes if _executor_of(node) in by_name]
    if not kernels or "cudagraphs" in by_name:  # It records a step whose writes come last.
        return trace
    update = max(kernels, key=lambda node: sum(map(bytes_of, node.inputs)))
    freed = set(update.inputs).difference(trace.inputs, trace.outputs)
    if sum(map(bytes_of, freed)) < _MIN_SAVED_BYTES:
        return trace
    order = _Schedule(trace, update).order()
    groups = {at: unit for at, unit in enumerate(order) if not isinstance(unit, Node)}
    liveness = Liveness(trace)
    before = max(liveness.live_bytes(liveness.in_program_order()))
    live = liveness.live_bytes([*map(_values_of, order), trace.outputs])
    if not groups or before - max(live) < max(_MIN_SAVED_BYTES, before * _MIN_SAVED_SHARE):
        return trace
    executor = by_name[update.op.executor]  # type: ignore[attr-defined]
    calls = {at: _kernel_for(group, update, executor) for at, group in groups.items()}
    if None in calls.values():
        return trace
    first = min(groups)
    # A height that the call has reached before needs no trial.
    more = max(live[first:]) - live[first] if max(live[first:]) > max(live[: first + 1]) else 0
    target = next(x for part in groups[first] for x in part.targets)
    outside, added = _outside_values(update), []
    with Rewriter(trace, "update early") as rewriter:
        for at, unit in enumerate(order):
            if isinstance(unit, Node):
                rewriter.nodes.append(unit)
                continue
            call, start = calls[at], len(rewriter.nodes)
            assert call is not None
            rewriter.origins = call.origins
            if at == first:
                emit(_BEGIN_UPDATES, (target, more), None)
            emit(call.op, [outside[x] for x in call.inputs], None)
            added += rewriter.nodes[start:]
        rewriter.log([update], added, "each gradient is freed once it is applied")
        return rewriter.finish()


def _executor_of(node: Node) -> str | None:
    """Of a kernel that makes updates in place."""
    op = node.op
    return op.executor if isinstance(op, Kernel) and op.name == f"{op.executor}_update" else None


def _region_of(update: Node) -> Trace:
    assert isinstance(update.op, Kernel)
    return update.op.region


def _outside_values(update: Node) -> dict[Value, Value]:
    return dict(zip(_region_of(update).inputs, update.inputs, strict=True))


def _values_of(unit: Node | list[_Part]) -> Iterable[Value]:
    if isinstance(unit, Node):
        return (*unit.inputs, *unit.outputs)
    return [x for part in unit for x in part.reads]


def _kernel_for(parts: Sequence[_Part], update: Node, executor: Executor) -> Node | None:
    """It reads the values of the whole kernel's region."""
    region, members = _region_of(update), set[Node]().union(*(part.nodes for part in parts))
    nodes, read = tuple(filter(members.__contains__, region.nodes)), set[Value]()
    read.update(*(node.inputs for node in nodes))
    inputs = tuple(filter(read.__contains__, region.inputs))
    first, *others = executor.claim(Trace(region.name, inputs, nodes, ()), Context()).nodes
    return None if others or _executor_of(first) is None else first


def _parts_of(update: Node) -> list[_Part]:
    """None at all if the region does not come apart as it was put together."""
    region, outside = _region_of(update), _outside_values(update)
    found, parts = find_updates(region, lambda node: True, ()).parts, []
    if sum(len(each.ends) for each in found) != sum(node.op.effect for node in region.nodes):
        return []
    for each in found:
        nodes, reads, pending = set(each.ends), dict[Value, None](), list(each.ends)
        while pending:
            for x in pending.pop().inputs:
                if x in outside:
                    reads[outside[x]] = None
                elif x.producer is not None and x.producer not in nodes:
                    nodes.add(x.producer)
                    pending.append(x.producer)
        targets = [outside[end.args[0]] for end in each.ends if end.op is WRITE]
        parts.append(_Part(nodes, list(reads), targets))
    return parts


def _may_fail(node: Node) -> bool:
    """For the call's data. It also holds of other effects, which a write must not overtake."""
    op = node.op
    if only_writes(node) or op in (LAID_OUT, OR_ZEROS, UNSHARED):
        return False
    if op is AUTOGRAD_BACKWARD:
        return not any(name in node.args[0].producer.op.name for name in _TAKE_ANY_NUMBERS)
    return op.effect or op.may_raise or op.kind is Kind.OPAQUE


class _Schedule:
    """Finds the earliest place for each part, with the nodes that have to move up for it."""

    def __init__(self, trace: Trace, update: Node) -> None:
        self._trace, self._parts = trace, _parts_of(update)
        self._end = trace.nodes.index(update)
        self._nodes = [node for node in trace.nodes if node is not update]
        self._positions = {node: at for at, node in enumerate(self._nodes)}
        self._serves = self._sole_readers()
        self._movable: set[Node] = set()
        self._ready: dict[Value, int] = {}
        # Wherever they stand, these can run before the first update.
        self._checks = [n for n in self._nodes if n.op.kind is Kind.CHECK and not n.outputs]
        self._wait_for_operands()
        self._wait_for_readers()

    def _sole_readers(self) -> dict[Value | None, _Part | None]:
        """For a value that only one part needs, that part."""
        serves: dict[Value | None, _Part | None] = dict.fromkeys(self._trace.outputs)

        def note(values: Iterable[Value], part: _Part | None) -> None:
            for x in values:
                serves[x] = part if serves.get(x, part) is part else None

        for part in self._parts:
            note(part.reads, part)
        for node in reversed(self._nodes):
            served = {serves[x] for x in node.outputs if x in serves}
            sole = served.pop() if len(served) == 1 and not _may_fail(node) else None
            serves.update(dict.fromkeys(node.outputs, sole))
            note(node.inputs, sole)
        return serves

    def _wait_for_operands(self) -> None:
        """The backward pass keeps its order. What only an update needs may run earlier."""
        ready, from_gradients = self._ready, set[Value]()
        for at, node in enumerate(self._nodes):
            is_late = is_gradient(node) or not from_gradients.isdisjoint(node.inputs)
            from_gradients.update(node.outputs if is_late else ())
            is_free = not is_late or node.op.kind is Kind.VIEW
            if node.outputs and not _may_fail(node) and (is_free or self._serves[node.outputs[0]]):
                self._movable.add(node)
                earliest = max((ready.get(x, 0) for x in node.inputs), default=0)
            else:
                earliest = at + 1
            ready.update(dict.fromkeys(node.outputs, earliest))
        for part in self._parts:
            part.ready = max((ready.get(x, 0) for x in part.reads), default=0)

    def _wait_for_readers(self) -> None:
        """Of a target, or of what may be a view of it or a graph that holds it."""
        holds = {x: {part} for part in self._parts for x in part.targets}

        def read(values: Iterable[Value | None], until: int, reader: _Part | None) -> set[_Part]:
            writers = set[_Part]().union(*(holds[x] for x in values if x in holds))
            for part in writers - {reader}:
                part.ready = max(part.ready, until)
            return writers

        for at, node in enumerate(self._nodes):
            reader = self._serves[node.outputs[0]] if node.outputs else None
            until = 0 if node.op.kind is Kind.VIEW else at + 1
            if (writers := read(node.inputs, until, reader)) and node.op.kind not in _NEVER_ALIAS:
                holds.update(dict.fromkeys(node.outputs, writers))
        for part in self._parts:
            read(part.reads, self._end, part)
        read(self._trace.outputs, self._end, None)

    def _groups(self) -> dict[int, list[_Part]]:
        """By the position of the node that each precedes. The checks are in the first."""
        checks = [part for part in self._parts if not part.targets]
        failing = set(filter(_may_fail, self._nodes)).difference(self._checks)
        places = [self._positions[node] + 1 for node in failing]
        places += [self._ready.get(x, 0) for node in self._checks for x in node.inputs]
        start = max([0, *places, *(part.ready for part in checks)])
        enough = max(_MIN_BYTES, sum(part.nbytes for part in self._parts) // _MAX_CALLS)
        groups: dict[int, list[_Part]] = {}
        waiting, nbytes = checks, 0
        for part in sorted((p for p in self._parts if p.targets), key=lambda p: p.ready):
            waiting.append(part)
            nbytes += part.nbytes
            if nbytes >= enough and (at := max(start, part.ready)) < self._end:
                groups.setdefault(at, []).extend(waiting)
                waiting, nbytes = [], 0
        return groups | {self._end: waiting} if waiting else groups

    def order(self) -> list[Node | list[_Part]]:
        groups, placed = self._groups(), set[Node]()
        order: list[Node | list[_Part]] = []
        for at, node in enumerate([*self._nodes, None]):
            if at in groups:
                order += [*self._moved_up_for(groups[at], placed), groups[at]]
            if node is not None and node not in placed:
                placed.add(node)
                order.append(node)
        return order

    def _moved_up_for(self, parts: Sequence[_Part], placed: set[Node]) -> list[Node]:
        moved = [node for node in self._checks if node not in placed]
        placed.update(moved)
        pending = [x for check in moved for x in check.inputs]
        pending += (x for part in parts for x in part.reads)
        while pending:
            node = pending.pop().producer
            if node in self._movable and node not in placed:
                placed.add(node)
                moved.append(node)
                pending += node.inputs
        return sorted(moved, key=self._positions.__getitem__)


def noting_updates(trace: Trace, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` runs the trace. An error that it raises after an early update `follows_update`."""
    begin = next((node for node in trace.nodes if node.op is _BEGIN_UPDATES), None)
    if begin is None:
        return run
    at = trace.inputs.index(begin.args[0])

    def run_noting_updates(*inputs: Any) -> Any:
        version = inputs[at]._version
        try:
            return run(*inputs)
        except BaseException as error:
            # Checks precede every update, though another thread's may have changed the version.
            if inputs[at]._version != version and not isinstance(error, CheckFailed):
                error.add_note(_HALF_UPDATED)
            raise

    return run_noting_updates


def follows_update(error: BaseException) -> bool:
    """Whether a step raised it after it had updated a parameter, and so must not run again."""
    return _HALF_UPDATED in getattr(error, "__notes__", ())
