"""The attributes that tensors keep in C."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.ending import CaptureEnded, native

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture

_HISTORY = ("is_leaf", "grad_fn", "retains_grad", "_base", "_version", "output_nr")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks", "_cdata")


def get(capture: Capture, tensor: torch.Tensor, name: str) -> Any:
    if name in _HOOKS:
        raise CaptureEnded(f"the program reads `{name}` of a tensor")
    if name in ("grad", "_grad"):
        return capture.outside.c_attribute(tensor, "grad")
    if name in _HISTORY:
        capture.guard_base_of(tensor, "is_leaf" if name == "grad_fn" else name)
    return native(getattr, tensor, name)


def assign(capture: Capture, tensor: torch.Tensor, descriptor: Any, value: Any) -> None:
    name = descriptor.__name__
    if name in ("grad", "_grad") and capture.outside.knows(tensor):
        capture.journal.set_slot(tensor, vars(torch._C.TensorBase)["grad"], value)
    elif name == "requires_grad":
        set_requires_grad(tensor, value)
    else:
        raise CaptureEnded(f"the program sets `{name}` of a tensor")


def set_requires_grad(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    if requires_grad != tensor.requires_grad:
        raise CaptureEnded(
            "the program changes `requires_grad` of a tensor",
            "Set it before the call, on a tensor that is passed in.",
        )
    return tensor
