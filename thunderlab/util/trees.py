"""Walks over the nested containers that operators take and return."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from thunderlab._torch import SUPPORTED_NODES, get_node_type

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
    """For the user's containers: one that leads to a cycle is entered once, and is then a leaf.

    Any other gives its leaves each time that it occurs, as checkpoints match leaves by position.
    """
    found: list[Any] = []
    _add_leaves(tree, found, {})
    return found


def _add_leaves(item: Any, found: list[Any], closed: dict[int, Any]) -> bool:
    """Returns whether it met a cycle. `closed` holds its items, so no address is used again."""
    node = SUPPORTED_NODES.get(get_node_type(item))
    if node is None or id(item) in closed:
        found.append(item)
        return node is not None
    closed[id(item)] = item
    has_cycle = False
    for child in node.flatten_fn(item)[0]:
        has_cycle |= _add_leaves(child, found, closed)
    if not has_cycle:
        del closed[id(item)]
    return has_cycle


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
