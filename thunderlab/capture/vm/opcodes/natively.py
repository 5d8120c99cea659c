"""The instructions again, for frames that are no longer traced. Those not here trace nothing."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from thunderlab.capture.effects.side_effects import put_cell
from thunderlab.capture.guards.raw_reads import cell_contents
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.execution import finish_delegation
from thunderlab.capture.vm.frames import NATIVE_OPCODES, NULL, Frame, handles_natively
from thunderlab.capture.vm.opcodes import matching, objects, variables
from thunderlab.capture.vm.opcodes.control_flow import call_operands
from thunderlab.capture.vm.protocols import BINARY, COMPARISONS
from thunderlab.capture.vm.tracebacks import call_from

_OPERATORS = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in (BINARY | COMPARISONS).items()},
    **{f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in BINARY.items()},
}


def _computes(name: str, count: int, function: Callable[..., Any], *, pushes: bool = True) -> None:
    """`function` takes the instruction, and then so many items off the stack."""

    def handler(frame: Frame, instruction: Instruction) -> None:
        result = function(instruction, *frame.pop_many(count))
        if pushes:
            frame.push(result)

    NATIVE_OPCODES[name] = handler


_computes("LOAD_ATTR", 1, lambda i, owner: getattr(owner, i.value))
_computes("STORE_ATTR", 2, lambda i, value, owner: setattr(owner, i.value, value), pushes=False)
_computes("DELETE_ATTR", 1, lambda i, owner: delattr(owner, i.value), pushes=False)
_computes("GET_ITEM", 2, lambda _, container, key: container[key])
_computes("STORE_SUBSCR", 3, lambda _, v, into, key: operator.setitem(into, key, v), pushes=False)
_computes("DELETE_SUBSCR", 2, lambda _, items, key: operator.delitem(items, key), pushes=False)
_computes("BINARY_OP", 2, lambda i, left, right: _OPERATORS[i.value](left, right))
_computes("COMPARE_OP", 2, lambda i, left, right: _OPERATORS[i.value](left, right))
_computes("UNARY_NEGATIVE", 1, lambda _, value: -value)
_computes("UNARY_POSITIVE", 1, lambda _, value: +value)
_computes("UNARY_INVERT", 1, lambda _, value: ~value)
_computes("UNARY_NOT", 1, lambda _, value: not value)
_computes("TO_BOOL", 1, lambda _, value: bool(value))
_computes("IS_OP", 2, lambda i, left, right: (left is right) != i.arg)
_computes("CONTAINS_OP", 2, lambda i, item, container: (item in container) != i.arg)
_computes("CONVERT_VALUE", 1, lambda i, value: i.value(value))
_computes("GET_ITER", 1, lambda _, items: iter(items))
_computes("GET_YIELD_FROM_ITER", 1, lambda _, items: iter(items))


# Variables


@handles_natively("LOAD_FAST")
def load_local(frame: Frame, instruction: Instruction) -> None:
    value, name = frame.slots[instruction.arg], frame.slot_names[instruction.arg]
    if name in frame.shared_names:
        value = frame.globals.get(name, value)
    if value is MISSING:
        raise variables.unbound(name)
    frame.push(value)


@handles_natively("STORE_FAST")
def store_local(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg] = frame.pop()
    if (name := frame.slot_names[instruction.arg]) in frame.shared_names:
        frame.globals[name] = value


@handles_natively("LOAD_DEREF")
def load_cell(frame: Frame, instruction: Instruction) -> None:
    variables.push_cell_contents(frame, instruction, cell_contents(frame.slots[instruction.arg]))


@handles_natively("STORE_DEREF", "DELETE_DEREF")
def change_cell(frame: Frame, instruction: Instruction) -> None:
    if is_deleted := instruction.name == "DELETE_DEREF":
        load_cell(frame, instruction)
    value = frame.pop()
    put_cell(frame.slots[instruction.arg], MISSING if is_deleted else value)


@handles_natively("LOAD_GLOBAL")
def load_global(frame: Frame, instruction: Instruction) -> None:
    name = instruction.value
    value = frame.globals.get(name, MISSING)
    if value is MISSING and (value := frame.builtins.get(name, MISSING)) is MISSING:
        raise NameError(f"name '{name}' is not defined", name=name)
    frame.push(value)


@handles_natively("STORE_GLOBAL")
def store_global(frame: Frame, instruction: Instruction) -> None:
    frame.globals[instruction.value] = frame.pop()


@handles_natively("DELETE_GLOBAL")
def delete_global(frame: Frame, instruction: Instruction) -> None:
    if frame.globals.pop(instruction.value, MISSING) is MISSING:
        raise NameError(f"name '{instruction.value}' is not defined")


@handles_natively("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF")
def load_in_class_body(frame: Frame, instruction: Instruction) -> None:
    if not variables.load_from_class(frame, instruction):
        (load_cell if instruction.name.endswith("DEREF") else load_global)(frame, instruction)


@handles_natively("IMPORT_NAME")
def import_name(frame: Frame, instruction: Instruction) -> None:
    level, names = frame.pop_many(2)
    frame.push(builtins.__import__(instruction.value, frame.globals, None, names, level))


@handles_natively("IMPORT_FROM")
def import_from(frame: Frame, instruction: Instruction) -> None:
    variables.push_imported(
        frame, instruction, getattr(frame.stack[-1], instruction.value, MISSING)
    )


# Jumps, loops and calls


@handles_natively("POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE")
def jump_on_truth(frame: Frame, instruction: Instruction) -> None:
    if bool(frame.pop()) == instruction.name.endswith("TRUE"):
        frame.jump(instruction.target)


@handles_natively("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP")
def short_circuit(frame: Frame, instruction: Instruction) -> None:
    if bool(frame.stack[-1]) == ("TRUE" in instruction.name):
        frame.jump(instruction.target)
    else:
        frame.pop()


@handles_natively("FOR_ITER")
def next_in_loop(frame: Frame, instruction: Instruction) -> None:
    if (item := next(frame.stack[-1], MISSING)) is not MISSING:
        frame.push(item)
        return
    finish_delegation(frame, instruction, NULL)
    if instruction.arg:
        frame.pop()


@handles_natively("SEND")
def delegate(frame: Frame, instruction: Instruction) -> None:
    sent, inner = frame.pop(), frame.stack[-1]
    try:
        frame.push(next(inner) if sent is None else inner.send(sent))
    except StopIteration as stop:
        finish_delegation(frame, instruction, stop.value)


def _call(frame: Frame, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    if function is super and not args and "__class__" in frame.code.co_freevars:
        first, cell = frame.slots[0], frame.slots[frame.slot_names.index("__class__")]
        is_cell = frame.slot_names[0] in frame.code.co_cellvars
        args = [cell.cell_contents, first.cell_contents if is_cell else first]
    callee = functools.partial(operator.call, function, *args, **kwargs)
    frame.push(call_from(frame, callee))


@handles_natively("CALL", "CALL_KW")
def call(frame: Frame, instruction: Instruction) -> None:
    (function, *args), kwargs = call_operands(frame, instruction)
    _call(frame, function, args, kwargs)


@handles_natively("CALL_FUNCTION_EX")
def call_with_stars(frame: Frame, instruction: Instruction) -> None:
    *callee, args, kwargs = frame.pop_many(4)
    function, *leading = [each for each in callee if each is not NULL]
    _call(frame, function, [*leading, *args], {} if kwargs is NULL else {**kwargs})


@handles_natively("MAKE_SUPER")
def make_super(frame: Frame, instruction: Instruction) -> None:
    function, *arguments = frame.pop_many(3)
    frame.push(function(*arguments) if instruction.arg or function is super else function())


# Exceptions and `with`


@handles_natively("RAISE_VARARGS")
def raise_exception(frame: Frame, instruction: Instruction) -> None:
    if instruction.arg == 0:
        raise sys.exception() or RuntimeError("No active exception to reraise")
    if instruction.arg == 1:
        raise frame.pop()
    raise frame.stack.pop(-2) from frame.pop()


@handles_natively("PREP_RERAISE_STAR")
def gather_unhandled(frame: Frame, instruction: Instruction) -> None:
    errors = [each for each in frame.pop_many(2)[1] if each is not None]
    frame.push(BaseExceptionGroup("", errors) if errors[1:] else errors[0] if errors else None)


def _context_method(manager: Any, name: str) -> Any:
    method = next((vars(c)[name] for c in type(manager).__mro__ if name in vars(c)), MISSING)
    if method is MISSING:
        kind = type(manager).__name__
        raise TypeError(f"'{kind}' object does not support the context manager protocol")
    return method.__get__(manager, type(manager)) if hasattr(type(method), "__get__") else method


@handles_natively("BEFORE_WITH")
def enter_context(frame: Frame, instruction: Instruction) -> None:
    manager = frame.pop()
    enter, leave = (_context_method(manager, name) for name in ("__enter__", "__exit__"))
    frame.push(leave)
    _call(frame, enter, [], {})


_computes("LOAD_SPECIAL", 1, lambda i, manager: _context_method(manager, i.value))


@handles_natively("WITH_EXCEPT_START")
def exit_context_with_error(frame: Frame, instruction: Instruction) -> None:
    error, leave = frame.stack[-1], frame.stack[-instruction.arg]
    _call(frame, leave, [type(error), error, error.__traceback__], {})


# Building and taking apart


@handles_natively("BUILD_SET")
def build_set(frame: Frame, instruction: Instruction) -> None:
    frame.push(set(frame.pop_many(instruction.arg)))


@handles_natively("BUILD_MAP")
def build_dict(frame: Frame, instruction: Instruction) -> None:
    items = frame.pop_many(2 * instruction.arg)
    frame.push(dict(zip(items[::2], items[1::2], strict=True)))


@handles_natively("FORMAT")
def format_value(frame: Frame, instruction: Instruction) -> None:
    specification, value = frame.pop() if instruction.arg else "", frame.pop()
    frame.push(format(instruction.value(value) if instruction.value else value, specification))


_computes("LIST_TO_TUPLE", 1, lambda _, items: tuple(items))
_ADDING: dict[str, Any] = {
    "LIST_APPEND": list.append,
    "LIST_EXTEND": list.extend,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
}


@handles_natively(*_ADDING)
def add_items(frame: Frame, instruction: Instruction) -> None:
    items = frame.pop()
    _ADDING[instruction.name](frame.stack[-instruction.arg], items)


@handles_natively("MAP_ADD")
def add_to_dict(frame: Frame, instruction: Instruction) -> None:
    key, value = frame.pop_many(2)
    frame.stack[-instruction.arg][key] = value


@handles_natively("DICT_UPDATE", "DICT_MERGE")
def merge_dicts(frame: Frame, instruction: Instruction) -> None:
    items, target = {**frame.pop()}, frame.stack[-instruction.arg]
    if instruction.name == "DICT_MERGE" and (repeated := items.keys() & target):
        raise TypeError(f"got multiple values for keyword argument '{repeated.pop()}'")
    target.update(items)


@handles_natively("UNPACK_SEQUENCE")
def unpack(frame: Frame, instruction: Instruction) -> None:
    pairs = zip(range(instruction.arg + 1), frame.pop(), strict=False)
    objects.push_unpacked(frame, instruction, [item for _, item in pairs])


@handles_natively("UNPACK_EX")
def unpack_with_star(frame: Frame, instruction: Instruction) -> None:
    objects.push_unpacked_with_star(frame, instruction, list(frame.pop()))


@handles_natively("GET_LEN", "MATCH_KEYS", "MATCH_CLASS")
def match(frame: Frame, instruction: Instruction) -> None:
    matching.MATCHERS[instruction.name](frame, instruction, operator.call)
