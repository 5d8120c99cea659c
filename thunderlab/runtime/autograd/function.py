"""Ties a compiled forward and backward pass into torch's autograd.

The forward pass runs first, as a whole. Then each segment gets an autograd node. A value that only
crosses from one segment to another is there as a placeholder without memory, to carry its gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.ir import Kind, Trace, Value, for_each_size, sizes_among, symbols_in
from thunderlab.ops.autograd_operators import AutogradGraph
from thunderlab.ops.state import GRADIENT_HOOK
from thunderlab.passes.aliasing import Owners
from thunderlab.passes.functionalization.markers import WITH_GRADIENT_OF
from thunderlab.runtime.autograd.lazy_backward import Backward
from thunderlab.runtime.autograd.modes import call_plainly
from thunderlab.runtime.autograd.recompute import Recomputation, graph_anchor, placeholder
from thunderlab.runtime.stages import SharedStages

_keeps_graph, _grad_enabled = _torch.get_current_graph_task_keep_graph, torch.is_grad_enabled
_detach, _has_storage = torch.Tensor.detach, _torch.has_storage


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives the items at `positions`, without the cost of a Python frame."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Link:
    """What one segment's autograd node needs to know, as positions in the call's lists."""

    def __init__(
        self, index: int, training: Training, shared: SharedStages, slots: dict[Value, int]
    ) -> None:
        segment, part = shared.segments[index], training.backward.split.parts[index]
        self.index, self.backward, self.recomputation = (
            index,
            training.backward,
            training.recomputation,
        )
        self.entries = [slots[value] for value in segment.entries]
        self.exits = [slots[value] for value in segment.exits]
        kinds = [value.type is not None for value in part.saved_inputs]
        self.tensors = [p for p, tensor in zip(part.saved, kinds, strict=True) if tensor]
        self.objects = [(at, p) for at, p in enumerate(part.saved) if not kinds[at]]
        # A second derivative reaches these exits, which eager saves too.
        own = shared.differentiation.saved_results
        self.saved_exits = [
            at for at, v in enumerate(segment.exits) if shared.results.get(v) in own
        ]
        # As in eager, a part of the graph that saves nothing can be run any number of times.
        graphs = [training.backward.split.forward.outputs[p] for _, p in self.objects]
        self.has_graphs = any(value is not None and value.producer for value in graphs)
        self.holds = bool(self.tensors or self.saved_exits) or self.has_graphs
        inner = [value for value in segment.entries if value.producer is not None]
        # After a write that autograd does not see, an entry may be a constant that is not saved.
        is_read = self.holds or any(node.op is WITH_GRADIENT_OF for node in shared.prepared.nodes)
        self.crossings = {value: slots[value] for value in inner} if is_read else {}
        self.pick_entries, self.pick_exits = _picker(self.entries), _picker(self.exits)
        self.pick_tensors = _picker(self.tensors)
        # Whether it saves only what the compiled backward pass takes as it is.
        self.is_plain = not (self.objects or self.saved_exits)
        outputs = [shared.results.get(value) for value in segment.exits]
        self.has_own_exits = training.unshared.issuperset(outputs) and not self.saved_exits


def _unshared_outputs(forward: Trace, count: int) -> set[int | None]:
    """The positions of the first outputs that are sure to be in no memory that is saved or given.

    Only torch knows whether an opaque or composite operator gives back its argument.
    """
    owners = Owners(forward.nodes)
    shared = {owners[value] for value in forward.outputs[count:] if value is not None}
    for node in forward.nodes:
        if node.op.kind in (Kind.OPAQUE, Kind.COMPOSITE):
            shared.update(owners[value] for value in (*node.inputs, *node.outputs))
    made = ((at, owners[x]) for at, x in enumerate(forward.outputs[:count]) if x is not None)
    return {at for at, owner in made if owner.producer is not None and owner not in shared}


def _cells(objects: Sequence[Any]) -> list[list[torch.Tensor]]:
    return [cell for each in objects if type(each) is AutogradGraph for cell in each.cells]


class Compiled(torch.autograd.Function):
    """One segment's autograd node. Both methods are on the path of every training step."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *entries: torch.Tensor) -> tuple[Any, ...]:
        link, results, tied, ctx.kept, ctx.anchors, ctx.sizes = call
        ctx.link, ctx.materialize_grads = link, False
        exits = link.pick_exits(tied)
        # New tensors over the same memory: a saved one must not come to point at its own node.
        exits = tuple(exits if link.has_own_exits else map(_detach, exits))
        saved = link.pick_tensors(results)
        if not link.is_plain:
            ctx.objects = [results[position] for _, position in link.objects]
            saved = [*saved, *(exits[at] for at in link.saved_exits)]
            saved += [cell.pop() for cell in _cells(ctx.objects)] if link.has_graphs else []
        ctx.to_save = tuple(saved)
        return exits

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.sizes is None:
            return _gradients(ctx, grads)
        with ctx.sizes:
            return _gradients(ctx, grads)


def _gradients(ctx: Any, grads: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
    link, kept = ctx.link, ctx.kept
    pattern = (grads[0] is not None,) if len(grads) == 1 else tuple([g is not None for g in grads])
    if True not in pattern:
        return (None,) * (1 + len(link.entries))
    saved, objects, extra = list(ctx.saved_tensors) if link.holds else [], (), []
    if not link.is_plain:
        objects, extra = ctx.objects, saved[len(link.tensors) :]
        del saved[len(link.tensors) :]
    if not _keeps_graph():
        ctx.kept = None
        if link.holds:
            ctx.objects = None
            ctx.maybe_clear_saved_tensors()
    if _grad_enabled():
        if kept is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        crossings = {v: each.grad_fn.saved_tensors[0] for v, each in ctx.anchors.items()}
        exits = dict(zip(link.saved_exits, extra, strict=False))
        own = dict(zip(link.tensors, saved, strict=True))
        return None, *link.recomputation.gradients(link.index, kept, grads, own, crossings, exits)
    link.recomputation.note_plain_backward()
    backward, first = link.backward, grads[pattern.index(True)]
    if _has_storage(first) or first.layout is not torch.strided:
        function = backward.function(link.index, pattern)
    else:
        function = backward.in_torch(link.index, pattern)
    if ctx.sizes is not None and not ctx.sizes.still_fit():
        own = dict(zip(link.tensors, saved, strict=True))
        return None, *link.recomputation.gradients(link.index, kept, grads, own, {}, {})
    saved += grads
    del kept
    if link.is_plain:
        return None, *backward.run(function, saved)
    cells = _cells(objects) if link.has_graphs else ()
    for cell in reversed(cells):
        cell.append(extra.pop())
    for number, (at, _) in enumerate(link.objects):
        saved.insert(at, objects[number])
    del objects, extra
    try:
        return None, *backward.run(function, saved)
    finally:
        for cell in cells:
            cell.clear()


# Torch's Python around the two serves `torch.func` and `vjp`, and takes longer than they do.
_apply = super(torch.autograd.Function, Compiled).apply  # type: ignore[misc]
Compiled._backward_cls.apply = Compiled.backward  # type: ignore[attr-defined]


def _anchors(link: _Link, tied: list[Any]) -> dict[Value, Any]:
    return {value: graph_anchor(tied[slot]) for value, slot in link.crossings.items()}


class Training:
    """Calls `forward` under autograd."""

    def __init__(
        self,
        shared: SharedStages,
        forward: Callable[..., tuple[Any, ...]],
        backward: Backward,
    ) -> None:
        self._forward, self.backward = forward, backward
        self.recomputation = Recomputation(shared, forward)
        trace, self._hooks = shared.prepared, shared.output_hooks
        self._output_count = count = len(trace.outputs)

        # A call's `tied` list holds the inputs, the outputs and then the placeholders.
        slots = {value: position for position, value in enumerate(trace.inputs)}
        self._outputs = slice(len(slots), len(slots) + count)
        slots.update((value, self._outputs.start + at) for value, at in shared.results.items())
        hidden = [v for segment in shared.segments for v in segment.exits if v not in slots]
        slots.update((value, slot) for slot, value in enumerate(hidden, self._outputs.stop))
        self._placeholders = hidden and for_each_size(
            [value.tensor_type for value in hidden], lambda forms: list(map(placeholder, forms))
        )
        self._has_symbols = bool(symbols_in(shared.captured.inputs, shared.captured.nodes))
        self.unshared = _unshared_outputs(backward.split.forward, count)
        self._links = [_Link(i, self, shared, slots) for i in range(len(shared.segments))]
        # As for most small functions, whose time is all the host's: one node gives all results.
        first, *others = self._links
        gives_all = first.exits == list(range(self._outputs.start, self._outputs.stop))
        is_simple = gives_all and not (others or self._hooks or self._has_symbols)
        self._only_link = first if is_simple else None

    def take_over_from(self, earlier: Training) -> None:
        """What the calls so far have shown, when this replaces the same program from disk."""
        self.backward.usage = earlier.backward.usage
        self.backward.seconds = earlier.backward.seconds
        self.recomputation.take_over_from(earlier.recomputation)

    def run(self, *inputs: Any, into: Mapping[int, torch.Tensor] | None = None) -> Sequence[Any]:
        """An output is copied `into` a tensor of the caller's, if that is given for its position.

        That tensor then takes its place, so it gets the gradients of the call's later uses too.
        """
        if not _grad_enabled():
            with torch.enable_grad():
                return self.run(*inputs, into=into)
        kept = self.recomputation.keep(inputs)
        results = call_plainly(self._forward, inputs)
        # No check can fail any more, so from here on the caller's hooks may see what is saved.
        kept.save()

        if (only := self._only_link) is not None and not into:
            call = only, results, inputs + results, kept, only.crossings, None
            return _apply(call, *only.pick_entries(inputs))  # type: ignore[no-any-return]

        tied = [*inputs, *results[: self._output_count]]
        if self._placeholders:
            tied += self._placeholders()
        sizes = (sizes_among(inputs) or None) if self._has_symbols else None
        for link in self._links:
            anchors = link.crossings and _anchors(link, tied)
            exits = _apply((link, results, tied, kept, anchors, sizes), *link.pick_entries(tied))
            for slot, tensor in zip(link.exits, exits):  # noqa: B905 (a keyword slows `zip`)
                target = into.get(slot - self._outputs.start) if into else None
                tied[slot] = tensor if target is None else target.copy_(tensor)
        outputs = tied[self._outputs]
        for position, holder in self._hooks:
            GRADIENT_HOOK.run(outputs[position], inputs[holder])
        return outputs
