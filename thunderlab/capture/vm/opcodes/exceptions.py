"""The instructions that raise and handle exceptions, and run `with` blocks."""

from __future__ import annotations

from typing import Any

from thunderlab.capture.fallback import GraphBreak, native, program_error
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import Frame, handles


def _instance(frame: Frame, exception: Any) -> Any:
    if isinstance(exception, type):
        exception = frame.capture.call(exception, ())
    if not isinstance(exception, BaseException):
        raise program_error(TypeError("exceptions must derive from BaseException"))
    if frame.capture.sources.knows(exception):
        raise GraphBreak("the program raises an exception object that it did not create")
    return exception


@handles("RAISE_VARARGS")
def raise_exception(frame: Frame, instruction: Instruction) -> None:
    if instruction.arg == 0:
        unhandled = RuntimeError("No active exception to reraise")
        raise program_error(frame.capture.stack.handled_exception() or unhandled)
    exception, *cause = frame.pop_many(instruction.arg)
    exception = _instance(frame, exception)
    if cause:
        exception.__cause__ = None if cause[0] is None else _instance(frame, cause[0])
    raise program_error(exception)


@handles("RERAISE")
def reraise(frame: Frame, instruction: Instruction) -> None:
    raise program_error(frame.pop())


@handles("PUSH_EXC_INFO")
def begin_handling(frame: Frame, instruction: Instruction) -> None:
    frame.stack.insert(-1, frame.handling)
    frame.handling = frame.stack[-1]


@handles("POP_EXCEPT")
def end_handling(frame: Frame, instruction: Instruction) -> None:
    frame.handling = frame.pop()


@handles("CHECK_EXC_MATCH")
def exception_matches(frame: Frame, instruction: Instruction) -> None:
    kinds = frame.pop()
    frame.push(native(issubclass, type(frame.stack[-1]), kinds))


@handles("CHECK_EG_MATCH")
def split_exception_group(frame: Frame, instruction: Instruction) -> None:
    error, kinds = frame.pop_many(2)
    if isinstance(error, BaseExceptionGroup):
        matched, rest = native(error.split, kinds)
    elif isinstance(error, kinds):
        matched, rest = BaseExceptionGroup("", [error]), None
    else:
        matched, rest = None, error
    frame.stack += [rest, matched]
    if matched is not None:
        frame.handling = matched


@handles("PREP_RERAISE_STAR")
def gather_unhandled(frame: Frame, instruction: Instruction) -> None:
    _, outcomes = frame.pop_many(2)
    if any(outcome is not None for outcome in outcomes[:-1]):
        raise GraphBreak("an `except*` clause raises")
    frame.push(outcomes[-1])


@handles("BEFORE_WITH")
def enter_context(frame: Frame, instruction: Instruction) -> None:
    capture, manager = frame.capture, frame.pop()
    enter, leave = (_context_method(frame, manager, name) for name in ("__enter__", "__exit__"))
    frame.push(leave)
    frame.push(capture.call(enter, ()))


@handles("LOAD_SPECIAL")
def load_context_method(frame: Frame, instruction: Instruction) -> None:
    frame.push(_context_method(frame, frame.pop(), instruction.value))


def _context_method(frame: Frame, manager: Any, name: str) -> Any:
    method = attributes.special_method(frame.capture, manager, name)
    if method is MISSING:
        text = f"'{type(manager).__name__}' object does not support the context manager protocol"
        raise program_error(TypeError(text))
    return method


@handles("WITH_EXCEPT_START")
def exit_context_with_error(frame: Frame, instruction: Instruction) -> None:
    error, leave = frame.stack[-1], frame.stack[-instruction.arg]
    frame.push(frame.capture.call(leave, (type(error), error, error.__traceback__)))
