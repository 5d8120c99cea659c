"""One step of a recurrent net, as torch computes it on a CPU.

Torch's own decomposition writes in place to the chunks of one tensor, which no kernel could fuse.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Value
from thunderlab.ops.activations import relu
from thunderlab.ops.definition import require, spelled
from thunderlab.ops.layout import agree
from thunderlab.ops.pointwise import tanh
from thunderlab.ops.views import chunk

_is_autocasting = functools.partial(torch.is_autocast_enabled, "cpu")
_cell = functools.partial(spelled, settings=_is_autocasting)


def _gates(
    x: Value,
    states: Sequence[Value],
    count: int,
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> tuple[Value, Value]:
    """The input's and the hidden state's shares of `count` gates."""
    # A GPU has fused cells, which round otherwise. Autocast would reach only the matmuls inside.
    require(x.device.type == "cpu" and not _is_autocasting())
    matrices, biases = (x, *states, w_ih, w_hh), [b for b in (b_ih, b_hh) if b is not None]
    require(all(each.ndim == 2 for each in matrices) and all(each.ndim == 1 for each in biases))
    require(x.dtype.is_floating_point and all(v.dtype is x.dtype for v in (*matrices, *biases)))
    for state in states:
        agree(state.shape, (x.shape[0], w_hh.shape[1]))
        require(state.shape == (x.shape[0], w_hh.shape[1]))
    require(all(each.shape[0] == count * w_hh.shape[1] for each in (w_ih, w_hh, *biases)))
    return ops.linear(x, w_ih, b_ih), ops.linear(states[0], w_hh, b_hh)


def _rnn_cell(activation: Callable[[Value], Any], x: Value, hidden: Value, *weights: Any) -> Any:
    from_input, from_hidden = _gates(x, [hidden], 1, *weights)
    return activation(from_hidden + from_input)


_cell("rnn_tanh_cell")(functools.partial(_rnn_cell, tanh))
_cell("rnn_relu_cell")(functools.partial(_rnn_cell, relu))


@_cell("gru_cell")
def _gru_cell(x: Value, hidden: Value, *weights: Any) -> Any:
    from_input, from_hidden = (chunk(each, 3, 1) for each in _gates(x, [hidden], 3, *weights))
    reset = ops.sigmoid(from_hidden[0] + from_input[0])
    update = ops.sigmoid(from_hidden[1] + from_input[1])
    new = ops.tanh(from_input[2] + from_hidden[2] * reset)
    return (hidden - new) * update + new


@_cell("lstm_cell")
def _lstm_cell(x: Value, states: Sequence[Value], *weights: Any) -> Any:
    from_input, from_hidden = _gates(x, states, 4, *weights)
    admit, forget, new, output = chunk(from_hidden + from_input, 4, 1)
    cell = ops.sigmoid(forget) * states[1] + ops.sigmoid(admit) * ops.tanh(new)
    return ops.sigmoid(output) * ops.tanh(cell), cell
