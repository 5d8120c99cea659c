"""What is left of a call where a trace ends, and the native steps that take it past the break."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.capture.breaks.resume_points import ResumePoint, module_in
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.execution import run_natively
from thunderlab.capture.vm.frames import Frame

# These only move a native step's result into place, or branch on it. Run natively too, they keep
# it from being guarded, and let each branch have a resume point of its own.
_MOVING = {
    "STORE_FAST", "POP_TOP", "UNPACK_SEQUENCE", "JUMP", "FOR_ITER", "RETURN_VALUE",
    "POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE", "PUSH_EXC_INFO", "RERAISE", "DELETE_FAST",
}  # fmt: skip
_TESTING = {"POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE", "TO_BOOL", "UNARY_NOT"}
_ENDING_A_STATEMENT = ("STORE_", "POP_", "FOR_ITER", "RETURN_", "JUMP", "RAISE_")


def _is_traceable(value: Any) -> bool:
    if type(value) in TENSORS:
        return value.layout is torch.strided  # type: ignore[no-any-return]
    # NumPy's `float64` is a subclass of `float`, but cannot be a varying number.
    return type(value) is float or issubclass(type(value), int | tuple | list | dict | None)


def _is_comprehension(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__code__.co_varnames[:1] == (".0",)


class _NativeStretch:
    """Says how far native steps go: past the break, and on while its result is a foreign object.

    So all of `torch.from_numpy(t.numpy().argsort())` is one break, and not three.
    """

    def __init__(self, cause: GraphBreak, is_before: bool) -> None:
        self._depth, self._positions = len(cause.site), cause.native_positions
        self._is_before = is_before
        self._is_past = False
        self._foreign: int | None = None  # The height of the stack with that object on top.

    def __call__(self, frames: Sequence[Frame]) -> bool:
        """Whether tracing should resume before the next instruction."""
        if len(frames) > self._depth or (self._is_before and len(frames) == self._depth):
            self._is_before = False
            return False
        frame, height = frames[-1], len(frames[-1].stack)
        if len(frames) == self._depth and frame.position in self._positions:
            return False
        if not self._is_past:
            self._is_past, self._foreign = True, height
        if self._foreign is not None and height <= self._foreign:
            is_foreign = height and not _is_traceable(frame.stack[-1])
            self._foreign = height if is_foreign else None
        if frame.instruction.name.startswith(_ENDING_A_STATEMENT) or len(frames) < self._depth:
            self._foreign = None
        name = frame.instructions[frame.position].name
        if name == "CALL" and height > 1 and _is_comprehension(frame.stack[-2]):
            self._foreign = None  # Python 3.11 calls it with its iterator.
        if self._foreign is not None or name in _MOVING:
            return False
        if name in _TESTING and type(frame.stack[-1]) is bool:
            return False
        return all(each.handling is None for each in frames)


class Suspension:
    """The frames of a call that has yet to finish. Once it has, `result` is what it returned.

    `cause` says where tracing may resume; with no site, it does not. `is_before` says that the
    innermost frame has not begun the instruction of the break.
    """

    __slots__ = ("cause", "error", "frames", "is_before", "labels", "result")

    def __init__(
        self, frames: list[Frame], cause: GraphBreak | None, *, is_before: bool = True
    ) -> None:
        self.frames, self.cause, self.is_before = frames, cause, is_before
        self.result: Any = None
        self.error: BaseException | None = None  # To be raised where the call stands.
        self.labels: dict[int, str] = {}  # By address, what the trace before called each module.

    @staticmethod
    def at(point: ResumePoint, cause: GraphBreak, values: Sequence[Any]) -> Suspension:
        """What the epilogue of a trace that ends at a break returns."""
        rest = Suspension(point.frames(iter(values)), cause)
        rest.labels = {id(module_in(values[at])): label for at, label in point.labels.items()}
        return rest

    @staticmethod
    def finished(result: Any = None, error: BaseException | None = None) -> Suspension:
        done = Suspension([], None)
        done.result, done.error = result, error
        return done

    def step(self) -> None:
        """Run natively until tracing can resume."""
        cause = self.cause
        self._run(_NativeStretch(cause, self.is_before) if cause and cause.site else None)

    def finish(self) -> Any:
        """Run all the rest natively."""
        self._run(None)
        return self.result

    def abandon(self) -> None:
        """Leave the frames through their `with` and `finally` blocks, but no `except Exception`."""
        self.error = self.error or GeneratorExit()
        with contextlib.suppress(Exception, GeneratorExit):
            self._run(None)

    def _run(self, until: _NativeStretch | None) -> None:
        errors, self.error = [self.error], None  # No local: its traceback would hold it.
        if self.frames:
            self.result = run_natively(self.frames, errors.pop(), until)
        elif errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]
