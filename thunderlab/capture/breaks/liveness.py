"""Which local variables a frame may still read. A dead tensor need not leave its trace."""

from __future__ import annotations

import functools
from types import CodeType

from thunderlab.capture.vm.decoder import decode

_READING = {"LOAD_FAST", "LOAD_FAST_AND_CLEAR", "DELETE_FAST", "MAKE_CELL"}
_ENDING = {"JUMP", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_SEEING_ALL = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "currentframe", "_getframe"}


def live_slots(code: CodeType, position: int) -> int:
    """A bit for each slot, before the instruction at `position`."""
    return _live_everywhere(code, id(code))[position]


@functools.lru_cache(maxsize=1024)
def _live_everywhere(code: CodeType, identity: int) -> list[int]:
    instructions = decode(code).instructions
    # `super()` reads the first argument.
    always = -1 if _SEEING_ALL.intersection(code.co_names) else int("__class__" in code.co_freevars)
    live, has_changed = [always] * (len(instructions) + 1), True
    while has_changed:
        has_changed = False
        for at, instruction in reversed(list(enumerate(instructions))):
            found = 0 if instruction.name in _ENDING else live[at + 1]
            if instruction.target >= 0:
                found |= live[instruction.target]
            if instruction.name == "STORE_FAST":
                found &= ~(1 << instruction.arg)
            elif instruction.name in _READING:
                found |= 1 << instruction.arg
            if instruction.handler is not None:
                found |= live[instruction.handler.target]
            if found & ~live[at]:
                live[at], has_changed = live[at] | found, True
    return live
