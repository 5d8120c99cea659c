"""Gradients by running the forward pass again in torch.

That serves `create_graph`, and sizes for which the compiled backward pass turns out not to hold.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.autodiff.recompute_trace import recompute_trace
from thunderlab.ir import CheckFailed, TensorType, Value, concrete, hint, rewrite
from thunderlab.ops.sdpa import attention_forward, without_flash
from thunderlab.passes.free_values import free_values
from thunderlab.runtime.autograd.modes import call_plainly
from thunderlab.runtime.stages import SharedStages
from thunderlab.util import replay
from thunderlab.util.closeness import compare
from thunderlab.util.rng import default_generator, drawing_from, states_of

# Recomputing reads inputs that eager does not save, so it is only safe with copies of them. Few
# programs need it. One that has needed it always makes the copies, others only within these limits.
# A call without them is checked for writes instead.
MAX_UNPROVEN_CALLS, MAX_UNPROVEN_BYTES = 4, 16 * 2**20
_OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: this gradient needs the compiled call's inputs as they were. Later calls of it "
    "keep copies of them"
)

_autograd: Any = _torch.autograd
_top_hooks, _version_of = _torch.top_saved_tensors_default_hooks, operator.attrgetter("_version")
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)
    _NO_TENSOR = _ANCHOR.detach()  # It holds an object's place among a call's tensors.


class _Keep(torch.autograd.Function):
    """Saves tensors as autograd does, hooks included, on a node that is never run. They are only
    unpacked to recompute, so no other backward pass minds if the user has changed them.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor | None]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


def placeholder(form: TensorType) -> torch.Tensor:
    """A tensor of this type that takes no memory, and whose elements mean nothing."""
    shape = concrete(form.shape)
    with torch.inference_mode(False):
        return torch.empty((), dtype=form.dtype, device=form.device).expand(shape).detach()


class _Anchor(torch.autograd.Function):
    """Only saves its input. No backward pass reaches it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty(0, dtype=torch.float32, device="cpu")


def graph_anchor(tensor: torch.Tensor) -> Any:
    """Its node has saved a placeholder at the tensor's present place in the autograd graph."""
    _autograd._push_saved_tensors_default_hooks(TensorType.of, placeholder)
    try:
        return _Anchor.apply(tensor)
    finally:
        _autograd._pop_saved_tensors_default_hooks()


class _Redirect(torch.autograd.Function):
    """Passes the entries through, and moves the recomputed exits' gradients to the real exits.

    The gradient of `exp` is computed from its result. A second derivative must reach the result
    that the user holds, and go on from there, rather than through its recomputed copy.
    """

    @staticmethod
    def forward(ctx: Any, taken: list[Any], *tensors: torch.Tensor) -> Any:
        ctx.taken = taken
        ctx.set_materialize_grads(False)
        return tuple(entry.detach() for entry in tensors[len(taken) :])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        taken, ctx.taken[:] = tuple(ctx.taken), [None] * len(ctx.taken)
        return None, *taken, *grads


def _take_gradient(recomputed: torch.Tensor, taken: list[Any], index: int) -> None:
    position = recomputed.output_nr

    def take(grads: tuple[Any, ...]) -> tuple[Any, ...]:
        taken[index] = grads[position]
        return *grads[:position], None, *grads[position + 1 :]

    if recomputed.grad_fn is not None:
        recomputed.grad_fn.register_prehook(take)


class Kept:
    """What recomputing needs of one call: its inputs, generator states and collectives."""

    __slots__ = (
        "_keeper", "_task", "_tensors", "_versions", "copied", "objects", "received", "states",
    )  # fmt: skip

    def __init__(
        self, tensors: Any, copied: int, objects: Sequence[Any], states: Any, received: Any
    ) -> None:
        self.copied = copied  # How many of the inputs that eager does not save.
        self._tensors: Any = tensors
        self._task: int | None = None  # The backward pass for which the tensors were unpacked.
        self.objects, self.states, self.received = objects, states, received

    def save(self) -> None:
        """Unless hooks have to see the tensors, noting their versions is as good as saving."""
        if _top_hooks(False) is None:
            try:
                self._versions: list[int] | None = list(map(_version_of, self._tensors))
                return
            except RuntimeError:  # An inference tensor has no version.
                pass
        tensors = [None if each is _NO_TENSOR else each for each in self._tensors]
        self._tensors = self._versions = None
        try:
            self._keeper = _Keep.apply(_ANCHOR, tensors)
        except RuntimeError:
            if not any(t is not None and t.is_inference() for t in tensors):
                raise
            savable = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
            self._keeper = _Keep.apply(_ANCHOR, savable)

    def inputs(self) -> Sequence[Any]:
        """A checkpoint lets a backward pass unpack a tensor only once, so its segments share."""
        if self._versions is not None:
            if list(map(_version_of, self._tensors)) != self._versions:
                raise RuntimeError(_OVERWRITTEN)
        elif self._task != (task := _torch.current_graph_task_id()):
            self._tensors, self._task = self._keeper.grad_fn.saved_tensors, task
        return self._tensors  # type: ignore[no-any-return]

    @property
    def is_hooked(self) -> bool:
        return self._versions is None

    @contextmanager
    def as_before(self) -> Iterator[None]:
        """The block draws and receives what the call did."""
        alone = self.received.again() if self.received else nullcontext()
        with _torch.DisableAutocast(), drawing_from(self.states), alone:
            yield


class Recomputation:
    """Runs the segments of one program again."""

    def __init__(self, shared: SharedStages, forward: Callable[..., Sequence[Any]]) -> None:
        self._shared, self._forward = shared, forward
        trace = shared.prepared
        self._objects = [p for p, value in enumerate(trace.inputs) if value.type is None]
        self._positions = {value: position for position, value in enumerate(trace.inputs)}
        drawn = (value for node in trace.nodes if node.op.random for value in node.outputs)
        self._devices = {value.device for value in drawn if value.type is not None}
        self._communicates = any(node.op.communicates for node in trace.nodes)
        self._functions: dict[tuple[int, bool], Callable[..., tuple[Any, ...]]] = {}
        safe = {*self._objects, *shared.overwritten, *shared.differentiation.saved}
        unsafe = [(at, v.tensor_type) for at, v in enumerate(trace.inputs) if at not in safe]
        self._unsafe = [at for at, _ in unsafe]
        sizes = sorted((hint(form.nbytes), at) for at, form in unsafe)
        totals = itertools.accumulate(size for size, _ in sizes)
        pairs = zip(sizes, totals, strict=True)
        self._copied = [at for (_, at), total in pairs if total <= MAX_UNPROVEN_BYTES]
        self._copying_calls: float = MAX_UNPROVEN_CALLS
        more = self._objects, shared.overwritten, shared.is_random, self._communicates
        self._keeps_inputs_alone = not any(more)

    def take_over_from(self, earlier: Recomputation) -> None:
        self._copied, self._copying_calls = earlier._copied, earlier._copying_calls

    def note_plain_backward(self) -> None:
        if self._copying_calls < math.inf:
            self._copying_calls = 0

    def keep(self, inputs: Sequence[Any]) -> Kept:
        """To be taken before the forward pass runs, and saved after it."""
        if self._keeps_inputs_alone and self._copying_calls <= 0:
            return Kept(inputs, 0, (), [], None)
        tensors = list(inputs)
        for position in self._objects:
            tensors[position] = _NO_TENSOR
        for position in self._shared.overwritten:
            tensors[position] = tensors[position].clone()
        copied = self._copied if self._copying_calls > 0 else ()
        self._copying_calls -= 1
        for position in copied:
            tensors[position] = tensors[position].clone()
        objects = [inputs[position] for position in self._objects]
        states = []
        if self._shared.is_random:
            generators = [each for each in objects if isinstance(each, torch.Generator)]
            generators += [default_generator(device) for device in self._devices]
            states = states_of(generators)
        received = replay.keep() if self._communicates else None
        return Kept(tensors, len(copied), objects, states, received)

    def _require_unchanged(
        self, kept: Kept, arguments: Sequence[Any], saved: Mapping[int, torch.Tensor]
    ) -> None:
        """No version counter sees a write through `.data`. But after one that matters, the
        forward pass no longer gives what it has `saved`.
        """
        if kept.copied == len(self._unsafe) or kept.is_hooked:  # A hook may round what it saves.
            return
        written = self._shared.overwritten
        copies = [each.clone() if at in written else each for at, each in enumerate(arguments)]
        try:
            with kept.as_before():
                again = call_plainly(self._forward, copies)
        except CheckFailed:
            raise RuntimeError(_OVERWRITTEN) from None
        if not compare([again[at] for at in saved], [t.detach() for t in saved.values()]).matches:
            raise RuntimeError(_OVERWRITTEN)

    def gradients(
        self,
        index: int,
        kept: Kept,
        grads: Sequence[torch.Tensor | None],
        saved: Mapping[int, torch.Tensor],
        crossings: Mapping[Value, torch.Tensor],
        saved_exits: Mapping[int, torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        """`saved` is what the compiled backward pass would read, by position among the results.

        The last two are tied into the user's graph: entries that earlier segments made, and the
        exits that eager's gradients are computed from, by position.
        """
        segment = self._shared.segments[index]
        self._copied, self._copying_calls = self._unsafe, math.inf
        create_graph = torch.is_grad_enabled()
        if (key := (index, create_graph)) not in self._functions:
            trace = recompute_trace(self._shared.prepared, segment)
            if create_graph:
                trace = rewrite(trace, {attention_forward: without_flash}, name=trace.stage)
            self._functions[key] = free_values(trace).to_callable()
        inputs = kept.inputs()
        arguments = [None if tensor is None else tensor.detach() for tensor in inputs]
        for position, content in zip(self._objects, kept.objects, strict=True):
            arguments[position] = content
        self._require_unchanged(kept, arguments, saved)
        anchors = [
            inputs[self._positions[value]]
            if value in self._positions
            else crossings.get(value, placeholder(value.tensor_type).requires_grad_())
            for value in segment.entries
        ]
        taken = [None] * len(saved_exits)
        if saved_exits:
            anchors = _Redirect.apply(taken, *saved_exits.values(), *anchors)

        with torch.enable_grad(), kept.as_before():
            results = self._functions[key](*arguments, *anchors)
        with _torch.DisableAutocast():
            exits, entries = results[: len(grads)], results[len(grads) :]
            pairs = zip(exits, grads, strict=True)
            seeded = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
            if not seeded:
                return [None] * len(entries)
            roots, cotangents = zip(*seeded, strict=True)
            gradients = torch.autograd.grad(
                roots, entries, cotangents, create_graph=create_graph, allow_unused=True
            )
        for number, position in enumerate(saved_exits):
            _take_gradient(exits[position], taken, number)
        return gradients
