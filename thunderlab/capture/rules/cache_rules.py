"""Functions under `functools.lru_cache`.

A hit is a read: the prologue checks that the entry is still there, and never runs the function.
A miss has to run it natively, for good and once. So it is first tried in a capture of its own, to
see that running it now, ahead of the compiled program, changes nothing that the call could tell.
"""

from __future__ import annotations

import functools
import gc
from collections import deque
from typing import Any

import torch

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.effects import side_effects
from thunderlab.capture.fallback import GraphBreak, is_program_error, native
from thunderlab.capture.guards.native_calls import call_untraced, specialized, spell_arguments
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.rules.output_rules import is_output
from thunderlab.capture.rules.trial_rules import find_trial_rule
from thunderlab.capture.session import trial_of
from thunderlab.capture.vm import calls
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.rule_tables import methods_of
from thunderlab.util.trees import tensors_in

_ADVICE = "Call it once outside the compiled function: what is in the cache can be compiled."
_WRITES = {
    side_effects.put_item, side_effects.put_contents, side_effects.put_slot, side_effects.put_cell,
    side_effects.put_class_attribute, list.__setitem__, list.append, deque.append, set.add,
}  # fmt: skip


class Caches(RuleState):
    """What the call has asked of the `lru_cache` functions."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.keys: dict[int, set[Any]] = {}  # By the function's id.
        self.trial_entries: dict[Any, Any] | None = None  # In a trial, what it would have cached.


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


def is_void(cached: Any, typed: bool, /, *args: Any, **kwargs: Any) -> bool:
    entry = cache_entry(cached, typed, *args, **kwargs)
    return entry is None or entry is MISSING


@methods_of(type(functools.cache(print)))
def call_cached(capture: Capture, method: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        raise calls.unknown_c_code(method)
    sources, name = capture.sources, getattr(cached, "__name__", "a partial")
    args = tuple(specialized(capture, each) for each in args)
    kwargs = {key: specialized(capture, each) for key, each in kwargs.items()}
    source, arguments = sources.source(cached), spell_arguments(capture, args, kwargs)
    (entries, function, mark), parameters = _internals(cached), cached.cache_parameters()
    key = _key(mark, parameters["typed"], args, kwargs)
    is_hit = native(entries.__contains__, key)
    if capture.state(Caches).trial_entries is not None:
        return _within_trial(capture, cached, key, is_hit, args, kwargs)
    if source is None or arguments is None:
        raise GraphBreak(f"the cached function `{name}` is new, or is given a new object")
    question = f"({source.name}, {parameters['typed']!r}, {arguments})"
    lookup, label = sources.constant(cache_entry) + question, f"{name}()"
    used = capture.state(Caches).keys.setdefault(id(cached), set())
    used.add(key)
    if parameters["maxsize"] is not None and len(used) > parameters["maxsize"]:
        raise GraphBreak(f"the call uses more entries than the cache of `{name}` holds")
    if not is_hit:
        try:
            must_wait = _try_out(capture, function, args, kwargs)
        except GraphBreak as graph_break:
            sources.read(MISSING, lookup, label)  # Once it has an entry, the call is captured.
            raise GraphBreak(
                f"the cached function `{name}` {graph_break.reason}", _ADVICE
            ) from None
        if must_wait:
            capture.guards.equals(sources.constant(is_void) + question, True, label)
            capture.side_effects.defer(run_for_its_output, cached, *args, **kwargs)
            return None
    return sources.read(call_untraced(capture, cached, *args, **kwargs), lookup, label)


def run_for_its_output(cached: Any, /, *args: Any, **kwargs: Any) -> None:
    cached(*args, **kwargs)


def _within_trial(
    trial: Capture, cached: Any, key: Any, is_hit: bool, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A trial leaves the caches as they are, and its guards are never run."""
    entries = trial.state(Caches).trial_entries
    assert entries is not None
    if is_hit:
        return trial.sources.read(call_untraced(trial, cached, *args, **kwargs), "None", "entry")
    if (id(cached), key) not in entries:
        function = trial.sources.read(_internals(cached)[1], "None", "function")
        entries[id(cached), key] = trial.call(function, args, kwargs)
    return entries[id(cached), key]


def _try_out(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it has to wait for the epilogue, behind earlier output. Raises if it cannot run."""
    for tensor in tensors_in((*args, *kwargs.values())):
        label = capture.sources.by_id[id(tensor)].label
        if label.partition("[")[0] in capture.sizes.arguments:
            raise GraphBreak("takes a tensor that is new on each call")
    with capture.tensors.paused(), trial_of(capture) as trial:
        trial.state(Caches).trial_entries, trial.find_rule = {}, find_trial_rule
        try:
            result = trial.interpret(function, args, kwargs)
        except GraphBreak as graph_break:
            raise GraphBreak(f"cannot be captured: {graph_break.reason}") from None
        except Exception as error:
            if not is_program_error(error):
                raise
            raise GraphBreak(f"raises {type(error).__name__}") from None
        _require_no_tensor_effects(capture, trial)
        effects = trial.side_effects.deferred
        writes = [each for each in effects if not is_output(each)]
        if any(each.function not in _WRITES for each in writes):
            raise GraphBreak("has an effect outside its result")
        if writes and not all(map(is_output, capture.side_effects.deferred)):
            raise GraphBreak("changes objects, as the call has before it")
        if not capture.sets.copies.keys().isdisjoint(trial.sources.by_id):
            raise GraphBreak("reads a set that the call has changed")
        for written in trial.sources.by_id.values():
            if (seen := capture.sources.source(written.value)) and _conflict(written, seen):
                raise GraphBreak(f"changes `{seen.label or 'a global'}`, which the call uses")
        is_behind = any(
            is_output(each) or each.function is run_for_its_output
            for each in capture.side_effects.deferred
        )
        if len(writes) == len(effects) or not is_behind:
            return False
        if result is not None or writes or trial.tensors.inputs:
            raise GraphBreak("prints, logs or warns after the call has")
        return True


def _require_no_tensor_effects(capture: Capture, trial: Capture) -> None:
    if any(node.op.random for node in trial.tensors.builder.nodes):
        raise GraphBreak("draws random numbers")
    if any(node.op.communicates for node in trial.tensors.builder.nodes):
        raise GraphBreak("communicates")
    if trial.tensors.versions:
        raise GraphBreak("writes to a tensor")
    # Its result might share memory, or autograd's history, with what capture is about to put back.
    if capture.tensors.versions and any(each is not None for each in trial.tensors.inputs.values()):
        raise GraphBreak("reads a tensor after the call has written to one")
    if any(
        isinstance(each.value, torch.Tensor)
        and capture.tensors.known_value(each.value) is not None
        and not capture.sources.knows(each.value)
        for each in trial.sources.by_id.values()
    ):
        raise GraphBreak("reads a tensor that the call has made")


def _conflict(written: Source, seen: Source) -> bool:
    """Whether the call has already read what the function writes."""
    if not written.written and written.original is None:
        return False
    if seen.length_seen or seen.seen_whole or (seen.reads and isinstance(seen.value, list)):
        return True
    return any(key in seen.reads or (MISSING, key) in seen.reads for key in written.written)
