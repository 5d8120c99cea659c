"""The interpreter's stack of frames, and the line of the user's program that it has reached."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Protocol, TypeVar

from thunderlab.capture.vm.decoder import Instruction
from thunderlab.ir import SourceLine

State = TypeVar("State")


class FrameView(Protocol):
    """What can be read from a `Frame` without running it."""

    code: CodeType
    globals: dict[str, Any]
    namespace: Any
    slots: list[Any]
    stack: list[Any]
    slot_names: tuple[str, ...]
    handling: BaseException | None
    position: int
    is_users: bool  # Its code is neither torch's nor ours.
    is_cell: bool
    is_resumed: bool
    must_stay_whole: bool
    operators_before: int
    of_callers: dict[object, Any]

    @property
    def instruction(self) -> Instruction: ...


def line_of(frame: FrameView) -> SourceLine:
    return frame.instruction.place


def folded(
    frames: Sequence[FrameView], step: Callable[[State, FrameView], State], initial: State
) -> State:
    """As `functools.reduce`, but it takes no longer deep in a recursion.

    While a frame runs its callers stand still, so it keeps their result. A generator's change.
    """
    start = max(len(frames) - 1, 0)
    while start and step not in frames[start].of_callers:
        start -= 1
    state = frames[start].of_callers[step] if start else initial
    for frame in frames[start:]:
        if not frame.code.co_flags & inspect.CO_GENERATOR:
            frame.of_callers[step] = state
        state = step(state, frame)
    return state


def _innermost_handled(outer: BaseException | None, frame: FrameView) -> BaseException | None:
    return outer if frame.handling is None else frame.handling


class CallStack:
    """The frames that are being interpreted, outermost first."""

    def __init__(self) -> None:
        self.frames: list[FrameView] = []
        self.definition: SourceLine | None = None  # The line to blame before any frame runs.
        self.tensor_free_steps = 0  # Bytecodes since the last tensor operation.
        self.resumable = 0  # How many frames lie outside every rule. Tracing can resume in those.
        # Grows with each step that running it again would repeat, such as a write or a `next`.
        self.progress = 0
        self.progress_before = 0  # As the innermost resumable frame began its instruction.

    def current_line(self, depth: int | None = None) -> SourceLine | None:
        for frame in reversed(self.frames if depth is None else self.frames[:depth]):
            if frame.is_users:
                return frame.instruction.place
        return line_of(self.frames[-1]) if self.frames else self.definition

    def handled_exception(self) -> BaseException | None:
        return folded(self.frames, _innermost_handled, None)

    def note_raised(self, error: BaseException) -> None:
        """Chain it to the exception being handled, and not to any that the interpreter handled."""
        if self.frames[-1].instruction.name != "RERAISE":
            handled = self.handled_exception()
            if handled is not None and handled is not error and error.__context__ is None:
                error.__context__ = handled
