"""Bytecode in one form, whichever of Python 3.11 to 3.14 compiled it."""

from __future__ import annotations

import dis
import functools
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from thunderlab.ir import SourceLine

NEWEST_PYTHON = (3, 14)
_VERSION = sys.version_info[:2]


class Handler(NamedTuple):
    """Where an exception goes, and how deep the stack is there."""

    target: int
    depth: int
    pushes_position: bool


@dataclass(slots=True)
class Instruction:
    """For a jump, `target` is an index into the decoded instructions."""

    name: str
    arg: int
    value: Any
    line: int
    place: SourceLine
    target: int = -1
    handler: Handler | None = None


class Decoded(NamedTuple):
    instructions: list[Instruction]
    slot_names: tuple[str, ...]


_SKIPPED = {"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}
_SYNONYMS = {
    "BINARY_SUBSCR": "GET_ITEM",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "JUMP_FORWARD": "JUMP",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "POP_ITER": "POP_TOP",
}
_PAIRS = {
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_CONVERSIONS = (None, str, repr, ascii)
_JUMPS = frozenset(dis.hasjrel)

Step = tuple[str, int, Any]


def _step(name: str, arg: int = 0, value: Any = None) -> Step:
    return name, arg, value


def _translate(raw: dis.Instruction, code: CodeType) -> list[Step]:
    """The version-free steps that one instruction amounts to."""
    name, arg, value = _SYNONYMS.get(raw.opname, raw.opname), raw.arg or 0, raw.argval
    if name in _SKIPPED:
        return []
    if name in _PAIRS:
        return [_step(_PAIRS[name][0], arg >> 4), _step(_PAIRS[name][1], arg & 15)]
    null, truth = [_step("PUSH_NULL")], [_step("TO_BOOL")]
    match name:
        case "LOAD_GLOBAL":
            steps = [_step(name, 0, value), *null * (arg & 1)]
            return steps if _VERSION >= (3, 13) else steps[::-1]
        case "LOAD_METHOD":
            return [_step("LOAD_ATTR", 0, value), *null]
        case "LOAD_ATTR" if _VERSION >= (3, 12):
            return [_step(name, 0, value), *null * (arg & 1)]
        case "LOAD_SUPER_ATTR":
            return [_step("MAKE_SUPER", arg & 2), _step("LOAD_ATTR", 0, value), *null * (arg & 1)]
        case "LOAD_SPECIAL":
            return [_step(name, 0, raw.argrepr), *null]
        case "KW_NAMES":
            return [_step(name, 0, code.co_consts[arg])]
        case "RETURN_CONST":
            return [_step("LOAD_CONST", 0, value), _step("RETURN_VALUE")]
        case "LOAD_ASSERTION_ERROR":
            return [_step("LOAD_CONST", 0, AssertionError)]
        case "LOAD_COMMON_CONSTANT":
            return [_step("LOAD_CONST", 0, dis._common_constants[arg])]  # type: ignore[attr-defined]
        case "BINARY_OP":
            return [_step("GET_ITEM") if raw.argrepr == "[]" else _step(name, 0, raw.argrepr)]
        case "BINARY_SLICE" | "STORE_SLICE":
            access = "GET_ITEM" if name == "BINARY_SLICE" else "STORE_SUBSCR"
            return [_step("BUILD_SLICE", 2), _step(access)]
        case "COMPARE_OP":
            return [_step(name, 0, value), *truth * (_VERSION >= (3, 13) and bool(arg & 16))]
        case "FOR_ITER" | "SEND":
            # From 3.12 on, the instruction at the target clears the stack.
            return [_step(name, _VERSION < (3, 12))]
        case "END_FOR":
            return [_step("POP_TOP")] * (2 if _VERSION == (3, 12) else 1)
        case "CALL_INTRINSIC_1" | "CALL_INTRINSIC_2":
            return [_step(raw.argrepr.removeprefix("INTRINSIC_"))]
        case "CALL_FUNCTION_EX":
            return [*null * (_VERSION < (3, 14) and not arg & 1), _step(name)]
        case "WITH_EXCEPT_START":
            return [_step(name, 5 if _VERSION >= (3, 14) else 4)]
        case "MAKE_FUNCTION":
            attributes = [_step("SET_FUNCTION_ATTRIBUTE", bit) for bit in (8, 4, 2, 1) if arg & bit]
            return [_step(name), *attributes]
        case "FORMAT_VALUE":
            return [_step("FORMAT", arg & 4, _CONVERSIONS[arg & 3])]
        case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
            return [_step("FORMAT", name == "FORMAT_WITH_SPEC")]
        case "CONVERT_VALUE":
            return [_step(name, 0, _CONVERSIONS[arg])]
        case "LOAD_CLASSDEREF":
            return [_step("LOAD_LOCALS"), _step("LOAD_FROM_DICT_OR_DEREF", arg, value)]
    return [_step(name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF"), arg, value)]


def decode(code: CodeType) -> Decoded:
    # Equal code objects may differ in their file and in constants such as 1 and 1.0.
    return _decode(code, id(code))


@functools.lru_cache(maxsize=4096)
def _decode(code: CodeType, identity: int) -> Decoded:
    instructions: list[Instruction] = []
    index_at: dict[int, int] = {}
    jumps: list[tuple[Instruction, int]] = []
    line = code.co_firstlineno
    for raw in dis.get_instructions(code):
        index_at[raw.offset] = len(instructions)
        line = (raw.positions and raw.positions.lineno) or line
        place = SourceLine(code.co_filename, line, code.co_name)
        instructions += [Instruction(*step, line, place) for step in _translate(raw, code)]
        if raw.opcode in _JUMPS:
            jumps.append((instructions[-1], raw.argval))
    index_at[len(code.co_code)] = len(instructions)
    for jump, offset in jumps:
        jump.target = index_at[offset]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        handler = Handler(index_at[entry.target], entry.depth, entry.lasti)
        for instruction in instructions[index_at[entry.start] : index_at[entry.end]]:
            instruction.handler = handler
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return Decoded(instructions, code.co_varnames + cells + code.co_freevars)
