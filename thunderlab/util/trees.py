"""Walks over the nested containers that operators take and return."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from thunderlab._torch import tree_leaves

_CONTAINERS = frozenset((tuple, list, dict))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors inside nested tuples and lists, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    found = []
    for item in tree if isinstance(tree, (list, tuple)) else ():
        if isinstance(item, (list, tuple)):
            found += tensors_in(item)
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found


def leaves(tree: Any) -> list[Any]:
    """Everything inside nested tuples and lists, in order."""
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def pytree_leaves(tree: Any) -> list[Any]:
    """For the user's containers, which may hold themselves: one that was entered is then a leaf."""
    entered: dict[int, Any] = {}  # It holds them, so that no address is used again.

    def was_entered(item: Any) -> bool:
        found = id(item) in entered
        entered[id(item)] = item
        return found

    return tree_leaves(tree, is_leaf=was_entered)  # type: ignore[no-any-return]


def instances_in(kind: type, tree: Any) -> list[Any]:
    """What is exactly of type `kind` inside plain tuples, lists and dicts, in order."""
    if type(tree) not in _CONTAINERS:
        return [tree] if type(tree) is kind else []
    found = []
    for item in tree.values() if type(tree) is dict else tree:
        if type(item) is kind:
            found.append(item)
        elif type(item) in _CONTAINERS:
            found += instances_in(kind, item)
    return found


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
