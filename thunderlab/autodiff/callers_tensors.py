"""Which of the caller's tensors the backward pass may read, and need not have copied.

Only those that eager's would read. Each is known by its *slot*: its position among the inputs and
then the outputs, which every stage keeps.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from thunderlab import ops
from thunderlab.autodiff.segments import Segment
from thunderlab.ir import Kind, Trace, Value
from thunderlab.passes.aliasing import Owners


def readable_slots(
    prepared: Trace,
    joint: Trace,
    segments: Sequence[Segment],
    saved_by_eager: Container[int],
    is_rounded: bool,
) -> list[frozenset[int]]:
    """For each segment. One may run without the others, so their reads do not count for it.

    If the trace `is_rounded` by a transform, a cast stands in for the tensor that eager reads.
    """
    owners, forward = Owners(joint.nodes), set(prepared.nodes)
    ends = (*prepared.inputs, *prepared.outputs)
    slots = {at: owners[v] for at, v in enumerate(ends) if v is not None and at in saved_by_eager}
    in_checkpoints = {
        owners[value]
        for node in prepared.nodes
        if any(origin.checkpoint for origin in node.origins)
        for value in node.inputs
    }
    gradients, readable = iter(joint.outputs[len(prepared.outputs) :]), []
    for segment in segments:
        pending = [value for _ in segment.entries if (value := next(gradients)) is not None]
        seen: set[Value] = set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                if (node := value.producer) is None:
                    continue
                is_stand_in = is_rounded and (node.op is ops.cast or node.op.kind is Kind.VIEW)
                if node not in forward or is_stand_in:
                    pending += node.inputs
        read = in_checkpoints | {owners[value] for value in seen}
        readable.append(frozenset(at for at, owner in slots.items() if owner in read))
    return readable


def needing_copies(
    joint: Trace, input_count: int, output_count: int, readable: Iterable[frozenset[int]]
) -> set[Value]:
    """The values in the caller's memory that no segment may read."""
    owners, allowed = Owners(joint.nodes), frozenset[int]().union(*readable)
    ends = (*joint.inputs[:input_count], *joint.outputs[:output_count])
    first_slots: dict[Value, int] = {}  # A later output with the same memory gets a copy.
    for slot, value in enumerate(ends):
        if value is not None and value.type is not None:
            first_slots.setdefault(owners[value], slot)
    return {owner for owner, slot in first_slots.items() if slot not in allowed}
