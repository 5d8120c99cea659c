"""Lets a whole step tell whoever records the run where it is, as torch's hooks would have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlab.autodiff.step_parts import StepParts
from thunderlab.ir import Kernel, Kind, Node, Operator, Rewriter, Trace, Value, emit
from thunderlab.runtime import usage
from thunderlab.util.phases import Phase

_FREE_OF_WORK = (Kind.VIEW, Kind.FACTORY, Kind.FREE)


def _phase_starts(phase: Phase) -> None:
    if (observer := usage.thread.observer) is not None:
        observer.phase_starts(phase)


def _update_starts(losses: Sequence[Any], gradients: Sequence[Any], written: Any) -> None:
    if (observer := usage.thread.observer) is not None:
        observer.update_starts(losses, gradients, written)


_PHASE_STARTS = Operator("phase_starts", Kind.OPAQUE, _phase_starts, effect=True)
_UPDATE_STARTS = Operator("update_starts", Kind.OPAQUE, _update_starts, effect=True)


def _operations(node: Node) -> list[Node]:
    if not isinstance(node.op, Kernel):
        return [node]
    return [each for inner in node.op.region.nodes for each in _operations(inner)] or [node]


def _phase_of(node: Node, parts: StepParts) -> Phase | None:
    working = (each for each in _operations(node) if each.op.kind not in _FREE_OF_WORK)
    found = set().union(*map(parts.of_node, working))
    return "fused" if len(found) > 1 else next(iter(found), None)


def is_loss(value: Value | None) -> bool:
    """Whether a result of a whole step is checked as one."""
    is_number = value is not None and value.type is not None and not value.ndim
    return is_number and value.dtype.is_floating_point  # type: ignore[union-attr]


def with_step_marks(trace: Trace, parts: StepParts, overwritten: Sequence[int]) -> Trace:
    """`trace` is a final stage, which writes to the inputs at the positions `overwritten`."""
    written = tuple(trace.inputs[at] for at in overwritten)
    phases = {node: _phase_of(node, parts) for node in trace.nodes}
    updating = [node for node in trace.nodes if phases[node] in ("optimizer", "fused")]
    writes = [n for n in updating if any(each.op.kind is Kind.WRITE for each in _operations(n))]
    read = {*trace.outputs, *(value for each in updating for value in each.inputs)}
    present, marked = None, set(writes)
    # The values that the next write finds alive and the last did not, with the phase of each.
    alive: dict[Value, Phase | None] = {}
    with Rewriter(trace, trace.stage) as rewriter:
        for node in trace.nodes:
            if node in marked:
                early = (value for value, phase in alive.items() if phase != "optimizer")
                losses = [value for value in early if is_loss(value) and value in trace.outputs]
                late = (value for value, phase in alive.items() if phase not in ("forward", None))
                gradients = [value for value in late if value in read and value.type is not None]
                if losses or gradients or node is writes[0]:
                    emit(_UPDATE_STARTS, (tuple(losses), tuple(gradients), written), None)
                alive.clear()
            if phases[node] not in (None, present):
                emit(_PHASE_STARTS, (present := phases[node],), None)
            rewriter.nodes.append(node)
            alive.update(dict.fromkeys(node.outputs, present))
            for value in node.inputs if node.op.kind is Kind.FREE else ():
                alive.pop(value, None)
        return rewriter.finish(drop_dead=False)
