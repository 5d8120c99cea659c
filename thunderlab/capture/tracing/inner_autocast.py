"""Autocast for the parts of a composite operator, such as the `bmm` inside an `einsum`.

Torch switches autocast off around a dispatch mode. Eager does so only inside the operators that
autocast has a rule for, so it is switched on again inside the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from thunderlab import _torch
from thunderlab.capture.tracing.operator_call import OperatorCall

_KEYS = {"cpu": _torch.DispatchKey.AutocastCPU, "cuda": _torch.DispatchKey.AutocastCUDA}


@functools.cache
def _devices_without_a_rule(operator: Any) -> list[str]:
    has_rule = functools.partial(_torch.dispatch_has_kernel_for_dispatch_key, operator.name())
    return [device for device, key in _KEYS.items() if not has_rule(key)]


class InnerAutocast:
    """One for each capture."""

    def __init__(self) -> None:
        self._devices: list[str] | None = None  # Where it is on. None outside every composite.

    def _devices_inside(self, operator: Any) -> list[str]:
        devices = _devices_without_a_rule(operator)
        if self._devices is not None:
            return [device for device in devices if device in self._devices]
        if not devices:
            return devices
        with _torch.RestorePythonTLSSnapshot():  # As the program left it.
            if not _torch.is_any_autocast_enabled():
                return []
            excluded = _torch.dispatch_tls_local_exclude_set()
        return [device for device in devices if not excluded.has(_KEYS[device])]

    def around(self, record: Callable[[OperatorCall], Any], call: OperatorCall) -> Any:
        if not call.schema.calls_operators:
            return record(call)
        outer, self._devices = self._devices, self._devices_inside(call.func)
        try:
            if not self._devices:
                return record(call)
            call.autocast, excluded = self._devices, _torch.dispatch_tls_local_exclude_set()
            for device in self._devices:
                excluded = excluded.remove(_KEYS[device])
            with _torch.ForceDispatchKeyGuard(_torch.dispatch_tls_local_include_set(), excluded):
                return record(call)
        finally:
            self._devices = outer
