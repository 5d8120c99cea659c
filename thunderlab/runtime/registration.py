"""Adds an executor or a transform, and brings the functions that use its name up to date."""

from __future__ import annotations

import warnings
from typing import Any

from thunderlab.executors.base import Executor
from thunderlab.executors.registry import EXECUTORS
from thunderlab.runtime.compiled import CompiledFunction, all_functions
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.base import Transform
from thunderlab.transforms.registry import TRANSFORMS


def register(extension: Executor | Transform) -> None:
    if not isinstance(extension, Executor | Transform):
        raise TypeError(f"register takes an Executor or a Transform, not {extension!r}")
    name: Any = getattr(extension, "name", None)
    registry: Any = EXECUTORS if isinstance(extension, Executor) else TRANSFORMS
    is_new = name not in registry.loaded
    registry.add(name, extension)
    for function in () if is_new else all_functions():
        if name in (function.executors if registry is EXECUTORS else function.options.transforms):
            _recompile(function, name)


def _recompile(function: CompiledFunction, name: str) -> None:
    executors, transforms = function.executors, function.options.transforms
    try:
        function.set_up(Setup.of(executors, transforms, function.unfused))
    except Exception as error:
        # Keeping the old definition would run code that the user no longer sees.
        others = [e for e in executors if e != name], [t for t in transforms if t != name]
        function.set_up(Setup.of(*others, function.unfused))
        message = f"thunderlab switched {name} off in `{function.name}`, as it raised {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
