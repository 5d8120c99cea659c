"""The C methods of sets. `effects/set_orders.py` keeps their order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import specialized
from thunderlab.capture.rules.containers import guarded_key, has_varying
from thunderlab.capture.vm import protocols
from thunderlab.capture.vm.rule_tables import methods_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_BY_KEY = ("add", "discard", "remove", "__contains__")
_MUTATING = {
    "add", "discard", "remove", "pop", "clear", "update", "difference_update",
    "intersection_update", "symmetric_difference_update",
    "__init__", "__iand__", "__ior__", "__isub__", "__ixor__",
}  # fmt: skip


def in_any_order(capture: Capture, iterable: Any) -> list[Any]:
    """Its items, for a use to which their order makes no difference."""
    if type(iterable) is set:
        capture.sources.touch(iterable)
        return list(iterable)
    return protocols.collect(capture, iterable)


def _operand(capture: Capture, name: str, value: Any) -> Any:
    if isinstance(value, set | frozenset):
        capture.sources.touch(value)
    elif name in _BY_KEY:
        return guarded_key(capture, value)
    elif name == "__init__" or not name.startswith("__"):
        value = [specialized(capture, each) for each in protocols.collect(capture, value)]
    guard_deeply(capture, value, "compared")
    return value


@methods_of(set, frozenset)
def set_method(capture: Capture, method: Any, members: Any, *args: Any) -> Any:
    name, sources, sets = method.__name__, capture.sources, capture.sets
    is_test = name == "__contains__" and len(args) == 1
    if is_test and (found := has_varying(capture, members, *args)) is not None:
        return found
    is_source = isinstance(members, set) and sources.knows(members)
    operands = [_operand(capture, name, each) for each in args]
    if name == "__len__" and is_source:
        sources.length(members)
    elif name in _BY_KEY and is_source and args and not isinstance(args[0], set):
        if name in ("remove", "__contains__"):
            sources.contains(members, operands[0])
    elif name not in _BY_KEY or is_source:
        sources.touch(members)
        if args or name == "__repr__":
            guard_deeply(capture, members, "compared" if args else "text")
    if is_source and name in _MUTATING:
        return _change_outside_set(capture, method, members, args, operands)
    if id(members) in sets.tables_before and name in ("__iter__", "__repr__", "__reduce__"):
        _require_known_order(capture, members)
    if name in _MUTATING:
        sets.note_change(members, method, list(map(sets.maker, operands)))
    result = native(method, members, *operands)
    if type(result) is set and name not in _MUTATING:
        sets.note_made(result, method, list(map(sets.maker, (members, *operands))))
    return result


def _change_outside_set(
    capture: Capture, method: Any, members: set[Any], args: Any, operands: list[Any]
) -> Any:
    if method.__name__ == "pop":
        raise GraphBreak("the program pops from a set from outside, which may give any member")
    replayed = [
        given if isinstance(given, set) and capture.sources.knows(given) else _frozen(capture, used)
        for given, used in zip(args, operands, strict=True)
    ]
    capture.sets.before_outside_change(members)
    result = native(method, members, *operands)
    if method.__name__ in _BY_KEY and not isinstance(operands[0], set):
        capture.sources.by_id[id(members)].written.add(operands[0])
    capture.side_effects.defer(method, members, *replayed)
    return result


def _frozen(capture: Capture, operand: Any) -> Any:
    """The operand as it is now, since the epilogue would see how it ended."""
    if type(operand) is not set:
        return operand
    make = capture.sets.maker(operand)
    capture.sets.note_made(twin := make(), make, [])
    return twin


def _require_known_order(capture: Capture, members: set[Any]) -> None:
    source = capture.sources.by_id[id(members)]
    if (table := capture.sets.tables_before[id(members)]) is None:
        raise GraphBreak(
            f"the program changes the set `{source.label}`, and then depends on its order",
            "Iterate over `sorted(...)` of it.",
        )
    size = f"{source.name}.__sizeof__()"
    capture.guards.equals(size, table, f"the table of {source.label}")
