"""Where plug-ins join the runtime. Each appends to these lists when `thunderlab` imports it.

What concerns one kind of function only is a hook method of `CompiledFunction` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from thunderlab.capture.automatic_dynamic import Forecast
    from thunderlab.runtime.compiled import CompiledFunction
    from thunderlab.runtime.patches import Patch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
ModuleRunner = Callable[["CompiledFunction", torch.nn.Module, Args, Kwargs], Any]


class CallWrapper(Protocol):
    """Surrounds every call of one compiled function."""

    def around_call(self, function: CompiledFunction, call: Callable[..., Any], *args: Any) -> Any:
        """Returns `call(*args)`. Those begin with the callee, its arguments and its keywords."""

    def note_compiling(self) -> None: ...


# Calls. These are asked before a function's first call and before each compilation, so a plug-in
# that answers None costs a cache hit nothing.
call_wrappers: list[Callable[[CompiledFunction], CallWrapper | None]] = []
# Uncaptured Python, whose module calls are compiled one by one. Patches held while it runs.
interception_patches: list[Patch] = []
# Return a name such as "decode" to give these calls of a module a cache of their own, or None to
# decline. Named calls count in the caller's hits and misses. So does "", which adds no name.
call_phases: list[Callable[[torch.nn.Module, Args, Kwargs], str | None]] = []
# Given a phase and a call's keyword arguments, they say what later calls will change.
forecasts: list[Callable[[str, Kwargs], Forecast | None]] = []
# What calls a module for its parent function, if the module's hooks have to run natively.
module_runners: list[Callable[[Any], ModuleRunner | None]] = []

# What `jit` returns. The methods that the class of a jitted module overrides, by name.
module_methods: list[Callable[[torch.nn.Module], dict[str, Any]]] = []
# Called with a source and a target that share a `__dict__`: a module and its jitted wrapper.
module_aliases: list[Callable[[Any, Any], None]] = []
# The compiled function behind an object that came by another entry point than `jit`.
finders: list[Callable[[Any], CompiledFunction | None]] = []


def first_answer(hooks: Iterable[Callable[..., Any]], *args: Any) -> Any:
    for hook in hooks:
        if (answer := hook(*args)) is not None:
            return answer
    return None
