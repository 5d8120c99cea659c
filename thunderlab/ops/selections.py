"""Gradients for torch's operators that pick positions, or add at them, without its engine."""

from __future__ import annotations

from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, TensorType, Value, emit
from thunderlab.ops.definition import opaque_when_training, primitive, require
from thunderlab.ops.indexing import gather, take
from thunderlab.ops.layout import axis_of, dense_like

# Where each takes `dim` among its arguments. Each returns values, and their positions along it.
_DIM_AT = {"topk": 2, "sort": 1, "sort.stable": 1, "kthvalue": 2, "max.dim": 1, "min.dim": 1}


def _is_dense(result: Value) -> bool:
    return result.type == dense_like(result, result.shape)


@opaque_when_training(*_DIM_AT)
def _gathered_again(node: Node, name: str) -> Any:
    x, at = node.args[0], _DIM_AT[name]
    require(x.ndim and len(node.outputs) == 2 and _is_dense(node.outputs[0]))
    dim = axis_of(node.args[at] if at < len(node.args) else node.kwargs.get("dim", -1), x.ndim)
    types = [output.type for output in node.outputs]
    _, positions = emit(node.op, (ops.detach(x), *node.args[1:]), types, node.kwargs)
    picked = gather(
        x, dim, positions if positions.ndim == x.ndim else ops.unsqueeze(positions, dim)
    )
    return ops.reshaped(picked, positions.shape), positions


@primitive(Kind.LIBRARY, torch.index_add, may_raise=True)
def index_add(x: Value, dim: int, index: Value, source: Value) -> TensorType:
    return dense_like(x, x.shape)


@index_add.gradient("x")
def _index_add_gradient_of_x(grad: Value, *_: Any) -> Any:
    return grad


@index_add.gradient("source")
def _index_add_gradient(grad: Value, y: Value, x: Value, dim: int, index: Value, _: Value) -> Any:
    return take(grad, dim, index)


@opaque_when_training("index_add", "index_add_")
def _index_add(node: Node, name: str) -> Any:
    x, dim, index, source = node.args
    require(x.ndim and source.ndim == x.ndim and index.ndim == 1 and index.dtype is torch.int64)
    require(node.kwargs.get("alpha", 1) == 1 and _is_dense(node.outputs[0]))
    return index_add(x, axis_of(dim, x.ndim), index, source)
