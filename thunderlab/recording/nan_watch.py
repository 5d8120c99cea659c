"""Notices the first loss or gradient that is not finite, while its batch and weights exist."""

from __future__ import annotations

import bisect
import itertools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.ir import Node, SourceLine
from thunderlab.recording import finite
from thunderlab.recording.stacks import line_of, users_frame
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.usage import Usage

# Gradients are read whole up to this many elements, and more for each second since the last check.
MIN_CHECKED_ELEMENTS, CHECKED_ELEMENTS_PER_SECOND = 2**17, 2**24
MAX_CHECKED_OUTPUTS = 3
MAX_COPIED_BYTES = 64 * 2**20  # of what a whole step overwrites, once it has shown a NaN
MAX_SEARCHES = 64  # of the loop's variables, for a loss that it skipped
_KEY = "thunderlab.call"
_grad, _is_leaf = operator.attrgetter("grad"), operator.attrgetter("is_leaf")

Subject = Literal["loss", "gradient", "output", "weight"]


@dataclass(eq=False)
class PendingCall:
    """What it takes to run a call again. Its autograd graph owns it until the backward pass."""

    usage: Usage
    program: Program
    inputs: Sequence[Any]
    random_state: torch.Tensor | None
    line: SourceLine | None
    is_reached: bool = False  # by the backward pass in progress
    is_counted: bool = False  # as one that had a backward pass

    def note_reached(self, gradients: object) -> None:
        self.is_reached = True


@dataclass
class Sighting:
    """A value that is not finite. `roots` are the tensors whose autograd graph leads to it."""

    subject: Subject
    roots: Sequence[torch.Tensor]
    call: PendingCall | None = None  # for an output, which may have no graph
    is_too_late: bool = False  # The call has overwritten the weights that it read.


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
class NanChecks:
    """What was looked at, which is all that "no NaN" can speak for."""

    losses: int = 0
    gradients: int = 0
    outputs: int = 0
    whole_steps: int = 0  # calls that held their own backward pass
    without_backward: int = 0  # differentiable calls, whose loss may have gone unseen
    sampled_gradients: bool = False
    scaled_loss: bool = False
    weights: bool = False
    unused_nan_step: int | None = None  # A result held NaN there, and the next loss was finite.


@dataclass
class _Outputs:
    """The positions of a program's outputs that are worth checking."""

    floats: list[int]
    has_unused_nan: bool = False


class _Suspect(NamedTuple):
    """A NaN in a call's result, which stands unless a finite loss shows that nothing used it."""

    found: FirstNan
    outputs: _Outputs
    call: weakref.ref[PendingCall] | None  # None if it has no backward pass
    is_scalar: bool

    def is_cleared_by_a_loss(self, step: int) -> bool:
        """Not if it is an evaluation's loss, nor if the loop has dropped it for another batch."""
        is_behind_it = not self.is_scalar if self.call is None else self.call() is not None
        return self.found.step == step and is_behind_it


def pending_call(node: Any) -> PendingCall | None:
    """The call that made an autograd node, if that is the node of one of its outputs."""
    call: PendingCall | None = node.metadata.get(_KEY)
    return call


def _all_readable(items: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in map(finite.readable, items) if each is not None]


class NanWatch:
    """On a GPU it only queues work that remembers the step, unless it `may_block`."""

    def __init__(self, explain: Callable[[Sighting], Cause], may_block: bool) -> None:
        self.found: FirstNan | None = None
        self.checks = NanChecks()
        self._explain, self._may_block = explain, may_block
        self._suspect: _Suspect | None = None
        self._outputs: weakref.WeakKeyDictionary[Program, _Outputs] = weakref.WeakKeyDictionary()
        self._pending: weakref.WeakSet[PendingCall] = weakref.WeakSet()
        self._unreached: dict[int, int] = {}  # by usage: the step of a call that awaits backward
        self._searches = 0
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._device_steps: dict[torch.device, torch.Tensor] = {}
        self._first_node = _torch.get_sequence_nr()
        self._checked_at = perf_counter()
        # What a whole step showed just before its update, with copies of the tensors to be written.
        self._before_update: tuple[Subject | None, dict[int, torch.Tensor]] | None = None
        self._has_unchecked_gradients = False

    def _is_off(self) -> bool:
        return (
            self.found is not None
            or _torch.are_functorch_transforms_active()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _defers(self, tensor: torch.Tensor) -> bool:
        return not self._may_block and finite.would_block(tensor)

    def called(
        self, step: int, cache_entry: CacheEntry, inputs: Any, outputs: Any, random_state: Any
    ) -> None:
        if self.found is not None:
            return
        program, usage = cache_entry.program, cache_entry.usage
        if (known := self._outputs.get(program)) is None:
            real = (at for at, each in enumerate(outputs) if finite.readable(each) is each)
            floats = [at for at in real if outputs[at] is not None]
            floats.sort(key=lambda at: (outputs[at].ndim > 0, not outputs[at].requires_grad))
            known = self._outputs[program] = _Outputs(floats)
        frame = users_frame(sys._getframe(1))
        call = PendingCall(usage, program, inputs, random_state, line_of(frame))
        # Under saved-tensor hooks, holding the inputs would undo the user's saving of memory.
        if program.backward and not _torch.top_saved_tensors_default_hooks(True):
            if usage.id in self._unreached and frame is not None:
                self._search(self._unreached[usage.id], frame)
            self._hold(step, call, [outputs[at].grad_fn for at in known.floats])
        if self._suspect is None and not known.has_unused_nan:
            self._check_outputs(step, call, known, outputs)

    def update_starts(
        self, step: int, losses: Sequence[Any], gradients: Sequence[Any], written: Sequence[Any]
    ) -> None:
        """The last moment at which a whole step can be run again from its own weights.

        One that updates early comes here again with each layer's gradients.
        """
        earlier, checked = self._before_update, self.checks.gradients
        if self._is_off() or not (losses or gradients) or (earlier and earlier[0]):
            return
        subject: Subject | None = None
        if not self._are_finite_losses(step, losses):
            subject = "loss"
        elif not self._are_finite_gradients(step, gradients):
            subject = "gradient"
        is_small = subject and sum(each.nbytes for each in written) <= MAX_COPIED_BYTES
        copies = {id(each): _copy_of(each) for each in written} if is_small else {}
        self._before_update = subject, copies
        if earlier:  # They count once for a step.
            self.checks.gradients = checked

    def stepped(
        self, step: int, cache_entry: CacheEntry, inputs: Any, outputs: Any, random_state: Any
    ) -> None:
        """After a call that held its own backward pass."""
        program, seen, self._before_update = cache_entry.program, self._before_update, None
        if self._is_off():
            return
        self.checks.whole_steps += 1
        subject, copies = seen or (None, {})
        if seen is None:
            self._has_unchecked_gradients = True
            numbers = [each for each in _all_readable(outputs) if not each.ndim]
            subject = None if self._are_finite_losses(step, numbers[:1]) else "loss"
        if subject is not None:
            earlier = [copies.get(id(each), each) for each in inputs]
            line = line_of(users_frame(sys._getframe(1)))
            call = PendingCall(cache_entry.usage, program, earlier, random_state, line)
            is_weight = program.differentiation.inputs
            is_too_late = not copies and any(is_weight[at] for at in program.written_inputs)
            cause = self._explain(Sighting(subject, [], call, is_too_late))
            self.found = FirstNan(step, subject, cause)

    def _are_finite_losses(self, step: int, given: Sequence[Any]) -> bool:
        losses = _all_readable(given)
        self.checks.losses += bool(losses)
        return self._are_finite(step, losses)

    def _hold(self, step: int, call: PendingCall, nodes: Sequence[Any]) -> None:
        self._pending.add(call)
        self._unreached[call.usage.id] = step
        self.checks.without_backward += 1
        for node in dict.fromkeys(filter(None, nodes)):
            node.metadata.setdefault(_KEY, call)
            node.register_prehook(call.note_reached)

    def _search(self, step: int, frame: FrameType) -> None:
        """The last call had no backward pass. A loop that skips a bad loss still holds it."""
        if self._searches < MAX_SEARCHES:
            self._searches += 1
            self._look_for_a_loss(step, [frame.f_locals], may_block=self._may_block)

    def _check_outputs(self, step: int, call: PendingCall, known: _Outputs, outputs: Any) -> None:
        for at in known.floats[:MAX_CHECKED_OUTPUTS]:
            output = outputs[at]
            if self._defers(output) or not output.numel():
                continue
            self.checks.outputs += 1
            if finite.can_scan([output]) and finite.scans_as_finite((), [output]):
                continue
            # Infinities are common in masked results, but not in what may be a loss.
            is_loss = not output.ndim and output.requires_grad
            if not finite.is_finite(output) if is_loss else finite.has_nan(finite.diagonal(output)):
                cause = self._explain(Sighting("output", [output], call))
                pending = weakref.ref(call) if call in self._pending else None
                found = FirstNan(step, "loss" if is_loss else "output", cause)
                self._suspect = _Suspect(found, known, pending, not output.ndim)
                return

    def backward_starts(self, step: int, roots: Sequence[Any]) -> None:
        if self._is_off() or not (losses := _all_readable(roots)):
            return
        self.checks.losses += 1
        suspect = self._suspect
        if not self._are_finite(step, losses):
            cause = self._explain(Sighting("loss", [*filter(torch.is_tensor, roots)]))
            self.found = FirstNan(step, "loss", cause)
        elif suspect is not None and suspect.is_cleared_by_a_loss(step):
            suspect.outputs.has_unused_nan, self._suspect = True, None
            if self.checks.unused_nan_step is None:
                self.checks.unused_nan_step = step

    def backward_ends(
        self, step: int, roots: Sequence[Any], returned: Iterable[Any] | None, is_retained: bool
    ) -> None:
        """`returned` holds the gradients, unless they went to `.grad`."""
        calls = [call for call in self._pending if call.is_reached]
        if not self._is_off() and not self.checks.scaled_loss:
            if returned is None:
                leaves = self._weights() + _leaves(calls)
                returned = map(_grad, dict(zip(map(id, leaves), leaves, strict=True)).values())
            self._check_gradients(step, roots, returned)
        for call in calls:
            self._unreached.pop(call.usage.id, None)
            self.checks.without_backward -= not call.is_counted
            call.is_counted, call.is_reached = True, False
            if not is_retained:
                call.inputs = ()
                self._pending.discard(call)

    def optimizer_starts(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer may hold weights that no compiled call read."""
        if optimizer not in self._optimizers or self._has_unchecked_gradients:
            self._optimizers.add(optimizer)
            self._has_unchecked_gradients = False
            if not self._is_off() and not self.checks.scaled_loss:
                self._check_gradients(step, (), [each.grad for each in self._weights()])

    def _weights(self) -> list[torch.Tensor]:
        weights: list[torch.Tensor] = []
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                weights += group["params"]
        return weights

    def _check_gradients(self, step: int, roots: Sequence[Any], given: Iterable[Any]) -> None:
        if not self._are_finite_gradients(step, given):
            cause = self._explain(Sighting("gradient", [*filter(torch.is_tensor, roots)]))
            self.found = FirstNan(step, "gradient", cause)

    def _are_finite_gradients(self, step: int, given: Iterable[Any]) -> bool:
        """The smallest whole, as far as the budget goes, and a diagonal of each other one."""
        gradients = [each for each in given if each is not None]
        if not (can_scan := finite.can_scan(gradients)):
            can_scan = finite.can_scan(gradients := _all_readable(gradients))
        if not gradients:
            return True
        self.checks.gradients += 1
        elapsed = perf_counter() - self._checked_at
        budget = max(elapsed * CHECKED_ELEMENTS_PER_SECOND, MIN_CHECKED_ELEMENTS)
        gradients.sort(key=torch.Tensor.numel)
        fitting = bisect.bisect([*itertools.accumulate(map(torch.Tensor.numel, gradients))], budget)
        whole, sampled = gradients[:fitting], gradients[fitting:]
        self.checks.sampled_gradients |= bool(sampled)
        are_finite = (can_scan and finite.scans_as_finite(whole, sampled)) or self._are_finite(
            step, [*whole, *map(finite.diagonal, sampled)]
        )
        self._checked_at = perf_counter()
        return are_finite

    def _are_finite(self, step: int, tensors: Sequence[torch.Tensor]) -> bool:
        """True for those on a device that must not be waited for, where the step is kept."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor)
        for device, group in by_device.items():
            if self._defers(group[0]):
                known = self._device_steps.get(device)
                self._device_steps[device] = finite.first_bad_step(known, step, group)
            elif not finite.are_finite(group):
                return False
        return True

    def restart_steps(self) -> None:
        """All that came so far turns out to be part of step 0."""
        for known in (self.found, self._suspect and self._suspect.found):
            if known:
                known.step = 0
        self._unreached = dict.fromkeys(self._unreached, 0)
        self._device_steps = {d: step.clamp(max=0) for d, step in self._device_steps.items()}

    def finish(self, step: int, error: BaseException | None, variables: Mapping[str, Any]) -> None:
        """A loop that stops at a bad loss never starts its backward pass, so look at its locals."""
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        scopes = [*(frame.f_locals for frame, _ in frames), variables]
        self._look_for_a_loss(step, scopes, may_block=True)
        steps = [int(each) for each in self._device_steps.values()]
        candidates = [FirstNan(each, "loss", None) for each in steps if each >= 0]
        candidates += filter(None, (self.found, self._suspect and self._suspect.found))
        self.found = min(candidates, key=lambda each: each.step or 0, default=None)
        if self.found is None:  # An applied gradient that was not finite has left its mark.
            weights = _all_readable(self._weights())
            self.checks.weights = bool(weights)
            if any(map(finite.has_nan, weights)):
                self.found = FirstNan(None, "weight", None)
        for call in self._pending:
            call.inputs = ()

    def _look_for_a_loss(
        self, step: int, scopes: Sequence[Mapping[str, Any]], may_block: bool
    ) -> None:
        for item in [item for scope in scopes for item in scope.values()]:
            if self.found or type(item) is not torch.Tensor or item.ndim or item.grad_fn is None:
                continue
            is_new = item.grad_fn._sequence_nr() >= self._first_node
            can_read = finite.readable(item) is item and (may_block or not finite.would_block(item))
            if is_new and can_read and not finite.is_finite(item):
                self.found = FirstNan(step, "loss", self._explain(Sighting("loss", [item])))


def _leaves(calls: Iterable[PendingCall]) -> list[torch.Tensor]:
    leaves: list[torch.Tensor] = []
    for call in calls:
        flags = call.program.differentiation.inputs
        leaves += filter(_is_leaf, itertools.compress(call.inputs, flags))
    return leaves


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, False) if isinstance(tensor, torch.nn.Parameter) else copy
