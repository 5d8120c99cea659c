"""A region's primitives as an nvFuser `FusionDefinition`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.fusion.size_symbols import is_one, same
from thunderlab.executors.kernel.reference import STEPWISE
from thunderlab.ir import Kind, Node, Operator, Scalar, Shape, Trace, Value, hint, is_symbolic

_DTYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
}
_HALVES = (torch.float16, torch.bfloat16)
_MAX_DIMENSIONS = 8

_SAME_NAME = (
    *(ops.neg, ops.abs, ops.exp, ops.expm1, ops.log, ops.log1p, ops.sqrt, ops.rsqrt, ops.sin),
    *(ops.cos, ops.tanh, ops.erf, ops.sigmoid, ops.floor, ops.ceil, ops.trunc, ops.round),
    *(ops.add, ops.sub, ops.mul, ops.pow, ops.maximum, ops.minimum, ops.where),
    *(ops.bitwise_not, ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor),
    *(ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge),
)
_POINTWISE: dict[Operator, str] = {**{op: op.name for op in _SAME_NAME}, ops.div: "truediv"}
_LOGICAL = (
    ops.bitwise_not,
    ops.bitwise_and,
    ops.bitwise_or,
    ops.bitwise_xor,
    ops.maximum,
    ops.minimum,
)
_REDUCTIONS: dict[Operator, str] = {ops.sum: "sum", ops.amax: "max", ops.amin: "min"}


class Translation(NamedTuple):
    """The definition takes the region's tensors, and then this call's values of `numbers`."""

    definition: Any
    numbers: list[int]


def _compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else dtype


def _outermost_first(value: Value) -> list[int]:
    return sorted(range(value.ndim), key=lambda dim: -hint(value.strides[dim]))


def _places(outermost_first: list[int]) -> list[int]:
    """nvFuser counts each dimension's place from the innermost one."""
    return [outermost_first[::-1].index(dim) for dim in range(len(outermost_first))]


class _Translator:
    """Half values are held in float32, and rounded only where their last bit can matter."""

    def __init__(self, nvfuser: Any, definition: Any, ones: frozenset[int]) -> None:
        self.ones = ones
        self.numbers: dict[int, Any] = {}
        self.types = nvfuser.DataType
        self.definition = definition
        self.ops = definition.ops
        self.tensors: dict[Value, Any] = {}
        self.exact: set[Value] = set()

    def dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self.types, _DTYPES[dtype])

    def convert(self, tensor: Any, dtype: torch.dtype) -> Any:
        wanted = self.dtype(dtype)
        return tensor if tensor.dtype() == wanted else self.ops.cast(tensor, wanted)

    def number(self, number: int) -> Any:
        """An int as it is. A symbolic expression is an input of the definition."""
        if not is_symbolic(number):
            return number
        if number not in self.numbers:
            self.numbers[number] = self.definition.define_scalar(None, self.types.Int)
        return self.numbers[number]

    def sizes(self, sizes: Iterable[int]) -> list[Any]:
        return [1 if size in self.ones else self.number(size) for size in sizes]

    def scalar(self, number: Any, dtype: torch.dtype) -> Any:
        if is_symbolic(number):
            # Two casts of a scalar in a row fail an assertion in nvFuser, which adds its own.
            given, wanted = self.number(number), self.dtype(_compute_dtype(dtype))
            return given if dtype is torch.int64 else self.ops.cast(given, wanted)
        kind = bool if dtype is torch.bool else float if dtype.is_floating_point else int
        return self.definition.define_scalar(kind(number), self.dtype(_compute_dtype(dtype)))

    def add_input(self, value: Value) -> None:
        layout = {"sizes": value.shape, "strides": value.strides, "static_sizes": True}
        if value.tensor_type.is_symbolic:
            layout = self.symbolic_layout(value)
        tensor = self.definition.define_tensor(**layout, dtype=self.dtype(value.dtype))
        self.exact.add(value)
        self.tensors[value] = self.convert(tensor, _compute_dtype(value.dtype))

    def symbolic_layout(self, value: Value) -> dict[str, Any]:
        """A dimension is called contiguous only if it is so in every call."""
        shape = [1 if n in self.ones else -1 if is_symbolic(n) else n for n in value.shape]
        order = _outermost_first(value)
        contiguity: list[bool | None] = []
        following = 1
        for dim in reversed(order):
            size, stride = value.shape[dim], value.strides[dim]
            is_broadcast = is_one(shape[dim]) or same(stride, 0)
            contiguity.insert(0, None if is_broadcast else same(stride, following))
            if not is_broadcast or same(stride, following):
                following = size * stride
        return {"shape": shape, "contiguity": contiguity, "stride_order": _places(order)}

    def add_node(self, node: Node) -> None:
        result = _RULES[node.op](self, node, *node.args)
        self.tensors[node.output] = self.convert(result, _compute_dtype(node.output.dtype))

    def add_output(self, value: Value) -> None:
        tensor = self.convert(self.tensors[value], value.dtype)
        if (order := _outermost_first(value)) != sorted(order):
            tensor = self.ops.stride_order(tensor, _places(order))
        self.definition.add_output(tensor)

    def broadcast(self, tensor: Any, shape: Shape, target: Shape) -> Any:
        if len(shape) == len(target) and all(map(same, shape, target)):
            return tensor
        kept = list(range(len(target) - len(shape), len(target)))
        return self.ops.broadcast_in_dim(tensor, self.sizes(target), kept)

    def rounded(self, value: Value) -> Any:
        tensor = self.tensors[value]
        if value.dtype not in _HALVES or value in self.exact:
            return tensor
        return self.convert(self.convert(tensor, value.dtype), torch.float32)

    def pointwise(self, node: Node, *args: Value | Scalar) -> Any:
        dtype = node.output.dtype if node.op is ops.where else node.inputs[0].dtype
        read = self.rounded if node.op.name in STEPWISE else self.tensors.__getitem__
        operands = [
            self.broadcast(read(arg), arg.shape, node.output.shape)
            if isinstance(arg, Value)
            else self.scalar(arg, dtype)
            for arg in args
        ]
        # nvFuser's reference evaluator cannot check its own forms of these, but can check `where`.
        if dtype is torch.bool and node.op in _LOGICAL:
            return self.logical(node.op, *operands)
        if node.op in (ops.maximum, ops.minimum):
            a, b = operands
            wins = self.ops.gt(a, b) if node.op is ops.maximum else self.ops.lt(a, b)
            return self.ops.where(self.ops.ne(a, a), a, self.ops.where(wins, a, b))
        result = getattr(self.ops, _POINTWISE[node.op])(*operands)
        if node.op is ops.abs and dtype.is_floating_point:  # nvFuser's gives -0.0 for 0.0.
            zero = self.scalar(0, dtype)
            return self.ops.where(self.ops.eq(operands[0], zero), zero, result)
        return result

    def logical(self, op: Operator, a: Any, b: Any = None) -> Any:
        if op is ops.bitwise_not:
            return self.ops.eq(a, self.scalar(False, torch.bool))
        if op is ops.bitwise_xor:
            return self.ops.ne(a, b)
        is_either = op in (ops.bitwise_or, ops.maximum)
        return self.ops.where(a, a, b) if is_either else self.ops.where(a, b, a)

    def sign(self, node: Node, x: Value) -> Any:
        # Spelled out, so that NaN gives 0 as in torch.
        tensor, zero = self.tensors[x], self.scalar(0, x.dtype)
        if x.dtype is torch.bool:
            return self.ops.set(tensor)
        signs = self.ops.gt(tensor, zero), self.ops.lt(tensor, zero)
        return self.ops.sub(*(self.convert(sign, _compute_dtype(x.dtype)) for sign in signs))

    def cast(self, node: Node, x: Value, dtype: torch.dtype) -> Any:
        self.exact.add(node.output)
        return self.convert(self.rounded(x), dtype)

    def copy(self, node: Node, x: Value) -> Any:
        return self.ops.set(self.tensors[x])

    def reduce(self, node: Node, x: Value, dims: tuple[int, ...], keepdim: bool) -> Any:
        tensor = self.tensors[x]
        if x.dtype is torch.bool:
            tensor = self.convert(tensor, torch.int32)
        return getattr(self.ops, _REDUCTIONS[node.op])(tensor, list(dims), keepdim)

    def reshape(self, node: Node, x: Value, shape: tuple[int, ...]) -> Any:
        if not shape:
            return self.ops.squeeze(self.tensors[x], list(range(x.ndim)))
        if not x.shape:
            return self.broadcast(self.tensors[x], x.shape, shape)
        return self.ops.reshape(self.tensors[x], self.sizes(shape))

    def permute(self, node: Node, x: Value, order: tuple[int, ...]) -> Any:
        return self.ops.permute(self.tensors[x], list(order)) if order else self.tensors[x]

    def expand(self, node: Node, x: Value, shape: tuple[int, ...]) -> Any:
        return self.broadcast(self.tensors[x], x.shape, shape)

    def slice(self, node: Node, x: Value, dim: int, start: int, stop: int, step: int) -> Any:
        starts, stops = [0] * x.ndim, list(x.shape)
        starts[dim], stops[dim] = start, stop
        bounds = self.sizes(starts), self.sizes(stops)
        return self.ops.slice(self.tensors[x], *bounds, manual_normalization=True)

    def cat(self, node: Node, parts: tuple[Value, ...], dim: int) -> Any:
        return self.ops.cat([self.tensors[part] for part in parts], dim)

    def pad(self, node: Node, x: Value, widths: tuple[tuple[int, int], ...], fill: Scalar) -> Any:
        last_first = self.sizes(width for pair in reversed(widths) for width in pair)
        return self.ops.pad(self.tensors[x], last_first, self.scalar(fill, x.dtype))

    def full(self, node: Node, shape: tuple[int, ...], fill: Scalar, *_: Any) -> Any:
        dtype = _compute_dtype(node.output.dtype)
        return self.ops.full(self.sizes(shape), self.scalar(fill, dtype), self.dtype(dtype))

    def iota(self, node: Node, length: int, *_: Any) -> Any:
        length = 1 if length in self.ones else length
        bounds = (self.scalar(number, torch.int64) for number in (length, 0, 1))
        return self.convert(self.ops.iota(*bounds, self.types.Int), node.output.dtype)


_RULES: dict[Operator, Callable[..., Any]] = {
    **dict.fromkeys(_POINTWISE, _Translator.pointwise),
    **dict.fromkeys(_REDUCTIONS, _Translator.reduce),
    ops.sign: _Translator.sign,
    ops.cast: _Translator.cast,
    ops.clone: _Translator.copy,
    ops.detach: _Translator.copy,
    ops.reshape: _Translator.reshape,
    ops.permute: _Translator.permute,
    ops.expand: _Translator.expand,
    ops.slice: _Translator.slice,
    ops.cat: _Translator.cat,
    ops.pad: _Translator.pad,
    ops.full: _Translator.full,
    ops.iota: _Translator.iota,
}
TRANSLATED = frozenset(_RULES)


def tensors_refusal(node: Node) -> str | None:
    """Why nvFuser cannot hold one of the node's tensors."""
    for value in (*node.inputs, *node.outputs):
        if value.dtype not in _DTYPES:
            return f"nvFuser does not compute in {value.dtype}"
        if same(value.numel, 0):
            return "a tensor is empty"
        if value.ndim > _MAX_DIMENSIONS:
            return f"nvFuser takes at most {_MAX_DIMENSIONS} dimensions"
    return None


def operator_refusal(node: Node) -> str | None:
    """Why the node has no translation."""
    if node.op.may_raise and node.op.kind is Kind.MOVEMENT:
        return "nvFuser does not check that indices are in range"
    if node.op not in _RULES:
        return f"no translation of {node.op.name}"
    if node.op is ops.slice and node.args[4] != 1:
        return "nvFuser slices only with a step of 1"
    return None


def translate(region: Trace, ones: frozenset[int] = frozenset()) -> Translation:
    """For the calls in which, of the symbolic dimensions, just `ones` are 1 and none is 0."""
    import nvfuser_direct

    with ExitStack() as stack:
        definition = nvfuser_direct.FusionDefinition().__enter__()
        stack.callback(definition.__exit__, None, None, None)  # It would print an exception.
        translator = _Translator(nvfuser_direct, definition, ones)
        for value in region.inputs:
            translator.add_input(value)
        for node in region.nodes:
            translator.add_node(node)
        for output in region.outputs:
            assert output is not None
            translator.add_output(output)
    return Translation(definition, list(translator.numbers))
