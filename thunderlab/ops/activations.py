"""Activation functions. At a kink, each gradient takes the side that eager's takes."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from thunderlab import ops
from thunderlab.ir import Scalar, Value
from thunderlab.ops.definition import Defined, composite, require, spelled
from thunderlab.ops.pointwise import erf, exp, expm1, in_float32, log1p, sigmoid, tanh, where, wide
from thunderlab.ops.views import chunk

aten = torch.ops.aten


def _spelled_for_floats(op: Defined, *overloads: str) -> None:
    @spelled(*overloads)
    def spelling(x: Value, *args: Any) -> Any:
        require(x.dtype.is_floating_point)
        return op(x, *args)


@composite(torch.relu)
def relu(x: Value) -> Any:
    return ops.maximum(x, 0)


relu.gradient("x")(lambda grad, y, x: where(y <= 0, 0, grad))
spelled("relu")(relu.build)

_CUBIC = 0.044715
_SLOPE = 2 * math.sqrt(2 / math.pi)


def _gate(x: Value, approximate: str) -> Any:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        return sigmoid(x * (x * x * (_SLOPE * _CUBIC) + _SLOPE))
    return (erf(x * math.sqrt(0.5)) + 1) * 0.5


@composite(lambda x, approximate: F.gelu(x, approximate=approximate))
@in_float32
def gelu(x: Value, approximate: str = "none") -> Any:
    return x * _gate(x, approximate)


@composite(lambda grad, x, approximate: aten.gelu_backward(grad, x, approximate=approximate))
@in_float32
def gelu_backward(grad: Value, x: Value, approximate: str) -> Any:
    gate = _gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (x * x * (3 * _SLOPE * _CUBIC) + _SLOPE)
    else:
        slope = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (gate + x * slope)


gelu.gradient("x")(lambda grad, y, x, approximate: gelu_backward(grad, x, approximate))
spelled("gelu")(lambda x, *, approximate="none": gelu(x, approximate))


@composite(F.silu)
@in_float32
def silu(x: Value) -> Any:
    return x * sigmoid(x)


@composite(lambda grad, x: aten.silu_backward(grad, x))
@in_float32
def silu_backward(grad: Value, x: Value) -> Any:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


silu.gradient("x")(lambda grad, y, x: silu_backward(grad, x))
_spelled_for_floats(silu, "silu")


@composite(F.leaky_relu)
def leaky_relu(x: Value, slope: Scalar = 0.01) -> Any:
    return where(x > 0, x, x * slope)


leaky_relu.gradient("x")(lambda grad, y, x, slope: where(x > 0, grad, grad * slope))
_spelled_for_floats(leaky_relu, "leaky_relu")


@composite(lambda x, slope: aten._prelu_kernel(x, slope))
def prelu(x: Value, slope: Value) -> Any:
    return where(x > 0, x, x * slope)


prelu.gradient("x")(lambda grad, y, x, slope: where(x > 0, grad, grad * slope))
prelu.gradient("slope")(lambda grad, y, x, slope: where(x > 0, 0, grad * x))


@spelled("_prelu_kernel")
def _prelu(x: Value, slope: Value) -> Any:
    require(x.dtype is slope.dtype)
    return prelu(x, slope)


@composite(lambda x, *numbers: aten.elu(x, *numbers))
@in_float32
def elu(x: Value, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Any:
    return where(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale)


@elu.gradient("x")
@wide
def _elu_gradient(
    grad: Value, y: Value, x: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar
) -> Any:
    return grad * where(x <= 0, exp(x * input_scale) * (alpha * scale * input_scale), scale)


_spelled_for_floats(elu, "elu")
spelled("celu")(lambda x, alpha=1.0: elu(x, alpha, 1, 1 / alpha))


@composite(F.softplus)
@in_float32
def softplus(x: Value, beta: Scalar = 1, threshold: Scalar = 20) -> Any:
    scaled = x * beta
    return where(scaled > threshold, x, log1p(exp(scaled)) / beta)


@softplus.gradient("x")
@wide
def _softplus_gradient(grad: Value, y: Value, x: Value, beta: Scalar, threshold: Scalar) -> Any:
    # The body's own gradient is NaN where exp overflows in the branch not taken.
    scaled = x * beta
    return where(scaled > threshold, grad, grad * sigmoid(scaled))


_spelled_for_floats(softplus, "softplus")


@composite(F.mish)
@in_float32
def mish(x: Value) -> Any:
    return x * tanh(log1p(exp(x)))


@mish.gradient("x")
@wide
def _mish_gradient(grad: Value, y: Value, x: Value) -> Any:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


_spelled_for_floats(mish, "mish")


@composite(F.logsigmoid, contiguous=True)
@in_float32
def log_sigmoid(x: Value) -> Any:
    return ops.minimum(x, 0) - log1p(exp(-ops.abs(x)))


log_sigmoid.gradient("x")(wide(lambda grad, y, x: grad * sigmoid(-x)))
_spelled_for_floats(log_sigmoid, "log_sigmoid")


@composite(lambda x, low, high: aten.hardtanh(x, low, high))
def hardtanh(x: Value, low: Scalar = -1, high: Scalar = 1) -> Any:
    return ops.minimum(ops.maximum(x, low), high)


@hardtanh.gradient("x")
def _hardtanh_gradient(grad: Value, y: Value, x: Value, low: Scalar, high: Scalar) -> Any:
    x = ops.widened(x)  # eager does not round the bounds here
    return where((x <= low) | (x >= high), 0, grad)


_spelled_for_floats(hardtanh, "hardtanh")


def _ramp(x: Value) -> Any:
    return ops.minimum(ops.maximum(x + 3, 0), 6)


@composite(F.hardsigmoid)
@in_float32
def hardsigmoid(x: Value) -> Any:
    return _ramp(x) / 6


hardsigmoid.gradient("x")(lambda grad, y, x: where((x > -3) & (x < 3), grad * (1 / 6), 0))
_spelled_for_floats(hardsigmoid, "hardsigmoid")


@composite(F.hardswish)
@in_float32
def hardswish(x: Value) -> Any:
    return x * _ramp(x) / 6


@hardswish.gradient("x")
@wide
def _hardswish_gradient(grad: Value, y: Value, x: Value) -> Any:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


_spelled_for_floats(hardswish, "hardswish")


@composite(torch.threshold)
def threshold(x: Value, limit: Scalar, value: Scalar) -> Any:
    """Only CUDA rounds the limit to a half type."""
    return where((ops.widened(x) if x.device.type == "cpu" else x) <= limit, value, x)


_spelled_for_floats(threshold, "threshold")


@composite(F.glu)
@in_float32
def glu(x: Value, dim: int = -1) -> Any:
    values, gate = chunk(x, 2, dim)
    return values * sigmoid(gate)


_spelled_for_floats(glu, "glu")
