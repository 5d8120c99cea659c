"""Reads and restores what torch keeps for each thread: grad mode, autocast, modes and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.ir.building import open_builders

DEVICES = ("cpu", "cuda", "mps", "xpu")
_Key = _torch.DispatchKey
_AUTOGRAD = (
    _Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor, _Key.ADInplaceOrView,
)  # fmt: skip
AUTOGRAD_KEYS = _torch.DispatchKeySet(_AUTOGRAD[0])
for _each in _AUTOGRAD[1:]:
    AUTOGRAD_KEYS = AUTOGRAD_KEYS.add(_each)


def exclude_autograd(keys: Any) -> None:
    """Of autograd's dispatch keys, exclude just these. Torch's guards would restore all keys."""
    for key in _AUTOGRAD:
        _torch.dispatch_tls_set_dispatch_key_excluded(key, keys.has(key))


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def change_autocast_nesting(steps: int) -> None:
    for _ in range(steps):
        torch.autocast_increment_nesting()
    for _ in range(-steps):
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


def function_modes() -> list[Any]:
    return [_torch.get_function_stack_at(at) for at in range(_torch.len_torch_function_stack())]


class Settings(NamedTuple):
    """What `no_grad` and `autocast` blocks set. The two tuples go by `DEVICES`."""

    grad: bool
    autocast: tuple[bool, ...]
    dtypes: tuple[torch.dtype, ...]
    caches_casts: bool
    nesting: int

    @staticmethod
    def now() -> Settings:
        return Settings(
            torch.is_grad_enabled(),
            tuple(map(torch.is_autocast_enabled, DEVICES)),
            tuple(map(torch.get_autocast_dtype, DEVICES)),
            torch.is_autocast_cache_enabled(),
            autocast_nesting(),
        )

    def steps_from(self, old: Settings) -> list[tuple[Any, ...]]:
        """The calls that lead here: each a function and its arguments."""
        steps: list[tuple[Any, ...]] = []
        for at, device in enumerate(DEVICES):
            if self.autocast[at] != old.autocast[at]:
                steps.append((torch.set_autocast_enabled, device, self.autocast[at]))
            if self.dtypes[at] != old.dtypes[at]:
                steps.append((torch.set_autocast_dtype, device, self.dtypes[at]))
        if self.caches_casts != old.caches_casts:
            steps.append((torch.set_autocast_cache_enabled, self.caches_casts))
        if self.nesting != old.nesting:
            steps.append((change_autocast_nesting, self.nesting - old.nesting))
        if self.grad != old.grad:
            steps.append((_torch.set_grad_enabled, self.grad))
        return steps


class ThreadModes:
    """All of it at one moment. Restoring it is safe whatever an interrupt has left half done."""

    def __init__(self) -> None:
        self.settings = Settings.now()
        self._function_modes, self._device = function_modes(), _torch.device.CURRENT_DEVICE
        self._dispatch_modes = _torch.len_torch_dispatch_stack()
        self._included = _torch.dispatch_tls_local_include_set()
        self._excluded = _torch.dispatch_tls_local_exclude_set()
        self._hooks = _torch.top_saved_tensors_default_hooks(True)
        self._builders = len(open_builders())

    def restore_dispatch(self) -> None:
        """Only what tracing itself changes."""
        while _torch.len_torch_dispatch_stack() > self._dispatch_modes:
            _torch.pop_torch_dispatch_stack(None)
        exclude_autograd(self._excluded)
        del open_builders()[self._builders :]

    def restore(self) -> None:
        self.restore_dispatch()
        for function, *args in self.settings.steps_from(Settings.now()):
            function(*args)
        torch.clear_autocast_cache()  # Its casts belong to an autograd graph that is dropped.
        while _torch.len_torch_function_stack():
            _torch.pop_torch_function_stack()
        for mode in self._function_modes:
            _torch.push_on_torch_function_stack(mode)
        _torch.device.CURRENT_DEVICE = self._device
        while _torch.top_saved_tensors_default_hooks(True) not in (None, self._hooks):
            _torch.pop_saved_tensors_default_hooks()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it under these dispatch keys and this grad mode, which tensor guards take in."""
        with (
            _torch.ForceDispatchKeyGuard(self._included, self._excluded),
            torch.set_grad_enabled(self.settings.grad),
        ):
            return function(*args)
