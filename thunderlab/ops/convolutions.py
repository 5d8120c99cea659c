"""Convolution, which is left to a library."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Shape, TensorType, Value, dense_strides
from thunderlab.ops.definition import Gradients, primitive, require, spelled
from thunderlab.ops.layout import agree, channels_last_strides, is_channels_last
from thunderlab.ops.reductions import require_elements


def _type_for(shape: Shape, x: Value, weight: Value) -> TensorType:
    last = is_channels_last(x) or is_channels_last(weight)
    return TensorType(
        shape, x.dtype, x.device, (channels_last_strides if last else dense_strides)(shape)
    )


def _with_strides(result: torch.Tensor, strides: Shape | None) -> torch.Tensor:
    if strides is None or result.stride() == strides:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _run_forward(*args: Any, strides: Shape | None = None) -> torch.Tensor:
    """`strides` is a keyword of a node whose layout was chosen by a pass, and not by torch."""
    return _with_strides(torch.convolution(*args), strides)


@primitive(Kind.LIBRARY, _run_forward)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> TensorType:
    """`x` has a batch dimension, and each tuple one number for each dimension of space."""
    space = []
    for axis, (size, window) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        margin = dilation[axis] * (window - 1) + 1 - 2 * padding[axis]
        if transposed:
            space.append((size - 1) * stride[axis] + margin + output_padding[axis])
        else:
            space.append((size - margin) // stride[axis] + 1)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    return _type_for((x.shape[0], channels, *space), x, weight)


def _run_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    settings: Any,
    needed: Sequence[bool],
    strides: Sequence[Shape | None] = (None, None),
) -> list[torch.Tensor]:
    backward = torch.ops.aten.convolution_backward.default
    grads = backward(grad, x, weight, None, *settings, (*needed, False))
    results = [each for each, is_needed in zip(grads, needed, strict=False) if is_needed]
    return list(map(_with_strides, results, strides))


@primitive(Kind.LIBRARY, _run_backward)
def convolution_backward(
    grad: Value, x: Value, weight: Value, settings: tuple[Any, ...], needed: tuple[bool, bool]
) -> list[TensorType]:
    """The `needed` ones of the gradients of `x` and `weight`. `settings` start at `stride`."""
    pairs = zip((x, weight), needed, strict=True)
    return [_type_for(each.shape, x, weight) for each, is_needed in pairs if is_needed]


@convolution.joint_gradient
def _gradient(node: Node, grads: Sequence[Value], wanted: Container[Value]) -> Gradients:
    x, weight, bias, *settings = node.args
    (grad,) = grads
    needed = (x in wanted, weight in wanted)
    if any(needed):
        results = convolution_backward(grad, x, weight, tuple(settings), needed)
        yield from zip([each for each in (x, weight) if each in wanted], results, strict=True)
    if bias is not None and bias in wanted:
        yield bias, ops.sum(grad, (0, *range(2, grad.ndim)))


@spelled("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    require(x.ndim == weight.ndim and x.dtype is weight.dtype)
    require(bias is None or bias.dtype is x.dtype)

    agree(x.shape[1:2], [weight.shape[0] if transposed else weight.shape[1] * groups])
    agree(
        () if bias is None else bias.shape,
        [weight.shape[1] * groups if transposed else weight.shape[0]],
    )

    def each(numbers: Sequence[int]) -> Shape:
        return tuple(numbers) * (x.ndim - 2 if len(numbers) == 1 else 1)

    steps = each(stride), each(padding), each(dilation)
    result = convolution(x, weight, bias, *steps, transposed, each(output_padding), groups)
    for image in (x, weight, result):
        require_elements(image, tuple(range(2, x.ndim)))
    return result


@spelled("conv1d", "conv2d", "conv3d")
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    return _convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)
