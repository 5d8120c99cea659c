"""This thread's torch modes: guarded at the start, and set by the epilogue to how they ended."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from thunderlab import _torch
from thunderlab._torch import DeviceContext
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import call_guarded
from thunderlab.capture.guards.thread_modes import DEVICES, Settings, function_modes
from thunderlab.capture.tracing.inference_blocks import steps_to_modes
from thunderlab.capture.vm.rule_tables import calls_of, instead_of
from thunderlab.util.generated_code import Scope


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple(
        (device, torch.get_autocast_dtype(device))
        for device in DEVICES
        if torch.is_autocast_enabled(device)
    )


def _interceptors() -> tuple[Any, ...]:
    """The default device, and anything else that changes what torch calls do."""
    modes = function_modes()
    found = [
        mode.device if type(mode) is DeviceContext else "a torch function mode" for mode in modes
    ]
    found += ["a torch dispatch mode"] * bool(_torch.len_torch_dispatch_stack())
    found += ["a `torch.func` transform"] * _torch.are_functorch_transforms_active()
    found += ["forward-mode differentiation"] * (forward_ad._current_level >= 0)
    found += ["`torch.jit.trace`"] * _torch.is_tracing()
    return tuple(found)


def current_modes() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast_state(),
        _interceptors(),
    )


def _differ_from(modes: tuple[Any, ...], scope: Scope) -> str:
    """A condition for the prologue, which asks as little as it can where the modes are usual."""
    grad, inference, dtype, autocast, interceptors = modes

    def ask(getter: Any) -> str:
        return f"{scope.constant(getter)}()"

    tests = [
        "not " * grad + ask(torch.is_grad_enabled),
        "not " * inference + ask(torch.is_inference_mode_enabled),
        f"{ask(torch.get_default_dtype)} is not {scope.constant(dtype)}",
    ]
    has_autocast = f"{ask(autocast_state)} != {scope.constant(autocast, 'autocast')}"
    if autocast or _HAS_MPS:
        tests.append(has_autocast)
    else:
        tests.append(f"({ask(_torch.is_any_autocast_enabled)} and {has_autocast})")
    if interceptors:
        tests.append(f"{ask(_interceptors)} != {scope.constant(interceptors, 'other_modes')}")
    else:
        tests += [*map(ask, _INTERCEPTS), f"{scope.constant(forward_ad)}._current_level >= 0"]
    return " or ".join(tests)


# With forward-mode differentiation, these say whether `_interceptors` would find anything.
_INTERCEPTS = (
    _torch.len_torch_function_stack,
    _torch.len_torch_dispatch_stack,
    _torch.are_functorch_transforms_active,
    _torch.is_tracing,
)
_HAS_MPS = torch.backends.mps.is_built()  # `_is_any_autocast_enabled` leaves this device out.


class Modes(RuleState):
    """The modes at the start of the call and at its end."""

    def guard(self) -> None:
        modes = current_modes()
        guards = self.capture.guards
        subject = "the modes (grad, inference, default dtype, autocast, others)"
        found = f"{guards.scope.constant(current_modes)}()"
        guards.reject(_differ_from(modes, guards.scope), subject, repr(modes), found)
        for interceptor in modes[-1]:
            if isinstance(interceptor, str):
                raise GraphBreak(f"the call runs under {interceptor}", "Call it outside that mode.")
        _guard_determinism(self.capture)
        self.had_gradients = torch.is_grad_enabled()
        self.settings_at_start, self._function_modes = Settings.now(), function_modes()

    def on_return(self) -> None:
        """After a graph break, the program is often inside `no_grad` or `autocast`."""
        if function_modes() != self._function_modes:
            raise GraphBreak("the call returns with a torch mode changed")
        blocks = self.capture.tensors.inference_blocks
        for step in steps_to_modes(blocks, self.settings_at_start, Settings.now()):
            self.capture.side_effects.defer(*step)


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


@calls_of(*(getattr(_torch.C, name) for name in dir(_torch.C) if "autocast" in name))
def autocast_call(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The program's own `with` blocks change the settings, so the guards are on their start."""
    guard_deeply(capture, (args, kwargs), "data")
    name, guards, at_start = (
        function.__name__,
        capture.guards,
        capture.state(Modes).settings_at_start,
    )
    named = next((each for each in (*args, *kwargs.values()) if isinstance(each, str)), None)
    device = named or next((each for each in ("cpu", "ipu", "xla") if each in name), "cuda")
    if "cache_enabled" in name:
        ask = guards.scope.constant(torch.is_autocast_cache_enabled)
        guards.equals(f"{ask}()", at_start.caches_casts, "whether autocast caches")
    elif device not in DEVICES and "available" not in name:
        if name.startswith("set_"):
            raise GraphBreak(f"the program sets autocast for the device `{device}`")
        return call_guarded(capture, function, args, kwargs)
    elif name.startswith("set_") or name.endswith("dtype"):
        ask = guards.scope.constant(torch.get_autocast_dtype)
        dtype = at_start.dtypes[DEVICES.index(device)]
        guards.equals(f"{ask}({device!r})", dtype, f"autocast's dtype for {device}")
    capture.stack.progress += not name.lstrip("_").startswith(("is_", "get_"))
    return native(function, *args, **kwargs)


@calls_of(torch.is_grad_enabled, _torch.set_grad_enabled)
def grad_mode_call(capture: Capture, function: Any, *args: Any) -> Any:
    guard_deeply(capture, args, "data")
    if capture.tensors.inference_blocks and any(args):
        raise GraphBreak("the program enables gradients inside an `inference_mode` block")
    capture.stack.progress += len(args)
    capture.tensors.grad_mode_uses += 1
    return native(function, *args)


@instead_of(
    "torch.cuda",
    "_lazy_init", "is_available", "is_bf16_supported", "device_count", "current_device",
    "get_device_capability", "get_device_name", "get_device_properties",
)  # fmt: skip
def ask_about_gpu(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """They start CUDA on first use, which later calls need not repeat."""
    guard_deeply(capture, (args, kwargs), "data")
    return call_guarded(capture, function, args, kwargs)
