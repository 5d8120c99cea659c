"""The pointwise primitives and their gradients.

Operands are values of one dtype, which broadcast, or numbers. A gradient rule takes the result's
gradient `g`, the result `y` and the operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.ir import ARITHMETIC, Kind, Scalar, TensorType, Value, emit, is_symbolic
from thunderlab.ops.definition import Defined, GradientRule, primitive
from thunderlab.ops.layout import Strides, pointwise_layout

Operand: TypeAlias = Value | Scalar
HALF_DTYPES = (torch.float16, torch.bfloat16)


def convert(x: Value, dtype: torch.dtype) -> Value:
    """`x` in `dtype`, with no node if it is already."""
    return x if x.dtype is dtype else cast(x, dtype)  # type: ignore[no-any-return]


def widened(x: Any) -> Any:
    """A half-precision value in float32, and anything else as it is."""
    return cast(x, torch.float32) if type(x) is Value and x.dtype in HALF_DTYPES else x


def number_for(dtype: torch.dtype, number: Scalar) -> Scalar:
    """`number` as the kind of Python number that `dtype` holds. A `SymExpr` stays one."""
    if is_symbolic(number):
        return bool(int(number)) if dtype is torch.bool else number
    if dtype.is_floating_point:
        return float(number)
    return bool(number) if dtype is torch.bool else int(number)


def rounded_to(dtype: torch.dtype, number: Scalar) -> Scalar:
    """`number` as `dtype` stores it. Half types compute in float32, which would not round it."""
    if dtype in HALF_DTYPES and number:
        return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()
    return number_for(dtype, number)


def in_single_precision(number: Scalar) -> float:
    return torch.tensor(float(number), dtype=torch.float64, device="cpu").float().item()


def rounds_addends(device: torch.device) -> bool:
    """Whether eager rounds a number to a half type before it adds. CUDA keeps it in float32."""
    return device.type == "cpu"


def rounds_number(name: str, position: int, device: torch.device) -> bool:
    """Whether the primitive `name` first rounds a number at `position` to its half type."""
    if name in ("mul", "div") and position == 1:
        return False
    return rounds_addends(device) if name in ("add", "sub", "div") else True


def _result_type(operands: Sequence[Operand], dtype: torch.dtype) -> TensorType:
    types = [operand.tensor_type for operand in operands if type(operand) is Value]
    shape, strides = pointwise_layout(*[(each.shape, each.strides) for each in types])
    first = types[0]
    if first.dtype is dtype and first.shape == shape and first.strides == strides:
        return first
    return TensorType(shape, dtype, first.device, strides)


def _unified(name: str, a: Any, b: Any) -> tuple[Operand, Operand, torch.dtype]:
    def beside(x: Value, number: Scalar, position: int) -> Scalar:
        # A kernel can round a `SymExpr` itself, but not refuse one that overflows, as `where` does.
        is_left = is_symbolic(number) and name not in ("where", "maximum", "minimum")
        rounds = rounds_number(name, position, x.device) and not is_left
        return (rounded_to if rounds else number_for)(x.dtype, number)

    if type(a) is not Value:
        return beside(b, a, 0), b, b.dtype
    dtype = a.dtype
    if type(b) is not Value:
        return a, beside(a, b, 1), dtype
    if b.dtype is not dtype:
        raise TypeError(f"{a!r} and {b!r} differ in dtype; cast one of them")
    return a, b, dtype


def _unary(name: str, rule: GradientRule | None = None) -> Defined:
    def build(x: Value) -> Any:
        return emit(op, (x,), _result_type((x,), x.dtype))

    op = Defined(name, Kind.POINTWISE, getattr(torch, name), build)
    op.rules = {} if rule is None else {0: rule}
    return op


def _binary(
    name: str,
    *rules: GradientRule,
    run: Callable[..., Any] | None = None,
    mirror: str | None = None,
    compares: bool = False,
) -> Defined:
    """With a `mirror`, the operator that swaps the operands, a number always stands second."""

    def build(a: Operand, b: Operand) -> Any:
        if mirror is not None and type(a) is not Value:
            return getattr(ops, mirror)(b, a)
        a, b, dtype = _unified(name, a, b)
        return emit(op, (a, b), _result_type((a, b), torch.bool if compares else dtype))

    op = Defined(name, Kind.POINTWISE, run or getattr(torch, name), build)
    op.rules = dict(enumerate(rules))
    return op


def wide(rule: GradientRule) -> GradientRule:
    """`rule` computed in float32 for half types, so that it rounds once, as eager's kernel does."""
    return lambda *arguments: rule(*map(widened, arguments))


def in_float32(body: Callable[..., Value]) -> Callable[..., Value]:
    """A decomposition that works on half types in float32, and rounds to its first argument's."""

    @functools.wraps(body)
    def widening(x: Value, *rest: Any) -> Value:
        return convert(body(widened(x), *map(widened, rest)), x.dtype)

    return widening


def _zero(g: Value, *_: object) -> Value:
    return ops.zeros_like(g)


def _cubed(x: Value) -> Any:
    return ops.power(x, 3)


neg = _unary("neg", lambda g, y, x: -g)
abs_ = _unary("abs", lambda g, y, x: g * sign(x))
sign: Defined = _unary("sign", _zero)
exp = _unary("exp", lambda g, y, x: g * y)
expm1 = _unary("expm1", lambda g, y, x: g * (y + 1))
log = _unary("log", lambda g, y, x: g / x)
log1p = _unary("log1p", lambda g, y, x: g / (x + 1))
sqrt = _unary("sqrt", lambda g, y, x: g / (y * 2))
rsqrt = _unary("rsqrt", lambda g, y, x: g * -0.5 * _cubed(y))
sin = _unary("sin", lambda g, y, x: g * cos(x))
cos: Defined = _unary("cos", lambda g, y, x: g * -sin(x))
tanh = _unary("tanh", wide(lambda g, y, x: g * (1 - y * y)))
erf = _unary("erf", lambda g, y, x: exp(-(x * x)) * (2 / math.sqrt(math.pi)) * g)
sigmoid = _unary("sigmoid", wide(lambda g, y, x: g * (1 - y) * y))
floor = _unary("floor", _zero)
ceil = _unary("ceil", _zero)
trunc = _unary("trunc", _zero)
round_ = _unary("round", _zero)
bitwise_not = _unary("bitwise_not")

add = _binary("add", lambda g, y, a, b: g, lambda g, y, a, b: g, mirror="add")
sub = _binary("sub", lambda g, y, a, b: g, lambda g, y, a, b: -g)
mul = _binary("mul", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, mirror="mul")
div = _binary("div", lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b))


def _base_gradient(g: Value, y: Value, base: Value, exponent: Value) -> Any:
    """Beside a number, the composites of powers.py have the rules."""
    return where(eq(exponent, 0), 0, g * (exponent * pow_(base, exponent - 1)))


def _exponent_gradient(g: Value, y: Value, base: Value, exponent: Value) -> Any:
    return g * where(eq(base, 0) & (exponent >= 0), 0, y * log(base))


pow_ = _binary("pow", _base_gradient, _exponent_gradient)


def _extremum(name: str, clamp: Callable[..., torch.Tensor], loses: str) -> Defined:
    """A tie shares the gradient. What takes a number here has a gradient rule of its own."""
    between_tensors = getattr(torch, name)

    def run(a: torch.Tensor, b: Any) -> Any:
        return between_tensors(a, b) if isinstance(b, torch.Tensor) else clamp(a, b)

    def first(g: Value, y: Value, a: Value, b: Operand) -> Any:
        return where(getattr(ops, loses)(a, b), 0, where(eq(a, b), g * 0.5, g))

    def second(g: Value, y: Value, a: Value, b: Value) -> Any:
        return first(g, y, b, a)

    return _binary(name, first, second, run=run, mirror=name)


maximum = _extremum("maximum", torch.clamp_min, loses="lt")
minimum = _extremum("minimum", torch.clamp_max, loses="gt")

bitwise_and = _binary("bitwise_and", mirror="bitwise_and")
bitwise_or = _binary("bitwise_or", mirror="bitwise_or")
bitwise_xor = _binary("bitwise_xor", mirror="bitwise_xor")

eq = _binary("eq", mirror="eq", compares=True)
ne = _binary("ne", mirror="ne", compares=True)
lt = _binary("lt", mirror="gt", compares=True)
le = _binary("le", mirror="ge", compares=True)
gt = _binary("gt", mirror="lt", compares=True)
ge = _binary("ge", mirror="le", compares=True)


def _build_where(condition: Value, a: Operand, b: Operand) -> Any:
    a, b, dtype = _unified("where", a, b)
    return emit(where, (condition, a, b), _result_type((condition, a, b), dtype))


where: Defined = Defined("where", Kind.POINTWISE, torch.where, _build_where)
where.gradient("a")(lambda g, y, condition, a, b: where(condition, g, 0))
where.gradient("b")(lambda g, y, condition, a, b: where(condition, 0, g))


@primitive(Kind.POINTWISE, lambda x, dtype: x.to(dtype, copy=True))
def cast(x: Value, dtype: torch.dtype) -> TensorType:
    return _result_type((x,), dtype)


cast.gradient("x")(lambda g, y, x, dtype: g)


def _run_clone(x: torch.Tensor, strides: Strides | None = None) -> torch.Tensor:
    return x.clone() if strides is None else x.new_empty_strided(x.shape, strides).copy_(x)


def _build_clone(x: Value, strides: Strides | None = None) -> Any:
    """`strides` is a keyword of the node: it is no operand, and only torch needs to be told."""
    if strides is None:
        return emit(clone, (x,), _result_type((x,), x.dtype))
    return emit(clone, (x,), TensorType(x.shape, x.dtype, x.device, strides), {"strides": strides})


clone: Defined = Defined("clone", Kind.POINTWISE, _run_clone, _build_clone)
clone.gradient("x")(lambda g, y, x: g)

ARITHMETIC.update(
    (op.name, op.build)
    for op in (add, sub, mul, div, neg, lt, le, gt, ge, bitwise_and, bitwise_or, bitwise_not)
)
