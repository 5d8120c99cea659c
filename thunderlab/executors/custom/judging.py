"""Whether a user's kernel gives the pattern's result, up to rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from thunderlab.measure import Comparison, compare

# A kernel may be this many times as far from the exact result as torch is.
_ROUNDING_FACTOR = 2.0
# Masks are often -1e4 or -1e9, and a trial's other data may halve them.
_MASK_BELOW = -4e3
_MASK_GAP = 20.0


def _scale_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """How far the best multiple of `exact` is from one. Rounding averages out here; a bug stays."""
    actual, exact = (each.double().nan_to_num(0, 0, 0).flatten() for each in (actual, exact))
    size = float(exact.dot(exact))
    return abs(float(actual.dot(exact)) / size - 1) if size else 0.0


def _rounds_as_well(
    actual: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, tolerance: float
) -> bool:
    ours, theirs = (compare(each, exact.to(eager.dtype)).error for each in (actual, eager))
    scales = _scale_error(actual, exact), _scale_error(eager, exact)
    return (
        ours < float("inf")
        and ours <= max(tolerance, _ROUNDING_FACTOR * theirs)
        and scales[0] <= max(tolerance / 2, _ROUNDING_FACTOR * scales[1])
    )


def _parts(eager: torch.Tensor) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """The whole, and then what a mask leaves, as the mask's size would hide any error there."""
    yield lambda tensor: tensor
    if eager.is_floating_point() and eager.itemsize > 1 and (masked := eager < _MASK_BELOW).any():
        peak = float(eager.masked_fill(masked, 0).abs().max())
        if 0 < peak * _MASK_GAP < -float(eager[masked].max()):
            yield lambda tensor: tensor.masked_fill(masked, 0)


def judge(
    actual: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    precisely: Callable[[], Sequence[torch.Tensor]],
    precision: torch.dtype | None,
    tolerance: float | None,
) -> Comparison:
    """The first result that is wrong, or else the one furthest from eager's."""
    verdicts, exact = [], None
    for position, part in ((at, part) for at, each in enumerate(eager) for part in _parts(each)):
        ours, theirs = part(actual[position]), part(eager[position])
        found = compare(ours, theirs, precision=precision)
        if tolerance is not None and theirs.is_floating_point():
            found = dataclasses.replace(found, tolerance=tolerance)
        if not found and theirs.is_floating_point() and ours.dtype == theirs.dtype:
            # Torch rounds after every operation and a fused kernel does not.
            try:
                exact = precisely() if exact is None else exact
            except (RuntimeError, TypeError):  # some operators have no wider form
                return found
            if _rounds_as_well(ours, theirs, part(exact[position]), found.tolerance):
                found = dataclasses.replace(found, tolerance=found.error)
        if not found:
            return found
        verdicts.append(found)
    return max(verdicts, key=lambda each: each.error)
