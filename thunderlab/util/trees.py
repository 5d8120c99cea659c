"""Walks over the nested containers that operators take and return."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors inside nested tuples and lists, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return []


def leaves(tree: Any) -> list[Any]:
    """Everything inside nested tuples and lists, in order."""
    if isinstance(tree, list | tuple):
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
            elif type(item) in (tuple, list, dict):
                yield from instances_in(kind, item)
    elif type(tree) is dict:
        yield from instances_in(kind, tuple(tree.values()))


def map_instances(kinds: Container[type], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of plain tuples, lists and dicts, with `function` applied to what is of `kinds`."""
    kind = type(tree)
    if kind in kinds:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([map_instances(kinds, function, item) for item in tree])
    if kind is dict:
        return {key: map_instances(kinds, function, item) for key, item in tree.items()}
    return tree
