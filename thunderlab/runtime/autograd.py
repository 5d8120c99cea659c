"""Ties a compiled forward and backward pass into torch's autograd.

The forward pass runs first, as a whole. Then each segment gets an autograd node. A value that only
crosses from one segment to another is there as a stand-in without memory, to carry its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.ir import Trace, Value, for_each_size, sizes_among
from thunderlab.ops.state import GRADIENT_HOOK
from thunderlab.runtime.autograd_backward import Backward
from thunderlab.runtime.autograd_rerun import Rerun, stand_in
from thunderlab.runtime.modes import call_plainly
from thunderlab.runtime.stages import SharedStages
from thunderlab.transforms.aliasing import Owners

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class _Link:
    """What one segment's autograd node needs to know, as positions in the call's lists."""

    def __init__(
        self, index: int, training: Training, shared: SharedStages, slots: dict[Value, int]
    ) -> None:
        segment, part = shared.segments[index], training.backward.split.parts[index]
        self.index, self.backward, self.rerun = index, training.backward, training.rerun
        self.entries = [slots[value] for value in segment.entries]
        self.exits = [slots[value] for value in segment.exits]
        kinds = [value.type is not None for value in part.saved_inputs]
        self.tensors = [p for p, tensor in zip(part.saved, kinds, strict=True) if tensor]
        self.objects = [(at, p) for at, p in enumerate(part.saved) if not kinds[at]]
        # As in eager, a part of the graph that saves nothing can be run any number of times.
        graphs = [training.backward.split.forward.outputs[p] for _, p in self.objects]
        self.holds = bool(self.tensors) or any(v is not None and v.producer for v in graphs)
        inner = [value for value in segment.entries if value.producer is not None]
        self.crossings = {value: slots[value] for value in inner} if self.holds else {}


def _version_watch(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """An empty tensor with the version counter of `tensor`, and the present version."""
    watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch, watch._version


def _unpack(ctx: Any) -> list[Any] | None:
    """The saved tensors, or None if one has been overwritten and a rerun has to do without them.

    Eager may not have saved that tensor. If it was an input, the rerun raises eager's error.
    """
    try:
        saved = list(ctx.saved_tensors)
    except RuntimeError as error:
        if ctx.kept is None or torch.is_grad_enabled() or "inplace" not in str(error):
            raise
        return None
    overwritten = any(watch._version != version for watch, version in ctx.watches)
    return None if overwritten and not torch.is_grad_enabled() else saved


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *entries: torch.Tensor) -> tuple[Any, ...]:
        link, results, tied, ctx.kept, watched, ctx.sizes = call
        ctx.watches = [watched[p] for p in link.tensors if p in watched] if watched else ()
        ctx.link = link
        ctx.set_materialize_grads(False)
        ctx.objects = [results[position] for _, position in link.objects]
        ctx.save_for_backward(
            *[results[position] for position in link.tensors],
            *[tied[slot] for slot in link.crossings.values()],
        )
        # New tensors over the same memory: a saved one must not come to point at its own node.
        return tuple([tied[slot].detach() for slot in link.exits])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.sizes is None:
            return Compiled.gradients(ctx, grads)
        with ctx.sizes:
            return Compiled.gradients(ctx, grads)

    @staticmethod
    def gradients(ctx: Any, grads: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
        link, kept, objects = ctx.link, ctx.kept, ctx.objects
        pattern = tuple([grad is not None for grad in grads])
        if not any(pattern):
            return (None,) * (1 + len(link.entries))
        saved = _unpack(ctx) if link.holds else []
        if not _keeps_graph():
            ctx.kept = None
            if link.holds:
                ctx.objects = None
                ctx.maybe_clear_saved_tensors()

        if saved is None:
            return None, *link.rerun.gradients(link.index, kept, {}, grads)
        if torch.is_grad_enabled():
            if kept is None:
                raise RuntimeError("Trying to backward through the graph a second time")
            crossings = dict(zip(link.crossings, saved[len(link.tensors) :], strict=True))
            return None, *link.rerun.gradients(link.index, kept, crossings, grads)
        function = link.backward.function(link.index, pattern)
        if ctx.sizes is not None and not ctx.sizes.still_fit():
            return None, *link.rerun.gradients(link.index, kept, {}, grads)
        del saved[len(link.tensors) :]
        for number, (at, _) in enumerate(link.objects):
            saved.insert(at, objects[number])
        saved += grads
        del kept, objects
        return None, *call_plainly(function, (saved,))


class Training:
    """Calls `forward`, whose trace before the executors was `separated`, under autograd."""

    def __init__(
        self,
        shared: SharedStages,
        separated: Trace,
        forward: Callable[..., tuple[Any, ...]],
        backward: Backward,
    ) -> None:
        self._forward, self.backward, self.rerun = forward, backward, Rerun(shared)
        trace, self._hooks = shared.prepared, shared.output_hooks
        self._output_count = count = len(trace.outputs)

        # A call's `tied` list holds the inputs, the outputs and then the stand-ins.
        slots = {value: position for position, value in enumerate(trace.inputs)}
        self._outputs = slice(len(slots), len(slots) + count)
        slots.update((value, self._outputs.start + at) for value, at in shared.results.items())
        hidden = [v for segment in shared.segments for v in segment.exits if v not in slots]
        slots.update((value, slot) for slot, value in enumerate(hidden, self._outputs.stop))
        self._stand_ins = for_each_size(
            [value.tensor_type for value in hidden], lambda forms: list(map(stand_in, forms))
        )
        self._links = [_Link(i, self, shared, slots) for i in range(len(shared.segments))]

        owners = Owners(separated.nodes)
        values = {p: owners[v] for p, v in enumerate(separated.outputs) if v is not None}
        visible = {owner for position, owner in values.items() if position < count}
        saved = {position: owner for position, owner in values.items() if position >= count}
        self._exposed = [position for position, owner in saved.items() if owner in visible]
        self._borrowed = [position for position, owner in saved.items() if owner in shared.borrowed]

    def run(self, *inputs: Any) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.run(*inputs)
        kept = self.rerun.keep(inputs)
        results = list(call_plainly(self._forward, inputs))
        for position in self._borrowed:
            # Only a parameter can be trusted to stay as it is until the backward pass.
            if not results[position].is_leaf:
                results[position] = results[position].detach().clone()
        # Under hooks, autograd would not notice that the user has written to a saved output.
        hooked = self._exposed and _saved_tensor_hooks(False) is not None
        watched = {p: _version_watch(results[p]) for p in self._exposed} if hooked else None

        tied = [*inputs, *results[: self._output_count], *self._stand_ins()]
        sizes = sizes_among(inputs) or None
        for link in self._links:
            entries = [tied[slot] for slot in link.entries]
            exits = Compiled.apply((link, results, tied, kept, watched, sizes), *entries)
            for slot, tensor in zip(link.exits, exits, strict=True):
                tied[slot] = tensor
        outputs = tied[self._outputs]
        for position, holder in self._hooks:
            GRADIENT_HOOK.run(outputs[position], inputs[holder])
        return outputs
