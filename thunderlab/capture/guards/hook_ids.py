"""Guards a module's hooks by their places in its table.

Their ids never repeat, so a hook that is added for one call would otherwise miss on every call.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from thunderlab.util.paths import MODULE_CALLS

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_PAIRS = object()


def hooks_with_ids(capture: Capture, table: Any) -> list[tuple[int, Any]] | None:
    """Its items, with ids that vary. None unless it is a table of hooks that torch runs through."""
    sources, frames = capture.sources, capture.stack.frames
    source = sources.source(table)
    if type(table) is not OrderedDict or source is None or source.original is not None:
        return None
    if not (table and frames and frames[-1].code.co_filename == MODULE_CALLS):
        return None
    if source.keys_seen or any(type(key) is not int for key in table):
        return None
    if _PAIRS not in source.reads:
        sources.length(table)
        name = capture.guards.fetch(f"list({source.name}.items())", source.label)
        source.reads[_PAIRS] = [
            (
                capture.numbers.from_source(key, f"{name}[{at}][0]", f"an id in {source.label}"),
                sources.read(hook, f"{name}[{at}][1]", f"{source.label}[{at}]"),
            )
            for at, (key, hook) in enumerate(table.items())
        ]
    return list(source.reads[_PAIRS])
