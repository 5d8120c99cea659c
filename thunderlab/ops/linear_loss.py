"""An output layer and its cross-entropy as one operator, whose logits need never be whole.

It gives the gradients of the losses' sum along with them, while each chunk of logits is at hand.
The backward pass only scales those, so no matmul is repeated.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunderlab import ops
from thunderlab.ir import Kind, Node, TensorType, Value, dense_strides
from thunderlab.ops.definition import primitive
from thunderlab.ops.layout import dense_like
from thunderlab.ops.softmaxes import exponentials


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, chunks: int
) -> list[Tensor]:
    logits = F.linear(x, weight, bias)
    losses = F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    with torch.no_grad():
        counts = (target != ignore_index)[:, None]
        shares = counts.to(x.dtype)
        grad = logits.softmax(1).mul_(shares).scatter_add_(1, target[:, None] * counts, -shares)
        return [losses, grad @ weight, grad.T @ x, grad.sum(0)]


@primitive(Kind.LIBRARY, _run, may_raise=True)
def linear_cross_entropy(
    x: Value, weight: Value, bias: Value | None, target: Value, ignore_index: int, chunks: int
) -> list[TensorType]:
    """Each row's loss, and their sum's gradients for `x`, `weight` and `bias`.

    Only a sum or mean of the losses may be differentiated, and only once.
    """
    of_weight = TensorType(
        weight.shape, x.dtype, x.device, dense_strides(weight.shape, weight.strides)
    )
    of_bias = dense_like(x, weight.shape[:1])
    return [dense_like(x, target.shape), dense_like(x, x.shape), of_weight, of_bias]


@linear_cross_entropy.joint_gradient
def _gradient(
    node: Node, grads: Sequence[Value], wanted: Container[Value]
) -> Iterator[tuple[Value, Value]]:
    x, weight, bias, target, ignore_index, _ = node.args
    _, of_x, of_weight, of_bias = node.outputs
    counts = ops.ne(target, ignore_index)
    if x in wanted:
        yield x, of_x * ops.unsqueeze(ops.where(counts, grads[0], 0), 1)
    # A mean over no rows hands out an infinite gradient, which in eager reaches nothing.
    any_counts = ops.sum(ops.convert(counts, x.dtype), (0,), True) > 0
    factor = ops.where(any_counts, ops.slice(grads[0], 0, 0, 1), 0)
    for parameter, gradient in (weight, of_weight), (bias, of_bias):
        if parameter is not None and parameter in wanted:
            yield parameter, gradient * factor


def in_chunks(node: Node) -> list[Value]:
    """Emit the operator as primitives, for one run of rows after another."""
    x, weight, bias, target, ignore_index, chunks = node.args
    losses, of_x, of_parameters = [], [], list[Any]()
    for start, stop in itertools.pairwise(x.shape[0] * at // chunks for at in range(chunks + 1)):
        rows, labels = (ops.slice(each, 0, start, stop) for each in (x, target))
        loss, grad = _loss_and_gradient(ops.linear(rows, weight, bias), labels, ignore_index)
        to_rows, to_weight = (ops.linear.rules[at](grad, None, rows, weight, bias) for at in (0, 1))
        terms = [to_weight, ops.sum(grad, (0,))]
        of_parameters = list(map(ops.add, of_parameters, terms)) if of_parameters else terms
        losses.append(loss)
        of_x.append(to_rows)
    return [ops.cat(losses, 0), ops.cat(of_x, 0), *of_parameters]


def _loss_and_gradient(logits: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    label = ops.unsqueeze(target, 1)
    counts = ops.ne(label, ignore_index)
    label, share = ops.where(counts, label, 0), ops.convert(counts, logits.dtype)
    peak, terms, total = exponentials(logits, 1)
    losses = ops.where(counts, -(ops.gather(logits, 1, label) - peak - ops.log(total)), 0)
    is_label = ops.eq(ops.positions_along(logits, 1), label)
    return ops.reshape(losses, target.shape), terms * (share / total) - ops.where(
        is_label, share, 0
    )
