"""Interval arithmetic: every result that a right kernel could give, however it rounds.

Cancellation, a tie or an overflow can take two right results far apart. No tolerance tells that
from a wrong kernel, but these bounds do. NaN at either end means that anything is possible.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.executors.kernel.sampling import Estimate, Sampler, is_operand
from thunderlab.executors.kernel.windows import ATTENTIONS, mask_position
from thunderlab.ir import Kind, Node

_FUNCTION_ULPS = 8  # ours and torch's errors in `exp` and its kin, together
_SUM_ULPS = 32  # of the sum of magnitudes, and more for each term of a block:
_ULPS_PER_TERM, _BLOCK = 0.25, 1024
_EXACT = frozenset(
    ("cast", "where", "neg", "abs", "sign", "maximum", "minimum", "floor", "ceil", "trunc", "round")
)


def contains(interval: Estimate, tensor: torch.Tensor) -> torch.Tensor:
    low, high = interval
    return ((low <= tensor) & (tensor <= high)) | low.isnan() | high.isnan()


class IntervalSampler(Sampler):
    """Its estimates are a lower and an upper bound."""

    def exactly(self, tensor: torch.Tensor) -> Estimate:
        return tensor, tensor

    def apply(self, node: Node, run: Callable[..., Any], args: Sequence[Any]) -> Estimate:
        if node.op.kind is Kind.POINTWISE and node.op is not ops.clone:
            return _pointwise(node.op.name, run, args)
        if node.op.kind is Kind.LIBRARY:
            return _library(node, run, args)
        if node.op in (ops.take, ops.gather) and not torch.equal(*args[-1]):
            anywhere = run(*_ends(args[:-1], 0), torch.zeros_like(args[-1][0]))
            return _unknown_where(torch.tensor(True, device=anywhere.device), anywhere, anywhere)
        return run(*_ends(args, 0)), run(*_ends(args, 1))

    def reduce(self, node: Node, operand: Estimate) -> Estimate:
        low, high = super().reduce(node, operand)
        if node.op is not ops.sum:
            return low, high
        dims, dtype = node.args[1], node.output.dtype
        if not dtype.is_floating_point:  # A sum of whole numbers may wrap.
            is_unsure = (operand[0] != operand[1]).sum(dims, True) > 0
            return _unknown_where(is_unsure, low, high)
        magnitude = torch.maximum(*map(torch.abs, operand)).double().sum(dims, True)
        slack = magnitude * _sum_error(operand[0].numel() // max(low.numel(), 1), dtype)
        # In some order, the partial sums may overflow.
        limit = torch.finfo(torch.promote_types(dtype, torch.float32)).max
        return _unknown_where(magnitude > limit, low - slack, high + slack)

    def rounded(self, total: Estimate, dtype: torch.dtype) -> Estimate:
        low, high = total
        return _widened(low, high, dtype, 0) if low.dtype is not dtype else total


def _ends(args: Sequence[Any], end: int) -> list[Any]:
    return [each[end] if is_operand(each) else each for each in args]


def _working_epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _sum_error(terms: int, dtype: torch.dtype) -> float:
    return (_SUM_ULPS + min(terms, _BLOCK) * _ULPS_PER_TERM) * _working_epsilon(dtype)


def _widened(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype, ulps: int) -> Estimate:
    """By one rounding to `dtype`, which a kernel may skip: then it may not overflow either."""
    limits = torch.finfo(dtype)
    error = limits.eps + ulps * _working_epsilon(dtype)
    low, high = low.double().clamp(max=limits.max), high.double().clamp(min=limits.min)
    low, high = low * (1 - error * low.sign()), high * (1 + error * high.sign())
    return (low - limits.tiny).to(dtype), (high + limits.tiny).to(dtype)


def _unknown_where(condition: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> Estimate:
    ends: tuple[Any, Any] = math.nan, math.nan
    if low.dtype is torch.bool:
        ends = False, True
    elif not low.is_floating_point():
        ends = torch.iinfo(low.dtype).min, torch.iinfo(low.dtype).max
    return low.masked_fill(condition, ends[0]), high.masked_fill(condition, ends[1])


def _pointwise(name: str, run: Callable[..., Any], args: Sequence[Any]) -> Estimate:
    """Most functions have their extremes at the operands' ends, or at zero."""
    operands = [each for each in args if is_operand(each)]

    def points(argument: Any) -> Sequence[Any]:
        if not is_operand(argument):
            return [argument]
        return [*argument, torch.zeros_like(argument[0]).maximum(argument[0]).minimum(argument[1])]

    corners = [run(*corner) for corner in itertools.product(*map(points, args))]
    low, high = (functools.reduce(pick, corners) for pick in (torch.minimum, torch.maximum))

    def in_any(test: Callable[..., torch.Tensor]) -> torch.Tensor:
        return functools.reduce(torch.logical_or, itertools.starmap(test, operands))

    is_unsure = in_any(torch.ne)
    if name in ("eq", "ne"):
        (a, b), (c, d) = _ends(args, 0), _ends(args, 1)
        return _unknown_where(is_unsure & ~ops.gt.run(a, d) & ~ops.lt.run(c, b), low, high)
    if name == "where":
        return low, high
    if low.dtype is torch.bool:
        return _unknown_where(in_any(lambda a, b: a.isnan() | b.isnan()), low, high)
    if not low.is_floating_point():
        return _unknown_where(is_unsure, low, high)
    if name in ("div", "pow"):  # They have a pole at zero.
        crosses = in_any(lambda a, b: (a < b) & (a <= 0) & (b >= 0))
        low, high = _unknown_where(crosses & (low.isinf() | high.isinf()), low, high)
    elif name in ("sin", "cos"):
        bulge = (operands[0][1] - operands[0][0]).square()
        low, high = low - bulge, high + bulge
    elif name == "sign":
        low, high = _unknown_where(in_any(lambda a, b: a.isnan() | b.isnan()), low, high)
    if name in _EXACT:
        return low, high
    return _widened(low, high, low.dtype, 0 if name in ("add", "sub", "mul") else _FUNCTION_ULPS)


def _library(node: Node, run: Callable[..., Any], args: Sequence[Any]) -> Estimate:
    """Its operands are exact: they are a kernel's inputs, at most viewed or cast."""

    def with_floats(change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        given = _ends(args, 0)
        return [change(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in given]

    dtype, wide = run(*_ends(args, 0)).dtype, with_floats(torch.Tensor.float)
    result = run(*wide)
    if not dtype.is_floating_point:
        return result, result
    if node.op in ATTENTIONS:
        slack = _attention_error(node, wide)
    else:  # The others add up products of their operands.
        slack = run(*with_floats(lambda x: x.float().abs())).abs() * _sum_error(_BLOCK, dtype)
    low, high = _unknown_where(~slack.isfinite(), result - slack, result + slack)
    return _widened(low, high, dtype, 0)


def _attention_error(node: Node, args: Sequence[Any]) -> torch.Tensor:
    """The error of a score becomes a relative error of its weight."""
    tensors, (mask, _, scale, *dropout) = args[: mask_position(node)], args[mask_position(node) :]
    norms = [torch.linalg.vector_norm(x, dim=-1).max() for x in tensors]
    is_backward = node.op is ops.attention_backward
    query, key, value = norms[is_backward:][:3]
    score = query * key * abs(scale)
    if mask is not None:  # Only a row that is masked throughout has large scores that count.
        score = score + mask.amax(-1).nan_to_num(math.nan, math.inf, 0).abs().max()
    size = 1 + value
    if is_backward:
        of_scores = len(node.outputs) > 3
        size = norms[0] * (1 + value * (torch.maximum(query, key) * abs(scale) + of_scores))
    if dropout:
        size = size / dropout[1]
    error: torch.Tensor = (_SUM_ULPS + 4 * score) * _working_epsilon(torch.float32) * size
    return error
