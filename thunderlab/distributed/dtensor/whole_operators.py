"""Composite operators that can run whole on local tensors, so that executors recognise them.

Where a rule declines, torch decomposes the operator and places each of its parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from thunderlab.distributed.dtensor.redistribution import Placements


class Plan(NamedTuple):
    """The placements of the tensor arguments and of the result, and the result's whole shape."""

    operands: Sequence[Placements]
    result: Placements
    shape: tuple[int, ...]
    is_like_eager: bool = False  # Torch's backward pass is known to do the same on local tensors.


def _on_one_mesh(*tensors: Any) -> list[DTensor] | None:
    given = [each for each in tensors if each is not None]
    if all(type(each) is DTensor and each.device_mesh == given[0].device_mesh for each in given):
        return given
    return None


def _keeps_rows_whole(placement: Any, first_axis: int) -> bool:
    return type(placement) is Replicate or (type(placement) is Shard and placement.dim < first_axis)


def _linear(x: Any, weight: Any, bias: Any = None) -> Plan | None:
    given = _on_one_mesh(x, weight, bias)
    if given is None or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    last, biases, results = x.ndim - 1, [], []
    for pair in zip(x.placements, weight.placements, strict=True):
        if pair == (Replicate(), Shard(0)):
            of_bias, result = Shard(0), Shard(last)
        elif pair == (Shard(last), Shard(1)):
            of_bias = result = Partial()  # type: ignore[assignment]
        elif _keeps_rows_whole(pair[0], last) and pair[1] == Replicate():
            of_bias, result = Replicate(), pair[0]  # type: ignore[assignment]
        else:
            return None
        biases.append(of_bias)
        results.append(result)
    if x.shape[-1] != weight.shape[1]:
        return None
    operands = x.placements, weight.placements, tuple(biases)
    is_tensor_parallel = all(each.is_shard() for each in weight.placements) and (
        bias is None or all(p in (Replicate(), Shard(0)) for p in bias.placements)
    )
    return Plan(operands, tuple(results), (*x.shape[:-1], weight.shape[0]), is_tensor_parallel)


def _norm(x: Any, shape: Sequence[int], *others: Any, **options: Any) -> Plan | None:
    given = _on_one_mesh(x, *(each for each in others if isinstance(each, torch.Tensor)))
    if (
        given is None
        or not all(_keeps_rows_whole(each, x.ndim - len(shape)) for each in x.placements)
        or not all(each.is_replicate() for tensor in given[1:] for each in tensor.placements)
    ):
        return None
    return Plan([each.placements for each in given], x.placements, tuple(x.shape))


WHOLE_OPERATORS: dict[Any, Callable[..., Plan | None]] = {
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.layer_norm.default: _norm,
    torch.ops.aten.rms_norm.default: _norm,
}
