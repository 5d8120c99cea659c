"""Walks over the nested containers that operators take and return."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

_CONTAINERS = frozenset((tuple, list, dict))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors inside nested tuples and lists, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, (list, tuple)):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return []


def leaves(tree: Any) -> list[Any]:
    """Everything inside nested tuples and lists, in order."""
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def instances_in(kind: type, tree: Any) -> Iterator[Any]:
    """What is exactly of type `kind` inside plain tuples, lists and dicts, in order."""
    if type(tree) is kind:
        yield tree
    elif type(tree) is tuple or type(tree) is list:
        for item in tree:
            if type(item) is kind:
                yield item
            elif type(item) in _CONTAINERS:
                yield from instances_in(kind, item)
    elif type(tree) is dict:
        yield from instances_in(kind, tuple(tree.values()))


def map_instances(kinds: Container[type], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of plain tuples, lists and dicts, with `function` applied to what is of `kinds`."""
    kind = type(tree)
    if kind in kinds:
        return function(tree)
    if kind is tuple or kind is list:
        items = []
        for item in tree:  # Every pass comes here for every argument, so a leaf costs no call.
            if type(item) in kinds:
                item = function(item)
            elif type(item) in _CONTAINERS:
                item = map_instances(kinds, function, item)
            items.append(item)
        return items if kind is list else tuple(items)
    if kind is dict:
        return {key: map_instances(kinds, function, item) for key, item in tree.items()}
    return tree
