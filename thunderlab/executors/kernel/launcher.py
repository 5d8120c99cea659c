"""Generates the Python around a kernel: check the inputs' layouts, allocate, call.

A growing cache brings new sizes on every call, so nothing is remembered for a size: evaluating
the expressions costs less than looking them up. Equal layers share their code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from thunderlab import _torch
from thunderlab.executors.native import buffers
from thunderlab.ir import TensorType, current_sizes, symbols_in, text_of
from thunderlab.ops.layout import is_contiguous
from thunderlab.util.generated_code import define

# Building a guard costs more than the checks, so inputs that alternate must not do so forever.
_MAX_REBUILDS = 64


class SizeWriter(Protocol):
    """Writes sizes as Python, for a function whose first statements are `reading()`."""

    def python(self, sizes: Any) -> str: ...

    def reading(self) -> list[str]: ...


class SizeExpressions:
    """A `SizeWriter` for the symbols in `tree`."""

    def __init__(self, tree: Any) -> None:
        self._names = {symbol: f"size{at}" for at, symbol in enumerate(symbols_in(tree))}

    def python(self, sizes: Any) -> str:
        """A size, or nested tuples of sizes."""
        if type(sizes) is int:
            return str(sizes)
        if isinstance(sizes, tuple | list):
            return f"({''.join(self.python(each) + ', ' for each in sizes)})"
        return text_of(sizes, self._names)

    def reading(self) -> list[str]:
        reads = [f"{name} = sizes[{symbol.name!r}]" for symbol, name in self._names.items()]
        return ["sizes = current_sizes()", *reads] if reads else []


class KnownLayouts:
    """Recognises, in one call, tensors like some that have passed a kernel's checks."""

    __slots__ = ("_rebuilds_left", "match")

    def __init__(self) -> None:
        self.match: Callable[..., bool] = lambda *tensors: False
        self._rebuilds_left = _MAX_REBUILDS

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownLayouts, ()

    def learn(self, *tensors: torch.Tensor) -> None:
        if self._rebuilds_left > 0:
            self._rebuilds_left -= 1
            self.match = _torch.TensorGuards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check


class Launcher:
    """The source of one function, built up line by line. `bound` holds the objects that it uses."""

    def __init__(self, parameters: Sequence[str], sizes: SizeWriter, **bound: Any) -> None:
        self.parameters, self.sizes, self.bound = ", ".join(parameters), sizes, bound
        self.lines: list[str] = []

    def fall_back_if(self, condition: str) -> None:
        """To the function that is bound as `reference`."""
        self.lines.append(f"if {condition}: return reference({self.parameters})")

    def conform_inputs(self, types: Mapping[str, TensorType], *, check_types: bool) -> None:
        """Copy an input that is in another layout, or else fall back.

        Without `check_types`, shapes and dtypes are taken on trust.
        """
        self.bound |= {"conform": conform, "TensorType": TensorType}
        lines = []
        for name, expected in types.items():
            shape, strides, dtype = self._layout(name, expected)
            if expected.is_symbolic:
                self.bound[f"{name}_device"] = expected.device
                wanted = f"TensorType({shape}, {dtype}, {name}_device, {strides})"
            else:
                self.bound[wanted := f"{name}_type"] = expected
            tests = [f"{name}.shape != {shape}", f"{name}.dtype is not {dtype}"] * check_types
            contiguous = is_contiguous(expected.shape, expected.strides)
            tests += [
                f"not {name}.is_contiguous()" if contiguous else f"{name}.stride() != {strides}"
            ]
            tests.append(f"{name}.is_neg()")  # as the imaginary part of a conjugate is
            lines += [
                f"if {' or '.join(tests)}:",
                f"    if (copy := conform({name}, {wanted})) is None:",
                f"        return reference({self.parameters})",
                f"    {name} = copy",
            ]
        if types and not any(expected.is_symbolic for expected in types.values()):
            self.bound["known"], names = KnownLayouts(), ", ".join(types)
            checks = (f"    {line}" for line in (*lines, f"known.learn({names})"))
            lines = [f"if not known.match({names}):", *checks]
        self.lines += lines

    def allocate(self, name: str, type: TensorType) -> None:
        if type.device.type == "cpu" and not type.is_symbolic:
            self.bound[f"new_{name}"] = buffers.allocator(type.shape, type.strides, type.dtype)
            self.lines.append(f"{name} = new_{name}()")
            return
        if type.device.type == "cpu":
            self.bound["empty"] = buffers.empty
        else:  # Inductor's allocation call: it skips the dispatcher, and imports nothing.
            self.bound["empty"] = _torch.empty_strided_cuda
        self.lines.append(f"{name} = empty({', '.join(self._layout(name, type))})")

    def _layout(self, name: str, type: TensorType) -> tuple[str, str, str]:
        self.bound[f"{name}_dtype"] = type.dtype
        return self.sizes.python(type.shape), self.sizes.python(type.strides), f"{name}_dtype"

    def function(self, *last_lines: str) -> Callable[..., Any]:
        """It may call itself as `launch`."""
        body = [*self.sizes.reading(), *self.lines, *last_lines]
        lines = [f"def bind({', '.join(self.bound)}):", f"    def launch({self.parameters}):"]
        lines += [*(f"        {line}" for line in body), "    return launch"]
        launch: Callable[..., Any] = _binder("\n".join(lines))(*self.bound.values())
        return launch


@functools.lru_cache(maxsize=1024)
def _binder(source: str) -> Any:
    return define("bind", source, {"current_sizes": current_sizes}, "launcher")


def evaluator(numbers: Sequence[Any]) -> Callable[[], Any]:
    """A function that gives nested tuples of sizes as they are in the running call."""
    sizes = SizeExpressions(tuple(numbers))
    return Launcher([], sizes).function(f"return {sizes.python(numbers)}")


def conform(tensor: torch.Tensor, expected: TensorType) -> torch.Tensor | None:
    """`tensor`, or a copy of it with the expected strides.

    None if there can be none: the shape, dtype or device differs, or the expected layout overlaps
    itself, as a broadcast does. Torch then has to run the region.
    """
    if tensor.layout is not torch.strided or not expected.agrees_with(TensorType.of(tensor)):
        return None
    layout = zip(expected.shape, expected.strides, tensor.stride(), strict=True)
    if all(size == 1 or wanted == found for size, wanted, found in layout) and not tensor.is_neg():
        return tensor
    if _overlaps(expected):
        return None
    return tensor.new_empty_strided(expected.shape, expected.strides).copy_(tensor.detach())


def _overlaps(expected: TensorType) -> bool:
    reach = 1
    for stride, size in sorted(zip(expected.strides, expected.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
