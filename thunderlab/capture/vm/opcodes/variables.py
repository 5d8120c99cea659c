"""The instructions that move values between the stack and variables."""

from __future__ import annotations

import builtins
import types
from typing import Any

from thunderlab.capture.breaks.deletions import before_deleting
from thunderlab.capture.fallback import program_error
from thunderlab.capture.rules.import_rules import import_statement
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import NULL, Frame, Unread, handles, handles_natively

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


def unbound(name: str) -> UnboundLocalError:
    text = f"cannot access local variable '{name}' where it is not associated with a value"
    return program_error(UnboundLocalError(text))


@handles("LOAD_FAST")
def load_local(frame: Frame, instruction: Instruction) -> None:
    value, name = frame.slots[instruction.arg], frame.slot_names[instruction.arg]
    if type(value) is Unread:
        value = frame.local(instruction.arg)
    if name in frame.shared_names:  # A callee may have assigned the global since.
        sources = frame.capture.sources
        if frame.is_resumed or sources.has_written(frame.globals, name):
            value = sources.item(frame.globals, name)
    if value is MISSING:
        raise unbound(name)
    frame.push(value)


@handles("LOAD_FAST_AND_CLEAR")
def take_local(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.slots[instruction.arg])  # Unread, it is only ever stored back.
    frame.slots[instruction.arg] = MISSING


@handles("STORE_FAST")
def store_local(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg] = frame.pop()
    frame.capture.origins.name_tensor(value, name := frame.slot_names[instruction.arg])
    if name in frame.shared_names:
        frame.globals[name] = value


@handles_natively("DELETE_FAST")
def delete_local(frame: Frame, instruction: Instruction) -> None:
    if frame.slots[instruction.arg] is MISSING:
        raise unbound(instruction.value)
    frame.slots[instruction.arg] = MISSING


@handles("DELETE_FAST")
def trace_deleting(frame: Frame, instruction: Instruction) -> None:
    if frame.is_resumed:
        before_deleting(frame.capture, frame.slots[instruction.arg])
    delete_local(frame, instruction)


@handles("MAKE_CELL")
def make_cell(frame: Frame, instruction: Instruction) -> None:
    value = frame.slots[instruction.arg]
    frame.slots[instruction.arg] = types.CellType() if value is MISSING else types.CellType(value)


@handles("LOAD_DEREF")
def load_cell(frame: Frame, instruction: Instruction) -> None:
    cell = frame.local(instruction.arg)
    push_cell_contents(frame, instruction, frame.capture.sources.cell_contents(cell))


def push_cell_contents(frame: Frame, instruction: Instruction, value: Any) -> None:
    name = instruction.value
    if value is MISSING and name in frame.code.co_freevars:
        text = f"cannot access free variable '{name}' where it is not associated with a value"
        raise program_error(NameError(f"{text} in enclosing scope", name=name))
    if value is MISSING:
        raise unbound(name)
    frame.push(value)


@handles("STORE_DEREF")
def store_cell(frame: Frame, instruction: Instruction) -> None:
    frame.capture.origins.name_tensor(frame.stack[-1], instruction.value)
    frame.capture.side_effects.set_cell(frame.local(instruction.arg), frame.pop())


@handles("DELETE_DEREF")
def delete_cell(frame: Frame, instruction: Instruction) -> None:
    load_cell(frame, instruction)
    frame.pop()
    frame.capture.side_effects.set_cell(frame.local(instruction.arg), MISSING)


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
    frame.capture.origins.name_tensor(frame.stack[-1], instruction.value)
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
    if not load_from_class(frame, instruction):
        (load_cell if instruction.name.endswith("DEREF") else load_global)(frame, instruction)


def load_from_class(frame: Frame, instruction: Instruction) -> bool:
    namespace = frame.namespace if instruction.name == "LOAD_NAME" else frame.pop()
    if is_there := instruction.value in namespace:
        frame.push(namespace[instruction.value])
    return is_there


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
    push_imported(frame, instruction, value)


def push_imported(frame: Frame, instruction: Instruction, value: Any) -> None:
    if value is MISSING:
        raise program_error(ImportError(f"cannot import name '{instruction.value}'"))
    frame.push(value)
