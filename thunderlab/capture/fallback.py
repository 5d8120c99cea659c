"""The two ways in which tracing stops early: a graph break, and the program's own error."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, TypeAlias, TypeVar

from thunderlab.ir import SourceLine
from thunderlab.util.interrupts import is_interrupt

Error = TypeVar("Error", bound=BaseException)
# After a "fallback" or an "exit", tracing resumes. An exit is our own choice, and is not reported.
BreakKind = Literal["fallback", "exit", "limit", "fault", "wrapper"]
# An instruction, and the calls that lead to it: each frame's code and position, outermost first.
Site: TypeAlias = tuple[tuple[CodeType, int], ...]

REPORT_IT = "This is a fault in thunderlab. Please report it."
MOVE_IT_OUT = "Move this out of the compiled function, to fuse the work on either side of it."
BACKWARD_HAS_EFFECTS = "it has an effect outside its results"
_MARK = "__raised_by_the_program__"


class GraphBreak(BaseException):
    """The program does something that a trace cannot stand for, so that has to run natively.

    Raise it before the step in hand has had any effect, as the step is then made again. Later
    than that, use `GraphBreaks.stop`. Not an `Exception`, so that no handler swallows it.
    """

    def __init__(
        self, reason: str, advice: str = MOVE_IT_OUT, *, kind: BreakKind = "fallback"
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.advice = advice
        self.kind = kind
        self.line: SourceLine | None = None
        self.entry_line: int | None = None  # How far the outermost function had come.
        self.site: Site = ()  # The instruction that runs natively. With none, all the rest does.
        self.is_placed = False
        self.names_internals = False  # Inside a library, the library's function is named instead.
        self.is_optional = False  # If tracing cannot resume there, it may as well go on.
        self.spans_frames = False  # It is the fault of the calls in progress, not of one step.
        self.native_positions = range(0)  # In the site's frame, these run natively too.
        self.compiles_modules = True  # Those that the native step calls.

    def without_frames(self) -> GraphBreak:
        self.__traceback__ = self.__cause__ = self.__context__ = None
        return self


class Outlives(GraphBreak):
    """An object that the epilogue cannot make again is still in use where the trace ends."""

    def __init__(self, reason: str, value: object) -> None:
        super().__init__(reason)
        self.address = id(value)


def program_error(error: Error) -> Error:
    """Mark an exception as one that CPython would raise too.

    The program's handlers see marked exceptions only. Any other is a fault of the interpreter,
    and an `except` clause that caught it would send the trace down a path that eager never takes.
    """
    error.__dict__[_MARK] = True
    return error


def is_program_error(error: BaseException) -> bool:
    return _MARK in error.__dict__


def unmarked(error: Error) -> Error:
    error.__dict__.pop(_MARK, None)
    return error


def visible_attributes(instance: object) -> dict[str, Any]:
    return {
        name: value
        for name, value in object.__getattribute__(instance, "__dict__").items()
        if name != _MARK
    }


def native(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Do for real something that the program asked for."""
    try:
        return function(*args, **kwargs)
    except (GraphBreak, RecursionError, MemoryError):
        raise
    except BaseException as error:
        if not is_interrupt(error):
            program_error(error)
        raise


def as_graph_break(error: BaseException) -> GraphBreak | None:
    """What an exception in the interpreter amounts to. None if it belongs to the program."""
    if isinstance(error, GraphBreak):
        return error
    if is_program_error(error) or not isinstance(error, Exception) or is_interrupt(error):
        return None
    if isinstance(error, RecursionError | MemoryError):
        found = GraphBreak(f"capture ran into a {type(error).__name__}")
        found.spans_frames = True
    else:
        reason = f"the interpreter failed with {type(error).__name__}: {error}"
        found = GraphBreak(reason, REPORT_IT, kind="fault")
    found.__cause__ = error
    return found
