"""The values that the symbols have in the call that this thread is running."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from thunderlab.ir.nodes import CheckFailed, Node
from thunderlab.ir.symbolic.expressions import Symbol, SymExpr, hint
from thunderlab.ir.symbolic.shape_env import ShapeEnv
from thunderlab.ir.values import TensorType, Value
from thunderlab.util.trees import map_instances

Tree = TypeVar("Tree")
Prepared = TypeVar("Prepared")

_MAX_PREPARED = 256


class Sizes(dict[str, int]):
    """By symbol name. Traces and kernels with symbolic sizes run inside `with sizes:`."""

    __slots__ = ("shape_env", "version")
    shape_env: ShapeEnv
    version: int  # The shape environment's, when its constraints were checked.

    def still_fit(self) -> bool:
        """A pass that ran after they were checked may have assumed more."""
        return self.version == self.shape_env.version or self.shape_env.hold(self)

    def __enter__(self) -> None:
        _running.outer.append(_running.sizes)
        _running.sizes = self

    def __exit__(self, *exception: object) -> None:
        _running.sizes = _running.outer.pop()

    def __missing__(self, name: str) -> int:
        raise RuntimeError(f"the size `{name}` has no value here")


class _Running(threading.local):
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.outer: list[Sizes] = []


_running = _Running()


def current_sizes() -> Sizes:
    return _running.sizes


class Unknown:
    """A size that depends on data. The check that holds it gives its symbol a value."""

    def __init__(self, size: Any) -> None:
        (self.symbol,) = size.symbols
        self.__name__ = f"new_{self.symbol.name}"

    def take(self, value: int, label: str) -> None:
        sizes = current_sizes()
        sizes[self.symbol.name] = value
        if (unmet := self.symbol.owner.first_unmet(sizes, self.symbol)) is not None:
            raise CheckFailed(f"{label}, held to `{unmet}`,", self.symbol.hint, value)


def sizes_among(inputs: Sequence[Any]) -> Sizes:
    """A captured trace with symbolic sizes takes their values as its last input."""
    return inputs[-1] if inputs and type(inputs[-1]) is Sizes else Sizes()


def read_sizes(*names: str) -> Any:
    """What a printed trace calls."""
    return operator.itemgetter(*names)(_running.sizes)


def map_exprs(function: Callable[[SymExpr], Any], tree: Tree) -> Tree:
    """A copy of nested tuples, lists, dicts and tensor types, with each `SymExpr` replaced."""

    def replaced(item: Any) -> Any:
        if type(item) is SymExpr:
            return function(item)
        if not item.is_symbolic:
            return item
        old, rank = item.shape + item.strides, len(item.shape)
        new = tuple([function(size) if type(size) is SymExpr else size for size in old])
        if all(map(operator.is_, old, new)):
            return item
        return TensorType(new[:rank], item.dtype, item.device, new[rank:])

    return map_instances((SymExpr, TensorType), replaced, tree)  # type: ignore[no-any-return]


def concrete(tree: Tree, sizes: Sizes | None = None) -> Tree:
    """`tree` as it is in this call."""
    values = _running.sizes if sizes is None else sizes
    return map_exprs(lambda expr: expr.substituted(lambda s: values[s.name]), tree)


def hinted(tree: Tree) -> Tree:
    """`tree` as it was at capture."""
    return map_exprs(hint, tree)


def symbols_in(*trees: Any) -> list[Symbol]:
    """The symbols of expressions, types, values and nodes, in the order of their creation."""
    symbols: set[Symbol] = set()
    seen: set[TensorType] = set()
    pending = list(trees)
    for item in pending:
        kind = type(item)
        if kind is Value:
            kind = type(item := item.type)
        if kind is int:
            continue
        if kind is TensorType:
            if item.is_symbolic and item not in seen:
                seen.add(item)
                pending += item.shape + item.strides
        elif kind is Node:
            pending += item.args + item.outputs
            pending += item.kwargs.values()
        elif kind is SymExpr:
            symbols.update(item.symbols)
        elif kind is tuple or kind is list:
            pending += item
        elif kind is dict:
            pending += item.values()
        elif kind is Unknown:
            symbols.add(item.symbol)
    return sorted(symbols, key=lambda symbol: symbol.order)


def for_each_size(tree: Tree, prepare: Callable[[Tree], Prepared]) -> Callable[[], Prepared]:
    """A function that gives `prepare(concrete(tree))`, and remembers it for recent sizes."""
    names = [symbol.name for symbol in symbols_in(tree)]
    if not names:
        only = prepare(tree)
        return lambda: only
    key_of, running = operator.itemgetter(*names), _running
    known: dict[Any, Prepared] = {}

    def prepared() -> Prepared:
        key = key_of(running.sizes)
        try:
            return known[key]
        except KeyError:
            if len(known) >= _MAX_PREPARED:
                known.clear()
            made = known[key] = prepare(concrete(tree))
            return made

    return prepared
