"""What thunderlab changes for the whole process. `docs/patches.md` says when, and why.

A patch is in place only while somebody holds it, and does nothing on threads that did not ask.
Whoever holds one supplies its behaviour; this file alone knows where it goes. Three edits that last
for one `with` block are made by lower layers, which cannot import it; the page lists them too.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from thunderlab import _torch
from thunderlab.util.locks import reentrant_lock

# Reentrant, since the garbage collector may release a patch at any point.
_lock = reentrant_lock()
_originals: dict[Any, Any] = {}  # By wrapper.


class Patch:
    """Installed by its first holder and undone by its last. `with patch:` holds it."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install, self._undo = install, ExitStack()
        self.holders = 0

    def hold(self) -> None:
        with _lock:
            self.holders += 1
            if self.holders == 1:
                try:
                    self._install(self._undo)
                except BaseException:
                    self.release()
                    raise

    def release(self) -> None:
        with _lock:
            self.holders -= 1
            if not self.holders:
                self._undo.close()

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *error: object) -> None:
        self.release()


def _replace(undo: ExitStack, owner: Any, name: str, original: Any, replacement: Any) -> None:
    def put_back() -> None:
        # If somebody has patched it since, ours stays inside theirs and passes calls on.
        if vars(owner)[name] is replacement:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    undo.callback(put_back)


@functools.cache
def _wrapper(wrap: Callable[[Any, str], Any], original: Any, label: str) -> Any:
    """Cached, so that a guard on the function holds from one installation to the next."""
    wrapper = wrap(original, label)
    _originals[wrapper] = original
    return wrapper


def _wrap(
    undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any, str], Any], label: str
) -> None:
    present = vars(owner)[name]
    original = _originals.get(present, present)
    _replace(undo, owner, name, original, _wrapper(wrap, original, label))


def module_calls(descriptor: object) -> Patch:
    """Every module call reads `_compiled_call_impl`, and calls that instead unless it is None."""
    name = "_compiled_call_impl"
    return Patch(lambda undo: _replace(undo, torch.nn.Module, name, None, descriptor))


def optimizer_functions(wrap: Callable[[Any, str], Any]) -> Patch:
    """`wrap` is given each function that steps a parameter group, and the optimizer's name."""

    def install(undo: ExitStack) -> None:
        for name, optimizer in (("adam", "Adam"), ("sgd", "SGD")):
            _wrap(undo, sys.modules[f"torch.optim.{name}"], name, wrap, optimizer)

    return Patch(install)


class _ImportWatcher:
    """In `sys.meta_path`, it hands each of these modules to `loaded` once that has run."""

    def __init__(self, names: Collection[str], loaded: Callable[[Any], None]) -> None:
        self._names, self._loaded = names, loaded

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in self._names else None
        if spec is not None and type(spec.loader) is SourceFileLoader:

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                spec.loader.exec_module(module)
                self._loaded(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
            return spec
        return None


def lightning_steps(wrap: Callable[[Any, str], Any]) -> Patch:
    """Wraps the methods by which a strategy calls each step, also if it is imported later."""
    names = [f"{each}.strategies.strategy" for each in ("lightning.pytorch", "pytorch_lightning")]

    def install(undo: ExitStack) -> None:
        def wrap_steps(module: Any) -> None:
            for step in ("training_step", "validation_step", "test_step", "predict_step"):
                _wrap(undo, module.Strategy, step, wrap, step)

        for module in filter(None, map(sys.modules.get, names)):
            wrap_steps(module)
        watcher = _ImportWatcher(names, wrap_steps)
        sys.meta_path.insert(0, watcher)
        undo.callback(lambda: sys.meta_path.remove(watcher) if watcher in sys.meta_path else None)

    return Patch(install)


# Where each function is, and the recorder's method that runs it.
_RECORDED = (
    (dataloader.DataLoader, "__iter__", "around_loading"),
    (dataloader._BaseDataLoaderIter, "__next__", "around_loading"),
    (torch.autograd, "_engine_run_backward", "around_backward"),
    (torch.amp.GradScaler, "scale", "around_scaling"),
    (torch.amp.GradScaler, "update", "around_rescaling"),
    (torch.cuda, "synchronize", "around_waiting"),
    (torch.cuda.Stream, "synchronize", "around_waiting"),
    (torch.cuda.Event, "synchronize", "around_waiting"),
)


def recorded_functions(wrap: Callable[[Any, str], Any], step_starts: Any, step_ends: Any) -> Patch:
    """Wraps each of `_RECORDED`, and adds a global hook on either side of an optimizer's step."""

    def install(undo: ExitStack) -> None:
        for owner, name, method in _RECORDED:
            _wrap(undo, owner, name, wrap, method)
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(step_starts))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(step_ends))

    return Patch(install)


def c10d_operators(kernels: Callable[[], Mapping[str, Any]], key: Any) -> Patch:
    """Python kernels at a dispatch key, by the operator's name. Each takes the key set first."""

    def install(undo: ExitStack) -> None:
        library = undo.enter_context(_torch.scoped_library("c10d", "IMPL"))
        for name, kernel in kernels().items():
            library.impl(name, kernel, key.name, with_keyset=True)

    return Patch(install)


def dtensor_gradients(
    wrap_to_local: Callable[[Any, str], Any], wrap_start: Callable[[Any, str], Any]
) -> Patch:
    """Wraps the forward of `DTensor.to_local`, and what each backward pass gives its roots to."""

    def install(undo: ExitStack) -> None:
        _wrap(undo, _torch.ToTorchTensor, "forward", wrap_to_local, "")
        _wrap(undo, torch.autograd, "_make_grads", wrap_start, "")

    return Patch(install)


def process_exits(set_handler: Any, get_handler: Any, exit_now: Any) -> Patch:
    """Lets `thunderlab run` write its report before a signal or `os._exit` ends the process."""

    def install(undo: ExitStack) -> None:
        _replace(undo, signal, "signal", signal.signal, set_handler)
        _replace(undo, signal, "getsignal", signal.getsignal, get_handler)
        _replace(undo, os, "_exit", os._exit, exit_now)

    return Patch(install)


def builtin_name(name: str, value: object) -> Patch:
    """Lets a rewritten cell reach `value`, with no variable in the user's namespace."""

    def install(undo: ExitStack) -> None:
        vars(builtins)[name] = value
        undo.callback(vars(builtins).pop, name, None)

    return Patch(install)


_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGVTALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class HeldSignals:
    """Until `release`, Python's handler for one signal waits. A second signal lets both through.

    A program has its effects in another order than eager, so it must have all or none. The module
    `signal` would spend longer on its enums than a small program runs.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []
        self._is_holding = threading.get_ident() == threading.main_thread().ident
        for number in _SIGNALS if self._is_holding else ():
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self)

    def __call__(self, number: int, frame: Any) -> None:
        if self._is_holding and not self._waiting:
            self._waiting.append(number)
        else:
            self.release()
            self._handlers[number](number, sys._getframe())

    def release(self) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
        while self._waiting:
            number = self._waiting.pop()
            self._handlers[number](number, sys._getframe())
