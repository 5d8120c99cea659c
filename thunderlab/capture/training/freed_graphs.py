"""Results that outlive a backward pass which has freed their graph.

As in eager they still require a gradient, and differentiating them again raises. The trace computes
them as plain tensors, and the epilogue gives each one node, which leads to the same leaves.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from thunderlab.capture.training.eager_graph import GraphNode, graph_behind

with torch.inference_mode(False):  # For a result whose leaves have all died with the call.
    _ANCHOR = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


class FreedGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *leaves: torch.Tensor) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time (or directly access saved tensors "
            "after they have already been freed). Saved intermediate values of the graph are freed "
            "when you call .backward() or autograd.grad(). Specify retain_graph=True if you need "
            "to backward through the graph a second time or if you need to access saved tensors "
            "after calling backward."
        )


# `Function.apply` spends microseconds on `torch.func`, under which nothing is compiled.
_apply = super(torch.autograd.Function, FreedGraph).apply  # type: ignore[misc]


def with_freed_graph(result: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
    """Any graph that `result` has, to other leaves, can still be run."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return with_freed_graph(result, *leaves)
    if result.requires_grad:
        return result + freed_zero(result, *leaves)
    return _apply([result], _ANCHOR, *leaves)  # type: ignore[no-any-return]


def freed_zero(like: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
    """Adding it changes no element, not even the sign of a zero."""
    return with_freed_graph(like.new_full((), -0.0), *leaves)


def add_freed_graph(target: torch.Tensor, *leaves: torch.Tensor) -> None:
    """The same in place, for a tensor of the caller's."""
    with torch.enable_grad():
        target.add_(freed_zero(target, *leaves))


class Freed(NamedTuple):
    """`ends` lie behind freed nodes. If `is_whole`, the graph has no others."""

    ends: list[GraphNode]
    is_whole: bool


class FreedNodes:
    """The nodes that have lost what they saved, and what follows for those in front of them."""

    def __init__(self, outside: Container[GraphNode]) -> None:
        self._outside = outside
        self._released: set[GraphNode] = set()
        # Each end of the graph has a bit. A node has those of all its ends, and of the freed ones.
        self._ends: list[GraphNode] = []
        self._bits: dict[GraphNode, tuple[int, int]] = {}

    def release(self, nodes: Iterable[GraphNode]) -> None:
        self._released.update(nodes)
        self._ends, self._bits = [], {}

    def __contains__(self, node: GraphNode) -> bool:
        """Where a walk can stop."""
        return node in self._bits or node in self._outside

    def _bits_of(self, root: GraphNode) -> tuple[int, int]:
        for node, following in graph_behind([root], self).items():
            if node in self._bits:
                continue
            every, freed = 0 if following else 1 << len(self._ends), 0
            if not following:
                self._ends.append(node)
            for each in following:
                every, freed = every | self._bits[each][0], freed | self._bits[each][1]
            self._bits[node] = every, every if node in self._released else freed
        return self._bits[root]

    def is_wholly_freed(self, tensor: torch.Tensor) -> bool:
        if not self._released or tensor.grad_fn is None:
            return False
        every, freed = self._bits_of(tensor.grad_fn)
        return every == freed

    def of(self, tensor: torch.Tensor) -> Freed | None:
        if not self._released or tensor.grad_fn is None:
            return None
        every, freed = self._bits_of(tensor.grad_fn)
        ends = [node for at, node in enumerate(self._ends) if freed >> at & 1]
        return Freed(ends, every == freed) if freed else None
