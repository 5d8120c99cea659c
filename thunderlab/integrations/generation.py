"""`generate` runs natively, and the model's calls in it are compiled: prefill apart from decode.

The two differ in their arguments and in which sizes vary, so each has its own variants and history.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture import is_capturing
from thunderlab.runtime.interception import compiling_modules
from thunderlab.runtime.nesting import before_inlining

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction

_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_generating: contextvars.ContextVar[object] = contextvars.ContextVar("generating", default=None)


def _is_inside_generate() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "generate" and frame.f_code.co_varnames[:1] == ("self",):
            return True
        frame = frame.f_back
    return False


def phase_of(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """None outside a `generate` method, and empty for a module that it calls on the side."""
    if not _is_inside_generate():
        return None
    if not hasattr(type(module), "generate"):
        return ""
    for tokens in (*map(kwargs.get, _TOKEN_ARGUMENTS), *args[:1]):
        if isinstance(tokens, torch.Tensor) and tokens.ndim > 1:
            return "decode" if tokens.shape[1] == 1 else "prefill"
    return ""


def name_of(module: torch.nn.Module, phase: str | None) -> str:
    return f"{type(module).__name__} {phase}" if phase else type(module).__name__


def is_generating(function: CompiledFunction) -> bool:
    return _generating.get() is function


def methods_for(module: torch.nn.Module) -> dict[str, Any]:
    """What the class of the jitted `module` overrides."""
    methods = {
        "generate": _Generate(),
        # With a static cache on a GPU, transformers would hand decoding to torch.compile.
        "get_compiled_call": lambda self, *args, **kwargs: self.__call__,
    }
    return {name: method for name, method in methods.items() if hasattr(module, name)}


class _Generate:
    """`fast.generate`. Not a property: the name stays assignable."""

    def __get__(self, module: Any, owner: Any) -> Any:
        if module is None:
            return owner.__mro__[2].generate
        if is_capturing():
            before_inlining(module._original, module._thunderlab)
            return module._original.generate
        if not inspect.ismethod(method := module._original.generate):
            return method
        if method.__self__ is module._original:  # `self.forward` should be compiled too
            method = method.__func__.__get__(module)
        # Unlike a closure, a partial is copied with a module that it has been assigned to.
        return functools.update_wrapper(functools.partial(_generate, module, method), method)


def _generate(module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = module._thunderlab
    token = _generating.set(function)
    try:
        with compiling_modules(function.call_module):
            return method(*args, **kwargs)
    finally:
        _generating.reset(token)
