"""Compiles the modules and optimizers that native code calls, in a cell or a `record` block."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from thunderlab.recording.reruns import CellFunction
from thunderlab.recording.stacks import callers
from thunderlab.runtime import usage
from thunderlab.runtime.compiled import CompiledFunction, Options
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee
from thunderlab.runtime.setups import Setup
from thunderlab.runtime.wrappers import is_jitted
from thunderlab.transforms.registry import Choice

_DATA_LOADING = os.path.dirname(torch.utils.data.__file__) + os.sep
MAX_KEPT_MODULES = 32


class ModuleCompiler:
    """The functions compiled for one cell or block, which share their executors and transforms."""

    def __init__(self, name: str, options: Options) -> None:
        self.modules = CellFunction(name, options)  # Its children are the modules called natively.
        self.catches_next_nan = False

    @property
    def options(self) -> Options:
        return self.modules.options

    def roots(self) -> list[CompiledFunction]:
        return [self.modules]

    def set_executors(self, names: Iterable[str] | None) -> None:
        self.set_up(names, self.options.transforms)

    def set_transforms(self, transforms: Iterable[Choice]) -> None:
        self.set_up(self.options.executors, transforms)

    def set_up(self, executors: Iterable[str] | None, transforms: Iterable[Choice]) -> None:
        """If one function cannot be compiled so, all go back to what they had."""
        wanted, before = Setup.of(executors, transforms, ()), self.options
        try:
            self._set_up(wanted.executors, wanted.transforms)
        except Exception:
            self._set_up(before.executors, before.transforms)
            raise

    def _set_up(self, executors: tuple[str, ...], transforms: tuple[Choice, ...]) -> None:
        for root in self.roots():
            root.set_up(Setup.of(executors, transforms, root.unfused))


class ModuleCalls:
    """Handles the outermost module calls and the optimizer steps of one run."""

    def __init__(self, compiler: ModuleCompiler) -> None:
        self._compiler = compiler
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._native: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: list[torch.nn.Module] | None = None

    def keep_modules(self) -> list[torch.nn.Module]:
        """A list that will hold the first modules that are compiled, and so keep them alive."""
        self._kept = []
        return self._kept

    def leave_native(self, module: torch.nn.Module) -> None:
        self._native[id(module)] = module

    def __call__(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        module = callee.owner
        if not callee.is_optimizer and id(module) not in self._seen:
            self._seen[id(module)] = module
            loads_data = any(f.f_code.co_filename.startswith(_DATA_LOADING) for f in callers())
            if loads_data or is_jitted(module):
                self.leave_native(module)
            elif self._kept is not None and len(self._kept) < MAX_KEPT_MODULES:
                self._kept.append(module)
        if id(module) not in self._native and torch.utils.data.get_worker_info() is None:
            return self._compiler.modules.call_child(callee, args, kwargs)
        if (observer := usage.thread.observer) is None or callee.is_optimizer:
            return callee.function(*args, **kwargs)
        return observer.around_module(module, args, kwargs)
