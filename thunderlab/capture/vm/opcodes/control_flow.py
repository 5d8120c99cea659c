"""The instructions that jump, loop, call and yield."""

from __future__ import annotations

import types
from typing import Any

from thunderlab.capture.effects.abandoned_generators import AbandonedGenerators
from thunderlab.capture.effects.late_text import push_late_call
from thunderlab.capture.fallback import program_error
from thunderlab.capture.rules import containers
from thunderlab.capture.vm import attributes, calls, protocols
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.execution import drive, finish_delegation
from thunderlab.capture.vm.frames import LEAVE, NULL, Frame, handles

_FUNCTION_ATTRIBUTES = {1: "__defaults__", 2: "__kwdefaults__", 16: "__annotate__"}


# Jumps and loops


@handles("JUMP")
def jump(frame: Frame, instruction: Instruction) -> None:
    frame.jump(instruction.target)


@handles("POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE")
def jump_on_truth(frame: Frame, instruction: Instruction) -> None:
    if protocols.truth(frame.capture, frame.pop()) == instruction.name.endswith("TRUE"):
        frame.jump(instruction.target)


@handles("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE")
def jump_on_none(frame: Frame, instruction: Instruction) -> None:
    if (frame.pop() is None) == (instruction.name == "POP_JUMP_IF_NONE"):
        frame.jump(instruction.target)


@handles("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP")
def short_circuit(frame: Frame, instruction: Instruction) -> None:
    if protocols.truth(frame.capture, frame.stack[-1]) == ("TRUE" in instruction.name):
        frame.jump(instruction.target)
    else:
        frame.pop()


@handles("GET_ITER", "GET_YIELD_FROM_ITER")
def get_iterator(frame: Frame, instruction: Instruction) -> None:
    iterable = frame.pop()
    frame.push(source := protocols.iterator(frame.capture, iterable))
    if source is not iterable:
        frame.capture.breaks.note_made(source)


@handles("FOR_ITER")
def next_in_loop(frame: Frame, instruction: Instruction) -> None:
    try:
        frame.push(protocols.advance(frame.capture, frame.stack[-1]))
    except StopIteration:
        finish_delegation(frame, instruction, NULL)
        if instruction.arg:
            frame.pop()


# Functions and generators


@handles("MAKE_FUNCTION")
def make_function(frame: Frame, instruction: Instruction) -> None:
    code = frame.pop()
    closure = tuple(types.CellType() for _ in code.co_freevars)
    frame.push(types.FunctionType(code, frame.globals, None, None, closure))


@handles("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(frame: Frame, instruction: Instruction) -> None:
    value, function = frame.pop_many(2)
    if instruction.arg == 8:  # The closure is set first, and cannot be assigned.
        function = types.FunctionType(function.__code__, frame.globals, None, None, value)
    elif instruction.arg == 4:
        function.__annotations__ = dict(zip(value[::2], value[1::2], strict=True))
    else:
        setattr(function, _FUNCTION_ATTRIBUTES[instruction.arg], value)
    frame.push(function)


@handles("KW_NAMES")
def name_keywords(frame: Frame, instruction: Instruction) -> None:
    frame.keyword_names = instruction.value


def _without_null(items: list[Any]) -> list[Any]:
    """One of a call's first two slots may be NULL; which one depends on the Python version."""
    if items[0] is NULL or items[1] is NULL:
        del items[items[1] is NULL]
    return items


def call_operands(frame: Frame, instruction: Instruction) -> tuple[list[Any], dict[str, Any]]:
    """The callable followed by its positional arguments, and the keyword arguments."""
    names = frame.pop() if instruction.name == "CALL_KW" else frame.keyword_names
    frame.keyword_names = ()
    kwargs = dict(zip(names, frame.pop_many(len(names)), strict=True)) if names else {}
    return _without_null(frame.pop_many(instruction.arg - len(names) + 2)), kwargs


def _call(frame: Frame, items: list[Any], kwargs: dict[str, Any]) -> Frame | None:
    if not kwargs and push_late_call(frame, items[0], items[1:]):
        return None
    outcome = calls.begin(frame.capture, items[0], tuple(items[1:]), kwargs)
    if type(outcome) is Frame:
        return outcome
    if hasattr(type(outcome), "__next__") and not any(outcome is each for each in items):
        frame.capture.breaks.note_made(outcome)
    frame.push(outcome)
    return None


@handles("CALL", "CALL_KW")
def call(frame: Frame, instruction: Instruction) -> Frame | None:
    return _call(frame, *call_operands(frame, instruction))


@handles("CALL_FUNCTION_EX")
def call_with_stars(frame: Frame, instruction: Instruction) -> Frame | None:
    *callee, args, kwargs = frame.pop_many(4)
    keywords = {} if kwargs is NULL else dict(containers.mapping_items(frame.capture, kwargs))
    if not all(isinstance(name, str) for name in keywords):
        raise program_error(TypeError("keywords must be strings"))
    return _call(frame, _without_null(callee + protocols.collect(frame.capture, args)), keywords)


@handles("RETURN_VALUE", "YIELD_VALUE")
def leave(frame: Frame, instruction: Instruction) -> object:
    frame.result, frame.suspended = frame.pop(), instruction.name == "YIELD_VALUE"
    return LEAVE


@handles("RETURN_GENERATOR")
def return_generator(frame: Frame, instruction: Instruction) -> object:
    # The caller gets a frame of its own: one that held its generator would never be freed.
    body = Frame.__new__(Frame)
    vars(body).update(vars(frame))
    frame.result = drive(body)
    frame.result.__name__, frame.result.__qualname__ = frame.code.co_name, frame.code.co_qualname
    if frame.capture.is_live:
        frame.capture.breaks.note_made(frame.result)
        frame.capture.state(AbandonedGenerators).note(frame.result, body)
    return LEAVE


@handles("SEND")
def delegate(frame: Frame, instruction: Instruction) -> None:
    capture, sent, inner = frame.capture, frame.pop(), frame.stack[-1]
    try:
        if sent is None:
            frame.push(protocols.advance(capture, inner))
        else:
            frame.push(capture.call(attributes.get(capture, inner, "send"), (sent,)))
    except StopIteration as stop:
        finish_delegation(frame, instruction, stop.value)


@handles("CLEANUP_THROW")
def raise_thrown(frame: Frame, instruction: Instruction) -> None:
    raise frame.pop()


@handles("STOPITERATION_ERROR")
def leave_stop_iteration_to_the_generator(frame: Frame, instruction: Instruction) -> None:
    """`drive` turns it into a RuntimeError, as Python 3.11 has no instruction for that."""
