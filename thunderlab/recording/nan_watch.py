"""Notices the first loss or gradient that is not finite, while its batch and weights exist."""

from __future__ import annotations

import math
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.ir import Node, SourceLine
from thunderlab.recording.stacks import users_line
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.pipeline import Program

# Gradients are read whole up to this many elements, and more for each second since the last check.
MIN_CHECKED_ELEMENTS, CHECKED_ELEMENTS_PER_SECOND = 2**17, 2**24
MAX_SAMPLED_ELEMENTS = 2**12
MAX_CHECKED_OUTPUTS = 3
_KEY = "thunderlab.call"

Subject = Literal["loss", "gradient", "output", "weight"]


@dataclass(eq=False)
class PendingCall:
    """What it takes to run a call again. Its autograd graph owns it until the backward pass."""

    usage_id: int
    program: Program
    inputs: Sequence[Any]
    random_state: torch.Tensor | None
    line: SourceLine | None


@dataclass
class Sighting:
    """A value that is not finite. `roots` are the tensors whose autograd graph leads to it."""

    subject: Subject
    roots: Sequence[torch.Tensor]
    call: PendingCall | None = None  # for an output, which may have no graph
    leaves: Sequence[torch.Tensor] = ()  # those with such a gradient


@dataclass
class Cause:
    """Where the value began. `node` is in a trace of the call with `usage_id`."""

    message: str
    line: SourceLine | None = None
    usage_id: int | None = None
    node: Node | None = None
    phase: Literal["forward", "backward"] = "forward"


@dataclass
class FirstNan:
    step: int | None
    subject: Subject
    cause: Cause | None  # None if it was noticed too late to look


@dataclass
class Coverage:
    """What was looked at, which is all that "no NaN" can speak for."""

    losses: int = 0
    gradients: int = 0
    outputs: int = 0
    sampled_gradients: bool = False
    scaled_loss: bool = False
    weights: bool = False


@dataclass
class _Outputs:
    """The positions of a program's outputs that are worth checking."""

    floats: list[int]
    has_harmless_nan: bool = False


class _Suspect(NamedTuple):
    """A NaN in a call's result, which stands unless a finite loss shows that it was harmless."""

    found: FirstNan
    outputs: _Outputs
    call: weakref.ref[PendingCall] | None  # None if it has no backward pass

    def is_cleared_by_a_loss(self, step: int) -> bool:
        """Not if the loop has dropped that result, and gone on to another batch."""
        return self.found.step == step and (self.call is None or self.call() is not None)


def pending_call(node: Any) -> PendingCall | None:
    """The call that made an autograd node, if that is the node of one of its outputs."""
    call: PendingCall | None = node.metadata.get(_KEY)
    return call


def _readable(item: Any) -> torch.Tensor | None:
    """A plain tensor with its values. Reading a DTensor itself could start a collective."""
    item = getattr(item, "_local_tensor", item)
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided
    if not is_plain or item.is_meta or item.is_nested or not item.numel():
        return None
    return item if item.dtype.itemsize > 1 and item.is_floating_point() else None


def _all_readable(items: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in map(_readable, items) if each is not None]


def _diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """A sample that crosses rows and columns, which is how NaN spreads through a product."""
    count = tensor.numel()
    if count <= MAX_SAMPLED_ELEMENTS or not tensor.is_contiguous():
        return tensor
    stride = min(count // tensor.shape[0], max(tensor.shape[-1], count // MAX_SAMPLED_ELEMENTS)) + 1
    return tensor.as_strided(((count - 1) // stride + 1,), (stride,))


def _total(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Finite only if they all are. Small ones are joined first, as each operation costs a call."""
    small = [each for each in tensors if each.numel() <= MAX_SAMPLED_ELEMENTS]
    sums = [each.sum().float() for each in tensors if each.numel() > MAX_SAMPLED_ELEMENTS]
    return _torch.flatten_dense_tensors([*small, *sums]).sum(dtype=torch.float32)


def is_finite(tensor: torch.Tensor) -> bool:
    return all(math.isfinite(each.item()) for each in torch.aminmax(tensor.detach()))


def would_block(tensor: torch.Tensor) -> bool:
    """Whether reading it makes the host wait for a device."""
    return not tensor.is_cpu


class NanWatch:
    """On a GPU it only queues work that remembers the step, unless it `may_block`."""

    def __init__(self, explain: Callable[[Sighting], Cause], may_block: bool) -> None:
        self.found: FirstNan | None = None
        self.coverage = Coverage()
        self._explain, self._may_block = explain, may_block
        self._suspect: _Suspect | None = None
        self._outputs: weakref.WeakKeyDictionary[Program, _Outputs] = weakref.WeakKeyDictionary()
        self._pending: weakref.WeakSet[PendingCall] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._device_steps: dict[torch.device, torch.Tensor] = {}
        self._first_node = _torch.get_sequence_nr()
        self._checked_at = perf_counter()

    def _is_off(self) -> bool:
        return (
            self.found is not None
            or _torch.are_functorch_transforms_active()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _defers(self, tensor: torch.Tensor) -> bool:
        return not self._may_block and would_block(tensor)

    def called(
        self, step: int, cache_entry: CacheEntry, inputs: Any, outputs: Any, random_state: Any
    ) -> None:
        if self.found is not None:
            return
        program = cache_entry.program
        if (known := self._outputs.get(program)) is None:
            floats = [at for at, each in enumerate(outputs) if _readable(each) is not None]
            floats.sort(key=lambda at: (outputs[at].ndim > 0, not outputs[at].requires_grad))
            known = self._outputs[program] = _Outputs(floats)
        call = PendingCall(
            cache_entry.usage.id, program, inputs, random_state, users_line(sys._getframe(1))
        )
        # Under saved-tensor hooks, holding the inputs would undo the user's saving of memory.
        if program.backward and not _torch.top_saved_tensors_default_hooks(True):
            self._pending.add(call)
            for at in known.floats:
                if (node := outputs[at].grad_fn) is not None:
                    node.metadata.setdefault(_KEY, call)
        if self._suspect is None and not known.has_harmless_nan:
            self._check_outputs(step, call, known, outputs)

    def _check_outputs(self, step: int, call: PendingCall, known: _Outputs, outputs: Any) -> None:
        for at in known.floats[:MAX_CHECKED_OUTPUTS]:
            output = outputs[at]
            if self._defers(output) or not output.numel():
                continue
            self.coverage.outputs += 1
            # The maximum is NaN only if an element is: infinities are common in masked results.
            if math.isnan((_diagonal(output.detach()).max() if output.ndim else output).item()):
                cause = self._explain(Sighting("output", [output], call))
                pending = weakref.ref(call) if call in self._pending else None
                self._suspect = _Suspect(FirstNan(step, "output", cause), known, pending)
                return

    def backward_starts(self, step: int, roots: Sequence[Any]) -> None:
        if self._is_off() or not (losses := _all_readable(roots)):
            return
        self.coverage.losses += 1
        suspect = self._suspect
        if not self._are_finite(step, losses):
            cause = self._explain(
                Sighting("loss", [each for each in roots if torch.is_tensor(each)])
            )
            self.found = FirstNan(step, "loss", cause)
        elif suspect is not None and suspect.is_cleared_by_a_loss(step):
            suspect.outputs.has_harmless_nan, self._suspect = True, None

    def backward_ends(
        self, step: int, roots: Sequence[Any], returned: Iterable[Any] | None
    ) -> None:
        """`returned` holds the gradients, unless they went to `.grad`."""
        calls = list(self._pending)
        try:
            if self._is_off() or self.coverage.scaled_loss:
                return
            if returned is not None:
                self._check_gradients(step, roots, [(each, each) for each in returned])
                return
            leaves = {id(each): each for each in (*self._weights(), *_leaves(calls))}
            self._check_gradients(step, roots, [(each, each.grad) for each in leaves.values()])
        finally:
            if _torch.current_graph_task_id() == -1 and returned is None:
                for call in calls:
                    call.inputs = ()
                self._pending.clear()

    def optimizer_starts(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer may hold weights that no compiled call read."""
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if not self._is_off() and not self.coverage.scaled_loss:
                self._check_gradients(step, (), [(each, each.grad) for each in self._weights()])

    def _weights(self) -> Iterator[torch.Tensor]:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from group["params"]

    def _check_gradients(
        self, step: int, roots: Sequence[Any], pairs: Sequence[tuple[Any, Any]]
    ) -> None:
        """The smallest whole, as far as the budget goes, and a diagonal of each other one."""
        gradients = _all_readable(gradient for _, gradient in pairs)
        if not gradients:
            return
        self.coverage.gradients += 1
        budget = max(
            (perf_counter() - self._checked_at) * CHECKED_ELEMENTS_PER_SECOND, MIN_CHECKED_ELEMENTS
        )
        gradients.sort(key=torch.Tensor.numel)
        for at, gradient in enumerate(gradients):
            if (budget := budget - gradient.numel()) < 0:
                gradients[at], self.coverage.sampled_gradients = _diagonal(gradient), True
        if not self._are_finite(step, gradients):
            local = ((leaf, _readable(gradient)) for leaf, gradient in pairs)
            leaves = [leaf for leaf, each in local if each is not None and not is_finite(each)]
            graph = [each for each in roots if torch.is_tensor(each)]
            cause = self._explain(Sighting("gradient", graph, leaves=leaves))
            self.found = FirstNan(step, "gradient", cause)
        self._checked_at = perf_counter()

    def _are_finite(self, step: int, tensors: Sequence[torch.Tensor]) -> bool:
        """True for those on a device that must not be waited for, where the step is kept."""
        if len(tensors) == 1 and not tensors[0].ndim and not self._defers(tensors[0]):
            return math.isfinite(tensors[0].item())
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor)
        with torch.no_grad():
            for device, group in by_device.items():
                if self._defers(group[0]):
                    self._remember_on(device, step, group)
                # A sum can overflow where no element does.
                elif not math.isfinite(_total(group).item()) and not all(map(is_finite, group)):
                    return False
        return True

    def _remember_on(self, device: torch.device, step: int, group: list[torch.Tensor]) -> None:
        if device not in self._device_steps:
            self._device_steps[device] = torch.full((), -1, device=device)
        first = self._device_steps[device]
        largest = torch.stack([each.float() for each in _torch.foreach_norm(group, math.inf)])
        self._device_steps[device] = first.masked_fill(
            ~largest.isfinite().all() & (first < 0), step
        )

    def restart_steps(self) -> None:
        """All that came so far turns out to be part of step 0."""
        for known in (self.found, self._suspect and self._suspect.found):
            if known:
                known.step = 0
        self._device_steps = {d: step.clamp(max=0) for d, step in self._device_steps.items()}

    def finish(self, step: int, error: BaseException | None, variables: Mapping[str, Any]) -> None:
        """A loop that stops at a bad loss never starts its backward pass, so look at its locals."""
        scopes = (
            [each.f_locals for each, _ in traceback.walk_tb(error.__traceback__)] if error else []
        )
        if self.found is None and (loss := self._stray_loss([*scopes, variables])) is not None:
            self.found = FirstNan(step, "loss", self._explain(Sighting("loss", [loss])))
        steps = [int(each) for each in self._device_steps.values()]
        candidates = [FirstNan(each, "loss", None) for each in steps if each >= 0]
        candidates += filter(None, (self.found, self._suspect and self._suspect.found))
        self.found = min(candidates, key=lambda each: each.step or 0, default=None)
        if self.found is None and self.coverage.sampled_gradients:
            # An applied gradient that was not finite has left its mark.
            weights = _all_readable(self._weights())
            self.coverage.weights = bool(weights)
            if any(math.isnan(each.detach().max().item()) for each in weights):
                self.found = FirstNan(None, "weight", None)
        for call in self._pending:
            call.inputs = ()

    def _stray_loss(self, scopes: Sequence[Mapping[str, Any]]) -> torch.Tensor | None:
        for scope in scopes:
            for item in list(scope.values()):
                if type(item) is not torch.Tensor or item.ndim or item.grad_fn is None:
                    continue
                is_new = item.grad_fn._sequence_nr() >= self._first_node
                if is_new and _readable(item) is not None and not is_finite(item):
                    return item
        return None


def _leaves(calls: Iterable[PendingCall]) -> Iterator[torch.Tensor]:
    for call in calls:
        for item, has_gradient in zip(
            call.inputs, call.program.differentiation.inputs, strict=False
        ):
            if has_gradient and item.is_leaf:
                yield item
