"""Gradients by running the forward pass again in torch.

That serves `create_graph`, and a backward pass whose saved output the user has since overwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Node, TensorType, Value, concrete, rewrite
from thunderlab.ops.sdpa import attention_by_products, attention_forward
from thunderlab.runtime.received import Received
from thunderlab.runtime.stages import SharedStages
from thunderlab.transforms.free_values import free_values
from thunderlab.transforms.rerun import rerun_trace

with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


class _Keep(torch.autograd.Function):
    """Saves tensors as autograd does, hooks included, on a node that is never run. They are only
    unpacked for a rerun, so until then the user may change those that eager would not have saved.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor | None]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


def stand_in(form: TensorType) -> torch.Tensor:
    """A tensor of this type that takes no memory, and whose elements mean nothing."""
    shape = concrete(form.shape)
    with torch.inference_mode(False):
        return torch.empty((), dtype=form.dtype, device=form.device).expand(shape).detach()


class Rerun:
    def __init__(self, shared: SharedStages) -> None:
        self._shared = shared
        trace = shared.prepared
        self._objects = [p for p, value in enumerate(trace.inputs) if value.type is None]
        self._positions = {value: position for position, value in enumerate(trace.inputs)}
        drawn = (value for node in trace.nodes if node.op.random for value in node.outputs)
        self._devices = {value.device for value in drawn if value.type is not None}
        self._received = Received(trace)
        self._functions: dict[tuple[int, bool], Callable[..., tuple[Any, ...]]] = {}

    def keep(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """What a rerun needs of one call. To be taken before the forward pass runs."""
        tensors = list(inputs)
        for position in self._objects:
            tensors[position] = None
        for position in self._shared.overwritten:
            tensors[position] = tensors[position].clone()
        try:
            keeper = _Keep.apply(_ANCHOR, tensors)
        except RuntimeError:
            if not any(t is not None and t.is_inference() for t in tensors):
                raise
            savable = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
            keeper = _Keep.apply(_ANCHOR, savable)
        objects = [inputs[position] for position in self._objects]
        states = []
        if self._shared.is_random:
            generators = [each for each in objects if isinstance(each, torch.Generator)]
            generators += [_default_generator(device) for device in self._devices]
            states = [(generator, generator.get_state()) for generator in generators]
        return keeper, objects, states, self._received.keep()

    def gradients(
        self,
        index: int,
        kept: tuple[Any, ...],
        crossings: dict[Value, torch.Tensor],
        grads: Sequence[torch.Tensor | None],
    ) -> Sequence[torch.Tensor | None]:
        """`crossings` holds entries that earlier segments made, tied into the user's graph."""
        segment, (keeper, objects, states, received) = self._shared.segments[index], kept
        create_graph = torch.is_grad_enabled()
        if (key := (index, create_graph)) not in self._functions:
            trace = rerun_trace(self._shared.prepared, segment)
            if create_graph:
                trace = rewrite(trace, {attention_forward: _twice_differentiable}, name=trace.stage)
            self._functions[key] = free_values(trace).to_callable()
        inputs = keeper.grad_fn.saved_tensors
        arguments = [None if tensor is None else tensor.detach() for tensor in inputs]
        for position, content in zip(self._objects, objects, strict=True):
            arguments[position] = content
        for value in segment.entries:
            if value in self._positions:
                arguments.append(inputs[self._positions[value]])
            else:
                arguments.append(crossings.get(value, stand_in(value.tensor_type).requires_grad_()))

        with torch._C._DisableAutocast():
            with torch.enable_grad(), _drawing_from(states), self._received.again(received):
                results = self._functions[key](*arguments)
            exits, entries = results[: len(grads)], results[len(grads) :]
            pairs = zip(exits, grads, strict=True)
            seeded = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
            if not seeded:
                return [None] * len(entries)
            roots, cotangents = zip(*seeded, strict=True)
            return torch.autograd.grad(
                roots, entries, cotangents, create_graph=create_graph, allow_unused=True
            )


def _twice_differentiable(node: Node) -> tuple[Value, Value]:
    """Torch's flash kernel is not, and whether eager takes it can hang on a stride of size 1."""
    totals = node.outputs[1]  # Only the compiled backward pass reads them.
    return attention_by_products(*node.args), ops.full(totals.shape, 0, totals.dtype, totals.device)


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@contextmanager
def _drawing_from(states: Sequence[tuple[torch.Generator, torch.Tensor]]) -> Iterator[None]:
    present = [(generator, generator.get_state()) for generator, _ in states]
    try:
        for generator, state in states:
            generator.set_state(state)
        yield
    finally:
        for generator, state in present:
            generator.set_state(state)
