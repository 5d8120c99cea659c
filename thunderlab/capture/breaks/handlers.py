"""Whether the program would go on if the instruction in hand raised."""

from __future__ import annotations

import contextlib
import functools
from types import CodeType, MethodType

from thunderlab.capture.vm.call_stack import FrameView
from thunderlab.capture.vm.decoder import decode

_RAISING = "RAISE_VARARGS", "RERAISE"


def may_catch(frame: FrameView) -> bool:
    """Of all context managers, only `contextlib.suppress` is taken to swallow an error."""
    if (handler := frame.instruction.handler) is None:
        return False
    managers = (each.__self__ if type(each) is MethodType else each for each in frame.stack)
    is_suppressed = any(type(each) is contextlib.suppress for each in managers)
    return is_suppressed or _leads_on(frame.code, id(frame.code), handler.target)


@functools.lru_cache(maxsize=1024)
def _leads_on(code: CodeType, identity: int, start: int) -> bool:
    """Whether some path from a handler gets back to ordinary code, as none from `finally` does."""
    instructions, pending, seen = decode(code).instructions, [start], set()
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        instruction = instructions[at]
        if instruction.name in ("RETURN_VALUE", "YIELD_VALUE"):
            return True
        if instruction.name in _RAISING:
            pending += [instruction.handler.target] if instruction.handler else []
        elif instruction.name == "WITH_EXCEPT_START":  # Go past its test of what `__exit__` gave.
            test = next(k for k in range(at, len(instructions)) if instructions[k].target >= 0)
            pending.append(test + 1)
        else:
            pending += [instruction.target] if instruction.target >= 0 else []
            pending += [] if instruction.name == "JUMP" else [at + 1]
    return False
