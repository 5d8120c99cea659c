"""The values that flow through a trace, and their types."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from thunderlab.ir.symbolic.expressions import SymExpr, hint
from thunderlab.util.locks import reentrant_lock
from thunderlab.util.trees import instances_in, map_instances

if TYPE_CHECKING:
    from thunderlab.ir.nodes import Node

Dim: TypeAlias = int  # or a SymExpr, which stands in for one
Shape: TypeAlias = tuple[Dim, ...]
Scalar: TypeAlias = bool | int | float


def dense_strides(shape: Sequence[Dim], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps: row-major, or with the dimensions in the memory order of `like`."""
    return _dense_strides(tuple(shape), None if like is None else tuple(like))


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: Shape, like: tuple[int, ...] | None) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if like is not None:
        movable = [axis for axis in order if hint(like[axis]) != 0 and shape[axis] != 1]
        for slot, axis in zip(movable, sorted(movable, key=lambda a: -hint(like[a])), strict=True):
            order[slot] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@functools.cache
def _short_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")):
        name = name.replace(long, short)
    return name


@dataclass(frozen=True, slots=True, weakref_slot=True, init=False, eq=False)
class TensorType:
    """Shape, dtype and device are exact. Strides are the layout that the value is expected in.

    They are exact for a trace's inputs, and no operator's meaning depends on them. A kernel
    writes its results in their layout, and checks any input that torch produced.

    Types that are written alike are one object, so equal layers share theirs, and a type is a
    cheap key.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    is_symbolic: bool = field(init=False, repr=False)
    numel: int = field(init=False, repr=False)
    nbytes: int = field(init=False, repr=False)

    def __new__(
        cls, shape: Shape, dtype: torch.dtype, device: torch.device, strides: tuple[int, ...]
    ) -> TensorType:
        return _interned(shape, dtype, device, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.shape, self.dtype, self.device, self.strides)

    def __eq__(self, other: object) -> bool:
        """Symbolic sizes may be equal although they are written differently."""
        if self is other or type(other) is not TensorType:
            return self is other
        return self.agrees_with(other) and self.strides == other.strides

    __hash__ = object.__hash__

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorType:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())

    @classmethod
    def dense(cls, shape: Sequence[Dim], dtype: torch.dtype, device: torch.device) -> TensorType:
        return cls(tuple(shape), dtype, device, dense_strides(shape))

    def agrees_with(self, other: TensorType) -> bool:
        """Equal in everything but layout."""
        return (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device)

    def __str__(self) -> str:
        device = "" if self.device.type == "cpu" else f" {self.device}"
        return f"{_short_name(self.dtype)}[{', '.join(map(str, self.shape))}]{device}"


_types: weakref.WeakValueDictionary[Any, TensorType] = weakref.WeakValueDictionary()
_types_lock = reentrant_lock()


@functools.lru_cache(maxsize=4096)
def _interned(
    shape: Shape, dtype: torch.dtype, device: torch.device, strides: tuple[int, ...]
) -> TensorType:
    key = shape, dtype, device, strides = tuple(shape), dtype, device, tuple(strides)
    made, numel = object.__new__(TensorType), math.prod(shape)
    derived = SymExpr in map(type, shape + strides), numel, numel * dtype.itemsize
    for name, content in zip(TensorType.__dataclass_fields__, key + derived, strict=True):
        object.__setattr__(made, name, content)
    with _types_lock:
        return _types.setdefault(key, made)


# Filled by `thunderlab.ops`, so that `x * 2` builds a node although the IR knows no operator.
ARITHMETIC: dict[str, Callable[..., Value]] = {}


def _arithmetic(name: str, *, reflected: bool = False) -> Callable[..., Value]:
    if reflected:
        return lambda right, left: ARITHMETIC[name](left, right)
    return lambda *operands: ARITHMETIC[name](*operands)


class Value:
    """One immutable tensor, or a Python object where `type` is None. Identity is the object.

    `name` is only a hint for the printer. `==` is identity too: use the `eq` operator.
    """

    __slots__ = ("is_parameter", "name", "producer", "type")

    def __init__(self, type: TensorType | None, name: str = "") -> None:
        self.type = type
        self.name = name
        self.producer: Node | None = None
        self.is_parameter = False  # capture sets it on an input that is an `nn.Parameter`

    @property
    def tensor_type(self) -> TensorType:
        if self.type is None:
            raise TypeError(f"{self!r} is not a tensor")
        return self.type

    @property
    def shape(self) -> Shape:
        return (self.type or self.tensor_type).shape  # Passes ask so often that a call counts.

    @property
    def ndim(self) -> int:
        return len((self.type or self.tensor_type).shape)

    @property
    def dtype(self) -> torch.dtype:
        return (self.type or self.tensor_type).dtype

    @property
    def device(self) -> torch.device:
        return (self.type or self.tensor_type).device

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.type or self.tensor_type).strides

    @property
    def numel(self) -> int:
        return (self.type or self.tensor_type).numel

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type or 'object'}>"

    def __bool__(self) -> bool:
        raise TypeError("a trace value has no truth value; compare it with None or use `where`")

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __lt__, __le__ = _arithmetic("lt"), _arithmetic("le")
    __gt__, __ge__ = _arithmetic("gt"), _arithmetic("ge")
    __and__, __or__ = _arithmetic("bitwise_and"), _arithmetic("bitwise_or")
    __neg__, __invert__ = _arithmetic("neg"), _arithmetic("bitwise_not")


# `values_in(tree)` lists the values in a node's arguments, and `map_values(function, tree)`
# replaces them.
values_in: Callable[[Any], list[Value]] = functools.partial(instances_in, Value)
map_values: Callable[..., Any] = functools.partial(map_instances, (Value,))
