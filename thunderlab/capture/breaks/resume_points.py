"""A call in mid-flight, as a place in its code and a tuple of values.

What follows a graph break is compiled like a function: the resume point is the function, and the
frames' variables and stacks are its arguments.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab.capture.breaks.liveness import live_slots
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.execution import run_natively
from thunderlab.capture.vm.frames import NULL, Frame, Unread, held_in
from thunderlab.ir import SourceLine


class FrameLayout(NamedTuple):
    code: types.CodeType
    globals: dict[str, Any]
    builtins: dict[str, Any]
    position: int
    keyword_names: tuple[str, ...]
    shared_names: frozenset[str]
    slots: tuple[int, ...]  # Those that hold a value.
    stack: tuple[bool, ...]  # Whether each item is a value, rather than NULL.


def _is_disposable(value: Any) -> bool:
    """Whether nothing can tell that it was freed early. Any other object may have a finaliser."""
    if type(value) is Unread:
        value = value.value
    if type(value) in (tuple, list):
        return bool(value) and all(each is None or type(each) is torch.Tensor for each in value)
    return type(value) is torch.Tensor


def _kept_slots(frame: Frame) -> tuple[int, ...]:
    live = live_slots(frame.code, frame.position)
    if frame.position and (handler := frame.instruction.handler):
        live |= live_slots(frame.code, handler.target)
    return tuple(
        at
        for at, value in enumerate(frame.slots)
        if value is not MISSING and (live >> at & 1 or not _is_disposable(value))
    )


def layout_of(frame: Frame) -> FrameLayout:
    stack = tuple([item is not NULL for item in frame.stack])
    place = frame.code, frame.globals, frame.builtins, frame.position, frame.keyword_names
    return FrameLayout(*place, frame.shared_names, _kept_slots(frame), stack)


def values_of(frame: Frame, layout: FrameLayout) -> list[Any]:
    slots = frame.slots
    return [slots[at] for at in layout.slots] + [item for item in frame.stack if item is not NULL]


def module_in(value: Any) -> torch.nn.Module | None:
    value = held_in(value)
    return value if issubclass(type(value), torch.nn.Module) else None


def key_of(layouts: Sequence[FrameLayout]) -> tuple[Any, ...]:
    """Equal for layouts that can share compilations, while one of them is alive."""
    return tuple([(id(each.code), id(each.globals), *each[3:]) for each in layouts])


class ResumePoint:
    """Calling it runs the rest of the call natively."""

    def __init__(
        self, layouts: Sequence[FrameLayout], values: Sequence[Any], labels: Mapping[int, str]
    ) -> None:
        """`labels` has the names of modules by their address. The trace after will use them too."""
        self.layouts = tuple(layouts)
        found = (labels.get(id(module_in(value))) for value in values)
        self.labels = {at: label for at, label in enumerate(found) if label}

    @property
    def line(self) -> SourceLine:
        frame = Frame(*self.layouts[-1][:3])
        number = frame.instructions[self.layouts[-1].position].line
        return SourceLine(frame.code.co_filename, number, frame.code.co_name)

    def frames(
        self,
        values: Iterator[Any],
        prepare: Callable[[Frame], None] | None = None,
        take: Callable[[Frame, int | None, Any], Any] | None = None,
    ) -> list[Frame]:
        """`take(frame, slot, value)` gives what stands for each value. A stack item has no slot."""
        frames = []
        for code, names, builtins, position, keywords, shared, slots, stack in self.layouts:
            frame = Frame(code, names, builtins)
            frame.position, frame.keyword_names, frame.is_resumed = position, keywords, True
            frame.shared_names = shared
            frames.append(frame)
            if prepare is None or take is None:
                for at in slots:
                    frame.slots[at] = next(values)
                frame.stack += [next(values) if is_value else NULL for is_value in stack]
            else:
                prepare(frame)
                for at in slots:
                    frame.slots[at] = take(frame, at, next(values))
                frame.stack += [take(frame, None, next(values)) if v else NULL for v in stack]
        return frames

    def __call__(self, *values: Any) -> Any:
        return run_natively(self.frames(iter(values)))
