"""Estimates from shapes whether measuring a call takes more memory than running it did."""

from __future__ import annotations

from collections.abc import Iterable

from thunderlab.ir import Kind, Sizes, Trace, Value
from thunderlab.ir.interpreter import schedule
from thunderlab.report.document import wording
from thunderlab.report.profile.roofline import sized
from thunderlab.runtime.pipeline import Program

# Less than this is lost in what importing torch takes.
NEGLIGIBLE_BYTES = 64 * 2**20
# A replay writes to a copy, and keeps eager's result and its own to compare them.
_COPIES_OF_WRITTEN = 3


def _bytes(values: Iterable[Value | None], sizes: Sizes) -> int:
    tensors = {value for value in values if value is not None and value.type is not None}
    return sum(sized(value, sizes).nbytes for value in tensors)


def _peak(trace: Trace, sizes: Sizes) -> int:
    """Of the values that it makes. Views count as free."""
    live: dict[Value, int] = {}
    total = peak = 0
    for node, dying in schedule(trace.nodes, set(trace.outputs)):
        if node.op.kind not in (Kind.VIEW, Kind.WRITE):
            made = {value: _bytes([value], sizes) for value in node.outputs}
            live |= made
            total += sum(made.values())
        peak = max(peak, total)
        total -= sum(live.pop(value, 0) for value in dying)
    return peak


def input_bytes(program: Program, sizes: Sizes) -> int:
    return _bytes(program.forward_stages[0].inputs, sizes)


def excess(program: Program, sizes: Sizes, other_bytes: int) -> str:
    """Why measuring should wait to be asked for, if so. The run also held `other_bytes`."""
    stages, inputs = program.forward_stages, program.forward_stages[0].inputs
    written = _bytes((inputs[at] for at in program.shared.overwritten), sizes)
    sources = (v for v, flag in zip(inputs, program.differentiation.inputs, strict=True) if flag)
    results = _bytes(stages[0].outputs, sizes) + (_bytes(sources, sizes) if program.backward else 0)
    ours = _peak(stages[-1], sizes)
    if backward := program.backward_stages():
        kept = (value for value in stages[-1].outputs if value is not None and value.producer)
        ours = max(ours, _bytes(kept, sizes) + _peak(backward[-1], sizes))
    joint = next((stage for stage in stages if len(stage.inputs) > len(inputs)), stages[0])
    needed = _COPIES_OF_WRITTEN * written + max(_peak(joint, sizes), results + ours)
    used = input_bytes(program, sizes) + ours + other_bytes
    if needed <= used + NEGLIGIBLE_BYTES:
        return ""
    return (
        f"Measuring needs about {wording.size(needed)} of memory, and the call itself used about "
        f"{wording.size(used)}, so it waits until you ask."
    )
