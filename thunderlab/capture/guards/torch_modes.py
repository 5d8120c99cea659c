"""This thread's torch modes: guarded at the start, and put back when capture ends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from thunderlab import _torch
from thunderlab._torch import DeviceContext
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import call_guarded
from thunderlab.capture.vm.rule_tables import calls_of, instead_of

if TYPE_CHECKING:
    from thunderlab.capture.effects.side_effects import SideEffects

DEVICES = ("cpu", "cuda", "mps", "xpu")


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple(
        (device, torch.get_autocast_dtype(device))
        for device in DEVICES
        if torch.is_autocast_enabled(device)
    )


def _function_modes() -> list[Any]:
    return [_torch.get_function_stack_at(at) for at in range(_torch.len_torch_function_stack())]


def _set_function_modes(modes: list[Any], device: Any) -> None:
    """For a capture that ends inside `with torch.device(...)`."""
    while _torch.len_torch_function_stack():
        _torch.pop_torch_function_stack()
    for mode in modes:
        _torch.push_on_torch_function_stack(mode)
    _torch.device.CURRENT_DEVICE = device


def _interceptors() -> tuple[Any, ...]:
    """The default device, and anything else that changes what torch calls do."""
    modes = _function_modes()
    found = [
        mode.device if type(mode) is DeviceContext else "a torch function mode" for mode in modes
    ]
    found += ["a torch dispatch mode"] * bool(_torch.len_torch_dispatch_stack())
    found += ["a `torch.func` transform"] * _torch.are_functorch_transforms_active()
    found += ["forward-mode differentiation"] * (forward_ad._current_level >= 0)
    found += ["`torch.jit.trace`"] * _torch.is_tracing()
    return tuple(found)


def current_modes() -> tuple[Any, ...]:
    """Runs on every call, so the common case asks as little as it can."""
    unusual = (
        _torch.len_torch_function_stack()
        or _torch.len_torch_dispatch_stack()
        or _torch.are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _torch.is_tracing()
    )
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast_state() if _torch.is_any_autocast_enabled() or _HAS_MPS else (),
        _interceptors() if unusual else (),
    )


_HAS_MPS = torch.backends.mps.is_built()  # `_is_any_autocast_enabled` leaves this device out.


class Modes(RuleState):
    """The modes at the start of the call and at its end. Only grad mode may differ."""

    def guard(self) -> None:
        modes = self._at_start = current_modes()
        guards = self.capture.guards
        subject = "the modes (grad, inference, default dtype, autocast, others)"
        ask, expected = guards.scope.constant(current_modes), guards.scope.constant(modes, "modes")
        guards.reject(f"(found := {ask}()) != {expected}", subject, repr(modes), "found")
        for interceptor in modes[-1]:
            if isinstance(interceptor, str):
                raise GraphBreak(f"the call runs under {interceptor}", "Call it outside that mode.")
        _guard_determinism(self.capture)
        self.autocast_at_start = _autocast_settings()
        remember_modes(self.capture.side_effects)

    def note_return(self) -> None:
        """Call it before the call's open `inference_mode` blocks are closed."""
        with self.capture.tensors.paused():
            self._at_return = current_modes()

    def on_return(self) -> None:
        if self._at_return[0] != self._at_start[0]:
            self.capture.side_effects.defer(_torch.set_grad_enabled, self._at_return[0])
        if self._at_return[1:] != self._at_start[1:]:
            raise GraphBreak("the call returns with a torch mode changed")
        if _autocast_settings() != self.autocast_at_start:
            raise GraphBreak("the call returns with autocast's settings changed")


def _guard_determinism(capture: Capture) -> None:
    """Executors choose their kernels by it."""
    getters = [_torch.get_deterministic_algorithms]
    if getters[0]():
        getters += [
            _torch.get_deterministic_algorithms_warn_only,
            _torch.get_deterministic_fill_uninitialized_memory,
        ]
    for getter in getters:
        subject = f"torch's {getter.__name__.removeprefix('_get_')}"
        capture.guards.equals(f"{capture.guards.scope.constant(getter)}()", getter(), subject)


def remember_modes(side_effects: SideEffects) -> None:
    side_effects.on_undo(
        torch.clear_autocast_cache
    )  # Its casts belong to capture's autograd graph.
    side_effects.on_undo(_torch.set_grad_enabled, torch.is_grad_enabled())
    side_effects.on_undo(_set_function_modes, _function_modes(), _torch.device.CURRENT_DEVICE)
    side_effects.on_undo(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    side_effects.on_undo(_set_autocast_nesting, autocast_nesting())
    for device in DEVICES:
        side_effects.on_undo(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        side_effects.on_undo(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_nesting(depth: int) -> None:
    while autocast_nesting() > depth:
        torch.autocast_decrement_nesting()


def _autocast_settings() -> dict[str, Any]:
    """Those that `current_modes` leaves out, since they matter only to a call that touches them."""
    dtypes = {device: torch.get_autocast_dtype(device) for device in DEVICES}
    return dtypes | {"cache": torch.is_autocast_cache_enabled(), "nesting": autocast_nesting()}


@calls_of(*(getattr(_torch.C, name) for name in dir(_torch.C) if "autocast" in name))
def autocast_call(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The program's own `with` blocks change the settings, so the guards are on their start."""
    guard_deeply(capture, (args, kwargs), "data")
    name, guards, at_start = (
        function.__name__,
        capture.guards,
        capture.state(Modes).autocast_at_start,
    )
    named = next((each for each in (*args, *kwargs.values()) if isinstance(each, str)), None)
    device = named or next((each for each in ("cpu", "ipu", "xla") if each in name), "cuda")
    if "cache_enabled" in name:
        ask = guards.scope.constant(torch.is_autocast_cache_enabled)
        guards.equals(f"{ask}()", at_start["cache"], "whether autocast caches")
    elif device not in DEVICES and "available" not in name:
        if name.startswith("set_"):
            raise GraphBreak(f"the program sets autocast for the device `{device}`")
        return call_guarded(capture, function, args, kwargs)
    elif name.startswith("set_") or name.endswith("dtype"):
        ask = guards.scope.constant(torch.get_autocast_dtype)
        guards.equals(f"{ask}({device!r})", at_start[device], f"autocast's dtype for {device}")
    return native(function, *args, **kwargs)


@calls_of(torch.is_grad_enabled, _torch.set_grad_enabled)
def grad_mode_call(capture: Capture, function: Any, *args: Any) -> Any:
    guard_deeply(capture, args, "data")
    if capture.tensors.inference_blocks and any(args):
        raise GraphBreak("the program enables gradients inside an `inference_mode` block")
    return native(function, *args)


@instead_of(
    "torch.cuda",
    "_lazy_init", "is_available", "is_bf16_supported", "device_count", "current_device",
    "get_device_capability", "get_device_name", "get_device_properties",
)  # fmt: skip
def ask_about_gpu(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """They start CUDA on first use, which cannot be undone and need not be."""
    guard_deeply(capture, (args, kwargs), "data")
    return call_guarded(capture, function, args, kwargs)
