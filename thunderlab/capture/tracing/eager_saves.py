"""What eager's autograd does during the call: above all what it saves, and when it last does so.

Between forward and backward the caller may write to any input or output that eager does not save,
even through `.data`, which no version counter sees. So the compiled backward must not read those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.ir import Value

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class Differentiation(NamedTuple):
    """What autograd does with a trace's inputs and outputs."""

    inputs: tuple[bool, ...]  # Whether each requires a gradient.
    outputs: tuple[bool, ...]
    saved: frozenset[int]  # What eager saves, by position among the inputs and then the outputs.
    saved_results: frozenset[int]  # The outputs saved by their own operator, as by `exp`.
    grad_dtypes: tuple[tuple[int, torch.dtype], ...]  # By input, where it is not the input's dtype.
    toggled: tuple[int, ...] = ()  # The inputs whose `requires_grad` the call itself sets.


class Moment(NamedTuple):
    """A point in the call, as the numbers of Python side effects and of nodes before it."""

    effects: int
    nodes: int


class SaveTracker:
    """Follows what eager's autograd saves during one capture."""

    def __init__(self, capture: Capture, *, drops: bool) -> None:
        self._capture = capture
        self.drops = drops  # The real autograd graph keeps nothing, as the program will be run.
        self.are_private = False  # The caller's hooks are not given what has been saved so far.
        self.numbers: set[int] = set()  # The storages of tensors that are Python numbers in eager.
        self._results: set[Value] = set()
        self.last = Moment(0, 0)
        self.checkpoint = 0  # The number of the outermost checkpoint that is open, if any.
        self.checkpoints_so_far = 0

    def now(self) -> Moment:
        return Moment(
            len(self._capture.side_effects.deferred), len(self._capture.tensors.builder.nodes)
        )

    def _bases(self, tensors: Iterable[torch.Tensor]) -> list[Value]:
        values = map(self._capture.tensors.known_value, tensors)
        return [view_chain(value)[-1] for value in values if value is not None]

    def note(self, saved: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        """An operator has saved these tensors, and perhaps others that no program can see."""
        self.last = self.now()
        if not self.checkpoint:
            self._capture.tensors.kept_for_backward.update(self._bases((*saved, *results)))
            self._results.update(self._bases(results))

    def note_recomputed(self, operands: Sequence[torch.Tensor]) -> None:
        """A checkpoint's recomputation reads again all that came from outside the checkpoint."""
        for base in self._bases(operands):
            origins = base.producer.origins if base.producer else ()
            if all(origin.checkpoint != self.checkpoint for origin in origins):
                self._capture.tensors.kept_for_backward.add(base)

    def finish(self, outputs: Sequence[Value]) -> Differentiation:
        tensors = self._capture.tensors
        kept = {*tensors.kept_for_backward, *tensors.rewritten}  # The latter are private copies.
        inputs = tuple(
            value in tensors.toggled or getattr(real, "requires_grad", False)
            for value, real in tensors.as_given().items()
        )
        results = tuple(value in tensors.differentiable for value in outputs)
        return Differentiation(
            inputs,
            results,
            frozenset(at for at, value in enumerate((*tensors.inputs, *outputs)) if value in kept),
            frozenset(at for at, value in enumerate(outputs) if value in self._results),
            tuple(self._guard_grad_dtypes()) if any(results) else (),
            tuple(at for at, value in enumerate(tensors.inputs) if value in tensors.toggled),
        )

    def _guard_grad_dtypes(self) -> Iterator[tuple[int, torch.dtype]]:
        tensors, guards = self._capture.tensors, self._capture.guards
        for at, (value, real) in enumerate(tensors.as_given().items()):
            if getattr(real, "requires_grad", False):
                name, own = tensors.input_names[at], guards.scope.constant(real.dtype)
                dtype = real.grad_dtype if real.is_leaf else real.dtype
                found = f"{name}.grad_dtype if {name}.is_leaf else {own}"
                subject = f"{value.name}.grad_dtype"
                guards.is_object(found, guards.scope.constant(dtype), subject, dtype)
                if dtype not in (None, real.dtype):
                    yield at, dtype
