"""Lays a pattern's nodes over a trace's: roughly, to find candidates, and then exactly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Value
from thunderlab.ops.state import CHECK_SHAPE

_COMMUTATIVE = frozenset((ops.add, ops.mul, ops.maximum, ops.minimum))


def is_incidental(node: Node) -> bool:
    """Whether a pattern may have such a node for some shapes and dtypes, and not for others."""
    return node.op.kind is Kind.VIEW or node.op in (ops.cast, ops.clone, CHECK_SHAPE)


def earlier_forms(value: Value) -> list[Value]:
    """The value, and then those of which it is a view, a cast or a copy."""
    forms = [value]
    while (node := forms[-1].producer) is not None and is_incidental(node):
        forms.append(node.inputs[0])
    return forms


def _argument_pairs(wanted: Node, found: Node) -> Iterator[list[tuple[Any, Any]]]:
    if wanted.op is CHECK_SHAPE:  # Its label names a line.
        yield list(zip(wanted.args[:2], found.args[:2], strict=True))
        return
    keywords = [(wanted.kwargs.get(k), found.kwargs.get(k)) for k in wanted.kwargs | found.kwargs]
    missing = [None] * abs(len(wanted.args) - len(found.args))
    yield [*zip([*wanted.args, *missing], [*found.args, *missing], strict=False), *keywords]
    if wanted.op in _COMMUTATIVE and found.op in _COMMUTATIVE:
        yield list(zip(wanted.args, found.args[::-1], strict=True))


def _are_lists(wanted: Any, found: Any) -> bool:
    both = isinstance(wanted, tuple | list) and isinstance(found, tuple | list)
    return both and len(wanted) == len(found)


@dataclass(frozen=True)
class Outline:
    """A rough fit. It ignores incidental nodes and constants, and may have one `difference`.

    `values` says what stands for each of the pattern's. `spare` holds the trace's other arguments.
    """

    values: dict[Value, Value] = field(default_factory=dict)
    spare: tuple[Any, ...] = ()
    difference: str = ""


def outlines(pairs: Sequence[tuple[Any, Any]], fit: Outline) -> Iterator[Outline]:
    """Each way to extend `fit`, so that every pair's second stands for its first."""
    if not pairs:
        yield fit
        return
    (wanted, found), *rest = pairs
    if type(wanted) is not Value:
        inner = list(zip(wanted, found, strict=True)) if _are_lists(wanted, found) else []
        yield from outlines([*inner, *rest], replace(fit, spare=(*fit.spare, found)))
        return
    if type(found) is not Value or found.type is None:
        if not fit.difference and earlier_forms(wanted)[-1].producer is None:
            difference = f"it has {found!r} where the pattern has a tensor"
            yield from outlines(rest, replace(fit, difference=difference))
        return
    wanted, core = earlier_forms(wanted)[-1], earlier_forms(found)[-1]
    if wanted in fit.values:
        if earlier_forms(fit.values[wanted])[-1] is core:
            yield from outlines(rest, fit)
        return
    fit = replace(fit, values={**fit.values, wanted: found})
    ours, theirs = wanted.producer, core.producer
    if ours is None:
        yield from outlines(rest, fit)
        return
    if theirs is None:
        return
    if ours.op.name != theirs.op.name:
        is_alike = ours.op.kind is theirs.op.kind and len(ours.inputs) == len(theirs.inputs)
        if fit.difference or not is_alike:
            return
        difference = f"it has {theirs.op.name} where the pattern has {ours.op.name}"
        fit = replace(fit, difference=difference)
    for arguments in _argument_pairs(ours, theirs):
        yield from outlines([*arguments, *rest], fit)


def _equal_constants(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, torch.Tensor) and isinstance(found, torch.Tensor):
        return wanted.dtype == found.dtype and torch.equal(wanted, found)
    if isinstance(wanted, torch.Tensor | Value) or isinstance(found, torch.Tensor | Value):
        return False
    return bool(wanted == found)


def _twins(first: Any, second: Any) -> bool:
    """One value, or the same view or cast of it made twice."""
    if type(first) is not Value or type(second) is not Value:
        return _equal_constants(first, second)
    one, other = first.producer, second.producer
    if first is second or one is None or other is None:
        return first is second
    is_repeat = one.op is other.op and is_incidental(one) and one.kwargs == other.kwargs
    return is_repeat and all(map(_twins, one.args, other.args))


class ExactFit:
    """Finds the trace's value for each of the pattern's. If it cannot, `obstacle` says why."""

    def __init__(self) -> None:
        self.obstacle, self.depth = "", -1

    def _note(self, values: dict[Value, Value], obstacle: str) -> None:
        if len(values) > self.depth:
            self.obstacle, self.depth = obstacle, len(values)

    def find(
        self, pairs: Sequence[tuple[Any, Any, str]], values: dict[Value, Value]
    ) -> dict[Value, Value] | None:
        """A pair's third item names what reads it."""
        if not pairs:
            return values
        (wanted, found, reader), *rest = pairs
        if _are_lists(wanted, found):
            inner = [(*pair, reader) for pair in zip(wanted, found, strict=True)]
            return self.find([*inner, *rest], values)
        if type(wanted) is not Value or type(found) is not Value:
            if _equal_constants(wanted, found):
                return self.find(rest, values)
            self._note(values, f"its {reader} takes {found!r} where the pattern's takes {wanted!r}")
            return None
        if wanted in values:
            if _twins(values[wanted], found):
                return self.find(rest, values)
            self._note(values, f"its {reader} reads another tensor than the pattern's")
            return None
        ours, theirs = wanted.producer, found.producer
        assert ours is not None
        if theirs is None or not _same_operation(wanted, found):
            name = "an input" if theirs is None else theirs.op.name
            self._note(values, f"it has {name} where the pattern has {ours.op.name}")
            return None
        extended = values | dict(zip(ours.outputs, theirs.outputs, strict=True))
        for arguments in _argument_pairs(ours, theirs):
            named = [(*pair, ours.op.name) for pair in arguments]
            if (complete := self.find([*named, *rest], extended)) is not None:
                return complete
        return None


def _same_operation(wanted: Value, found: Value) -> bool:
    ours, theirs = wanted.producer, found.producer
    assert ours is not None and theirs is not None
    return ours.op is theirs.op and ours.outputs.index(wanted) == theirs.outputs.index(found)
