"""Operators for gradients that no rule of ours computes: torch's autograd or the user's code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from thunderlab import _torch
from thunderlab.ir import Kind, Node, Operator, TensorType, Value, concrete, dense_strides, emit
from thunderlab.ops.state import Box

Gradient = torch.Tensor | None
# A node's arguments with only their values, and for each of those its place among the wanted.
Places = tuple[Any, list[int | None]]


class AutogradGraph:
    """The autograd graph of one operation: the edges of its results and of its wanted arguments.

    Under saved-tensor hooks, each tensor that it saves is put in one of the `cells`. The compiled
    call hands those to the hooks later, once it is sure to succeed.
    """

    def __init__(
        self,
        results: list[GradientEdge | None],
        leaves: list[GradientEdge],
        cells: list[list[torch.Tensor]],
    ) -> None:
        self.results, self.leaves, self.cells = results, leaves, cells


def _saving_into(cells: list[list[torch.Tensor]]) -> contextlib.AbstractContextManager[None]:
    if _torch.top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()

    def pack(tensor: torch.Tensor) -> list[torch.Tensor]:
        cells.append([tensor.detach()])
        return cells[-1]

    return saved_tensors_hooks(pack, lambda cell: cell[0])


def _only_values(item: Any) -> Any:
    """Where the tensors stand. A saved script copies this, so it holds no string or number."""
    if type(item) in (tuple, list):
        return type(item)(map(_only_values, item))
    if type(item) is dict:
        return {key: _only_values(each) for key, each in item.items()}
    return item if type(item) is Value else None


def places_of(node: Node, wanted: Sequence[Value]) -> Places:
    slots = {value: slot for slot, value in enumerate(wanted)}
    return _only_values((node.args, node.kwargs)), [slots.get(value) for value in node.inputs]


def new_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def with_leaves(
    places: Places, arguments: Any, as_leaf: Callable[[Any], Any], as_other: Callable[[Any], Any]
) -> tuple[Any, Any, list[Any]]:
    """The real `(args, kwargs)` with each tensor converted, and what the wanted ones became."""
    leaves: dict[int, Any] = {}
    slots = iter(places[1])

    def converted(item: Any) -> Any:
        slot = next(slots)
        if slot is None:
            return as_other(item) if isinstance(item, torch.Tensor) else item
        if slot not in leaves:
            leaves[slot] = as_leaf(item)
        return leaves[slot]

    args, kwargs = _at_values(converted, places[0], arguments)
    return args, kwargs, [leaves[at] for at in sorted(leaves)]


def _at_values(convert: Callable[[Any], Any], template: Any, item: Any) -> Any:
    if type(template) in (tuple, list):
        return type(item)([_at_values(convert, *pair) for pair in zip(template, item, strict=True)])
    if type(template) is dict:
        return {key: _at_values(convert, template[key], each) for key, each in item.items()}
    return convert(item) if type(template) is Value else item


class UnderAutograd(Operator):
    """Runs a node under torch's autograd. Returns the node's results, and then their graph."""

    def __init__(self, node: Node, wanted: Sequence[Value]) -> None:
        op = node.op
        super().__init__(
            f"{op.name}_with_graph",
            Kind.OPAQUE,
            self._run,
            effect=op.effect,
            random=op.random,
            may_raise=op.may_raise,
        )
        self.recorded = op
        self.recorded_unpacks = node.unpacks
        self._places = places_of(node, wanted)
        # Where in a node's `inputs` each argument that gets a gradient stands.
        self.wanted = [node.inputs.index(value) for value in wanted]

    def _run(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        args, kwargs, leaves = with_leaves(
            self._places, (args, kwargs), new_leaf, torch.Tensor.detach
        )
        cells: list[list[torch.Tensor]] = []
        with torch.enable_grad(), _saving_into(cells):
            result = self.recorded.run(*args, **kwargs)
            results = tuple(result) if self.recorded_unpacks else (result,)
            edges = [
                get_gradient_edge(each) if getattr(each, "requires_grad", False) else None
                for each in results
            ]
            graph = AutogradGraph(edges, [get_gradient_edge(leaf) for leaf in leaves], cells)
        return *(r.detach() if isinstance(r, torch.Tensor) else r for r in results), graph


def record(node: Node, wanted: Sequence[Value]) -> tuple[Value, ...]:
    types = [*(output.type for output in node.outputs), None]
    return emit(UnderAutograd(node, wanted), node.args, types, node.kwargs)  # type: ignore[no-any-return]


def _autograd_backward(graph: AutogradGraph, grads: Sequence[Gradient]) -> Sequence[Gradient]:
    edges, leaves = graph.results, graph.leaves
    pairs = [(e, g) for e, g in zip(edges, grads, strict=True) if e is not None and g is not None]
    if not pairs:
        return [None] * len(leaves)
    roots, cotangents = zip(*pairs, strict=True)
    # The graph is freed with its holder, which knows whether the user retains the outer one.
    return torch.autograd.grad(roots, leaves, cotangents, retain_graph=True, allow_unused=True)


def _custom_backward(
    backward: Box, saved: Sequence[torch.Tensor], grads: Sequence[Gradient]
) -> Sequence[Gradient]:
    # Copies, as a user's backward may write to its cotangents, which others here may still read.
    own = tuple(None if grad is None else grad.clone() for grad in grads)
    return backward.content(tuple(saved), own)  # type: ignore[no-any-return]


def _call_hook(hook: Box, grad: torch.Tensor) -> torch.Tensor:
    return hook.content(grad.clone())  # type: ignore[no-any-return]


def _or_zeros(grad: Gradient, like: TensorType) -> torch.Tensor:
    like = concrete(like)
    if grad is None:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    # As autograd's engine does with what a backward function returns.
    if grad.shape != like.shape:
        grad = grad.sum_to_size(like.shape)
    return grad.to(like.device, like.dtype)


AUTOGRAD_BACKWARD = Operator("autograd_backward", Kind.OPAQUE, _autograd_backward)
CUSTOM_BACKWARD = Operator("custom_backward", Kind.OPAQUE, _custom_backward)
CALL_HOOK = Operator("call_hook", Kind.OPAQUE, _call_hook)
OR_ZEROS = Operator("or_zeros", Kind.OPAQUE, _or_zeros)

# These take None for a cotangent that is absent, and their results are objects: a tensor or None.
TAKES_ABSENT_COTANGENTS = (AUTOGRAD_BACKWARD, CUSTOM_BACKWARD)


def or_zeros(grad: Value, like: Value) -> Value:
    """A gradient that is certain to be a tensor."""
    if grad.type is not None:
        return grad
    # Torch mostly lays a gradient out like its tensor, and a kernel copies one that is not.
    dense = TensorType(like.shape, like.dtype, like.device, dense_strides(like.shape, like.strides))
    return emit(OR_ZEROS, (grad, dense), dense)  # type: ignore[no-any-return]
