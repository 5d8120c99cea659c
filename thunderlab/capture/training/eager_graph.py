"""Questions about the autograd graph that the real tensors of a capture carry."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import get_gradient_edge

GraphNode: TypeAlias = Any


def node_of(tensor: torch.Tensor) -> GraphNode:
    """Where the gradient of a tensor that requires one goes."""
    return tensor.grad_fn or get_gradient_edge(tensor).node


def leaf_of(node: GraphNode) -> torch.Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def graph_behind(
    roots: Iterable[GraphNode], outside: Container[GraphNode]
) -> dict[GraphNode, list[GraphNode]]:
    """Each node with those that it passes gradients to, which come first. It ends at `outside`."""
    graph: dict[GraphNode, list[GraphNode]] = {}
    pending = [node for node in roots if node is not None]
    while pending:
        node = pending[-1]
        edges = () if node in outside else node.next_functions
        following = [each for each, _ in edges if each is not None]
        if missing := [each for each in following if each not in graph]:
            pending += missing
        else:
            graph.setdefault(pending.pop(), following)
    return graph


def nodes_run(
    graph: dict[GraphNode, list[GraphNode]], targets: Container[GraphNode]
) -> set[GraphNode]:
    """Those that the engine runs for the gradients that arrive at `targets`."""
    found: set[GraphNode] = set()
    for node, following in graph.items():
        if any(each in targets or each in found for each in following):
            found.add(node)
    return found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by(node: GraphNode) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        saved = getattr(node, name)
        yield from saved if type(saved) is tuple else (saved,)


def can_run_only_once(node: GraphNode) -> bool:
    """Whether it holds something that a backward pass frees. Nothing is unpacked to tell."""
    if type(node).__name__ in ("CopySlices", "CppFunction"):
        return True
    return any(each is not None and each.data is not None for each in _saved_by(node))


def gives_sparse_gradient(node: GraphNode) -> bool:
    return any(getattr(node, name, False) for name in ("_saved_sparse", "_saved_sparse_grad"))
