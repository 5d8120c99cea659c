"""An `autograd.Function` in one of Dynamo's graphs, where each of its halves is a graph too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.rules.autograd_rules import apply_function
from thunderlab.capture.rules.torch_calls import find_operator
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.rule_tables import instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

instead_of("torch._ops", "_HigherOrderNamespace.__getattr__")(find_operator)


class _FromGraphs(torch.autograd.Function):
    """Only ever interpreted. Both graphs take `leading` first; `forward` takes `lifted` last."""

    @staticmethod
    def forward(
        ctx: Any,
        forward: Any,
        backward: Any,
        dirty: Sequence[int],
        inert: Sequence[int],
        leading: tuple[None, ...],
        lifted: tuple[Any, ...],
        *args: Any,
    ) -> Any:
        output, kept = forward(*leading, *args, *lifted)
        ctx.graph, ctx.leading = backward, leading
        ctx.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in kept])
        ctx.others = tuple([None if isinstance(each, torch.Tensor) else each for each in kept])
        is_sequence = isinstance(output, (tuple, list))
        results = tuple(output) if is_sequence else (output,)
        ctx.mark_dirty(*[results[at] for at in dirty])
        ctx.mark_non_differentiable(*[results[at] for at in inert])
        return results if is_sequence else output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        kept = [other if tensor is None else tensor for tensor, other in pairs]
        found = ctx.graph(*ctx.leading, *grads, *kept)
        return *(None,) * 6, *(found if isinstance(found, (tuple, list)) else [found])


@instead_of("torch._functorch.autograd_function", "AutogradFunctionApply.__call__")
def apply_graphs(
    capture: Capture, _: Any, operator: Any, forward: Any, backward: Any, *args: Any, **notes: Any
) -> Any:
    halves = []
    for graph in (forward, backward):
        call_untraced(capture, getattr, graph, "code")  # A lazy graph generates its `forward` now.
        halves.append(attributes.get(capture, graph, "forward"))
    positions = notes.get("dirty_idx", ()), notes["non_differentiable_idx"]
    leading: tuple[None, ...] = ()
    count = len(args)
    if "args_tensor_mask" in notes:  # Torch 2.10 passes a `ctx`, and differentiates only these.
        leading, count = (None,), sum(notes["args_tensor_mask"])
    others = *halves, *positions, leading, args[count:]
    return apply_function(capture, None, _FromGraphs, *others, *args[:count])
