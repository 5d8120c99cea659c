"""The two ways in which a capture stops early: a graph break, and the program's own error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from thunderlab.capture.vm.call_stack import CallStack
from thunderlab.ir import SourceLine

Error = TypeVar("Error", bound=BaseException)
BreakKind = Literal["fallback", "limit", "fault", "wrapper"]

REPORT_IT = "This is a fault in thunderlab. Please report it."
MOVE_IT_OUT = "Move this out of the compiled function, or compile the parts around it."
BACKWARD_HAS_EFFECTS = "it has an effect outside its results"
_MARK = "__raised_by_the_program__"


class GraphBreak(BaseException):
    """The program does something that a trace cannot stand for, so the whole call runs in eager.

    Not an `Exception`, so that nothing between here and the top of the capture swallows it.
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


def program_error(error: Error) -> Error:
    """Mark an exception as one that CPython would raise too.

    The program's handlers see marked exceptions only. Any other is a fault of the interpreter,
    and an `except` clause that caught it would send the trace down a path that eager never takes.
    """
    error.__dict__[_MARK] = True
    return error


def is_program_error(error: BaseException) -> bool:
    return _MARK in error.__dict__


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
    except (GraphBreak, KeyboardInterrupt, RecursionError, MemoryError):
        raise
    except BaseException as error:
        program_error(error)
        raise


def fault(error: BaseException) -> GraphBreak:
    if isinstance(error, RecursionError | MemoryError):
        return GraphBreak(f"capture ran into a {type(error).__name__}")
    reason = f"the interpreter failed with {type(error).__name__}: {error}"
    return GraphBreak(reason, REPORT_IT, kind="fault")


class GraphBreaks:
    """The graph breaks of one capture, kept in case C code or a finaliser swallows one."""

    def __init__(self, stack: CallStack) -> None:
        self.stack = stack
        self.first: GraphBreak | None = None
        self.pending: GraphBreak | None = None

    def note(self, graph_break: GraphBreak) -> GraphBreak:
        """Remember it, and where it happened, if it is the first. The caller raises it."""
        if self.first is None:
            self.first, frames = graph_break, self.stack.frames
            graph_break.line = graph_break.line or self.stack.current_line()
            graph_break.entry_line = frames[0].instruction.line if frames else None
        return graph_break

    def at_return(self, reason: str) -> None:
        """Break when the call returns, unless the program raises first."""
        if self.pending is None:
            self.pending = GraphBreak(reason)
            self.pending.line = self.stack.current_line()

    def raise_any(self) -> None:
        if graph_break := self.first or self.pending:
            raise graph_break
