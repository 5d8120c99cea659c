"""Whether two captures recorded the same program, so that one compilation can serve both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.capture.vm.atoms import is_constant, same
from thunderlab.distributed.collectives import Group
from thunderlab.ir import TensorType, Trace, Value, symbols_in


def _facts(values: Sequence[Value]) -> list[object]:
    return [(value.type, value.is_parameter) for value in values]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def are_equal(one: Trace, other: Trace) -> bool:
    """Origins count too. Each capture has symbols of its own, so traces with any never are."""
    if symbols_in(one.inputs, one.nodes) or symbols_in(other.inputs, other.nodes):
        return False
    counterparts: dict[Value, Value] = {}

    def pair(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
        counterparts.update(zip(ours, theirs, strict=False))
        return _facts(ours) == _facts(theirs)

    def agree(a: Any, b: Any) -> bool:
        kind = type(a)
        if kind is not type(b):
            return False
        if kind is Value:
            return counterparts.get(a) is b
        if kind in (tuple, list):
            return len(a) == len(b) and all(map(agree, a, b))
        if kind is dict:
            return agree(list(a.items()), list(b.items()))
        if kind is Trace:
            return are_equal(a, b)
        if kind is torch.Tensor:  # By bytes, which tell the zeros apart.
            return TensorType.of(a) == TensorType.of(b) and torch.equal(_bytes(a), _bytes(b))
        if kind is Group:
            return a.reference() is b.reference()
        return a is b or (is_constant(a) and same(a, b))

    return (
        len(one.nodes) == len(other.nodes)
        and pair(one.inputs, other.inputs)
        and all(
            (a.op, a.unpacks, a.origins) == (b.op, b.unpacks, b.origins)
            and agree((a.args, a.kwargs), (b.args, b.kwargs))
            and pair(a.outputs, b.outputs)
            for a, b in zip(one.nodes, other.nodes, strict=True)
        )
        and agree(one.outputs, other.outputs)
    )
