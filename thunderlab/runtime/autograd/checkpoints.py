"""A compiled call inside a non-reentrant checkpoint, which runs it again in the backward pass.

The checkpoint pairs saved tensors by their order alone, and each program saves its own choice. So
the forward pass notes how each call ran, and the recomputation follows that note, not the cache.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from thunderlab import _torch
from thunderlab._torch import StopRecomputationError
from thunderlab.capture.rules.checkpoint_rules import enclosing_checkpoint
from thunderlab.ir import CheckFailed
from thunderlab.ops.state import Box
from thunderlab.runtime.cache_entry import CacheEntry, Event
from thunderlab.runtime.interception import compiling_modules
from thunderlab.util.closeness import compare
from thunderlab.util.interrupts import pass_on_interrupt
from thunderlab.util.replay import Received
from thunderlab.util.rng import generator_states, restore_generators
from thunderlab.util.trees import pytree_leaves

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
_BATCHED_GRADIENTS = _torch.DispatchKeySet(_torch.parse_dispatch_key("VmapMode"))

# Eager's backward pass then mixes the old number, which its nodes hold, with tensors that were
# recomputed from the new one. Only eager's own nodes give that mix.
NUMBER_CHANGED = Event(
    "limit",
    "a Python number changed its result between a checkpoint's forward pass and the recomputation. "
    "That gradient is of the forward pass as it ran, and may differ from eager's; inside "
    "checkpoints the function runs natively from now on",
    advice="Work the number out before the checkpoint, and pass it in as an argument.",
    affects_modules=True,
)


def unseen_by_hooks() -> saved_tensors_hooks:
    """For a run whose autograd graph is thrown away, which the caller's hooks must not count."""
    return saved_tensors_hooks(lambda _: None, lambda _: _)


def _tensor_arguments(call: Call) -> list[torch.Tensor]:
    return [each for each in pytree_leaves(call[1:]) if isinstance(each, torch.Tensor)]


def _is_among(result: Any, outputs: Sequence[Any]) -> bool:
    """Whether each differentiable tensor that a function returned is one of a program's outputs."""
    found = [t for t in pytree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    candidates = [each.detach() for each in outputs if isinstance(each, torch.Tensor)]
    return bool(found) and all(
        any(c.shape == t.shape and compare(c, t.detach()).matches for c in candidates)
        for t in found
    )


class CompiledRun:
    """How a call ran in the forward pass. It keeps no argument alive, as those are recomputed."""

    def __init__(self, cache_entry: CacheEntry, inputs: Sequence[Any], call: Call) -> None:
        self.cache_entry, self.program = cache_entry, cache_entry.program
        self.received = Received(keeps=True)
        self.has_diverged = False  # A changed number gave the recomputation another result.
        arguments = {id(each): at for at, each in enumerate(_tensor_arguments(call))}
        self._arguments: dict[int, tuple[int, torch.Size]] = {}
        self._others: dict[int, Any] = {}
        for at, each in enumerate(inputs):
            if id(each) in arguments:
                self._arguments[at] = arguments[id(each)], each.shape
            elif at in self.program.shared.overwritten:
                self._others[at] = each.detach().clone()
            elif isinstance(each, torch.Tensor):
                # A graph would lead back to the checkpoint, in a cycle that cannot be collected.
                self._others[at] = each if each.is_leaf else each.detach()
            else:
                self._others[at] = Box() if type(each) is Box else each

    def again(self, call: Call) -> Any:
        """Do what the call would do now, but save what the forward pass saved."""
        prologue = self.cache_entry.prologue
        try:
            inputs, held = prologue.run(*call)
        except Exception as error:
            pass_on_interrupt(error)
            has_new_numbers = bool(prologue.changed_numbers(*call))
        else:
            has_new_numbers = self._has_new_numbers(inputs)
            if self.cache_entry.reusable and not has_new_numbers:
                try:
                    outputs = self.cache_entry.run(inputs, held, program=self.program)
                except CheckFailed:
                    pass
                else:
                    return self.cache_entry.epilogue.run(outputs, held)
        # State has changed since, as when the forward pass filled a cache.
        before = self._save_as_before(call)
        function, args, kwargs = call
        with compiling_modules(None), saved_tensors_hooks(torch.Tensor.detach, lambda each: each):
            result = function(*args, **kwargs)
        self.has_diverged = has_new_numbers and before is not None and not _is_among(result, before)
        return result

    def _has_new_numbers(self, inputs: Sequence[Any]) -> bool:
        """Whether a number that reaches the trace as an input is not what it was."""
        for at, before in self._others.items():
            is_number = type(before) is torch.Tensor and not before.ndim and before.is_cpu
            is_state = at in self.program.shared.overwritten
            if is_number and not is_state and not torch.equal(before, inputs[at]):
                return True
        return False

    def _save_as_before(self, call: Call) -> Sequence[Any] | None:
        """Run the program on the earlier state. Returns its outputs, if it saves anything."""
        program, arguments = self.program, _tensor_arguments(call)
        if program.backward is None:
            return None
        name, found = program.shared.captured.name, dict(self._others)
        for at, (position, shape) in self._arguments.items():
            if position >= len(arguments) or arguments[position].shape != shape:
                raise CheckpointError(f"the recomputation gives `{name}` other tensors than before")
            found[at] = arguments[position]
        inputs = [found[at] for at in range(len(found))]
        for at, is_differentiable in enumerate(program.differentiation.inputs):
            if at in program.shared.overwritten:
                inputs[at] = inputs[at].detach().clone()
            if is_differentiable:
                inputs[at] = inputs[at].detach().requires_grad_()
        states = generator_states(inputs)
        try:
            with self.received.again():  # It is the native run that communicates.
                return self.cache_entry.run(inputs, program=program)
        except CheckFailed as error:
            message = f"in the recomputation of `{name}`, {error.label} is not what it was before"
            raise CheckpointError(message) from None
        finally:
            restore_generators(states)


class Checkpoint:
    """The checkpoint around a call of the function `name`, as that call begins."""

    def __init__(self, frame: Any, recomputation: Any, name: str) -> None:
        self.is_recomputing = recomputation is not None
        self._frame, self._recomputation = frame, recomputation
        notes = vars(frame).setdefault("thunderlab_notes", {})
        # Calls that only the forward pass makes, to fill a cache, leave the others' places alone.
        place = name, self.saved_so_far()
        self._runs, self._taken = notes.setdefault(place, ([], collections.Counter()))

    @staticmethod
    def around(name: str) -> Checkpoint | None:
        frame, recomputation = enclosing_checkpoint()
        return None if frame is None else Checkpoint(frame, recomputation, name)

    def saved_so_far(self) -> int:
        if self.is_recomputing:
            return int(self._frame.recomp_counter[self._recomputation])
        return len(self._frame.weak_holders)

    def note(self, how: Any) -> None:
        """What `take` will give in the recomputation. For a native run: its reason, or None."""
        if not self.is_recomputing:
            self._runs.append(how)

    def ran_compiled(self) -> bool:
        return bool(self._runs) and isinstance(self._runs[-1], CompiledRun)

    def run(
        self, cache_entry: CacheEntry, inputs: Sequence[Any], held: Any, call: Call
    ) -> Sequence[Any]:
        """Run the entry in the forward pass. If it fails, it has saved nothing."""
        run = CompiledRun(cache_entry, inputs, call)
        outputs = cache_entry.run(inputs, held, run.program, run.received)
        self._runs.append(run)
        return outputs

    def take(self) -> Any:
        """How the forward pass ran this call: compiled, as a fallback, or else plainly."""
        turn = self._taken[self._recomputation]
        self._taken[self._recomputation] += 1
        return self._runs[turn] if turn < len(self._runs) else None

    @contextlib.contextmanager
    def stopping_afterwards(self) -> Iterator[None]:
        """A compiled call's side effects follow its saves, so an early stop has to wait."""
        frame, before = self._frame, self.saved_so_far()
        stops_early, frame.early_stop = frame.early_stop, False
        try:
            # `is_grads_batched` forbids random draws, which eager may have stopped short of.
            with _torch.ExcludeDispatchKeyGuard(_BATCHED_GRADIENTS):
                yield
        finally:
            frame.early_stop = stops_early
        if stops_early and before < self.saved_so_far() >= len(frame.weak_holders):
            raise StopRecomputationError
