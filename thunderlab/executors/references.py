"""What a region's kernel has to return, as torch computes it, and whether it did."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.ir import (
    Kind,
    TensorType,
    Trace,
    Value,
    concrete,
    dense_strides,
    for_each_size,
    map_values,
)
from thunderlab.measure import compare, tolerance_for
from thunderlab.transforms.free_values import free_values

_ROUNDINGS_OF_A_SUM = 32
Tensors: TypeAlias = Sequence[torch.Tensor]
Run: TypeAlias = Callable[..., Tensors]

# Their result jumps, so a half-precision operand is rounded first, as it is for a `cast`.
STEPWISE = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round"))
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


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


def as_results(outputs: Tensors, types: Sequence[TensorType], inputs: Tensors) -> Tensors:
    """`outputs` as a kernel must return them: laid out as `types` say, and sharing no memory."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    results = []
    for output, type in zip(outputs, types, strict=True):
        address = output.untyped_storage().data_ptr()
        layout = zip(type.shape, type.strides, output.stride(), strict=True)
        if address in taken or output._is_view() or any(n > 1 and a != b for n, a, b in layout):
            output = output.new_empty_strided(type.shape, type.strides).copy_(output)
        taken.add(address)
        results.append(output)
    return results


def in_torch(region: Trace) -> Run:
    """A kernel's stand-in that runs the nodes of `region` one by one."""
    run, types = free_values(region).to_callable(), result_types(region)
    return lambda *inputs: as_results(run(*inputs), types(), inputs)


def precise_results(region: Trace, inputs: Tensors) -> Tensors:
    """Computed in the next wider dtype, and rounded only where a fused kernel has to round."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))

    values: dict[Any, Any] = dict(zip(region.inputs, map(widened, inputs), strict=True))

    def rounded(value: Value) -> Any:
        return widened(values[value].to(value.dtype))

    for node in free_values(region).nodes:
        if node.op.kind is Kind.FREE:
            for value in node.inputs:
                del values[value]
            continue
        read = rounded if node.op is ops.cast or node.op.name in STEPWISE else values.__getitem__
        result = node.op.run(*map_values(read, concrete(node.args)), **concrete(node.kwargs))
        is_exact = node.op is ops.cast or node.op.kind is Kind.FACTORY
        values[node.output] = widened(result) if is_exact else result
    return [values[value].to(value.dtype) for value in region.outputs if value is not None]


def _cancellation_floor(region: Trace, inputs: Tensors) -> float:
    """No wider run can show that a float64 sum cancels to rounding, so its terms set the scale."""
    if not any(node.op is ops.reductions.sum_ for node in region.nodes):
        return 0.0
    floats = [each for each in inputs if each.is_floating_point() and each.numel()]
    largest = max((each.nan_to_num(0, 0, 0).abs().max().item() for each in floats), default=0.0)
    noise = _ROUNDINGS_OF_A_SUM * torch.finfo(torch.float64).eps * largest
    return noise / tolerance_for(torch.float64)


def difference_from_torch(
    region: Trace, inputs: Tensors, actual: Tensors, expected: Tensors
) -> str | None:
    dtypes = {value.dtype for node in region.nodes for value in (*node.inputs, *node.outputs)}
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    floor = _cancellation_floor(region, inputs) if precision is torch.float64 else 0.0
    if compare(actual, expected, precision=precision, floor=floor):
        return None
    # Torch rounds after every operation and a fused kernel does not, so torch may be the one off.
    precise = precise_results(region, inputs)
    for ours, theirs, better in zip(actual, expected, precise, strict=True):
        found = compare(ours, theirs, precision=precision, rerun=better)
        if not found and not compare(ours, better, precision=precision):
            return found.description
    return None
