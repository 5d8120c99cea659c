"""Turns a capture into a program, where its call returns or where it meets a graph break."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from thunderlab.capture.breaks.resume_points import ResumePoint, layout_of, values_of
from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.capture.effects.epilogue import EpilogueWriter
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.prologue import Prologue
from thunderlab.capture.outcomes import Captured, RealCall
from thunderlab.capture.session import Session
from thunderlab.capture.tracing.inference_blocks import as_inference_tensor
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.frames import Frame
from thunderlab.ir import Sizes, Value
from thunderlab.ops.state import Box
from thunderlab.util.generated_code import GeneratedFunction


def guards_so_far(capture: Session) -> Prologue:
    return _prologue(capture, [], [])


def _prologue(capture: Session, inputs: list[str], held: list[str]) -> Prologue:
    finish, shape_env = capture.guards.finish, capture.sizes.shape_env
    return capture.modes_at_start.call(finish, inputs, held, shape_env)  # type: ignore[no-any-return]


def _finish_effects(capture: Session) -> None:
    capture.breaks.raise_any()
    for state in capture.states.values():
        state.on_return()
    capture.flags.finish()
    for state in capture.states.values():
        state.before_epilogue()
    capture.sources.identity.guard_addresses()
    capture.tensors.keep_versions()


def end_at_return(capture: Session, name: str, result: Any, started: float) -> Captured:
    _finish_effects(capture)
    writer = EpilogueWriter(capture)
    epilogue = writer.finish(result)
    return _program(capture, name, writer, epilogue, Suspension.finished(result), started)


def end_at_break(
    capture: Session, name: str, graph_break: GraphBreak, started: float
) -> tuple[Captured | GraphBreak, int]:
    """The program; or what stands in its way, and the depth of the frame to blame if one is."""
    frames, effects = cast("list[Frame]", capture.stack.frames), capture.side_effects.deferred
    count, depth, layouts, values = len(effects), len(frames), [], []
    capture.breaks.is_speculative = True
    try:
        _finish_effects(capture)
        writer = EpilogueWriter(capture)
        for depth, frame in enumerate(frames, 1):  # noqa: B007
            if frame.handling is not None:
                raise GraphBreak("an exception is being handled")
            layouts.append(layout_of(frame))
            for value in values_of(frame, layouts[-1]):
                writer.build(value)
                values.append(value)
        point = ResumePoint(layouts, values, labels := capture.origins.module_labels())
        resume = functools.partial(Suspension.at, point, graph_break.without_frames())
        depth = 1  # Whatever is still to be built, an effect has stored.
        epilogue = writer.finish(tuple(values), resume)
    except GraphBreak as obstacle:
        del effects[count:]
        return obstacle, depth
    finally:
        capture.breaks.is_speculative, capture.breaks.first = False, None
    rest = Suspension(frames[:], graph_break)
    rest.labels = labels
    return _program(capture, name, writer, epilogue, rest, started), 0


def _program(
    capture: Session,
    name: str,
    writer: EpilogueWriter,
    epilogue: GeneratedFunction,
    rest: Suspension,
    started: float,
) -> Captured:
    tensors, effects, outputs = capture.tensors, capture.side_effects, list(writer.outputs)
    with tensors.paused():
        real_outputs = tensors.real_tensors(outputs)
        eager_outputs = [None if each is None else each.detach() for each in real_outputs]
        capture.sources.identity.guard_distinctness()
        try:
            overlaps = tensors.guard_overlaps()
        except GraphBreak as graph_break:
            graph_break.is_placed = True  # No one instruction is to blame.
            raise
        tensors.finish_sizes(outputs)
        differentiation = capture.saves.finish(outputs)
    can_rerun = capture.can_restart()
    trace = tensors.finish(name, outputs)
    with tensors.paused():
        prologue = _prologue(capture, tensors.input_expressions(), list(writer.held))
    globals_read, globals_written = capture.sources.globals_used(capture.function)
    captured = Captured(
        prologue,
        trace,
        epilogue,
        differentiation,
        tuple(writer.rewritten),
        overlaps,
        eager_outputs,
        has_effects=bool(effects.deferred or effects.boxes or tensors.rewritten),
        reusable=all(state.is_reusable() for state in capture.states.values()),
        seconds=time.perf_counter() - started,
        globals_read=globals_read,
        globals_written=globals_written,
        ends_at=rest.cause,
        real=None,
    )
    if can_rerun:  # Nobody can tell, and then the first call rounds as the later ones do.
        capture.discard()
        return captured
    capture.close()
    adopt = functools.partial(_adopt, capture.settler(), rest, _bases(writer, outputs))
    earlier = None if writer.rewritten else capture.earlier  # An input's history cannot be rewound.
    captured.real = RealCall(rest, _real_inputs(capture), real_outputs, earlier, adopt)
    kept = tensors.positions
    captured.real.positions = {at: kept[x] for at, x in enumerate(tensors.inputs) if x in kept}
    if earlier is None:
        capture.hand_over_saves()
        adopt(None)
    return captured


def _real_inputs(capture: Session) -> list[Any]:
    """What the prologue would have fetched, but for what the call has written since."""
    tensors, shape_env = capture.tensors, capture.sizes.shape_env
    boxes, inputs = dict(capture.side_effects.boxes), []
    for name, real in zip(tensors.input_names, tensors.as_given().values(), strict=True):
        if name in boxes:
            real, (function, *args) = Box(), boxes[name]
            real.content = functools.partial(function, *args)
        elif real is None:
            real = Sizes({each.name: each.hint for each in shape_env.symbols if not each.unbacked})
            real.shape_env, real.version = shape_env, shape_env.version
        inputs.append(real)
    return inputs


def _bases(writer: EpilogueWriter, outputs: list[Value]) -> dict[int, int]:
    """By a tensor's address, the position of the output that it is or is a view of."""
    positions = {value: at for at, value in enumerate(outputs)}
    return {key: positions[base] for key, base in writer.bases.items() if base in positions}


def _adopt(
    settle: Callable[..., list[Any]],
    rest: Suspension,
    bases: dict[int, int],
    outputs: Sequence[Any] | None,
) -> None:
    def replace(value: Any) -> Any:
        if type(value) in VARYING and id(value.tensor) in bases:
            return replace(value.tensor).item()
        if outputs is None or id(value) not in bases:
            return None
        return _in_place_of(value, outputs[bases[id(value)]])

    rest.result, *_ = settle([rest.result, *rest.frames], None if outputs is None else replace)


def _in_place_of(tensor: torch.Tensor, base: torch.Tensor) -> torch.Tensor | None:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    if tensor.dtype != base.dtype:
        return None
    if layout != (base.shape, base.stride(), base.storage_offset()):
        base = base.as_strided(*layout)
    if not tensor.requires_grad:
        base = as_inference_tensor(base) if tensor.is_inference() else base.detach()
    elif not base.requires_grad:  # The call has freed its graph, which the program leaves out.
        tensor.data = base
        return tensor
    vars(base).update(vars(tensor))
    return base
