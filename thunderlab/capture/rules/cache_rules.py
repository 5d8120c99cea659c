"""Functions under `functools.lru_cache`.

A hit is a read: the prologue checks that the entry is still there, and never runs the function. A
miss runs it natively, and is then a hit, provided that it changed nothing which the call has used.
"""

from __future__ import annotations

import functools
import gc
import types
from collections import deque
from typing import Any

import torch

from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak, is_program_error, native
from thunderlab.capture.guards.native_calls import call_untraced, specialized, spell_arguments
from thunderlab.capture.guards.raw_reads import attribute_or_missing, cell_contents, contents
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.vm import calls
from thunderlab.capture.vm.atoms import MISSING, TENSORS
from thunderlab.capture.vm.rule_tables import methods_of
from thunderlab.util.trees import tensors_in


class Caches(RuleState):
    """What the call has asked of the `lru_cache` functions."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.keys: dict[int, set[Any]] = {}  # By the function's id.


def _internals(cached: Any) -> list[Any]:
    """The dict of entries, the function, and the mark that precedes the keywords in a key."""
    parts = gc.get_referents(cached)
    at = len(parts) - 1
    while type(parts[at]) is not object:
        at -= 1
    return parts[at - 2 : at + 1]


def _key(mark: Any, typed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As CPython makes it."""
    if not typed and not kwargs:
        return args[0] if len(args) == 1 and type(args[0]) in (int, str) else args
    keywords = [mark, *(part for pair in kwargs.items() for part in pair)] if kwargs else []
    kinds = map(type, (*args, *kwargs.values())) if typed else ()
    return (*args, *keywords, *kinds)


def cache_entry(cached: Any, typed: bool, /, *args: Any, **kwargs: Any) -> Any:
    """What the cache holds for these arguments, or MISSING."""
    entries, _, mark = _internals(cached)
    return cached(*args, **kwargs) if _key(mark, typed, args, kwargs) in entries else MISSING


@methods_of(type(functools.cache(print)))
def call_cached(capture: Capture, method: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        raise calls.unknown_c_code(method)
    sources, name = capture.sources, getattr(cached, "__name__", "a partial")
    args = tuple(specialized(capture, each) for each in args)
    kwargs = {key: specialized(capture, each) for key, each in kwargs.items()}
    source, arguments = sources.source(cached), spell_arguments(capture, args, kwargs)
    if source is None or arguments is None:
        raise GraphBreak(f"the cached function `{name}` is new, or is given a new object")
    (entries, _, mark), parameters = _internals(cached), cached.cache_parameters()
    key = _key(mark, parameters["typed"], args, kwargs)
    used = capture.state(Caches).keys.setdefault(id(cached), set())
    used.add(key)
    if parameters["maxsize"] is not None and len(used) > parameters["maxsize"]:
        raise GraphBreak(f"the call uses more entries than the cache of `{name}` holds")
    if native(entries.__contains__, key):
        result = call_untraced(capture, cached, *args, **kwargs)
    else:
        result = _miss(capture, name, cached, args, kwargs)
    lookup = f"{sources.constant(cache_entry)}({source.name}, {parameters['typed']!r}, {arguments})"
    return sources.read(result, lookup, f"{name}()")


def _miss(capture: Capture, name: str, cached: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for tensor in tensors_in((*args, *kwargs.values())):
        if capture.sizes.is_argument(capture.sources.by_id[id(tensor)].label):
            raise GraphBreak(
                f"the cached function `{name}` takes a tensor that is new on each call"
            )
    capture.side_effects.permit(is_fill=True)
    sources = list(capture.sources.by_id.values())
    before, generator = list(map(_used_part, sources)), _generator_state(capture)
    capture.stack.progress += 1
    try:
        result = call_untraced(capture, cached, *args, **kwargs)
    except BaseException as error:
        if is_program_error(error):  # Nothing is cached, so every call has to run it.
            _give_up(capture, f"the cached function `{name}` raises {type(error).__name__}")
        raise
    if not all(map(_are_same, before, map(_used_part, sources))):
        _give_up(capture, f"the cached function `{name}` changes what the call uses")
    elif capture.tensors.has_draws or _generator_state(capture) != generator:
        capture.side_effects.note_effect()  # A second run would put the draws in another order.
    return result


def _give_up(capture: Capture, reason: str) -> None:
    capture.side_effects.note_effect()
    capture.breaks.stop(side_exit(reason))


def _generator_state(capture: Capture) -> bytes:
    with capture.tensors.paused():
        return torch.get_rng_state().numpy().tobytes()


def _used_part(source: Source) -> list[Any]:
    """What the guards and effects so far take for granted of an outside object."""
    value = source.value
    if isinstance(value, dict):
        keys = [k[1] if type(k) is tuple and k[:1] == (MISSING,) else k for k in source.reads]
        found = [dict.get(value, key, MISSING) for key in (*keys, *source.written)]
        pairs = contents(value) if source.length_seen else []
        return found + [part for pair in pairs for part in pair]
    if isinstance(value, list | set | deque):
        is_used = source.reads or source.length_seen or source.seen_whole
        return contents(value) if is_used else []
    if type(value) is types.CellType:
        return [cell_contents(value)]
    if type(value) in TENSORS:
        return [] if value.is_inference() else [value._version]
    slots = (key for key in (*source.reads, *source.written) if type(key) is str)
    members = (getattr(type(value), key, None) for key in slots)
    return [
        attribute_or_missing(m, value) for m in members if type(m) is types.MemberDescriptorType
    ]


def _are_same(old: list[Any], new: list[Any]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(a is b or (type(a) is int and a == b) for a, b in pairs)
