"""The two loops that run frames: one traces, and the other finishes natively what that began."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, cast

from thunderlab.capture.fallback import (
    GraphBreak,
    as_graph_break,
    is_program_error,
    native,
    program_error,
    unmarked,
)
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import LEAVE, NATIVE_OPCODES, OPCODES, TENSOR_FREE_BUDGET, Frame
from thunderlab.capture.vm.tracebacks import with_frame

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

UNFINISHED: Any = object()  # In place of a result: tracing has stopped, and frames are left.


def _unwind(frames: list[Frame], floor: int, error: BaseException) -> None:
    """Take the error to its handler. If no frame above `floor` has one, raise it."""
    try:
        while len(frames) > floor:
            frame = frames[-1]
            name, arg = frame.instruction.name, frame.instruction.arg
            is_raised_again = name == "RERAISE" or (name == "RAISE_VARARGS" and not arg)
            error.__traceback__ = with_frame(
                error.__traceback__, None if is_raised_again else frame
            )
            if frame.catch(error):
                return
            frames.pop()
        raise error
    finally:
        del error  # The traceback holds this frame.


def run(frame: Frame, error: BaseException | None = None) -> Any:
    """Run until `frame` returns or yields, for a rule. Tracing cannot resume inside it."""
    capture = frame.capture
    if not capture.is_live:
        return capture.call_natively(run_natively, ([frame], error), {})
    frames = cast("list[Frame]", capture.stack.frames)
    floor = len(frames)
    frames.append(frame)
    try:
        result = trace_frames(capture, floor, error, is_resumable=False)
        if result is not UNFINISHED:
            return result
        rest = frames[floor:]
    finally:
        del frames[floor:]
    return capture.call_natively(run_natively, (rest,), {})


def trace_frames(
    capture: Capture, floor: int, error: BaseException | None, *, is_resumable: bool
) -> Any:
    """Run the frames above `floor`. Calls of Python functions use no native recursion."""
    frames = cast("list[Frame]", capture.stack.frames)
    try:
        while True:
            if error is not None:
                _unwind(frames, floor, error)
                error = None
            if not capture.is_live:
                return UNFINISHED
            try:
                signal = _advance(frames[-1], is_resumable)
            except GraphBreak:
                raise
            except BaseException as raised:
                if is_program_error(error := raised):
                    capture.stack.note_raised(error)
                elif capture.breaks.is_speculative:
                    raise
                else:  # An interrupt. The program's handlers see it, but no trace may hold them.
                    capture.tensors.nesting = 0
                    capture.go_native()
                continue
            if signal is LEAVE and len(frames) == floor + 1:
                return frames.pop().result
            if signal is LEAVE:
                frames[-2].push(frames.pop().result)
            elif signal is not None:
                frames.append(signal)  # type: ignore[arg-type]
    finally:
        error = None


def _too_much(reason: str) -> GraphBreak:
    graph_break = GraphBreak(reason)
    graph_break.spans_frames = True
    return graph_break


def _advance(frame: Frame, is_resumable: bool) -> object:
    """Run the frame until it calls or leaves, or until tracing has stopped."""
    capture, instructions = frame.capture, frame.instructions
    stack, breaks = capture.stack, capture.breaks
    positions = breaks.known.positions if is_resumable and breaks.known else ()
    if is_resumable:
        stack.resumable = len(stack.frames)
    is_too_deep = len(stack.frames) > sys.getrecursionlimit()
    while capture.is_live:
        position, items, keywords = frame.position, frame.stack[:], frame.keyword_names
        progress = stack.progress
        if is_resumable:
            stack.progress_before = progress
        instruction = instructions[position]
        frame.position += 1
        stack.tensor_free_steps += 1
        try:
            if breaks.first is not None:
                raise breaks.first
            if position in positions and (known := breaks.known_here()):
                raise known
            if stack.tensor_free_steps > TENSOR_FREE_BUDGET:
                raise _too_much(f"{TENSOR_FREE_BUDGET:,} bytecodes ran without a tensor operation")
            if is_too_deep:
                raise _too_much("the calls nest deeper than Python's recursion limit")
            signal = OPCODES[instruction.name](frame, instruction)
        except BaseException as error:
            if (graph_break := as_graph_break(error)) is None:
                raise
            breaks.note(graph_break)
            if stack.progress == progress:
                frame.position, frame.stack[:], frame.keyword_names = position, items, keywords
            if is_resumable or not breaks.takes_over(graph_break, progress):
                raise graph_break from graph_break.__cause__
            return None
        if signal is not None:
            return signal
    return None


def run_natively(
    frames: list[Frame],
    error: BaseException | None = None,
    until: Callable[[Sequence[Frame]], bool] | None = None,
) -> Any:
    """Finish the frames with no guard and no trace. CPython itself runs all that they call."""
    try:
        while True:
            if error is not None:
                _unwind(frames, 0, unmarked(error))
                error = None
            if until is not None and until(frames):
                return None
            frame = frames[-1]
            instruction = frame.instructions[frame.position]
            frame.position += 1
            try:
                signal = _step_natively(frames, frame, instruction)
            except BaseException as raised:
                error = raised
                continue
            if signal is LEAVE:
                frames.pop()
                if not frames:
                    return frame.result
                frames[-1].push(frame.result)
    finally:
        error = None


def _step_natively(frames: Sequence[Frame], frame: Frame, instruction: Instruction) -> object:
    handler = NATIVE_OPCODES.get(instruction.name) or OPCODES[instruction.name]
    for each in reversed(frames):
        if (handled := each.handling) is not None and instruction.name != "RERAISE":
            # Native code asks CPython which exception is being handled.
            traceback, context = handled.__traceback__, handled.__context__
            try:
                raise handled
            except BaseException:
                handled.__traceback__, handled.__context__ = traceback, context
                return handler(frame, instruction)
    return handler(frame, instruction)


def drive(frame: Frame) -> Generator[Any, Any, Any]:
    """A real generator around a frame, so that C code can iterate over it too."""
    sent, thrown = None, None
    while not frame.capture.is_discarded:
        try:
            yielded = _resume(frame, sent, thrown)
        except StopIteration as stop:
            raise program_error(RuntimeError("generator raised StopIteration")) from stop
        if not frame.suspended:
            return yielded
        try:
            sent, thrown = (yield yielded), None
        except BaseException as error:
            sent, thrown = None, program_error(error)


def _resume(frame: Frame, sent: Any, thrown: BaseException | None) -> Any:
    frame.suspended = False
    capture, before = frame.capture, frame.instructions[frame.position - 2]
    capture.stack.progress += 1
    if thrown is not None and before.name == "SEND":
        inner, closing = frame.stack[-1], isinstance(thrown, GeneratorExit)
        name = "close" if closing else "throw"
        if capture.is_live:
            method = capture.optional_attribute(inner, name)
        else:
            method = native(getattr, inner, name, MISSING)
        try:
            if method is not MISSING:
                yielded = capture.call(method, () if closing else (thrown,))
                if not closing:
                    frame.suspended = True
                    return yielded
        except StopIteration as stop:
            finish_delegation(frame, before, stop.value)
            return run(frame)
        except Exception as error:
            thrown = error
    frame.push(sent)
    return run(frame, thrown)


def finish_delegation(frame: Frame, send: Instruction, result: Any) -> None:
    if send.arg:
        frame.pop()
    frame.push(result)
    frame.jump(send.target)
