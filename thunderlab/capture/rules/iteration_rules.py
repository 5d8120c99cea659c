"""The built-in functions and `itertools` classes that iterate."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.rules.builtin_rules import as_number, interpreted
from thunderlab.capture.rules.containers import ordering_options
from thunderlab.capture.rules.sets import in_any_order
from thunderlab.capture.tracing.numbers import VaryingInt, plain
from thunderlab.capture.vm import attributes, protocols
from thunderlab.capture.vm.atoms import ATOMS, MISSING
from thunderlab.capture.vm.frames import TENSOR_FREE_BUDGET
from thunderlab.capture.vm.rule_tables import calls_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@calls_of(iter)
def iterator(capture: Capture, function: Any, source: Any, *sentinel: Any) -> Any:
    if not sentinel:
        return protocols.iterator(capture, source)
    guard_deeply(capture, sentinel, "compared")
    return native(iter, interpreted(capture, source), *sentinel)


@calls_of(next)
def advance(capture: Capture, function: Any, source: Any, default: Any = MISSING) -> Any:
    try:
        return protocols.advance(capture, source)
    except StopIteration:
        if default is MISSING:
            raise
        return default


@calls_of(reversed)
def backwards(capture: Capture, function: Any, sequence: Any) -> Any:
    method = attributes.special_method(capture, sequence, "__reversed__")
    if method is not MISSING:
        return capture.call(method, ())
    if capture.sources.lookup(type(sequence), "__getitem__") is MISSING:
        return native(reversed, sequence)
    positions = reversed(range(capture.call(len, (sequence,))))
    return (protocols.get_item(capture, sequence, position) for position in positions)


# The role of each argument: Iterable, Function, Predicate, Object or Number. The last repeats.
_ITERATOR_TOOLS = {
    zip: "I", enumerate: "IN", map: "FI", filter: "PI", functools.reduce: "FIO",
    itertools.chain: "I", itertools.compress: "I", itertools.count: "N", itertools.cycle: "I",
    itertools.combinations: "IN", itertools.combinations_with_replacement: "IN",
    itertools.dropwhile: "PI", itertools.filterfalse: "PI", itertools.islice: "IN",
    itertools.pairwise: "I", itertools.permutations: "IN", itertools.product: "I",
    itertools.repeat: "ON", itertools.takewhile: "PI", itertools.tee: "IN",
    itertools.zip_longest: "I",
}  # fmt: skip
if sys.version_info >= (3, 12):
    _ITERATOR_TOOLS[itertools.batched] = "IN"


@calls_of(*_ITERATOR_TOOLS)
def iterator_tool(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def prepare(role: str, value: Any) -> Any:
        if role == "N":
            guard_deeply(capture, value := as_number(capture, value), "data")
        elif role == "P":
            test = interpreted(capture, value) or (lambda item: item)
            return lambda item: protocols.truth(capture, test(item))
        elif role != "O":
            return (protocols.iterate if role == "I" else interpreted)(capture, value)
        return value

    roles = _ITERATOR_TOOLS[function]
    args = tuple(prepare(roles[min(at, len(roles) - 1)], each) for at, each in enumerate(args))
    keyword_roles = {"iterable": "I", "fillvalue": "O", "initial": "O", "object": "O"}
    kwargs = {key: prepare(keyword_roles.get(key, "N"), each) for key, each in kwargs.items()}
    return native(function, *args, **kwargs)


@calls_of(itertools.chain.from_iterable)
def flatten(capture: Capture, function: Any, groups: Any) -> Any:
    return function(protocols.iterate(capture, each) for each in protocols.iterate(capture, groups))


@calls_of(itertools.starmap)
def star_map(capture: Capture, _: Any, function: Any, rows: Any) -> Any:
    items = (protocols.collect(capture, row) for row in protocols.iterate(capture, rows))
    return itertools.starmap(interpreted(capture, function), items)


@calls_of(itertools.accumulate)
def accumulate(
    capture: Capture, _: Any, iterable: Any, func: Any = None, initial: Any = None
) -> Any:
    combine = interpreted(capture, func or operator.add)
    return itertools.accumulate(protocols.iterate(capture, iterable), combine, initial=initial)


@calls_of(itertools.groupby)
def group(capture: Capture, _: Any, iterable: Any, key: Any = None) -> Any:
    def guarded_key(item: Any) -> Any:
        guard_deeply(
            capture, value := item if key is None else capture.call(key, (item,)), "compared"
        )
        return value

    return itertools.groupby(protocols.iterate(capture, iterable), guarded_key)


@calls_of(any, all)
def quantify(capture: Capture, function: Any, items: Any) -> Any:
    outcomes = map(functools.partial(protocols.truth, capture), protocols.iterate(capture, items))
    return native(function, outcomes)


@calls_of(sum)
def total(capture: Capture, function: Any, items: Any, start: Any = 0) -> Any:
    """Each tensor is added as it comes, so that a generator's items are not all alive at once."""
    if isinstance(start, str):
        return native(sum, (), start)  # It raises.
    take = functools.partial(native, next, protocols.iterate(capture, items), MISSING)
    numbers: list[Any] = []
    while type(item := take()) in ATOMS and item is not MISSING and type(start) in ATOMS:
        numbers.append(item)
        if len(numbers) == TENSOR_FREE_BUDGET:
            raise GraphBreak(f"the program sums {TENSOR_FREE_BUDGET:,} numbers or more")
    result = native(sum, numbers, start)  # CPython sums floats with compensation.
    while item is not MISSING:
        result = protocols.binary(capture, "+", result, item)
        del item
        item = take()
    return result


def _are_varying_ints(items: tuple[Any, ...]) -> bool:
    return {VaryingInt} <= set(map(type, items)) <= {VaryingInt, int}


@calls_of(sorted, min, max)
def order(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is not sorted and not kwargs and len(args) == 2 and _are_varying_ints(args):
        low, high = sorted(args, key=plain)
        protocols.compare(capture, "<=", low, high)  # A strict guard would miss at each tie.
        return low if function is min else high
    if len(args) == 1:
        gather = protocols.collect if kwargs.get("key") else in_any_order  # Ties keep their order.
        args = (gather(capture, args[0]),)
    return native(function, *args, **ordering_options(capture, kwargs))
