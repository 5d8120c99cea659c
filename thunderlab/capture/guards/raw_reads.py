"""Reads that run none of the user's Python. Capture and the prologue both use them."""

from __future__ import annotations

import gc
import types
from collections import OrderedDict, deque
from typing import Any

from thunderlab.capture.vm.atoms import MISSING


def contents(container: Any) -> list[Any]:
    """A container's items (pairs, for a dict), whatever methods its class overrides."""
    if type(container) is tuple or type(container) is list:
        return list(container)
    if isinstance(container, dict):
        return list((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))  # type: ignore[arg-type]
    base = next(
        kind for kind in (list, tuple, set, frozenset, deque) if isinstance(container, kind)
    )
    return list(base.__iter__(container))  # type: ignore[attr-defined]


def keys_of(mapping: Any) -> list[Any]:
    return [key for key, _ in contents(mapping)]


def real_dict(proxy: types.MappingProxyType[Any, Any]) -> Any:
    return gc.get_referents(proxy)[0]


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def attribute_or_missing(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return MISSING
