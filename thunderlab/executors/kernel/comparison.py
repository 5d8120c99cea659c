"""Whether a kernel's results are torch's, up to rounding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from thunderlab import ops
from thunderlab.executors.kernel.intervals import IntervalSampler, contains
from thunderlab.executors.kernel.reference import Tensors
from thunderlab.executors.kernel.sampling import Sampler
from thunderlab.executors.kernel.windows import ValueWindow, Window, narrowed
from thunderlab.ir import TensorType, Trace, Value, concrete
from thunderlab.util.closeness import Comparison, compare, tolerance_for

# Masks are often -1e4 or -1e9, and a trial's other data may halve them.
_MASK_BELOW = -4e3
_MASK_GAP = 20.0


class Mismatch(Exception):
    """The kernel cannot be trusted. The message says why."""


def narrowest_float(region: Trace) -> torch.dtype | None:
    values = (value for node in region.nodes for value in (*node.inputs, *node.outputs))
    floats = {value.dtype for value in values if value.dtype.is_floating_point}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def is_informative(tensor: torch.Tensor) -> bool:
    """Zeros, NaN and infinities come out of many a wrong kernel too."""
    return not tensor.numel() or bool(tensor.nan_to_num(0, 0, 0).any())


def without_mask(tensor: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Zero where `expected` holds a mask, whose size would hide any error elsewhere."""
    if (masked := expected < _MASK_BELOW).any():
        peak = float(expected.masked_fill(masked, 0).abs().max())
        if 0 < peak * _MASK_GAP < -float(expected[masked].max()):
            return tensor.masked_fill(masked, 0)
    return tensor


def _element_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each relative to the element's own size plus a typical one, so that no outlier hides it."""
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not expected.is_floating_point():
        return torch.where(is_same, 0.0, math.inf)
    wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
    sizes = without_mask(wide, wide).abs().nan_to_num(0, 0, 0)
    typical = sizes.mean(-1, keepdim=True).clamp(min=sizes.mean()).nan_to_num(0, 0, 0)
    errors = (actual - wide).abs() / (wide.abs() + typical + torch.finfo(expected.dtype).tiny)
    return errors.nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0)


def compare_result(
    actual: torch.Tensor,
    expected: torch.Tensor,
    precision: torch.dtype | None,
    tolerance: float | None = None,
) -> Comparison:
    """`measure.compare`, but also element by element. A given `tolerance` is for the whole."""
    found = compare(actual, expected, precision=precision)
    if not (0 < found.error < math.inf and expected.is_floating_point() and expected.itemsize > 1):
        return found
    unmasked = compare(*(without_mask(each, expected) for each in (actual, expected)))
    error = max(found.error, unmasked.error)
    if tolerance is None:
        error, tolerance = (
            max(error, float(_element_errors(actual, expected).max())),
            found.tolerance,
        )
    description = f"relative error {error:.2g}, tolerance {tolerance:.2g}"
    return dataclasses.replace(found, error=error, tolerance=tolerance, description=description)


class RegionCheck:
    """Compares what a kernel made of `inputs` with its region. Raises `Mismatch`.

    An element that is beyond the tolerance still passes if interval arithmetic allows it.
    """

    def __init__(self, region: Trace, inputs: Tensors) -> None:
        self._region, self._inputs, self._precision = region, inputs, narrowest_float(region)
        self._outputs = [value for value in region.outputs if value is not None]
        self.sampler = Sampler(region, inputs)
        self._informative: list[bool] = []

    @property
    def is_conclusive(self) -> bool:
        """Else other inputs may show more. They would not if no sample fitted."""
        return any(self._informative) or not self._informative

    def in_samples(self, results: Tensors) -> None:
        for value, result in self._paired(results):
            if not result.numel():
                self._informative.append(False)
            for window, (expected,) in self.sampler.samples(value, *self._looked_up_rows(value)):
                self.in_window(value, window, narrowed(result, window), expected)

    def in_window(
        self, value: Value, window: Window, actual: torch.Tensor, expected: torch.Tensor
    ) -> None:
        self._informative.append(is_informative(expected))
        if not torch.equal(actual, expected):
            errors = _element_errors(actual, expected)
            if (suspects := errors > self._tolerance(value)).any():
                interval = self._intervals().evaluate(ValueWindow(value, window))
                self._require(suspects, interval, actual, expected)

    def in_full(self, results: Tensors, references: Tensors) -> None:
        for (value, actual), expected in zip(self._paired(results), references, strict=True):
            self._informative.append(is_informative(expected))
            if compare_result(actual, expected, self._precision):
                continue
            errors = _element_errors(actual, expected)
            worst = [int(at) for at in torch.unravel_index(errors.argmax(), errors.shape)]
            suspects = errors > self._tolerance(value)
            if not (samples := list(self._intervals().samples(value, worst))):
                raise Mismatch(_describe(suspects, actual, expected))
            for window, interval in samples:
                parts = [narrowed(each, window) for each in (suspects, actual, expected)]
                self._require(parts[0], interval, *parts[1:])

    def _paired(self, results: Tensors) -> Iterator[tuple[Value, torch.Tensor]]:
        for value, result in zip(self._outputs, results, strict=True):
            wanted, found = concrete(value.tensor_type), TensorType.of(result)
            if not wanted.agrees_with(found):
                raise Mismatch(f"its first result differed from torch's ({found} for {wanted})")
            yield value, result

    def _looked_up_rows(self, value: Value) -> Iterable[Sequence[int]]:
        """The gradient of an embedding is zero nearly everywhere else."""
        for node in self._region.nodes:
            if node.op is ops.embedding_backward and node.output.shape == value.shape:
                index = self._inputs[self._region.inputs.index(node.args[1])]
                if index.numel():
                    yield int(index[(0,) * index.ndim]), 0

    def _tolerance(self, value: Value) -> float:
        return max(map(tolerance_for, (value.dtype, self._precision or value.dtype)))

    def _intervals(self) -> IntervalSampler:
        return IntervalSampler(self._region, self._inputs)

    @staticmethod
    def _require(
        suspects: torch.Tensor, interval: Tensors, actual: torch.Tensor, expected: torch.Tensor
    ) -> None:
        if (wrong := suspects & ~contains(tuple(interval), actual)).any():
            raise Mismatch(_describe(wrong, actual, expected))


def _describe(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> str:
    """It names no element's value, as the text goes into saved reports."""
    error = float(_element_errors(actual, expected)[wrong].max()) if wrong.any() else math.inf
    size = f", by up to {error:.2g} of their size" if math.isfinite(error) else ""
    counted = f"{int(wrong.sum())} of {wrong.numel()} compared elements{size}"
    return f"its first result differed from torch's (in {counted})"
