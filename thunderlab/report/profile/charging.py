"""The one definition of the time of an operation, a source line and a module.

A node of a final stage is timed whole. Its time is divided among its operations by their
calibrated costs, and an operation that stands for several is divided evenly among its origins.
A line or a module is charged the parts that came from it. Where that takes only some parts of a
node, the amount is an estimate, and is counted in `estimated` too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from thunderlab.autodiff.step_parts import StepParts
from thunderlab.ir import Kernel, Kind, Node, Origin, Value, current_sizes
from thunderlab.report import schema
from thunderlab.report.document.costs import cost_of
from thunderlab.report.profile import roofline

# In additions, for each element. From benchmarks/operation_costs.py, on an x86 CPU in float32.
_ELEMENT_COSTS = {
    "div": 8, "sqrt": 9, "rsqrt": 17, "exp": 11, "expm1": 22, "log": 19, "log1p": 26, "tanh": 13,
    "erf": 16, "sigmoid": 12, "sin": 25, "cos": 25, "pow": 95,
}  # fmt: skip
_BYTE_COST = 2.0  # between what the cache and the main memory take
_MATMUL_FLOP_COST = 0.25
_COMPOSITE_COST = 20  # A guess, for those that Inductor or a user's kernel takes whole.

# The lines or modules that an origin counts for. None stands for no line or no module.
Places = Callable[[Origin], Iterable[int | None]]


class Charge(NamedTuple):
    """The `share` of a node's time that is charged to one origin of one of its operations."""

    operation: Node
    origin: Origin
    share: float


def _arithmetic(node: Node) -> float:
    sizes = current_sizes()
    if node.op.kind is Kind.LIBRARY:
        return _MATMUL_FLOP_COST * roofline.flops(node, sizes)
    if node.op.kind is Kind.MOVEMENT:
        return sum(roofline.sized(value, sizes).numel for value in node.outputs if value.type)
    usual = 1 if node.op.kind in (Kind.POINTWISE, Kind.REDUCTION) else _COMPOSITE_COST
    return _ELEMENT_COSTS.get(node.op.name, usual) * roofline.flops(node, sizes)


def _costs(kernel: Kernel) -> dict[Node, float]:
    """Each operation's arithmetic, and the bytes that it is first to read or last to compute."""
    region, sizes = kernel.region, current_sizes()
    costs = {node: _arithmetic(node) for node in region.nodes if node.op.kind is not Kind.VIEW}
    viewed = {node.outputs[0]: node.inputs[0] for node in region.nodes if node.op.kind is Kind.VIEW}
    makers = {value: node for node in costs for value in node.outputs}

    def base(value: Value) -> Value:
        while value in viewed:
            value = viewed[value]
        return value

    unread = roofline.bytes_read(region.inputs, region.nodes, sizes)
    for node in costs:
        costs[node] += _BYTE_COST * sum(unread.pop(base(value), 0) for value in node.inputs)
    for value in region.outputs:
        if value is not None and value.type and (maker := makers.get(base(value))):
            costs[maker] += _BYTE_COST * roofline.sized(value, sizes).nbytes
    return {node: cost for node, cost in costs.items() if cost}


def parts_of(node: Node) -> list[Charge]:
    """Their shares add up to 1. A view inside a kernel is free, and has no part."""
    costs = (_costs(node.op) if isinstance(node.op, Kernel) else None) or {node: 1.0}
    whole = sum(costs.values())
    return [
        Charge(operation, origin, cost / whole / len(origins))
        for operation, cost in costs.items()
        for origins in [operation.origins or node.origins or (Origin(),)]
        for origin in origins
    ]


def phase_of(origin: Origin, trace_phase: schema.Phase, parts: StepParts) -> schema.FlowPhase:
    """A whole training step has all its phases in its forward trace."""
    return "backward" if trace_phase == "backward" else parts.of(origin)


def charge(
    timed: Iterable[tuple[schema.NodeTime, Sequence[Charge]]],
    eager: Mapping[Node, float],
    step_parts: StepParts,
    places: Places,
) -> list[schema.Share]:
    """The time of each place, costliest first. `eager` holds that of the captured operations."""
    shares: dict[int | None, schema.Share] = {}
    known: dict[Origin, set[int | None]] = {}

    def by_place(parts: Sequence[Charge]) -> Iterator[tuple[schema.Share, list[Charge]]]:
        found: dict[int | None, list[Charge]] = defaultdict(list)
        for part in parts:
            if part.origin not in known:
                known[part.origin] = set(places(part.origin))
            for index in known[part.origin]:
                found[index].append(part)
        for index, some in found.items():
            if index not in shares:
                estimated: schema.ByPhase = {"forward": 0.0, "backward": 0.0}
                shares[index] = {"index": index, **estimated, "estimated": estimated}
            yield shares[index], some

    for time, parts in timed:
        for share, some in by_place(parts):
            charged = [
                (phase_of(part.origin, time["phase"], step_parts), part.share) for part in some
            ]
            is_divided = len(some) < len(parts) or len(dict(charged)) > 1
            for sums in (share, share["estimated"]) if is_divided else (share,):
                for phase, fraction in charged:
                    sums[phase] = sums.get(phase, 0.0) + time["seconds"] * fraction
    for node, seconds in eager.items():
        for share, some in by_place(parts_of(node)):
            share["eager"] = share.get("eager", 0.0) + seconds * sum(part.share for part in some)
    return sorted(shares.values(), key=lambda share: -cost_of(share).seconds)
