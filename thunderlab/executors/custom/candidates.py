"""A user's kernel as candidates for first-run validation.

It is validated at each place where it matched, and again for each new shape or layout. First calls
often hold only zeros or ones (a new bias, the gradient of a sum), which would hide a mistake. So a
trial also runs it on disturbed copies.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlab.executors.custom.operators import Matched, MatchedBackward, Saved
from thunderlab.executors.kernel.comparison import (
    Mismatch,
    compare_result,
    is_informative,
    narrowest_float,
    without_mask,
)
from thunderlab.executors.kernel.reference import Run, Tensors, as_results, storage_address
from thunderlab.executors.kernel.validation import Candidate, Specialized, Trial, summary
from thunderlab.ir import CheckFailed, Kernel, TensorType, Trace, for_each_size
from thunderlab.util.closeness import Comparison, compare
from thunderlab.util.extents import element_span

# A kernel may be this many times as far from the exact result as torch is.
_ROUNDING_FACTOR = 2.0


@dataclass(eq=False)
class UserKernel:
    """A user's forward or backward function, and what validation has found out about it.

    A wrong result drops it everywhere. An exception drops it only for such arguments.
    """

    function: Callable[..., Any]
    label: str
    contiguous: bool
    tolerance: float | None
    accepts: Callable[[Sequence[Any]], bool]
    fault: str | None = None
    failures: dict[Hashable, str] = field(default_factory=dict)
    approved: set[Hashable] = field(default_factory=set)
    error: float | None = None  # the largest relative error in any trial


class _Malformed(Exception):
    """The kernel's results have the wrong number, shape or dtype."""


def _tensors(items: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in items if isinstance(each, torch.Tensor)]


def _as_sequence(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else (returned,)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and overlaps, so that a kernel which ignores them is caught."""
    span = element_span(tensor.shape, tensor.stride())
    if tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    memory = tensor.new_zeros(max(span, tensor.numel()))
    memory[:span] = tensor.as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride())


def _disturbed(tensor: torch.Tensor, generator: torch.Generator, signed: bool) -> torch.Tensor:
    """Signs and rough sizes stay, so that it is likely to be a valid argument too.

    Zeros have neither. They become positive, or of both signs if `signed`.
    """
    if not tensor.is_floating_point():
        return tensor
    copy = _copy(tensor)
    memory = copy.as_strided((copy.untyped_storage().nbytes() // copy.itemsize,), (1,))
    if not memory.any():
        memory.fill_(0.5)
        if signed:
            memory[torch.rand(memory.shape, generator=generator, device="cpu") < 0.5] = -0.5
    noise = torch.rand(memory.shape, generator=generator, device="cpu")
    memory.mul_(noise.mul_(0.5).add_(0.5).to(memory))
    return copy


def _scale_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """How far the best multiple of `exact` is from one. Rounding averages out here; a bug stays."""
    actual, exact = (each.double().nan_to_num(0, 0, 0) for each in (actual, exact))
    actual, exact = (without_mask(each, exact).flatten() for each in (actual, exact))
    size = float(exact.dot(exact))
    return abs(float(actual.dot(exact)) / size - 1) if size else 0.0


class MatchCandidate(Specialized):
    """One place where the pattern matched. It has a specialization for each argument layout."""

    def __init__(self, user: UserKernel, op: Matched | MatchedBackward, region: Trace) -> None:
        super().__init__(region)
        self.user, self.op = user, op
        self.matched = op if isinstance(op, Matched) else op.forward
        self.has_passed = False
        self.reference = lambda *inputs: self.finished(op.run(*inputs), inputs)
        self._constants = repr(self.matched.arguments([None] * len(self.matched.region.inputs)))
        self._types = for_each_size(op.types, lambda types: types)
        self._specializations: dict[Hashable, Candidate | None] = {}

    def select(self, *inputs: Any) -> Candidate | None:
        user, op = self.user, self.op
        layouts = [
            (t.shape, user.contiguous or t.stride(), t.dtype, t.device) for t in _tensors(inputs)
        ]
        key = self._constants, *getattr(op, "positions", ()), *layouts
        if problem := user.fault or user.failures.get(key):
            return self._dropped(problem)
        if any(type(each) is Saved and each.items is None for each in inputs):
            return self._dropped("it needs what the forward kernel saves")
        if key not in self._specializations:
            own = inputs if isinstance(op, Matched) else op.parts(inputs)[1]
            applies = user.accepts(self.matched.arguments(self.laid_out(own)))
            self._specializations.setdefault(key, _LayoutCandidate(self, key) if applies else None)
        return self._specializations[key]

    def _dropped(self, problem: str) -> Candidate | None:
        if problem not in self._specializations:
            specialization = Candidate(self.region)
            specialization.fault, specialization.reference = problem, self.reference
            self._specializations[problem] = specialization
        return self._specializations[problem]

    def laid_out(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self.user.contiguous:
            return inputs
        return [t.contiguous() if isinstance(t, torch.Tensor) else t for t in inputs]

    def finished(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        count = len(self.op.types)
        return [*as_results(outputs[:count], self._types(), _tensors(inputs)), *outputs[count:]]

    def run(self, *inputs: Any) -> Sequence[Any]:
        return self.finished(self.by_user(self.laid_out(inputs)), inputs)

    def by_user(self, inputs: Sequence[Any]) -> list[Any]:
        op = self.op
        results = (
            self._forward(op, inputs) if isinstance(op, Matched) else self._backward(op, inputs)
        )
        for result, expected in zip(results, self._types(), strict=False):
            if not isinstance(result, torch.Tensor):
                raise _Malformed(f"it returned {type(result).__name__} for {expected}")
            if not expected.agrees_with(found := TensorType.of(result)):
                raise _Malformed(f"it returned {found} for {expected}")
        return results

    def _forward(self, op: Matched, inputs: Sequence[Any]) -> list[Any]:
        returned, count = _as_sequence(self.user.function(*op.arguments(inputs))), len(op.types)
        if len(returned) < count:
            raise _Malformed(f"it returned {len(returned)} results for the pattern's {count}")
        if not op.saves:
            return list(returned[:count])
        # The program may overwrite a result, and nothing would tell the backward kernel.
        visible = {storage_address(each) for each in _tensors(returned[:count])}
        kept = [
            each.clone()
            if isinstance(each, torch.Tensor) and storage_address(each) in visible
            else each
            for each in returned[count:]
        ]
        return [*returned[:count], Saved(tuple(kept))]

    def _backward(self, op: MatchedBackward, inputs: Sequence[Any]) -> list[Any]:
        grads, tensors, saved = op.parts(inputs)
        arguments = op.forward.arguments(tensors)
        returned = _as_sequence(self.user.function(*grads, *arguments, *saved.items or ()))
        places = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        results = []
        for position in op.positions:
            if places[position] >= len(returned) or returned[places[position]] is None:
                raise _Malformed(f"it returned no gradient for argument {places[position] + 1}")
            gradient, like = returned[places[position]], tensors[position]
            if gradient.shape != like.shape:
                gradient = gradient.sum_to_size(like.shape)
            results.append(gradient.to(like.dtype))
        return results


class _LayoutCandidate(Candidate):
    """The kernel at one match, for arguments of one shape and layout."""

    may_fail_later = True

    def __init__(self, match: MatchCandidate, key: Hashable) -> None:
        super().__init__(match.region)
        self._match, self._user, self._key = match, match.user, key
        self.reference = match.reference

    def prepare(self, inputs: Tensors) -> Run:
        return self._match.run

    def recall(self) -> None:
        if self._match.has_passed and self._key in self._user.approved and self.fault is None:
            self.approved = self._match.run

    def approve(self, run: Run, *, is_conclusive: bool) -> None:
        super().approve(run, is_conclusive=is_conclusive)
        if is_conclusive:
            self._match.has_passed = True
            self._user.approved.add(self._key)

    def reject(self, fault: str, *, is_wrong: bool) -> bool:
        super().reject(fault, is_wrong=is_wrong)
        user = self._user
        is_new_fault = user.fault is None and fault not in user.failures.values()
        if is_wrong:
            user.fault = fault
        else:
            user.failures[self._key] = fault
        return is_new_fault

    def describe_failure(self, error: Exception) -> str:
        return str(error) if isinstance(error, _Malformed) else f"it raised {summary(error)}"

    def warn(self, kernel: Kernel) -> None:
        label = self._user.label
        message = f"thunderlab dropped {label}: {self.fault}. Torch runs the pattern instead."
        # Unlike `warn`, this speaks again when a rewritten kernel has the same fault.
        code = getattr(self._user.function, "__code__", None)
        filename, line = (code.co_filename, code.co_firstlineno) if code else ("<kernel>", 1)
        warnings.warn_explicit(message, RuntimeWarning, filename, line, module=__name__)

    def trial(self, run: Run, inputs: Sequence[Any]) -> Trial:
        given = self._match.laid_out(inputs)
        expected = self._match.op.run(*given)
        actual = self._checked(given, expected)
        again = self._try_other_data(given, actual)
        pairs = zip(_tensors(expected), _tensors(again or expected), strict=True)
        is_conclusive = all(any(map(is_informative, pair)) for pair in pairs)
        return Trial(self._match.finished(actual, inputs), is_conclusive)

    def _checked(self, inputs: Sequence[Any], expected: Sequence[Any], on: str = "") -> list[Any]:
        user, op = self._user, self._match.op
        copies = [_copy(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        actual = self._match.by_user(copies)
        if compare(_tensors(copies), _tensors(inputs)).error:
            raise Mismatch("it writes to an argument")
        exact = functools.cache(lambda: op.precisely(*inputs))
        for position in range(len(op.types)):
            found = self._compared(actual[position], expected[position], exact, position)
            user.error = max(user.error or 0.0, found.error)
            if not found:
                raise Mismatch(f"its result differs from torch's{on} ({found.description})")
        return actual

    def _compared(
        self, actual: torch.Tensor, eager: torch.Tensor, exactly: Callable[[], Tensors], at: int
    ) -> Comparison:
        """A pattern may hold any operator, so a run in wider dtypes shows what rounding can do."""
        settings = narrowest_float(self._match.matched.region), self._user.tolerance
        if (found := compare_result(actual, eager, *settings)) or not eager.is_floating_point():
            return found
        try:
            exact = exactly()[at]
        except (RuntimeError, TypeError):  # Some operators have no wider dtype.
            return found
        rounded = exact.to(eager.dtype)
        ours, theirs = (compare_result(x, rounded, *settings).error for x in (actual, eager))
        is_near = ours < math.inf and ours <= max(found.tolerance, _ROUNDING_FACTOR * theirs)
        most_scaled = max(found.tolerance / 2, _ROUNDING_FACTOR * _scale_error(eager, exact))
        if is_near and _scale_error(actual, exact) <= most_scaled:
            return dataclasses.replace(found, tolerance=found.error)
        return found

    def _try_other_data(self, inputs: Sequence[Any], first: Sequence[Any]) -> Sequence[Any] | None:
        """Try it on other data, and return the right results. None if the pattern refuses that."""
        op, generator = self._match.op, torch.Generator().manual_seed(0)
        # What a forward kernel saved is true only of the tensors that it saw.
        is_bound = isinstance(op, MatchedBackward) and op.forward.saves
        free = len(self._match.matched.types) if is_bound else len(inputs)
        for signed in (True, False):  # A negative number may be outside the pattern's domain.
            others = [*(_disturbed(t, generator, signed) for t in inputs[:free]), *inputs[free:]]
            try:
                expected = op.run(*others)
            except (RuntimeError, CheckFailed):
                expected = None
                continue
            if not any(each.isnan().any() for each in _tensors(expected)):
                break
        if expected is None:
            return None
        second = self._checked(others, expected, " on other data")
        reused = {storage_address(each) for each in _tensors(first)} - {0}
        if not reused.isdisjoint(map(storage_address, _tensors(second))):
            raise Mismatch("it returns the same memory from each call")
        return expected
