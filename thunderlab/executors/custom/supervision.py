"""Runs a user's kernel only once it has agreed with torch, and lets torch take over if not.

It is tried at each place where it matched, and again for each new shape or layout. First calls
often hold only zeros or ones (a new bias, the gradient of a sum), which would hide a mistake. So a
trial also runs it on disturbed copies.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlab.executors.custom.judging import judge
from thunderlab.executors.custom.operators import Matched, MatchedBackward, Saved
from thunderlab.executors.probation import summary
from thunderlab.executors.references import as_results
from thunderlab.ir import CheckFailed, Kernel, TensorType, for_each_size
from thunderlab.measure import compare


@dataclass(eq=False)
class UserKernel:
    """One direction of an executor, with its record.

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

    def report(self, problem: str) -> None:
        message = f"thunderlab dropped {self.label}: {problem}. Torch runs the pattern instead."
        # Unlike `warn`, this speaks again when a rewritten kernel has the same fault.
        code = getattr(self.function, "__code__", None)
        filename, line = (code.co_filename, code.co_firstlineno) if code else ("<kernel>", 1)
        warnings.warn_explicit(message, RuntimeWarning, filename, line, module=__name__)


class _Malformed(Exception):
    """The kernel's results have the wrong number, shape or dtype."""


class _Wrong(Exception):
    """The kernel cannot be trusted."""


def _tensors(items: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in items if isinstance(each, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _as_sequence(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else (returned,)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and overlaps, so that a kernel which ignores them is caught."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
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


def _says_something(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(tensor.nan_to_num(0, 0, 0).any())


class Supervised:
    """The `run` of one kernel node."""

    kernel: Kernel

    def __init__(self, user: UserKernel, op: Matched | MatchedBackward) -> None:
        self._user, self._op = user, op
        self._matched = op if isinstance(op, Matched) else op.forward
        self._constants = repr(self._matched.arguments([None] * len(self._matched.region.inputs)))
        self._types = for_each_size(op.types, lambda types: types)
        self._has_passed = False

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        user = self._user
        if user.contiguous:
            inputs = tuple(t.contiguous() if isinstance(t, torch.Tensor) else t for t in inputs)
        forms = [(t.shape, t.stride(), t.dtype, t.device) for t in _tensors(inputs)]
        key = self._constants, *getattr(self._op, "positions", ()), *forms
        if problem := user.fault or user.failures.get(key):
            self.kernel.fault = f"{problem}; torch runs it"
        elif any(type(each) is Saved and each.items is None for each in inputs):
            self.kernel.fault = "it needs what the forward kernel saves; torch runs it"
        elif not (self._has_passed and key in user.approved):
            return self._trial(key, inputs)
        else:
            try:
                return self._finished(self._by_user(inputs), inputs)
            except Exception as error:
                expected = self._op.run(*inputs)  # Bad data raises here, as it does in eager.
                self._failed(key, error)
                return self._finished(expected, inputs)
        return self._finished(self._op.run(*inputs), inputs)

    def _finished(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        count = len(self._op.types)
        return [*as_results(outputs[:count], self._types(), _tensors(inputs)), *outputs[count:]]

    def _by_user(self, inputs: Sequence[Any]) -> list[Any]:
        op = self._op
        results = (
            self._forward(op, inputs) if isinstance(op, Matched) else self._backward(op, inputs)
        )
        for result, form in zip(results, self._types(), strict=False):
            if not isinstance(result, torch.Tensor):
                raise _Malformed(f"it returned {type(result).__name__} for {form}")
            if not form.agrees_with(found := TensorType.of(result)):
                raise _Malformed(f"it returned {found} for {form}")
        return results

    def _forward(self, op: Matched, inputs: Sequence[Any]) -> list[Any]:
        returned, count = _as_sequence(self._user.function(*op.arguments(inputs))), len(op.types)
        if len(returned) < count:
            raise _Malformed(f"it returned {len(returned)} results for the pattern's {count}")
        if not op.saves:
            return list(returned[:count])
        # The program may overwrite a result, and nothing would tell the backward kernel.
        visible = {_address(each) for each in _tensors(returned[:count])}
        kept = [
            each.clone() if isinstance(each, torch.Tensor) and _address(each) in visible else each
            for each in returned[count:]
        ]
        return [*returned[:count], Saved(tuple(kept))]

    def _backward(self, op: MatchedBackward, inputs: Sequence[Any]) -> list[Any]:
        grads, tensors, saved = op.parts(inputs)
        arguments = op.forward.arguments(tensors)
        returned = _as_sequence(self._user.function(*grads, *arguments, *saved.items or ()))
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

    def _failed(self, key: Hashable, error: Exception) -> None:
        problem = str(error) if isinstance(error, _Malformed) else f"it raised {summary(error)}"
        if problem not in self._user.failures.values():
            self._user.report(problem)
        self._user.failures[key] = problem
        self.kernel.fault = f"{problem}; torch runs it"

    def _trial(self, key: Hashable, inputs: Sequence[Any]) -> Sequence[Any]:
        user, op = self._user, self._op
        expected = op.run(*inputs)
        # Comparing waits for the device, which the user's own graph capture forbids.
        is_capturing = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        own = inputs if isinstance(op, Matched) else op.parts(inputs)[1]
        if is_capturing or not user.accepts(self._matched.arguments(own)):
            return self._finished(expected, inputs)
        try:
            actual = self._checked(inputs, expected)
            again = self._second_opinion(inputs, actual)
        except _Wrong as wrong:
            user.fault = str(wrong)
            self.kernel.fault = f"{wrong}; torch runs it"
            user.report(user.fault)
        except Exception as error:
            self._failed(key, error)
        else:
            pairs = zip(_tensors(expected), _tensors(again or expected), strict=True)
            if all(any(map(_says_something, pair)) for pair in pairs):
                self._has_passed = True
                user.approved.add(key)
            return self._finished(actual, inputs)
        return self._finished(expected, inputs)

    def _checked(self, inputs: Sequence[Any], expected: Sequence[Any], on: str = "") -> list[Any]:
        user, op, count = self._user, self._op, len(self._op.types)
        copies = [_copy(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        actual = self._by_user(copies)
        if compare(_tensors(copies), _tensors(inputs)).error:
            raise _Wrong("it writes to an argument")
        precisely, precision = functools.partial(op.precisely, *inputs), _narrowest(self._matched)
        found = judge(actual[:count], expected[:count], precisely, precision, user.tolerance)
        user.error = max(user.error or 0.0, found.error)
        if not found:
            numbers = f"relative error {found.error:.2g}, tolerance {found.tolerance:.2g}"
            detail = numbers if math.isfinite(found.error) else found.description
            raise _Wrong(f"its result differs from torch's{on} ({detail})")
        return actual

    def _second_opinion(self, inputs: Sequence[Any], first: Sequence[Any]) -> Sequence[Any] | None:
        """Try it on other data, and return the right results. None if the pattern refuses that."""
        op, generator = self._op, torch.Generator().manual_seed(0)
        # What a forward kernel saved is true only of the tensors that it saw.
        is_bound = isinstance(op, MatchedBackward) and op.forward.saves
        free = len(self._matched.types) if is_bound else len(inputs)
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
        reused = {_address(each) for each in _tensors(first)} - {0}
        if not reused.isdisjoint(map(_address, _tensors(second))):
            raise _Wrong("it returns the same memory from each call")
        return expected


def _narrowest(op: Matched) -> torch.dtype | None:
    values = (value for node in op.region.nodes for value in (*node.inputs, *node.outputs))
    floats = {value.dtype for value in values if value.dtype.is_floating_point}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
