"""Compiled code runs with autograd and autocast off: both were settled when it was made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import _torch

_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, _torch.set_grad_enabled
autocast_enabled = _torch.is_any_autocast_enabled


def call_plainly(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    # Spelled out, as the context managers would cost several microseconds a call.
    if autocast_enabled():
        with _torch.DisableAutocast():
            return call_plainly(function, arguments)
    if not _grad_enabled():
        return function(*arguments)
    try:
        _set_grad_enabled(False)  # Inside the block, as an interrupt may come right after it.
        return function(*arguments)
    finally:
        _set_grad_enabled(True)


def plainly(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under `call_plainly`, which inference seldom needs."""

    def call(*arguments: Any) -> Any:
        if _grad_enabled() or autocast_enabled():
            return call_plainly(function, arguments)
        return function(*arguments)

    return call
