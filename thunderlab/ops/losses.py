"""Loss functions. Each operator gives one loss for each element, and its spelling reduces them."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from thunderlab import ops
from thunderlab.ir import Value
from thunderlab.ops.activations import log_sigmoid
from thunderlab.ops.definition import Defined, composite, require, spelled
from thunderlab.ops.layout import agree, with_size
from thunderlab.ops.pointwise import HALF_DTYPES, in_float32, in_single_precision, where, widened
from thunderlab.ops.promotion import promoted
from thunderlab.ops.softmaxes import exponentials
from thunderlab.ops.statistics import mean

_NONE, _MEAN, _SUM = range(3)


def _total(x: Value) -> Any:
    return ops.sum(x, tuple(range(x.ndim))) if x.ndim else x


def _reduced(losses: Value, reduction: int) -> Any:
    if reduction == _NONE or not losses.ndim:
        return losses
    return _total(losses) if reduction == _SUM else mean(losses, tuple(range(losses.ndim)))


def _class_axis(scores: Value) -> int:
    return min(scores.ndim - 1, 1)


def _labels(scores: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    """Which rows count, and a label that is safe to look up for each, both beside `scores`."""
    label = ops.unsqueeze(target, _class_axis(scores))
    counts = ops.ne(label, ignore_index)
    return counts, where(counts, label, 0)


@composite(
    lambda x, target, ignored: F.cross_entropy(x, target, ignore_index=ignored, reduction="none"),
    contiguous=True,
    may_raise=True,
)
@in_float32
def cross_entropy(logits: Value, target: Value, ignore_index: int) -> Any:
    dim = _class_axis(logits)
    counts, label = _labels(logits, target, ignore_index)
    peak, _, total = exponentials(logits, dim)
    losses = where(counts, -(ops.gather(logits, dim, label) - peak - ops.log(total)), 0)
    return ops.reshape(losses, target.shape)


@cross_entropy.gradient("logits")
def _cross_entropy_gradient(
    grad: Value, y: Value, logits: Value, target: Value, ignore_index: int
) -> Any:
    dim = _class_axis(logits)
    counts, label = _labels(logits, target, ignore_index)
    _, terms, total = exponentials(widened(logits), dim)
    grad = where(counts, ops.unsqueeze(widened(grad), dim), 0)
    return terms * (grad / total) - where(ops.eq(ops.positions_along(logits, dim), label), grad, 0)


@composite(
    lambda x, target, ignored: F.nll_loss(x, target, ignore_index=ignored, reduction="none"),
    contiguous=True,
    may_raise=True,
)
def nll_loss(scores: Value, target: Value, ignore_index: int) -> Any:
    counts, label = _labels(scores, target, ignore_index)
    losses = where(counts, -ops.gather(scores, _class_axis(scores), label), 0)
    return ops.reshape(losses, target.shape)


def _classification(
    op: Defined, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> Value:
    require(target.dtype is torch.int64 and target.ndim == x.ndim - 1)
    agree(with_size(x.shape, _class_axis(x)), target.shape)
    agree(() if weight is None else weight.shape, x.shape[_class_axis(x) :])
    losses = op(x, target, ignore_index)
    counts = ops.ne(target, ignore_index)
    if weight is not None:
        shares = where(counts, ops.take(ops.detach(weight), 0, where(counts, target, 0)), 0)
        losses = losses * shares
    if reduction != _MEAN:
        return _reduced(losses, reduction)  # type: ignore[no-any-return]
    total = _total(widened(losses))
    count = _total(ops.convert(counts if weight is None else shares, total.dtype))
    return ops.convert(total / count, x.dtype)


@spelled("cross_entropy_loss")
def _cross_entropy(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    require(not label_smoothing)
    return _classification(cross_entropy, logits, target, weight, reduction, ignore_index)


@spelled("nll_loss_nd", "nll_loss", "nll_loss2d")
def _nll_loss(
    scores: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> Value:
    return _classification(nll_loss, scores, target, weight, reduction, ignore_index)


@spelled("mse_loss")
def _mse_loss(x: Value, target: Value, reduction: int = _MEAN) -> Any:
    x, target = promoted(x, target)
    return _reduced(ops.power(x - target, 2), reduction)


@composite(lambda x, target, delta: F.huber_loss(x, target, reduction="none", delta=delta))
def huber_loss(x: Value, target: Value, delta: float) -> Any:
    distance = ops.abs(x - target)
    return where(distance < delta, distance * distance * 0.5, (distance - 0.5 * delta) * delta)


@huber_loss.gradient("x")
def _huber_gradient(grad: Value, y: Value, x: Value, target: Value, delta: float) -> Any:
    return grad * ops.clamp(x - target, -delta, delta)


huber_loss.gradient("target")(lambda *args: -_huber_gradient(*args))


@composite(lambda x, target, beta: F.smooth_l1_loss(x, target, reduction="none", beta=beta))
def smooth_l1_loss(x: Value, target: Value, beta: float) -> Any:
    distance = ops.abs(x - target)
    return where(distance < beta, distance * 0.5 * distance / beta, distance - 0.5 * beta)


@smooth_l1_loss.gradient("x")
def _smooth_l1_gradient(grad: Value, y: Value, x: Value, target: Value, beta: float) -> Any:
    return grad * (ops.clamp(x - target, -beta, beta) / beta)


smooth_l1_loss.gradient("target")(lambda *args: -_smooth_l1_gradient(*args))


def _robust_loss(
    op: Defined, x: Value, target: Value, reduction: int = _MEAN, width: float = 1.0
) -> Any:
    require(x.dtype is target.dtype and x.shape == target.shape and in_single_precision(width) > 0)
    require(x.dtype not in HALF_DTYPES)  # Eager rounds differently for each type and device.
    return _reduced(op(x, target, width), reduction)


spelled("huber_loss")(functools.partial(_robust_loss, huber_loss))
spelled("smooth_l1_loss")(functools.partial(_robust_loss, smooth_l1_loss))


@spelled("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = _MEAN,
) -> Any:
    require(
        all(each is None or each.dtype is logits.dtype for each in (target, weight, pos_weight))
    )
    x, target = widened(logits), widened(target)
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((widened(pos_weight) - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    if weight is not None:
        losses = losses * widened(weight)
    return ops.convert(_reduced(losses, reduction), logits.dtype)
