"""What each instruction does to the stack. Guards and the journal sit behind the verbs."""

from __future__ import annotations

import builtins
import types
from typing import Any

from thunderlab.capture.fallback import GraphBreak, native, program_error
from thunderlab.capture.rules import containers
from thunderlab.capture.rules.import_rules import import_statement
from thunderlab.capture.vm import attributes, calls, protocols
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import LEAVE, Frame, drive, finish_delegation, handles

NULL = object()
_FUNCTION_ATTRIBUTES = {1: "__defaults__", 2: "__kwdefaults__", 16: "__annotate__"}
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}


# The stack


@handles("POP_TOP")
def pop_top(frame: Frame, instruction: Instruction) -> None:
    frame.pop()


@handles("END_SEND")
def pop_second(frame: Frame, instruction: Instruction) -> None:
    del frame.stack[-2]


@handles("PUSH_NULL")
def push_null(frame: Frame, instruction: Instruction) -> None:
    frame.push(NULL)


@handles("COPY")
def copy(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.stack[-instruction.arg])


@handles("SWAP")
def swap(frame: Frame, instruction: Instruction) -> None:
    stack, depth = frame.stack, instruction.arg
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@handles("LOAD_CONST")
def load_constant(frame: Frame, instruction: Instruction) -> None:
    frame.push(instruction.value)


# Variables


def _unbound(name: str) -> UnboundLocalError:
    text = f"cannot access local variable '{name}' where it is not associated with a value"
    return program_error(UnboundLocalError(text))


@handles("LOAD_FAST")
def load_local(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg]
    if value is MISSING:
        raise _unbound(frame.slot_names[instruction.arg])
    frame.push(value)


@handles("LOAD_FAST_AND_CLEAR")
def take_local(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.slots[instruction.arg])
    frame.slots[instruction.arg] = MISSING


@handles("STORE_FAST")
def store_local(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg] = frame.pop()
    frame.capture.name_tensor(value, frame.slot_names[instruction.arg])


@handles("DELETE_FAST")
def delete_local(frame: Frame, instruction: Instruction) -> None:
    if frame.slots[instruction.arg] is MISSING:
        raise _unbound(instruction.value)
    frame.slots[instruction.arg] = MISSING


@handles("MAKE_CELL")
def make_cell(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg]
    frame.slots[instruction.arg] = types.CellType() if value is MISSING else types.CellType(value)


@handles("LOAD_DEREF")
def load_cell(frame: Frame, instruction: Instruction) -> None:
    name = instruction.value
    value = frame.capture.sources.cell_contents(frame.slots[instruction.arg])
    if value is MISSING and name in frame.code.co_freevars:
        text = f"cannot access free variable '{name}' where it is not associated with a value"
        raise program_error(NameError(f"{text} in enclosing scope", name=name))
    if value is MISSING:
        raise _unbound(name)
    frame.push(value)


@handles("STORE_DEREF")
def store_cell(frame: Frame, instruction: Instruction) -> None:
    frame.capture.name_tensor(frame.stack[-1], instruction.value)
    frame.capture.side_effects.set_cell(frame.slots[instruction.arg], frame.pop())


@handles("DELETE_DEREF")
def delete_cell(frame: Frame, instruction: Instruction) -> None:
    load_cell(frame, instruction)
    frame.pop()
    frame.capture.side_effects.set_cell(frame.slots[instruction.arg], MISSING)


@handles("LOAD_GLOBAL")
def load_global(frame: Frame, instruction: Instruction) -> None:
    name, sources = instruction.value, frame.capture.sources
    value = sources.item(frame.globals, name)
    if value is MISSING:
        value = sources.item(frame.builtins, name)
    if value is MISSING:
        raise program_error(NameError(f"name '{name}' is not defined", name=name))
    frame.push(value)


@handles("STORE_GLOBAL")
def store_global(frame: Frame, instruction: Instruction) -> None:
    frame.capture.name_tensor(frame.stack[-1], instruction.value)
    frame.capture.side_effects.set_item(frame.globals, instruction.value, frame.pop())


@handles("DELETE_GLOBAL")
def delete_global(frame: Frame, instruction: Instruction) -> None:
    if not frame.capture.sources.contains(frame.globals, instruction.value):
        raise program_error(NameError(f"name '{instruction.value}' is not defined"))
    frame.capture.side_effects.set_item(frame.globals, instruction.value, MISSING)


@handles("LOAD_LOCALS")
def load_class_namespace(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.namespace)


@handles("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF")
def load_in_class_body(frame: Frame, instruction: Instruction) -> None:
    namespace = frame.namespace if instruction.name == "LOAD_NAME" else frame.pop()
    if instruction.value in namespace:
        frame.push(namespace[instruction.value])
    else:
        (load_cell if instruction.name.endswith("DEREF") else load_global)(frame, instruction)


@handles("STORE_NAME")
def store_in_class_body(frame: Frame, instruction: Instruction) -> None:
    frame.namespace[instruction.value] = frame.pop()


@handles("DELETE_NAME")
def delete_in_class_body(frame: Frame, instruction: Instruction) -> None:
    del frame.namespace[instruction.value]


@handles("SETUP_ANNOTATIONS")
def setup_annotations(frame: Frame, instruction: Instruction) -> None:
    frame.namespace.setdefault("__annotations__", {})


@handles("LOAD_BUILD_CLASS")
def load_build_class(frame: Frame, instruction: Instruction) -> None:
    frame.push(builtins.__build_class__)


@handles("IMPORT_NAME")
def import_name(frame: Frame, instruction: Instruction) -> None:
    level, names = frame.pop_many(2)
    arguments = instruction.value, frame.globals, None, names, level
    frame.push(import_statement(frame.capture, builtins.__import__, *arguments))


@handles("IMPORT_FROM")
def import_from(frame: Frame, instruction: Instruction) -> None:
    value = frame.capture.optional_attribute(frame.stack[-1], instruction.value)
    if value is MISSING:
        raise program_error(ImportError(f"cannot import name '{instruction.value}'"))
    frame.push(value)


# Attributes and items


@handles("LOAD_ATTR")
def load_attribute(frame: Frame, instruction: Instruction) -> None:
    frame.push(attributes.get(frame.capture, frame.pop(), instruction.value))


@handles("STORE_ATTR")
def store_attribute(frame: Frame, instruction: Instruction) -> None:
    value, owner = frame.pop_many(2)
    attributes.assign(frame.capture, owner, instruction.value, value)


@handles("DELETE_ATTR")
def delete_attribute(frame: Frame, instruction: Instruction) -> None:
    attributes.assign(frame.capture, frame.pop(), instruction.value, MISSING)


@handles("MAKE_SUPER")
def make_super(frame: Frame, instruction: Instruction) -> None:
    function, *arguments = frame.pop_many(3)
    explicit = instruction.arg or function is super
    frame.push(frame.capture.call(function, tuple(arguments) if explicit else ()))


@handles("GET_ITEM")
def get_item(frame: Frame, instruction: Instruction) -> None:
    frame.push(protocols.get_item(frame.capture, *frame.pop_many(2)))


@handles("STORE_SUBSCR")
def store_item(frame: Frame, instruction: Instruction) -> None:
    value, container, key = frame.pop_many(3)
    protocols.special(frame.capture, container, "__setitem__", key, value)


@handles("DELETE_SUBSCR")
def delete_item(frame: Frame, instruction: Instruction) -> None:
    container, key = frame.pop_many(2)
    protocols.special(frame.capture, container, "__delitem__", key)


# Operators


@handles("BINARY_OP")
def binary(frame: Frame, instruction: Instruction) -> None:
    frame.push(protocols.binary(frame.capture, instruction.value, *frame.pop_many(2)))


@handles("COMPARE_OP")
def compare(frame: Frame, instruction: Instruction) -> None:
    frame.push(protocols.compare(frame.capture, instruction.value, *frame.pop_many(2)))


@handles(*_UNARY)
def unary(frame: Frame, instruction: Instruction) -> None:
    frame.push(protocols.unary(frame.capture, _UNARY[instruction.name], frame.pop()))


@handles("TO_BOOL", "UNARY_NOT")
def to_bool(frame: Frame, instruction: Instruction) -> None:
    frame.push(protocols.truth(frame.capture, frame.pop()) == (instruction.name == "TO_BOOL"))


@handles("IS_OP")
def is_same(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.capture.sources.identical(*frame.pop_many(2)) != instruction.arg)


@handles("CONTAINS_OP")
def contains(frame: Frame, instruction: Instruction) -> None:
    item, container = frame.pop_many(2)
    frame.push(protocols.contains(frame.capture, container, item) != instruction.arg)


# Building objects


@handles("BUILD_TUPLE")
def build_tuple(frame: Frame, instruction: Instruction) -> None:
    frame.push(tuple(frame.pop_many(instruction.arg)))


@handles("BUILD_LIST")
def build_list(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.pop_many(instruction.arg))


@handles("BUILD_SET")
def build_set(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.capture.call(set, (frame.pop_many(instruction.arg),)))


@handles("BUILD_MAP")
def build_dict(frame: Frame, instruction: Instruction) -> None:
    items, built = frame.pop_many(2 * instruction.arg), {}  # type: ignore[var-annotated]
    for key, value in zip(items[::2], items[1::2], strict=True):
        containers.store(frame.capture, built, key, value)
    frame.push(built)


@handles("BUILD_CONST_KEY_MAP")
def build_dict_with_constant_keys(frame: Frame, instruction: Instruction) -> None:
    keys = frame.pop()
    frame.push(dict(zip(keys, frame.pop_many(instruction.arg), strict=True)))


@handles("BUILD_SLICE")
def build_slice(frame: Frame, instruction: Instruction) -> None:
    frame.push(slice(*frame.pop_many(instruction.arg)))


@handles("BUILD_STRING")
def build_string(frame: Frame, instruction: Instruction) -> None:
    frame.push("".join(frame.pop_many(instruction.arg)))


@handles("FORMAT")
def format_value(frame: Frame, instruction: Instruction) -> None:
    specification = frame.pop() if instruction.arg else ""
    if instruction.value is not None:
        convert_value(frame, instruction)
    frame.push(frame.capture.call(format, (frame.pop(), specification)))


@handles("CONVERT_VALUE")
def convert_value(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.capture.call(instruction.value, (frame.pop(),)))


@handles("LIST_APPEND")
def list_append(frame: Frame, instruction: Instruction) -> None:
    item = frame.pop()
    frame.stack[-instruction.arg].append(item)


@handles("LIST_EXTEND")
def list_extend(frame: Frame, instruction: Instruction) -> None:
    items = protocols.collect(frame.capture, frame.pop())
    frame.stack[-instruction.arg].extend(items)


@handles("LIST_TO_TUPLE")
def list_to_tuple(frame: Frame, instruction: Instruction) -> None:
    frame.push(tuple(frame.pop()))


@handles("SET_ADD", "SET_UPDATE")
def add_to_set(frame: Frame, instruction: Instruction) -> None:
    method, item = set.add if instruction.name == "SET_ADD" else set.update, frame.pop()
    frame.capture.call(method, (frame.stack[-instruction.arg], item))


@handles("MAP_ADD")
def add_to_dict(frame: Frame, instruction: Instruction) -> None:
    key, value = frame.pop_many(2)
    containers.store(frame.capture, frame.stack[-instruction.arg], key, value)


@handles("DICT_UPDATE", "DICT_MERGE")
def merge_dicts(frame: Frame, instruction: Instruction) -> None:
    items = containers.mapping_items(frame.capture, frame.pop())
    target = frame.stack[-instruction.arg]
    for key, value in items:
        containers.store(frame.capture, target, key, value, unique=instruction.name == "DICT_MERGE")


@handles("UNPACK_SEQUENCE")
def unpack(frame: Frame, instruction: Instruction) -> None:
    count = instruction.arg
    items = protocols.collect(frame.capture, frame.pop(), at_most=count + 1)
    if len(items) > count:
        raise program_error(ValueError(f"too many values to unpack (expected {count})"))
    if len(items) < count:
        text = f"not enough values to unpack (expected {count}, got {len(items)})"
        raise program_error(ValueError(text))
    frame.stack += reversed(items)


@handles("UNPACK_EX")
def unpack_with_star(frame: Frame, instruction: Instruction) -> None:
    before, after = instruction.arg & 255, instruction.arg >> 8
    items = protocols.collect(frame.capture, frame.pop())
    if len(items) < before + after:
        text = f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
        raise program_error(ValueError(text))
    end = len(items) - after
    frame.stack += reversed([*items[:before], items[before:end], *items[end:]])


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
    frame.push(protocols.iterator(frame.capture, frame.pop()))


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


def _call(frame: Frame, items: list[Any], kwargs: dict[str, Any]) -> Frame | None:
    # One of the first two slots may be NULL; which one depends on the Python version.
    if items[0] is NULL or items[1] is NULL:
        del items[items[1] is NULL]
    outcome = calls.begin(frame.capture, items[0], tuple(items[1:]), kwargs)
    if type(outcome) is Frame:
        return outcome
    frame.push(outcome)
    return None


@handles("CALL", "CALL_KW")
def call(frame: Frame, instruction: Instruction) -> Frame | None:
    names = frame.pop() if instruction.name == "CALL_KW" else frame.keyword_names
    frame.keyword_names = ()
    kwargs = dict(zip(names, frame.pop_many(len(names)), strict=True))
    return _call(frame, frame.pop_many(instruction.arg - len(names) + 2), kwargs)


@handles("CALL_FUNCTION_EX")
def call_with_stars(frame: Frame, instruction: Instruction) -> Frame | None:
    *callee, args, kwargs = frame.pop_many(4)
    keywords = {} if kwargs is NULL else dict(containers.mapping_items(frame.capture, kwargs))
    if not all(isinstance(name, str) for name in keywords):
        raise program_error(TypeError("keywords must be strings"))
    return _call(frame, callee + protocols.collect(frame.capture, args), keywords)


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


# Exceptions and `with`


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
        raise program_error(frame.capture.handled_exception() or unhandled)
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
