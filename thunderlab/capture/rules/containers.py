"""What the C methods of dicts, lists, tuples and deques read and write."""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native, program_error
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.hook_ids import hooks_with_ids
from thunderlab.capture.guards.native_calls import specialized
from thunderlab.capture.guards.raw_reads import contents, real_dict
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm import attributes, protocols
from thunderlab.capture.vm.atoms import ATOMS, MISSING, c_base
from thunderlab.capture.vm.rule_tables import methods_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_COMPARING = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"}
_SEARCHING = {"index", "count", "remove"}
_MUTATING = {
    "__delitem__", "__iadd__", "__imul__", "__init__", "__ior__", "__setitem__", "appendleft",
    "clear", "extend", "extendleft", "insert", "move_to_end", "pop", "popitem", "popleft", "remove",
    "reverse", "rotate", "sort", "update",
}  # fmt: skip
_VIEWS = [
    type(getattr(kind(), view)())
    for kind in (dict, OrderedDict)
    for view in ("keys", "values", "items")
]


def guarded_key(capture: Capture, key: Any) -> Any:
    guard_deeply(capture, key, "compared")
    return specialized(capture, key)


def has_varying(capture: Capture, container: Any, key: Any) -> bool | None:
    """Whether a number that varies is a key of it, or None if that needs the number's value.

    The answer is guarded, and the value is not. So most steps of a schedule share a trace.
    """
    if type(key) not in VARYING or not key.name or key.is_specialized:
        return None
    sources, base = capture.sources, c_base(type(container))
    name = None if sources.has_changed(container) else sources.expression(container)
    if name is None:
        return None
    if source := sources.source(container):
        source.length_seen = True  # So it must stay distinct from those that the call writes to.
    found: bool = base.__contains__(container, key)
    test = f"{sources.constant(base.__contains__)}({name}, {key.name})"
    capture.guards.equals(test, found, f"whether {key.label} is a key")
    return found


def _index(capture: Capture, index: Any) -> Any:
    if type(index) is slice:
        parts = index.start, index.stop, index.step
        return slice(*(part if part is None else _index(capture, part) for part in parts))
    if type(index) in ATOMS or capture.sources.lookup(type(index), "__index__") is MISSING:
        return index
    return capture.numbers.specialize(protocols.special(capture, index, "__index__"))


def store(capture: Capture, mapping: Any, key: Any, value: Any, *, unique: bool = False) -> None:
    key = guarded_key(capture, key)
    if unique and native(dict.__contains__, mapping, key):
        raise program_error(TypeError(f"got multiple values for keyword argument '{key}'"))
    capture.side_effects.set_item(mapping, key, value)


def mapping_items(capture: Capture, mapping: Any) -> list[tuple[Any, Any]]:
    """The pairs that `**mapping` gives."""
    kind = type(mapping)
    if issubclass(kind, dict) and capture.sources.lookup(kind, "__iter__") is dict.__iter__:
        capture.sources.touch(mapping, values=False)
        return [(key, capture.sources.item(mapping, key)) for key, _ in contents(mapping)]
    keys = attributes.optional(capture, mapping, "keys")
    if keys is MISSING:
        raise program_error(TypeError(f"'{kind.__name__}' object is not a mapping"))
    names = protocols.collect(capture, capture.call(keys, ()))
    return [(key, protocols.get_item(capture, mapping, key)) for key in names]


def _whole(capture: Capture, method: Any, container: Any, *args: Any, **kwargs: Any) -> Any:
    """A method that has no finer rule: it may read or change the whole container."""
    name = method.__name__
    if name in _COMPARING or name in _SEARCHING:
        guard_deeply(capture, (container, *args), "compared")
    elif name == "__repr__":
        guard_deeply(capture, container, "text")
    if name in _MUTATING:
        return capture.side_effects.mutate(method, container, *args, **kwargs)
    capture.sources.touch(container)
    return native(method, container, *args, **kwargs)


def _update(capture: Capture, method: Any, mapping: Any, /, *others: Any, **kwargs: Any) -> None:
    pairs: list[Any] = []
    for other in others:
        if attributes.optional(capture, other, "keys") is not MISSING:
            pairs += mapping_items(capture, other)
        else:
            pairs += [protocols.collect(capture, p) for p in protocols.collect(capture, other)]
    if len(others) > 1 or any(len(pair) != 2 for pair in pairs):
        native(dict, *[pairs] * len(others))
    for key, value in (*pairs, *kwargs.items()):
        _store_as(capture, method, mapping, key, value)


def _store_as(capture: Capture, method: Any, mapping: Any, key: Any, value: Any) -> None:
    """OrderedDict's methods go through a subclass's `__setitem__`, and dict's do not."""
    if method.__objclass__ is OrderedDict:
        protocols.special(capture, mapping, "__setitem__", key, value)
    else:
        store(capture, mapping, key, value)


@methods_of(dict, OrderedDict, defaultdict)
def dict_method(capture: Capture, method: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    sources, name = capture.sources, method.__name__
    if name in ("__getitem__", "get", "pop", "setdefault", "__delitem__"):
        return _by_key(capture, method, mapping, *args, *kwargs.values())
    match name:
        case "items" | "values" if pairs := hooks_with_ids(capture, mapping):
            return pairs if name == "items" else [hook for _, hook in pairs]
        case "__contains__" if (found := has_varying(capture, mapping, *args)) is not None:
            return found
        case "__contains__":
            return sources.contains(mapping, guarded_key(capture, *args))
        case "__setitem__":
            return store(capture, mapping, *args)
        case "__len__":
            return sources.length(mapping)
        case "keys" | "__iter__" | "__reversed__":
            sources.touch(mapping, values=False)
            return native(method, mapping, *args)
        case "__missing__":
            factory = sources.c_attribute(mapping, "default_factory")
            if factory is None:
                return native(method, mapping, *args)
            value = capture.call(factory, ())
            protocols.special(capture, mapping, "__setitem__", *args, value)
            return value
        case "__init__" | "update" | "__ior__":
            if method.__objclass__ is defaultdict and name == "__init__":
                native(method, mapping, *args[:1])
                args = args[1:]
            _update(capture, method, mapping, *args, **kwargs)
            return mapping if name == "__ior__" else None
        case "__or__" | "__ror__":
            sources.touch(*args)
        case "move_to_end":
            args = (guarded_key(capture, args[0]), *args[1:])
    return _whole(capture, method, mapping, *args, **kwargs)


def _by_key(capture: Capture, method: Any, mapping: Any, key: Any, default: Any = MISSING) -> Any:
    name, key = method.__name__, guarded_key(capture, key)
    if name == "__delitem__":
        value = None if capture.sources.contains(mapping, key) else MISSING
    else:
        value = capture.sources.item(mapping, key)
    if value is not MISSING:
        if name in ("pop", "__delitem__"):
            capture.side_effects.set_item(mapping, key, MISSING)
        return value
    if name in ("get", "setdefault") and default is MISSING:
        default = None
    if name == "setdefault":
        _store_as(capture, method, mapping, key, default)
    elif name == "__getitem__":
        missing = attributes.special_method(capture, mapping, "__missing__")
        if missing is not MISSING:
            return capture.call(missing, (key,))
    if default is MISSING:
        raise program_error(KeyError(key))
    return default


@methods_of(types.MappingProxyType)
def proxy_method(capture: Capture, method: Any, proxy: Any, *args: Any) -> Any:
    mapping = real_dict(proxy)
    if source := capture.sources.source(proxy):
        expression = f"{capture.sources.constant(real_dict)}({source.name})"
        capture.sources.read(mapping, expression, source.label)
    return capture.call(attributes.get(capture, mapping, method.__name__), args)


@methods_of(*_VIEWS)
def view_method(capture: Capture, method: Any, view: Any, *args: Any) -> Any:
    if capture.sources.knows(view):
        raise GraphBreak("the program reads a dict view that it did not create")
    if args:
        compares_values = "keys" not in type(view).__name__
        guard_deeply(capture, (view, *args) if compares_values else args, "compared")
    elif method.__name__ == "__repr__":
        guard_deeply(capture, view, "text")
    return native(method, view, *args)


def holds_varying(items: Any) -> bool:
    return isinstance(items, tuple | list) and not VARYING.isdisjoint(map(type, contents(items)))


def _are_equal(capture: Capture, left: Any, right: Any) -> bool:
    """Item by item, so that two shapes are compared and not specialized."""
    capture.sources.touch(left)
    capture.sources.touch(right)
    left, right = contents(left), contents(right)
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(protocols.equal(capture, *pair) for pair in pairs)


@methods_of(list, tuple, deque)
def sequence_method(capture: Capture, method: Any, items: Any, *args: Any, **kwargs: Any) -> Any:
    sources, name = capture.sources, method.__name__
    match name:
        case "__len__" if not isinstance(items, tuple):
            return sources.varying_length(items)
        case "__eq__" | "__ne__" if isinstance(args[0], method.__objclass__) and (
            holds_varying(items) or holds_varying(*args)
        ):
            return _are_equal(capture, items, *args) == (name == "__eq__")
        case "append":
            return capture.side_effects.add(method, items, *args)
        case "__contains__":
            sources.touch(items)
            return any(protocols.equal(capture, item, *args) for item in contents(items))
        case "__getitem__" | "__setitem__" | "__delitem__" | "insert" | "pop" | "rotate" if args:
            index = _index(capture, args[0])
            if name == "__getitem__" and type(index) is int and isinstance(items, list):
                return sources.element(items, index)
            if name == "__setitem__" and type(index) is int and type(items) is list:
                return capture.side_effects.set_element(items, index, args[1])
            args = (index, *args[1:])
            if name == "__setitem__" and type(index) is slice:
                args = (index, protocols.collect(capture, args[1]))
        case "__mul__" | "__rmul__" | "__imul__":
            args = (_index(capture, *args),)
        case "__add__":
            sources.touch(*args)
        case "extend" | "__iadd__":
            for item in protocols.collect(capture, *args):
                capture.side_effects.add(method.__objclass__.append, items, item)
            return items if name == "__iadd__" else None
        case "__init__" | "extendleft":
            args = (protocols.collect(capture, args[0]), *args[1:]) if args else ()
            guard_deeply(capture, (args[1:], kwargs), "data")
        case "sort":
            kwargs = ordering_options(capture, kwargs)
    return _whole(capture, method, items, *args, **kwargs)


class _Ordered:
    """A sort key whose comparisons are interpreted."""

    def __init__(self, capture: Capture, value: Any) -> None:
        self.capture, self.value = capture, value

    def __lt__(self, other: _Ordered) -> bool:
        return self._holds("<", other)

    def __gt__(self, other: _Ordered) -> bool:
        return self._holds(">", other)

    def _holds(self, symbol: str, other: _Ordered) -> bool:
        outcome = protocols.compare(self.capture, symbol, self.value, other.value)
        return protocols.truth(self.capture, outcome)


def ordering_options(capture: Capture, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `sort`, `sorted`, `min` or `max`."""
    key = kwargs.get("key")

    def ordered(item: Any) -> _Ordered:
        return _Ordered(capture, item if key is None else capture.call(key, (item,)))

    options = kwargs | {"key": ordered}
    if "reverse" in options:
        options["reverse"] = protocols.truth(capture, options["reverse"])
    return options
