"""Frames, and the loop that runs them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Generator
from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

from thunderlab.capture.fallback import GraphBreak, fault, is_program_error, native, program_error
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction, decode

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

# Interpreting is about fifty times slower than CPython, and so much Python means a lot of guards.
TENSOR_FREE_BUDGET = 100_000
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# A handler returns None to go on, a frame to enter, or LEAVE after it has set `frame.result`.
LEAVE = object()
NULL = object()  # CPython's empty stack slot.
Opcode = Callable[["Frame", Instruction], object]
OPCODES: dict[str, Opcode] = {}


def handles(*names: str) -> Callable[[Opcode], Opcode]:
    def register(handler: Opcode) -> Opcode:
        OPCODES.update(dict.fromkeys(names, handler))
        return handler

    return register


class Frame:
    """One running Python function. `slots` holds locals, then cells, then free variables."""

    def __init__(self, capture: Capture, function: FunctionType) -> None:
        self.capture = capture
        self.code = function.__code__
        if self.code.co_flags & _ASYNC:
            raise GraphBreak(f"`{self.code.co_qualname}` is an async function")
        self.instructions, self.slot_names = decode(self.code)
        self.globals = capture.sources.globals_of(function)
        self.builtins = capture.sources.add_namespace(function.__builtins__, "")  # type: ignore[attr-defined]
        cells = capture.sources.closure_of(function)
        self.slots: list[Any] = [MISSING] * (len(self.slot_names) - len(cells)) + cells
        self.namespace: Any = None  # of a class body
        self.stack: list[Any] = []
        self.push, self.pop = self.stack.append, self.stack.pop
        self.position = 0
        self.keyword_names: tuple[str, ...] = ()
        self.result: Any = None
        self.suspended = False
        self.handling: BaseException | None = None

    @property
    def instruction(self) -> Instruction:
        return self.instructions[max(self.position - 1, 0)]

    def jump(self, target: int) -> None:
        self.position = target

    def pop_many(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def catch(self, error: BaseException) -> bool:
        handler = self.instruction.handler
        if handler is None:
            return False
        del self.stack[handler.depth :]
        self.stack += [None, error] if handler.pushes_position else [error]
        self.position = handler.target
        return True


def enter(
    capture: Capture, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Frame:
    """A frame with the arguments bound to their parameters."""
    frame = Frame(capture, function)
    if not _bind(frame, function, args, kwargs):
        # Binding fails before the body runs, so CPython can word the error.
        native(function, *args, **kwargs)
        raise AssertionError(f"CPython could call {function!r}, but the interpreter could not")
    return frame


def _bind(
    frame: Frame, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    code, slots, sources = frame.code, frame.slots, frame.capture.sources
    positional = code.co_argcount
    named = extra = positional + code.co_kwonlyargcount
    slots[: min(len(args), positional)] = args[:positional]
    if code.co_flags & inspect.CO_VARARGS:
        slots[extra] = args[positional:]
        extra += 1
    elif len(args) > positional:
        return False
    rest = {}
    keywords = code.co_varnames[code.co_posonlyargcount : named]
    for name, value in kwargs.items():
        if name not in keywords:
            rest[name] = value
        elif slots[index := code.co_varnames.index(name)] is MISSING:
            slots[index] = value
        else:
            return False
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots[extra] = rest
    elif rest:
        return False
    for index in range(min(len(args), positional), named):
        if slots[index] is not MISSING:
            continue
        if index < positional:
            defaults = sources.c_attribute(function, "__defaults__") or ()
            if positional - index <= len(defaults):
                slots[index] = defaults[index - positional]
        elif defaults := sources.c_attribute(function, "__kwdefaults__"):
            slots[index] = sources.item(defaults, code.co_varnames[index])
        if slots[index] is MISSING:
            return False
    return True


def run(frame: Frame, error: BaseException | None = None) -> Any:
    """Run until `frame` returns or yields. Calls of Python functions use no native recursion."""
    capture = frame.capture
    frames = cast("list[Frame]", capture.stack.frames)
    floor = len(frames)
    frames.append(frame)
    try:
        while True:
            if error is not None:
                while not frames[-1].catch(error):
                    frames.pop()
                    if len(frames) == floor:
                        raise error
                error = None
            try:
                signal = _advance(frames[-1])
            except (GraphBreak, KeyboardInterrupt):
                raise
            except BaseException as raised:
                if not is_program_error(raised):
                    raise fault(raised) from raised
                error = raised
                capture.stack.note_raised(error)
                continue
            if signal is not LEAVE:
                if len(frames) > sys.getrecursionlimit():
                    raise GraphBreak("the calls nest deeper than Python's recursion limit")
                frames.append(signal)  # type: ignore[arg-type]
            elif len(frames) == floor + 1:
                return frame.result
            else:
                frames[-2].push(frames.pop().result)
    except GraphBreak as graph_break:
        capture.breaks.note(graph_break)
        raise
    finally:
        del frames[floor:]


def _advance(frame: Frame) -> object:
    stack, instructions = frame.capture.stack, frame.instructions
    while True:
        instruction = instructions[frame.position]
        frame.position += 1
        stack.tensor_free_steps += 1
        if stack.tensor_free_steps > TENSOR_FREE_BUDGET:
            raise GraphBreak(f"{TENSOR_FREE_BUDGET:,} bytecodes ran without a tensor operation")
        handler = OPCODES.get(instruction.name)
        if handler is None:
            raise GraphBreak(f"the interpreter does not know the bytecode {instruction.name}")
        signal = handler(frame, instruction)
        if signal is not None:
            return signal


def drive(frame: Frame) -> Generator[Any, Any, Any]:
    """A real generator around a frame, so that C code can iterate over it too."""
    sent, thrown = None, None
    while frame.capture.is_live:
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
    before = frame.instructions[frame.position - 2]
    if thrown is not None and before.name == "SEND":
        capture, inner = frame.capture, frame.stack[-1]
        closing = isinstance(thrown, GeneratorExit)
        method = capture.optional_attribute(inner, "close" if closing else "throw")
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
