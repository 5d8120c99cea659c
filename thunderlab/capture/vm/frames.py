"""Frames, and how a call's arguments are bound in one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.raw_reads import cell_contents
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction, decode
from thunderlab.util.paths import OUR_FOLDER, TORCH_FOLDER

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
NATIVE_OPCODES: dict[str, Opcode] = {}  # In place of those, once tracing has stopped.


def handles(*names: str) -> Callable[[Opcode], Opcode]:
    def register(handler: Opcode) -> Opcode:
        OPCODES.update(dict.fromkeys(names, handler))
        return handler

    return register


def handles_natively(*names: str) -> Callable[[Opcode], Opcode]:
    def register(handler: Opcode) -> Opcode:
        NATIVE_OPCODES.update(dict.fromkeys(names, handler))
        return handler

    return register


class Unread:
    """A variable of a resumed frame. It is guarded only if the program reads it."""

    def __init__(self, value: Any, expression: str, read: Callable[[], Any]) -> None:
        self.value, self.expression, self.read = value, expression, read


def held_in(slot: Any) -> Any:
    """The variable's value, for naming only: this guards nothing."""
    value = slot.value if type(slot) is Unread else slot
    return cell_contents(value) if type(value) is CellType else value


@functools.lru_cache(maxsize=4096)
def _unknown_opcode(code: CodeType, identity: int) -> str | None:
    names = (instruction.name for instruction in decode(code).instructions)
    return next((name for name in names if name not in OPCODES), None)


class Frame:
    """One running Python function. `slots` holds locals, then cells, then free variables."""

    capture: Capture  # A frame that is only run natively has none.
    namespace: Any = None  # of a class body
    position = 0
    keyword_names: tuple[str, ...] = ()
    result: Any = None
    suspended = False
    handling: BaseException | None = None
    shared_names: frozenset[str] = frozenset()  # Variables that are globals too.
    is_cell = False  # It runs statements of a cell, which deals with their breaks itself.
    is_resumed = False  # It began before the graph break that this capture follows.
    must_stay_whole = False  # Tracing may not resume in the frames that it calls.
    operators_before = 0  # How many the capture had seen when the frame began.

    def __init__(self, code: CodeType, names: dict[str, Any], builtins: dict[str, Any]) -> None:
        self.code, self.globals, self.builtins = code, names, builtins
        self.instructions, self.slot_names = decode(code)
        self.is_users = not code.co_filename.startswith((TORCH_FOLDER, OUR_FOLDER))
        self.slots: list[Any] = [MISSING] * len(self.slot_names)
        self.stack: list[Any] = []
        self.of_callers: dict[object, Any] = {}  # See `call_stack.folded`.
        self.push, self.pop = self.stack.append, self.stack.pop

    @staticmethod
    def of(capture: Capture, function: FunctionType) -> Frame:
        code, sources = function.__code__, capture.sources
        if code.co_flags & _ASYNC:
            raise GraphBreak(f"`{code.co_qualname}` is an async function")
        # Once a frame has begun, only this interpreter can finish it.
        if name := _unknown_opcode(code, id(code)):
            raise GraphBreak(f"the interpreter does not know the bytecode {name}")
        builtins = sources.add_namespace(function.__builtins__, "")  # type: ignore[attr-defined]
        frame = Frame(code, sources.globals_of(function), builtins)
        frame.capture, frame.operators_before = capture, capture.tensors.operators_seen
        if cells := sources.closure_of(function):
            frame.slots[-len(cells) :] = cells
        return frame

    def local(self, slot: int) -> Any:
        """The value in a slot, which may be MISSING."""
        if type(value := self.slots[slot]) is Unread:
            value = self.slots[slot] = value.read()
        return value

    @property
    def instruction(self) -> Instruction:
        return self.instructions[(self.position or 1) - 1]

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
    frame = Frame.of(capture, function)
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
