"""Generates the Python that checks a kernel's inputs, allocates its outputs and calls it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.executors.fusion.launching import conform
from thunderlab.executors.fusion.loops import LoopNest
from thunderlab.executors.fusion.sizes import KernelSizes
from thunderlab.executors.native import buffers
from thunderlab.ir import Formula, TensorType, Trace, concrete, current_sizes, surely_at_most
from thunderlab.ops.layout import is_contiguous


def _mismatch(name: str, expected: TensorType, sizes: KernelSizes) -> str:
    """The cheapest test that finds any tensor which the kernel would misread."""
    tests = [f"{name}.shape != {sizes.python(expected.shape)}", f"{name}.dtype is not {name}_dtype"]
    contiguous = is_contiguous(expected.shape, expected.strides)
    if contiguous:
        tests.append(f"not {name}.is_contiguous()")
    else:
        tests.append(f"{name}.stride() != {sizes.python(expected.strides)}")
    # The imaginary part of a conjugate holds negated numbers. Only a single one is contiguous.
    if not (contiguous and surely_at_most(2, expected.numel)):
        tests.append(f"{name}.is_neg()")
    return " or ".join(tests)


def _layout(name: str, tensor: TensorType, sizes: KernelSizes) -> tuple[str, str, str]:
    return sizes.python(tensor.shape), sizes.python(tensor.strides), f"{name}_dtype"


def make_launcher(
    library: ctypes.CDLL, nest: LoopNest, scratch_bytes: int, region: Trace
) -> Callable[..., Sequence[torch.Tensor]]:
    reference = functools.cache(region.to_callable)

    def in_torch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """It raises eager's own error for an index out of range."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = reference()(*inputs)
            fresh = [buffers.empty(t.shape, t.strides, t.dtype) for t in concrete(nest.outputs)]
            return [new.copy_(result) for new, result in zip(fresh, results, strict=True)]

    inputs = [f"x{number}" for number in range(len(nest.inputs))]
    outputs = [f"y{number}" for number in range(len(nest.outputs))]
    scope: dict[str, Any] = {"in_torch": in_torch, "conform": conform, "empty": buffers.empty}
    scope |= {"current_sizes": current_sizes, "TensorType": TensorType, "cpu": torch.device("cpu")}
    arguments, sizes = ", ".join(inputs), nest.sizes
    lines = []
    for name, expected in zip(inputs, nest.inputs, strict=True):
        scope[f"{name}_dtype"], scope[f"{name}_type"] = expected.dtype, expected
        shape, strides, dtype = _layout(name, expected, sizes)
        built = f"TensorType({shape}, {dtype}, cpu, {strides})"
        wanted = built if expected.is_symbolic else f"{name}_type"
        lines += [
            f"    if {_mismatch(name, expected, sizes)}:",
            f"        if (copy := conform({name}, {wanted})) is None:",
            f"            return in_torch({arguments})",
            f"        {name} = copy",
        ]
    allocated = dict(zip(outputs, nest.outputs, strict=True))
    if scratch_bytes:
        allocated["scratch"] = TensorType.dense((scratch_bytes,), torch.uint8, scope["cpu"])
    for name, tensor in allocated.items():
        if tensor.is_symbolic:
            scope[f"{name}_dtype"] = tensor.dtype
            lines.append(f"    {name} = empty({', '.join(_layout(name, tensor, sizes))})")
        else:
            scope[f"new_{name}"] = buffers.allocator(tensor.shape, tensor.strides, tensor.dtype)
            lines.append(f"    {name} = new_{name}()")
    pointers = [f"{name}.data_ptr()" for name in (*inputs, *allocated)]
    lines += [
        f"    if kernel({', '.join([*pointers, *sizes.names.values()])}, threads()):",
        f"        return in_torch({arguments})",
        f"    return {', '.join(outputs)},",
    ]
    head = [f"def launch({arguments}):", *(f"    {line}" for line in sizes.reading())]
    if unmet := sizes.unmet():
        head += [f"    if {unmet}:", f"        return in_torch({arguments})"]
    kernel = library["kernel"]
    counts = [ctypes.c_long] * len(sizes.names)
    kernel.argtypes = [*[ctypes.c_void_p] * len(pointers), *counts, ctypes.c_int]
    scope |= {"kernel": kernel, "threads": torch.get_num_threads}
    exec(compile("\n".join(head + lines), "<thunderlab c launcher>", "exec"), scope)
    # For a script that calls the kernel by itself: the bytes of scratch, and the sizes.
    symbols = [Formula({(symbol,): 1}) for symbol in sizes.names]
    scope["launch"].c_arguments = scratch_bytes, tuple(map(sizes.original, symbols))
    return scope.pop("launch")  # type: ignore[no-any-return]
