"""The compiled calls that a view lists: their order, names, modes and usual sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

from thunderlab.ir import Kind, Sizes, concrete
from thunderlab.recording.recorder import Call
from thunderlab.recording.steps import reads_gradients
from thunderlab.report import schema

MAX_LISTED = 32
_MAX_ARGUMENTS = 3
# Totals this close are noise, mostly from a first call's cold caches.
_NOISE_SECONDS, _NOISE_SHARE = 0.02, 0.1


def sizes_of(call: Call) -> Sizes:
    return call.cache_entry.sizes(call.usage.example_inputs)


def elements_read(call: Call) -> int:
    """By all the operations of one call."""
    sizes, nodes = sizes_of(call), call.cache_entry.program.shared.captured.nodes
    values = (v for node in nodes if node.op.kind is not Kind.VIEW for v in node.inputs if v.type)
    return sum(concrete(value.numel, sizes) for value in values)


def ranked(
    calls: Iterable[Call],
    seconds: Callable[[Call], float],
    tie_break: Callable[[Call], object],
    optimizers: Container[int],
) -> list[Call]:
    """Most time first, and optimizers last. Among near equals for first, `tie_break` decides."""
    order = sorted(calls, key=lambda each: (each.usage.id in optimizers, -seconds(each)))
    if len(order) > 1:
        is_last, least = order[0].usage.id in optimizers, seconds(order[0]) * (1 - _NOISE_SHARE)
        tied = [
            each
            for each in order
            if (each.usage.id in optimizers) == is_last and seconds(each) >= least - _NOISE_SECONDS
        ]
        order[: len(tied)] = sorted(tied, key=tie_break, reverse=True)  # type: ignore[arg-type]
    return order[:MAX_LISTED]


def timed_calls(call: Call) -> int:
    """Capture itself makes a first call that has effects, whose time counts as compiling."""
    return call.usage.calls - (call.usage.calls > 0 and not call.usage.first_seconds)


def part_of(call: Call) -> str | None:
    """The name of the function that graph breaks have divided, if the call is one of its parts."""
    if call.function.is_continuation:
        return call.function.name.rpartition(" from ")[0]
    return None if call.cache_entry.ends_at is None else call.function.name


def is_update(call: Call) -> bool:
    """Whether it is an optimizer's step, or a part of a function that holds one."""
    program = call.cache_entry.program
    inputs = program.shared.captured.inputs
    return call.function.is_optimizer or (
        not program.shared.trains
        and any(inputs[at].is_parameter for at in program.written_inputs)
        and reads_gradients(program)
    )


def mode_of(call: Call, optimizers: Container[int]) -> schema.Mode:
    if call.usage.id in optimizers:
        return "optimizer"
    if call.function.phase in ("prefill", "decode"):
        return "prefill" if call.function.phase == "prefill" else "decode"
    if call.cache_entry.program.shared.takes_gradients:
        return "train"
    if call.cache_entry.program.backward is None:
        return "eval"
    # A call that capture made has eager's backward pass, which goes unseen.
    return "train" if call.usage.backward_seconds or not timed_calls(call) else "forward"


def _arguments(call: Call) -> str:
    inputs, sizes = call.cache_entry.program.shared.captured.inputs, sizes_of(call)
    shown = [inputs[at] for at in call.usage.example_inputs.data_positions]
    parts = [f"{v.name} {concrete(v.type, sizes)}".strip() for v in shown[:_MAX_ARGUMENTS]]
    if len(shown) > _MAX_ARGUMENTS:
        parts.append(f"and {len(shown) - _MAX_ARGUMENTS} more")
    return ", ".join(parts)


def _rows(call: Call) -> int | None:
    inputs = call.cache_entry.program.shared.captured.inputs
    shapes = (inputs[at].shape for at in call.usage.example_inputs.data_positions)
    return next((concrete(shape[0], sizes_of(call)) for shape in shapes if shape), None)


def listed(calls: Sequence[Call], optimizers: Container[int]) -> list[schema.CompiledCall]:
    seen: Counter[str] = Counter()
    modes = [mode_of(call, optimizers) for call in calls]
    names = Counter(call.function.name for call in calls)
    entries: list[schema.CompiledCall] = []
    for call, mode in zip(calls, modes, strict=True):
        name = call.function.name
        if names[name] > 1:
            name += "" if name.endswith(mode) else f", {mode}"
            name += ", changing sizes" if call.cache_entry.prologue.shape_env.symbols else ""
            seen[name] += 1
            name += f" #{seen[name]}" if seen[name] > 1 else ""
        entries.append(
            {
                "id": call.usage.id,
                "name": name,
                "mode": mode,
                "sizes": "" if mode == "optimizer" else _arguments(call),
                "rows": None if mode == "optimizer" else _rows(call),
                "calls": call.usage.calls,
                "calls_at_sizes": call.usage.calls_at_sizes,
                "seconds": call.usage.seconds,
                "timed_calls": timed_calls(call),
            }
        )
        if whole := part_of(call):
            entries[-1]["part_of"] = whole
    return entries


def described(report: schema.Report) -> schema.CompiledCall | None:
    """The call that a report's figures are of. Version 1 does not say."""
    return next(
        (each for each in report.get("calls", ()) if each["id"] == report.get("call")), None
    )
