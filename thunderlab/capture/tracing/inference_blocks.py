"""`inference_mode` inside the call. Capture enters it for real, so torch raises eager's errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.tracing.tensors import AUTOGRAD_KEYS
from thunderlab.capture.vm.rule_tables import calls_of, instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class InferenceBlock:
    """Stands for torch's C guard. The rules below run in place of its methods."""

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...


@calls_of(_torch.InferenceMode)
def inference_mode(capture: Capture, _: Any, enabled: bool) -> Any:
    if enabled:
        return InferenceBlock()
    if torch.is_inference_mode_enabled():
        raise GraphBreak("the program leaves inference mode")
    return torch.enable_grad()


@instead_of(__name__, "InferenceBlock.__enter__")
def enter_block(capture: Capture, _: Any, block: InferenceBlock) -> None:
    tensors, guard = capture.tensors, _torch.InferenceMode(True)
    # A function's backward, which cannot undo anything, stops being traced here.
    capture.side_effects.on_undo(exit_open_blocks, capture)
    capture.tensors.inference_blocks.append((guard, tensors.excluded_in_eager))
    guard.__enter__()
    # Inference mode still counts the writes to ordinary tensors.
    tensors.excluded_in_eager = AUTOGRAD_KEYS - _torch.DispatchKeySet(
        _torch.DispatchKey.ADInplaceOrView
    )


@instead_of(__name__, "InferenceBlock.__exit__")
def exit_block(capture: Capture, *_: Any) -> None:
    guard, capture.tensors.excluded_in_eager = capture.tensors.inference_blocks.pop()
    guard.__exit__(None, None, None)


def exit_open_blocks(capture: Capture) -> None:
    """For a capture that ends inside one. The guard puts back the dispatch keys that it found."""
    while capture.tensors.inference_blocks:
        exit_block(capture)


@calls_of(torch.is_inference_mode_enabled)
def is_enabled(capture: Capture, function: Any) -> bool:
    """The guard on the modes covers how it stood at the start."""
    return torch.is_inference_mode_enabled()


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A result that the program made inside a block, over the same memory."""
    with torch.inference_mode():
        return tensor.new_empty(0).set_(tensor)  # type: ignore[call-overload,no-any-return]
