"""Warnings from torch's C code, which a compiled operator would not repeat.

Capture holds them back and gives them as the program's own, so the filters apply on each call.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.ir import Node
from thunderlab.ops.opaque import Opaque

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_IF_PRESENT = contextlib.suppress(ValueError)  # Another thread may have reset the filters.


class _Listener:
    """Stands for both the pattern and the category of a filter, which Python asks in that order.

    `catch_warnings` would take other threads' warnings too, and make shown ones show again.
    """

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.heard: dict[str, None] = {}
        self._text = ""

    def match(self, text: str) -> bool:
        if is_ours := self.thread == threading.get_ident():
            self._text = text
        return is_ours

    def __subclasscheck__(self, category: type) -> bool:
        if is_heard := category is UserWarning and self.thread == threading.get_ident():
            self.heard[self._text] = None
        return is_heard


def relaying_warnings(capture: Capture, function: Callable[..., Any], *args: Any) -> Any:
    listener, nodes = _Listener(), capture.tensors.builder.nodes
    filters: Any = warnings.filters
    entry, start = ("ignore", listener, listener, None, 0), len(nodes)
    filters.insert(0, entry)
    try:
        result = function(*args)
    finally:
        listener.thread = None
        with _IF_PRESENT:
            filters.remove(entry)
    if listener.heard:
        _repeat(capture, listener, nodes[start:])
    return result


def _repeat(capture: Capture, listener: _Listener, nodes: Sequence[Node]) -> None:
    if not capture.is_live:
        for text in listener.heard:
            native(warnings.warn, text)
        return
    effects = capture.side_effects.deferred
    count = len(effects)
    for text in listener.heard:
        try:
            capture.call(warnings.warn, (text,))
        except UserWarning:
            capture.breaks.stop(GraphBreak("a filter turns a warning of torch's into an error"))
            raise
    ops = (node.op for node in nodes if isinstance(node.op, Opaque))
    if any(op.overload.namespace != "aten" for op in ops):
        del effects[count:]  # A custom operator warns again when the compiled program runs it.
