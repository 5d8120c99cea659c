"""Ties the trace to the user's program: each node's source lines, and each value's name."""

from __future__ import annotations

import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.guards.raw_reads import cell_contents
from thunderlab.capture.guards.thread_modes import autocast_nesting
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.call_stack import FrameView, is_users, line_of
from thunderlab.capture.vm.frames import Unread
from thunderlab.ir import Origin, Value

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

MODULE_CALL = _torch.call_impl.__code__
_CUSTOM_FORWARD = torch.amp.custom_fwd(lambda: None, device_type="cpu").__code__

# For a function that a tool generated: the origin of each of its lines in the user's program.
generated_origins: weakref.WeakKeyDictionary[types.CodeType, dict[int, Origin]]
generated_origins = weakref.WeakKeyDictionary()


def _fixes_precision(frame: FrameView) -> bool:
    """Whether it is a `custom_fwd(cast_inputs=...)`, which turns autocast off for its function."""
    if frame.code is not _CUSTOM_FORWARD:
        return False
    dtype = _held_in(frame.slots[frame.slot_names.index("cast_inputs")])
    return dtype in (torch.float32, torch.float64)


def _held_in(slot: Any) -> Any:
    """For naming only: this guards nothing."""
    value = slot.value if type(slot) is Unread else slot
    return cell_contents(value) if type(value) is types.CellType else value


class Origins:
    """Says where in the user's program the capture is."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._autocast_nesting = autocast_nesting()

    def update(self) -> None:
        """Give the nodes that are emitted from now on the present place as their origin."""
        self.capture.tensors.builder.origins = (self._current(),)

    def _current(self) -> Origin:
        frames = self.capture.stack.frames
        if frames and (lines := generated_origins.get(frames[0].code)):
            return lines.get(frames[0].instruction.line, Origin())
        stack = tuple(map(line_of, [*filter(is_users, frames)] or frames[-1:]))
        modules = []
        for frame in frames:
            if frame.code is MODULE_CALL:
                module, label = _held_in(frame.slots[0]), self.module_of(frame)
                path = "" if label == "self" else label.removeprefix("self.")
                modules.append((path, type(module).__name__))
        in_autocast = autocast_nesting() > self._autocast_nesting or any(
            map(_fixes_precision, frames)
        )
        return Origin(stack, tuple(modules), None, self.capture.saves.checkpoint, in_autocast)

    def module_of(self, frame: FrameView) -> str:
        """The label of the module whose method the frame runs, if it is one."""
        module = _held_in(frame.slots[0]) if frame.code.co_argcount else None
        if frame.is_resumed or not issubclass(type(module), torch.nn.Module):
            return frame.module_label
        return source.label if (source := self.capture.sources.source(module)) else ""

    def describe_read(self, value: Value) -> str:
        line = self.capture.stack.current_line()
        where = f" at {line.place}" if line else ""
        return f"the value of {f'`{value.name}`' if value.name else 'a tensor'}{where}"

    def name_tensor(self, tensor: Any, name: str) -> None:
        if type(tensor) in TENSORS and is_users(self.capture.stack.frames[-1]):
            value = self.capture.tensors.known_value(tensor)
            if value is not None and not value.name:
                value.name = name
