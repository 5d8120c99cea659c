"""Compiles the modules and optimizers that native code calls, in a cell or a `record` block."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from thunderlab.integrations import lightning
from thunderlab.recording.reruns import CellFunction
from thunderlab.recording.stacks import callers
from thunderlab.runtime import usage
from thunderlab.runtime.compiled import CompiledFunction, Options
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee, compiling_modules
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
        self._bytes_left = math.inf

    def keep_modules(self, max_bytes: float = math.inf) -> list[torch.nn.Module]:
        """A list that will hold the first modules that are compiled, and so keep them alive."""
        self._kept, self._bytes_left = [], max_bytes
        return self._kept

    def _keep(self, module: torch.nn.Module) -> None:
        if self._kept is None or len(self._kept) >= MAX_KEPT_MODULES:
            return
        # A lazy module's parameters have no size yet.
        tensors = [each for each in (*module.parameters(), *module.buffers()) if not is_lazy(each)]
        if (
            size := sum(each.numel() * each.element_size() for each in tensors)
        ) <= self._bytes_left:
            self._bytes_left -= size
            self._kept.append(module)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        # A Lightning step is full of the user's own Python, which strictness is not meant for.
        steps = lightning.steps if self._compiler.options.fallback else contextlib.nullcontext()
        with steps, compiling_modules(self):
            yield

    def leave_native(self, module: torch.nn.Module) -> None:
        self._native[id(module)] = module

    def __call__(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return callee.function(*args, **kwargs)  # An exporter wants the module's own operators.
        module = callee.owner
        if not callee.is_optimizer and id(module) not in self._seen:
            self._seen[id(module)] = module
            loads_data = any(f.f_code.co_filename.startswith(_DATA_LOADING) for f in callers())
            if loads_data or is_jitted(module):
                self.leave_native(module)
            else:
                self._keep(module)
        if id(module) not in self._native and torch.utils.data.get_worker_info() is None:
            return self._compiler.modules.call_child(callee, args, kwargs)
        if (observer := usage.thread.observer) is None or callee.is_optimizer:
            return callee.function(*args, **kwargs)
        return observer.around_module(module, callee.function, args, kwargs)
