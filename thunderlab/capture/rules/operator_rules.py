"""The `operator` module, whose functions are the interpreter's own verbs."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from thunderlab.capture.rules.containers import mapping_items
from thunderlab.capture.vm import attributes, calls, protocols
from thunderlab.capture.vm.rule_tables import calls_of, methods_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def _register_operators() -> None:
    def rule(verb: Any, *leading: str) -> Any:
        return lambda capture, _, *operands: verb(capture, *leading, *operands)

    for symbol, name in protocols.BINARY.items():
        calls_of(getattr(operator, f"__{name}__"))(rule(protocols.binary, symbol))
        calls_of(getattr(operator, f"__i{name}__"))(rule(protocols.binary, f"{symbol}="))
    for symbol, name in protocols.COMPARISONS.items():
        calls_of(getattr(operator, name))(rule(protocols.compare, symbol))
    for name in ("neg", "pos", "invert"):
        calls_of(getattr(operator, name))(rule(protocols.unary, name))
    calls_of(operator.concat)(rule(protocols.binary, "+"))
    calls_of(operator.getitem)(rule(protocols.get_item))
    calls_of(operator.contains)(rule(protocols.contains))


_register_operators()


@calls_of(operator.setitem, operator.delitem)
def change_item(capture: Capture, function: Any, container: Any, *args: Any) -> None:
    protocols.special(capture, container, f"__{function.__name__}__", *args)


@calls_of(operator.is_, operator.is_not)
def is_same(capture: Capture, function: Any, left: Any, right: Any) -> bool:
    return capture.sources.identity.identical(left, right) == (function is operator.is_)


def _reduced(getter: Any) -> tuple[Any, ...]:
    make, arguments = getter.__reduce__()
    if isinstance(make, functools.partial):
        return (*make.args, *arguments), make.keywords
    return arguments, {}


@methods_of(operator.attrgetter, operator.itemgetter, operator.methodcaller)
def apply_getter(capture: Capture, method: Any, getter: Any, *args: Any) -> Any:
    if method.__name__ != "__call__":
        raise calls.unknown_c_code(method)
    (owner,), parts = args, _reduced(getter)
    if source := capture.sources.source(getter):
        expression = f"{capture.sources.constant(_reduced)}({source.name})"
        capture.sources.read(parts, expression, source.label)
    keys, get = parts[0], functools.partial(attributes.get, capture)
    if isinstance(getter, operator.methodcaller):
        return capture.call(get(owner, keys[0]), keys[1:], dict(mapping_items(capture, parts[1])))
    if isinstance(getter, operator.itemgetter):
        values = [protocols.get_item(capture, owner, key) for key in keys]
    else:
        values = [functools.reduce(get, path.split("."), owner) for path in keys]
    return values[0] if len(values) == 1 else tuple(values)
