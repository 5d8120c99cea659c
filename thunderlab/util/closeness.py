"""Whether two results agree up to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

_TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
}
# An error is excused up to this multiple of the distance between two valid results.
_RERUN_FACTOR = 4.0
# Where those two share no digit, the tensor is rounding noise, and only its size means anything.
_NOISE_FACTOR = 100.0


@dataclass(frozen=True)
class Comparison:
    """The worst tensor's error, relative to that tensor's scale. `path` leads to the tensor.

    The error is infinite where shapes, integers, NaNs or infinities disagree.
    """

    error: float
    tolerance: float
    description: str
    path: tuple[Any, ...] = ()
    largest_difference: float = math.inf

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.matches


def tolerance_for(dtype: torch.dtype) -> float:
    """The relative error that rounding may explain. Zero for integers."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _TOLERANCES.get(dtype.to_real() if dtype.is_complex else dtype) or torch.finfo(dtype).eps


def compare(
    actual: Any,
    expected: Any,
    *,
    precision: torch.dtype | None = None,
    floor: float = 0.0,
    rerun: Any = None,
) -> Comparison:
    """Compare tensors, or nested sequences and mappings of them. Other objects are skipped.

    A tensor's error is the larger of two ratios: the largest difference to the largest magnitude,
    and the norm of the difference to the norm. `precision` is the narrowest dtype used on the way,
    if the results are wider. A result that cancels to nothing has no scale of its own, so give
    either a `floor` under the magnitude, or a `rerun`: `expected` again, rounded differently.
    """
    results = list(_compare_trees(actual, expected, rerun, (), precision, floor))
    worst = max(results, key=_severity, default=Comparison(0.0, 0.0, "identical", (), 0.0))
    if worst.path and not worst.matches:
        place = "".join(f"[{step!r}]" for step in worst.path)
        return replace(worst, description=f"{place}: {worst.description}")
    return worst


def _severity(result: Comparison) -> float:
    if not result.error:
        return 0.0
    return result.error / result.tolerance if result.tolerance else math.inf


def _compare_trees(
    actual: Any,
    expected: Any,
    rerun: Any,
    path: tuple[Any, ...],
    precision: torch.dtype | None,
    floor: float,
) -> Iterator[Comparison]:
    form, expected_form = _form(actual), _form(expected)
    if form != expected_form:
        yield Comparison(math.inf, 0.0, f"{form} where {expected_form} was expected", path)
    elif isinstance(expected, torch.Tensor):
        tolerance = tolerance_for(expected.dtype)
        if tolerance and precision is not None:
            tolerance = max(tolerance, tolerance_for(precision))
        error, largest, problem = _tensor_error(actual, expected, floor)
        if tolerance < error < math.inf and _form(rerun) == form:
            noise, _, _ = _tensor_error(rerun, expected, floor)
            if math.isfinite(noise):
                tolerance = max(tolerance, _RERUN_FACTOR * noise if noise < 0.5 else _NOISE_FACTOR)
        description = f"relative error {error:.2g} (tolerance {tolerance:.2g})"
        description = problem or (description if error else "identical")
        yield Comparison(error, tolerance, description, path, largest)
    else:
        has_rerun = _form(rerun) == form
        for key in _keys(expected):
            again = rerun[key] if has_rerun else None
            yield from _compare_trees(
                actual[key], expected[key], again, (*path, key), precision, floor
            )


def _keys(item: Any) -> Sequence[Any]:
    if isinstance(item, Mapping):
        return list(item)
    return range(len(item)) if isinstance(item, tuple | list) else ()


def _form(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        return f"a {item.dtype} tensor of shape {tuple(item.shape)} on {item.device}"
    if isinstance(item, Mapping):
        return f"a mapping with keys {sorted(map(repr, item))}"
    if isinstance(item, tuple | list):
        return f"a sequence of {len(item)}"
    return "None" if item is None else "an object"


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _tensor_error(
    actual: torch.Tensor, expected: torch.Tensor, floor: float
) -> tuple[float, float, str]:
    """The relative error, the largest difference, and what is wrong if those are infinite."""
    if expected.numel() == 0 or expected.is_meta:
        return 0.0, 0.0, ""
    dtype = expected.dtype
    actual, expected = _comparable(actual), _comparable(expected)
    if torch.equal(actual, expected):
        return 0.0, 0.0, ""
    count = expected.numel()
    if not expected.is_floating_point():
        return math.inf, math.inf, f"{int((actual != expected).sum())} of {count} elements differ"

    # Masks hold the dtype's extreme values. Counted in the scale, they would hide any error.
    extreme = torch.finfo(dtype).max / 2
    peak = _peak(expected)
    if not (peak < extreme and math.isfinite(_peak(actual))):
        special = ~(actual.isfinite() & expected.isfinite())
        unequal = special & (actual != expected) & ~(actual.isnan() & expected.isnan())
        if unequal.any():
            # The text goes into saved reports, which hold no tensor's values.
            firsts = (each[unequal][0].item() for each in (actual, expected))
            example = " for ".join("a number" if math.isfinite(x) else str(x) for x in firsts)
            differing = f"{int(unequal.sum())} of {count} elements"
            problem = f"{differing} differ in being NaN or infinite, such as {example}"
            return math.inf, math.inf, problem
        close = (actual - expected).abs() <= tolerance_for(dtype) * expected.abs()
        settled = special | ((expected.abs() >= extreme) & close)
        actual, expected = actual.masked_fill(settled, 0), expected.masked_fill(settled, 0)
        peak = _peak(expected)

    # Below the smallest normal number, rounding is absolute.
    floor = max(floor, torch.finfo(dtype).tiny)
    scale = max(peak, floor)
    difference = actual - expected
    largest = _peak(difference)
    if largest > 1e6 * scale:
        return min(largest / scale, 1e30), largest, ""
    norm = max(_norm(expected, scale), floor / scale * math.sqrt(count))
    return max(largest / scale, _norm(difference, scale) / norm), largest, ""


def _norm(tensor: torch.Tensor, scale: float) -> float:
    """In units of `scale`. Dividing first costs a copy, so only where squares could be lost."""
    if 1e-9 < scale < 1e6:
        return float(torch.linalg.vector_norm(tensor)) / scale
    return float(torch.linalg.vector_norm(tensor / scale))


def _peak(tensor: torch.Tensor) -> float:
    lowest, highest = torch.aminmax(tensor)
    return float(torch.maximum(-lowest, highest))
