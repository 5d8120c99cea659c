"""Operators for a `backward()` or `autograd.grad` inside the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.ir import Kind, Node, Operator, TensorType, Trace, Value, dense_strides, emit
from thunderlab.ops.autograd_operators import new_leaf, places_of, with_leaves

Tensors = Sequence[torch.Tensor]


def _gradients(
    roots: Tensors,
    seeds: Tensors,
    targets: Tensors,
    *,
    retain_graph: bool,
    create_graph: bool,
    **notes: Any,
) -> Tensors:
    """As for `.grad`, one that is expanded or that shares its memory is copied."""
    options = retain_graph, create_graph
    taken, results = {each.untyped_storage().data_ptr() for each in seeds}, []
    for grad in torch.autograd.grad(roots, targets, seeds, *options, materialize_grads=True):
        is_shared = grad._is_zerotensor() or grad.untyped_storage().data_ptr() in taken
        results.append(grad.clone() if is_shared or 0 in grad.stride() else grad)
        taken.add(results[-1].untyped_storage().data_ptr())
    return results


GRADIENTS = Operator("gradients", Kind.OPAQUE, _gradients)


def takes_gradients(captured: Trace) -> bool:
    return any(node.op is GRADIENTS for node in captured.nodes)


def gradients(
    roots: Sequence[Value],
    seeds: Sequence[Value],
    targets: Sequence[Value],
    types: Sequence[TensorType],
    *,
    retain_graph: bool,
    create_graph: bool,
    reaches: Sequence[Sequence[Value]] = (),
    frees: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """The gradient of each target. `autodiff/inline_gradients.py` puts formulas in its place.

    With `create_graph`, `reaches` holds for each result the leaves that eager's graph leads to.
    Without `retain_graph`, nothing can be differentiated through the values in `frees` any more.
    """
    notes = {"reaches": tuple(map(tuple, reaches)), "frees": tuple(frees)}
    keywords: dict[str, Any] = {"retain_graph": retain_graph, "create_graph": create_graph}
    keywords |= {name: values for name, values in notes.items() if values}
    return emit(GRADIENTS, (tuple(roots), tuple(seeds), tuple(targets)), types, keywords)  # type: ignore[no-any-return]


def _reaching(tensor: torch.Tensor, others: Tensors) -> torch.Tensor:
    for other in others:
        tensor = tensor + other.reshape(-1)[:0].sum().real.to(tensor)
    return tensor


# Its first argument. The others get a gradient of zeros from it, rather than none.
REACHING = Operator("reaching", Kind.OPAQUE, _reaching)

# A copy that no pass removes, of what autograd returned, which may share memory with a cotangent.
UNSHARED = Operator("unshared", Kind.OPAQUE, torch.Tensor.clone)


class Pullback(Operator):
    """The gradients of a node's `wanted` inputs, by running it again under torch's autograd.

    It takes the node's arguments and then its cotangents. As it keeps no graph, it is a plain
    function of those, which can be differentiated in the same way, to any order.
    """

    def __init__(self, node: Node, wanted: Sequence[Value]) -> None:
        super().__init__(f"{node.op.name}_pullback", Kind.OPAQUE, self._run)
        self._op, self._unpacks = node.op, node.unpacks
        self._places = places_of(node, wanted)

    def _run(self, args: Any, grads: Sequence[Any], /, **kwargs: Any) -> Tensors:
        create_graph = torch.is_grad_enabled()

        def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
            is_tracked = create_graph and tensor.requires_grad
            return tensor.view_as(tensor) if is_tracked else new_leaf(tensor)

        def as_other(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if create_graph else tensor.detach()

        with torch.enable_grad():
            args, kwargs, leaves = with_leaves(self._places, (args, kwargs), as_leaf, as_other)
            result = self._op.run(*args, **kwargs)
        pairs = zip(result if self._unpacks else (result,), grads, strict=True)
        seeded = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        if not seeded:
            return [torch.zeros_like(leaf) for leaf in leaves]
        roots, seeds = zip(*seeded, strict=True)
        return torch.autograd.grad(
            roots, leaves, seeds, create_graph=create_graph, materialize_grads=True
        )


def pullback(node: Node, grads: Sequence[Value | None], wanted: Sequence[Value]) -> Sequence[Value]:
    types = [
        TensorType(x.shape, x.dtype, x.device, dense_strides(x.shape, x.strides)) for x in wanted
    ]
    return emit(Pullback(node, wanted), (node.args, tuple(grads)), types, node.kwargs)  # type: ignore[no-any-return]


def _drop_gradients(parameters: list[torch.Tensor]) -> None:
    """A replay is given an empty list, and so leaves the user's gradients alone."""
    while parameters:
        parameters.pop().grad = None


DROP_GRADIENTS = Operator("drop_gradients", Kind.OPAQUE, _drop_gradients, effect=True)
