"""The instructions that read, combine and build objects."""

from __future__ import annotations

from typing import Any

from thunderlab.capture.effects import late_text
from thunderlab.capture.fallback import program_error
from thunderlab.capture.rules import containers
from thunderlab.capture.vm import attributes, protocols
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import Instruction
from thunderlab.capture.vm.frames import Frame, handles

_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}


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
    left, right = frame.pop_many(2)
    is_text = instruction.value == "%" and type(left) is str
    if not (is_text and late_text.push_late_interpolation(frame, left, right)):
        frame.push(protocols.binary(frame.capture, instruction.value, left, right))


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
    frame.push(frame.capture.sources.identity.identical(*frame.pop_many(2)) != instruction.arg)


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
    if not late_text.push_late_join(frame, pieces := frame.pop_many(instruction.arg)):
        frame.push("".join(pieces))


@handles("FORMAT")
def format_value(frame: Frame, instruction: Instruction) -> None:
    specification = frame.pop() if instruction.arg else ""
    if instruction.value is not None:
        convert_value(frame, instruction)
    if not late_text.push_late(frame, format, value := frame.pop(), specification):
        frame.push(frame.capture.call(format, (value, specification)))


@handles("CONVERT_VALUE")
def convert_value(frame: Frame, instruction: Instruction) -> None:
    frame.push(frame.capture.call(instruction.value, (frame.pop(),)))


@handles("LIST_APPEND")
def list_append(frame: Frame, instruction: Instruction) -> None:
    item = frame.pop()
    _append(frame, frame.stack[-instruction.arg], item)


def _append(frame: Frame, items: list[Any], item: Any) -> None:
    if frame.capture.sources.knows(items):  # It was begun before a graph break.
        frame.capture.side_effects.add(list.append, items, item)
    else:
        items.append(item)


@handles("LIST_EXTEND")
def list_extend(frame: Frame, instruction: Instruction) -> None:
    for item in protocols.collect(frame.capture, frame.pop()):
        _append(frame, frame.stack[-instruction.arg], item)


@handles("LIST_TO_TUPLE")
def list_to_tuple(frame: Frame, instruction: Instruction) -> None:
    frame.capture.sources.touch(frame.stack[-1])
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
    items = protocols.collect(frame.capture, frame.pop(), at_most=instruction.arg + 1)
    push_unpacked(frame, instruction, items)


def push_unpacked(frame: Frame, instruction: Instruction, items: list[Any]) -> None:
    count = instruction.arg
    if len(items) > count:
        raise program_error(ValueError(f"too many values to unpack (expected {count})"))
    if len(items) < count:
        text = f"not enough values to unpack (expected {count}, got {len(items)})"
        raise program_error(ValueError(text))
    frame.stack += reversed(items)


@handles("UNPACK_EX")
def unpack_with_star(frame: Frame, instruction: Instruction) -> None:
    push_unpacked_with_star(frame, instruction, protocols.collect(frame.capture, frame.pop()))


def push_unpacked_with_star(frame: Frame, instruction: Instruction, items: list[Any]) -> None:
    before, after = instruction.arg & 255, instruction.arg >> 8
    if len(items) < before + after:
        text = f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
        raise program_error(ValueError(text))
    end = len(items) - after
    frame.stack += reversed([*items[:before], items[before:end], *items[end:]])
