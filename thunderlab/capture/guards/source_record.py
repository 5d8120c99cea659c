"""One object that existed before the call, and what the call has done with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Source:
    """An outside object. `name` is its name in the prologue, and `label` what the user calls it."""

    value: Any
    name: str
    label: str
    is_namespace: bool = False  # Its keys are attribute or variable names.
    reads: dict[Any, Any] = field(default_factory=dict)
    written: set[Any] = field(default_factory=set)
    original: Any = None  # Its contents before the first write.
    length_seen: bool = False
    keys_seen: bool = False
    seen_whole: bool = False
