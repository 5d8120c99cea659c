"""What a region's kernel has to return, as torch computes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import _torch
from thunderlab.ir import TensorType, Trace, dense_strides, for_each_size
from thunderlab.passes.free_values import free_values
from thunderlab.util import phases

Tensors: TypeAlias = Sequence[torch.Tensor]
Run: TypeAlias = Callable[..., Tensors]

# Their result jumps, so a half-precision operand is rounded first, as it is for a `cast`.
STEPWISE = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round"))


def result_types(region: Trace) -> Callable[[], list[TensorType]]:
    """Gives the layouts that a kernel writes in this call: as expected, but no gaps or overlaps."""
    numbers: dict[TensorType, int] = {}
    order = [
        numbers.setdefault(x.tensor_type, len(numbers)) for x in region.outputs if x is not None
    ]

    def laid_out(types: list[TensorType]) -> list[TensorType]:
        dense = [dataclasses.replace(t, strides=dense_strides(t.shape, t.strides)) for t in types]
        return [dense[number] for number in order]

    return for_each_size(list(numbers), laid_out)


def storage_address(tensor: torch.Tensor) -> int:
    """Zero for a tensor that has no memory."""
    address = tensor.data_ptr() if tensor.layout is torch.strided else 0
    return address and address - int(tensor.storage_offset()) * tensor.itemsize


def as_results(outputs: Tensors, types: Sequence[TensorType], inputs: Tensors) -> Tensors:
    """`outputs` as a kernel must return them: laid out as `types` say, and sharing no memory."""
    taken = {0, *map(storage_address, inputs)}
    results = []
    for output, type in zip(outputs, types, strict=True):
        address = storage_address(output)
        layout = zip(type.shape, type.strides, output.stride(), strict=True)
        if address in taken or output._is_view() or any(n > 1 and a != b for n, a, b in layout):
            output = output.new_empty_strided(type.shape, type.strides).copy_(output)
        taken.add(address)
        results.append(output)
    return results


class _InTorch:
    __slots__ = ("_prepared", "_region")

    def __init__(self, region: Trace) -> None:
        self._region = region
        self._prepared: tuple[Run, Callable[[], list[TensorType]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _InTorch, (self._region,)

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        if self._prepared is None:
            with phases.compiling():
                self._prepared = free_values(self._region).to_callable(), result_types(self._region)
        run, types = self._prepared
        with torch.no_grad(), _torch.DisableAutocast():
            return as_results(run(*inputs), types(), inputs)


def in_torch(region: Trace) -> Run:
    """Runs the nodes of `region` one by one, in place of a kernel. It is generated at first use."""
    return _InTorch(region)
