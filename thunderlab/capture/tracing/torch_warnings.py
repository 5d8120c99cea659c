"""Warnings from torch's C code, which a compiled operator would not repeat.

Capture holds them back and gives them as the program's own, so the filters apply on each call.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.ops.opaque import Opaque

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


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


@contextlib.contextmanager
def relaying_warnings(capture: Capture) -> Iterator[None]:
    listener, nodes = _Listener(), capture.tensors.builder.nodes
    filters: Any = warnings.filters
    entry, start = ("ignore", listener, listener, None, 0), len(nodes)
    filters.insert(0, entry)
    try:
        yield
    finally:
        listener.thread = None
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(entry)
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
    ops = (node.op for node in nodes[start:] if isinstance(node.op, Opaque))
    if listener.heard and any(op.overload.namespace != "aten" for op in ops):
        del effects[count:]  # A custom operator warns again when the compiled program runs it.
