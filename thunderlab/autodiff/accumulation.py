"""Adds up the gradients that a value gets from its readers."""

from __future__ import annotations

from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.ir import Value, hint, surely_at_most
from thunderlab.ops.autograd_operators import or_zeros


class _Piece(NamedTuple):
    """A gradient that is zero outside a stretch of one axis, as that of a slice is."""

    axis: int
    start: int
    content: Value
    padded: Value


class GradientSum:
    """Adds each gradient as it comes, so that few are alive at once.

    Those of slices wait, to be joined: adding the n parts of a split would take n times as long.
    With a `dtype`, each is converted first, as autograd does for a leaf's `grad_dtype`.
    """

    def __init__(self, value: Value, dtype: torch.dtype | None = None) -> None:
        self._value, self._dtype = value, dtype
        self._sum: Value | None = None
        self._pieces: list[_Piece] = []
        self.is_reached = False  # If so, its total is zeros rather than None.

    def add(self, grad: Value) -> None:
        piece = _as_piece(grad)
        if piece is None:
            self._add_now(grad)
        else:
            self._pieces.append(piece)

    def total(self) -> Value | None:
        waiting = sorted(self._pieces, key=lambda piece: (piece.axis, hint(piece.start)))
        self._pieces = []
        run: list[_Piece] = []
        for piece in waiting:
            if run and (
                piece.axis != run[-1].axis or not surely_at_most(_stop(run[-1]), piece.start)
            ):
                self._add_now(self._joined(run))
                run = []
            run.append(piece)
        if run:
            self._add_now(self._joined(run))
        if self._sum is None and self.is_reached:
            self._add_now(ops.zeros_like(self._value))
        elif self._sum is not None and self.is_reached:
            self._sum = or_zeros(self._sum, self._value)
        return self._sum

    def _add_now(self, grad: Value) -> None:
        if self._dtype is not None:
            grad = ops.convert(or_zeros(grad, self._value), self._dtype)
        if self._sum is None:
            self._sum = grad
        else:
            self._sum = ops.add(or_zeros(self._sum, self._value), or_zeros(grad, self._value))

    def _joined(self, run: list[_Piece]) -> Value:
        if len(run) == 1:
            return run[0].padded
        axis, value = run[0].axis, self._value
        parts, reached = [], 0
        for piece in [*run, None]:
            start = value.shape[axis] if piece is None else piece.start
            if start != reached:
                gap = (*value.shape[:axis], start - reached, *value.shape[axis + 1 :])
                parts.append(ops.full(gap, 0.0, value.dtype, value.device))
            if piece is not None:
                parts.append(piece.content)
                reached = _stop(piece)
        joined: Value = ops.cat(tuple(parts), axis)
        return joined


def _stop(piece: _Piece) -> int:
    return piece.start + piece.content.shape[piece.axis]


def _as_piece(grad: Value) -> _Piece | None:
    node = grad.producer
    if node is None or node.op is not ops.pad:
        return None
    content, padding, filling = node.args
    axes = [axis for axis, pair in enumerate(padding) if any(pair)]
    if filling != 0 or len(axes) != 1:
        return None
    return _Piece(axes[0], padding[axes[0]][0], content, grad)
