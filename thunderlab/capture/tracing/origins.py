"""Ties the trace to the user's program: each node's source lines, and each value's name."""

from __future__ import annotations

import types
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.capture.guards.thread_modes import autocast_nesting
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.call_stack import FrameView, folded, line_of
from thunderlab.capture.vm.frames import held_in
from thunderlab.ir import Origin, SourceLine, Value

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

MODULE_CALL = _torch.call_impl.__code__
_CUSTOM_FORWARD = torch.amp.custom_fwd(lambda: None, device_type="cpu").__code__

# For a function that a tool generated: the origin of each of its lines in the user's program.
generated_origins: weakref.WeakKeyDictionary[types.CodeType, dict[int, Origin]]
generated_origins = weakref.WeakKeyDictionary()
# Deeper than this, a line or a module that recurs makes an operation's callers no longer.
_MAX_REPEATING_CALLERS = 64


class _Calls(NamedTuple):
    """What some frames add to an origin."""

    stack: tuple[SourceLine, ...] = ()
    modules: tuple[tuple[str, str], ...] = ()
    fix_precision: bool = False


def _fixes_precision(frame: FrameView) -> bool:
    """Whether it is a `custom_fwd(cast_inputs=...)`, which turns autocast off for its function."""
    if frame.code is not _CUSTOM_FORWARD:
        return False
    dtype = held_in(frame.slots[frame.slot_names.index("cast_inputs")])
    return dtype in (torch.float32, torch.float64)


class Origins:
    """Says where in the user's program the capture is."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._autocast_nesting = autocast_nesting()
        self.inherited: dict[int, str] = {}  # By address, modules' labels from before a break.

    def update(self) -> None:
        """Give the nodes that are emitted from now on the present place as their origin."""
        self.capture.tensors.builder.origins = (self._current(),)

    def _current(self) -> Origin:
        frames = self.capture.stack.frames
        if frames and (lines := generated_origins.get(frames[0].code)):
            return lines.get(frames[0].instruction.line, Origin())
        stack, modules, fix_precision = folded(frames, self._with_frame, _Calls())
        line = self.capture.stack.current_line() if frames else None
        if line is not None and stack[-1:] != (line,):
            stack += (line,)
        in_autocast = fix_precision or autocast_nesting() > self._autocast_nesting
        return Origin(stack, modules, None, self.capture.saves.checkpoint, in_autocast)

    def _with_frame(self, calls: _Calls, frame: FrameView) -> _Calls:
        stack, modules, fix_precision = calls
        if frame.is_users:
            if len(stack) < _MAX_REPEATING_CALLERS or line_of(frame) not in stack:
                stack += (line_of(frame),)
        elif frame.code is MODULE_CALL:
            module = held_in(frame.slots[0])
            source = self.capture.sources.source(module)
            label = self.inherited.get(id(module)) or (source.label if source else "")
            path = "" if label == "self" else label.removeprefix("self.")
            called = path, type(module).__name__
            if len(modules) >= _MAX_REPEATING_CALLERS and called in modules:
                modules = modules[: modules.index(called)]
            modules += (called,)
        return _Calls(stack, modules, fix_precision or _fixes_precision(frame))

    def module_labels(self) -> dict[int, str]:
        """By address, for the trace that follows a graph break."""
        sources = self.capture.sources.by_id.items()
        own = {key: s.label for key, s in sources if issubclass(type(s.value), torch.nn.Module)}
        return own | self.inherited

    def describe_read(self, value: Value) -> str:
        line = self.capture.stack.current_line()
        where = f" at {line.place}" if line else ""
        return f"the value of {f'`{value.name}`' if value.name else 'a tensor'}{where}"

    def name_tensor(self, tensor: Any, name: str) -> None:
        if type(tensor) in TENSORS and self.capture.stack.frames[-1].is_users:
            value = self.capture.tensors.known_value(tensor)
            if value is not None and not value.name:
                value.name = name
