"""`inference_mode` inside the call. Capture enters it for real, so torch raises eager's errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.thread_modes import AUTOGRAD_KEYS, Settings
from thunderlab.capture.vm.rule_tables import calls_of, instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class InferenceBlock:
    """Stands for torch's C guard. While tracing, the rules below run in place of its methods."""

    def __enter__(self) -> None:
        self.guard = _torch.InferenceMode(True)
        self.guard.__enter__()

    def __exit__(self, *error: object) -> None:
        vars(self).pop("guard").__exit__(None, None, None)


class OpenBlock(NamedTuple):
    block: InferenceBlock
    guard: Any  # It puts back the dispatch keys that it found, which are the tracer's.
    excluded_in_eager: Any
    settings: Settings  # Just outside it.


@calls_of(_torch.InferenceMode)
def inference_mode(capture: Capture, _: Any, enabled: bool) -> Any:
    if enabled:
        return InferenceBlock()
    if torch.is_inference_mode_enabled():
        raise GraphBreak("the program leaves inference mode")
    return torch.enable_grad()


@instead_of(__name__, "InferenceBlock.__enter__")
def enter_block(capture: Capture, _: Any, block: InferenceBlock) -> None:
    capture.side_effects.permit()
    capture.stack.progress += 1
    tensors, settings = capture.tensors, Settings.now()
    guard = _torch.InferenceMode(True)  # It takes effect at once.
    tensors.inference_blocks.append(OpenBlock(block, guard, tensors.excluded_in_eager, settings))
    guard.__enter__()
    # Inference mode still counts the writes to ordinary tensors.
    tensors.excluded_in_eager = AUTOGRAD_KEYS - _torch.DispatchKeySet(
        _torch.DispatchKey.ADInplaceOrView
    )


@instead_of(__name__, "InferenceBlock.__exit__")
def exit_block(capture: Capture, _: Any, block: InferenceBlock, *error: Any) -> None:
    blocks = capture.tensors.inference_blocks
    if not blocks or blocks[-1].block is not block:
        raise side_exit("an `inference_mode` block from before a graph break ends")
    capture.stack.progress += 1
    capture.tensors.close_inference_blocks(len(blocks) - 1)


def steps_to_modes(
    blocks: list[OpenBlock], start: Settings, end: Settings
) -> list[tuple[Any, ...]]:
    """The calls that lead from `start` into these blocks, and on to `end`."""
    steps: list[tuple[Any, ...]] = []
    for each in blocks:
        steps += [*each.settings.steps_from(start), (InferenceBlock.__enter__, each.block)]
        start = each.settings._replace(grad=False)
    return steps + end.steps_from(start)


def outside_open_blocks(capture: Capture, action: Callable[[], None]) -> None:
    """Leave the open blocks for `action`, and then enter them as eager has."""
    blocks, end = list(capture.tensors.inference_blocks), Settings.now()
    capture.tensors.close_inference_blocks()
    action()
    for function, *args in steps_to_modes(blocks, Settings.now(), end):
        function(*args)


@calls_of(torch.is_inference_mode_enabled)
def is_enabled(capture: Capture, function: Any) -> bool:
    """The guard on the modes covers how it stood at the start."""
    return torch.is_inference_mode_enabled()


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A result that the program made inside a block, over the same memory."""
    with torch.inference_mode():
        return tensor.new_empty(0).set_(tensor)  # type: ignore[call-overload,no-any-return]
