"""Keeps user data that is a dict's key, such as a prompt, out of generated variable names.

A label may quote such a key, as `ir/redaction.py` finds it there. It cannot find one in a name.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.ir.redaction import HIDDEN

if TYPE_CHECKING:
    from thunderlab.capture.vm.call_stack import FrameView

_GLOBAL_HOOKS = (name for name in vars(torch.nn.modules.module) if name.startswith("_global_"))
_MODULE_NAMES = frozenset((*dir(torch.nn.Module()), *_GLOBAL_HOOKS))


def _strings_in(item: Any) -> Iterator[str | bytes]:
    if type(item) in (str, bytes):
        yield item
    elif type(item) in (tuple, frozenset):
        for each in item:
            yield from _strings_in(each)


@functools.lru_cache(maxsize=1024)
def _spelled_by(code: types.CodeType) -> frozenset[str | bytes]:
    return frozenset((*code.co_names, *code.co_varnames, *_strings_in(code.co_consts)))


class DataKeys:
    """The keys of one capture that the running code does not spell."""

    def __init__(self, frames: Sequence[FrameView]) -> None:
        self._frames = frames
        self._subscripts: set[str] = set()
        self.has_read_numbers = False  # From then on, an index may be a tensor's value.

    def is_spelled(self, key: Any) -> bool:
        if type(key) is str and self._frames and key in _spelled_by(self._frames[-1].code):
            return True
        return all(
            any(each in _spelled_by(frame.code) for frame in reversed(self._frames))
            for each in _strings_in(key)
        )

    def is_name(self, key: str, namespace: dict[str, Any]) -> bool:
        """Whether an attribute belongs to the program's structure, unlike an entry of a config."""
        return (
            key in _MODULE_NAMES
            or (key.startswith("__") and key.endswith("__"))
            or issubclass(type(dict.get(namespace, key)), torch.nn.Module | torch.Tensor)
            or self.is_spelled(key)
        )

    def subscript(self, key: Any) -> str:
        text = f"[{key!r}]"
        if not self.is_spelled(key):
            self._subscripts.add(text)
        return text

    def without(self, label: str) -> str:
        """`label` with none of them."""
        if self.has_read_numbers:
            label = re.sub(r"(?<!\.shape)\[-?\d+\]", f"[{HIDDEN}]", label)
        if "'" not in label or not self._subscripts:
            return label
        start = label.find("[")
        while start >= 0:
            ends = (at + 1 for at in range(start, len(label)) if label[at] == "]")
            end = next((at for at in ends if label[start:at] in self._subscripts), None)
            if end is not None:
                label = f"{label[:start]}[{HIDDEN}]{label[end:]}"
            start = label.find("[", start + 1)
        return label
