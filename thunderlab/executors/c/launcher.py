"""Generates the Python that checks a kernel's inputs, allocates its outputs and calls it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.executors.fusion.launching import conform
from thunderlab.executors.fusion.loops import LoopNest
from thunderlab.executors.native import buffers
from thunderlab.ir import TensorType, Trace
from thunderlab.ops.layout import is_contiguous


def _mismatch(name: str, expected: TensorType) -> str:
    """The cheapest test that finds any tensor which the kernel would misread."""
    tests = [f"{name}.shape != {expected.shape}", f"{name}.dtype is not {name}_dtype"]
    if expected.numel > 1 and is_contiguous(expected.shape, expected.strides):
        return " or ".join([*tests, f"not {name}.is_contiguous()"])
    # The imaginary part of a conjugate, which is never contiguous, holds negated numbers.
    return " or ".join([*tests, f"{name}.stride() != {expected.strides}", f"{name}.is_neg()"])


def make_launcher(
    library: ctypes.CDLL, nest: LoopNest, scratch_bytes: int, region: Trace
) -> Callable[..., Sequence[torch.Tensor]]:
    allocators = [buffers.allocator(t.shape, t.strides, t.dtype) for t in nest.outputs]
    reference = functools.cache(region.to_callable)

    def in_torch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """It raises eager's own error for an index out of range."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = reference()(*inputs)
            return [new().copy_(result) for new, result in zip(allocators, results, strict=True)]

    inputs = [f"x{number}" for number in range(len(nest.inputs))]
    outputs = [f"y{number}" for number in range(len(nest.outputs))]
    scope: dict[str, Any] = {"in_torch": in_torch, "conform": conform}
    scope |= {f"new_{name}": new for name, new in zip(outputs, allocators, strict=True)}
    scope["new_scratch"] = buffers.allocator((scratch_bytes,), (1,), torch.uint8)
    arguments = ", ".join(inputs)
    lines = [f"def launch({arguments}):"]
    for name, expected in zip(inputs, nest.inputs, strict=True):
        scope[f"{name}_dtype"], scope[f"{name}_type"] = expected.dtype, expected
        lines += [
            f"    if {_mismatch(name, expected)}:",
            f"        if (copy := conform({name}, {name}_type)) is None:",
            f"            return in_torch({arguments})",
            f"        {name} = copy",
        ]
    allocated = outputs + ["scratch"] * bool(scratch_bytes)
    pointers = [f"{name}.data_ptr()" for name in inputs + allocated]
    lines += [f"    {name} = new_{name}()" for name in allocated]
    lines += [
        f"    if kernel({', '.join(pointers)}, threads()):",
        f"        return in_torch({arguments})",
        f"    return {', '.join(outputs)},",
    ]
    kernel = library["kernel"]
    kernel.argtypes = [ctypes.c_void_p] * len(pointers) + [ctypes.c_int]
    scope |= {"kernel": kernel, "threads": torch.get_num_threads}
    exec(compile("\n".join(lines), "<thunderlab c launcher>", "exec"), scope)
    return scope.pop("launch")  # type: ignore[no-any-return]
