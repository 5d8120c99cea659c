"""The host's side of a kernel, as generated Python: check layouts, allocate, launch.

It calls the compiled launcher with addresses. `kernel[grid](...)` would look the kernel up by its
arguments on every call, which takes longer than many kernels run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thunderlab.executors.fusion.launching import conform
from thunderlab.executors.references import Run, Tensors
from thunderlab.executors.triton.compiling import load
from thunderlab.executors.triton.sizes import HostSizes
from thunderlab.executors.triton.writer import KernelSource
from thunderlab.ir import TensorType, concrete, current_sizes, dense_strides, is_symbolic

_ALIGNMENT = 16


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.detach().as_strided((extent,), (1,)).clone().as_strided(shape, strides)


def _mismatch(name: str, expected: TensorType, example: torch.Tensor) -> str:
    """A quick test that catches every wrong layout, and perhaps a right one."""
    layout = list(zip(expected.shape, expected.strides, dense_strides(expected.shape), strict=True))
    if expected.numel > 1 and all(size == 1 or a == b for size, a, b in layout):
        return f"not {name}.is_contiguous()"
    # The stride of a dimension of size 1 means nothing, and torch's may not be the expected one.
    strides = [
        seen if size == 1 else stride
        for (size, stride, _), seen in zip(layout, example.stride(), strict=True)
    ]
    return f"{name}.stride() != {tuple(strides)} or {name}.is_neg()"


def _symbolic_mismatch(name: str, expected: TensorType, sizes: HostSizes) -> str:
    tests = [f"{name}.shape != {sizes.python(expected.shape)}", f"{name}.is_neg()"]
    layout = list(zip(expected.shape, expected.strides, dense_strides(expected.shape), strict=True))
    if all(size == 1 or a == b for size, a, b in layout):
        return " or ".join([*tests, f"not {name}.is_contiguous()"])
    for dim, (size, stride, _) in enumerate(layout):
        if size != 1:
            matters = f" and {sizes.python(size)} != 1" if is_symbolic(size) else ""
            tests.append(f"{name}.stride({dim}) != {sizes.python(stride)}{matters}")
    return " or ".join(tests)


def _interpret(source: KernelSource, programs: int, tensors: Tensors, sizes: list[int]) -> None:
    from thunderlab.executors.triton.interpreted import integer

    numbers = map(integer, sizes, (size.type for size in source.sizes))
    with np.errstate(all="ignore"):
        load(source)[(programs,)](*(tensor.detach() for tensor in tensors), *numbers)


def _on_device(index: int, run: Run, *inputs: torch.Tensor) -> Tensors:
    with torch.cuda.device(index):
        return run(*inputs)


def launcher(
    tensors: Mapping[str, TensorType],
    kernels: Sequence[tuple[KernelSource, Any]],
    examples: Tensors,
    in_torch: Run,
    sizes: HostSizes,
) -> Run:
    """`kernels` pairs each source with its compiled form, which is None in the interpreter."""
    inputs = {name: type for name, type in tensors.items() if name.startswith("in")}
    aligned = [name for name in inputs if any(name in source.aligned for source, _ in kernels)]
    device, arguments = tensors["out0"].device, "".join(f"{name}, " for name in inputs)

    def conformed(*given: torch.Tensor) -> Tensors:
        laid_out = []
        for tensor, (name, expected) in zip(given, inputs.items(), strict=True):
            if (copy := conform(tensor, concrete(expected))) is None:
                return in_torch(*given)
            laid_out.append(_aligned(copy) if name in aligned else copy)
        return launch(*laid_out, True)

    scope: dict[str, Any] = {"torch": torch, "conformed": conformed, "current_sizes": current_sizes}
    lines = sizes.nest_sizes.reading()
    if device.type == "cuda":
        # Inductor's allocation call: it skips the dispatcher, and imports nothing.
        scope["empty"] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        scope["current_stream"] = torch._C._cuda_getCurrentRawStream
        if torch.cuda.device_count() > 1:
            scope["on_device"] = functools.partial(_on_device, device.index)
            lines.append(f"if torch._C._cuda_getDevice() != {device.index}:")
            lines.append(f"    return on_device(launch, {arguments}is_conformed)")
        lines.append(f"stream = current_stream({device.index})")
    else:
        scope["empty"] = lambda *layout: torch.empty_strided(
            *layout[:2], dtype=layout[2], device=device
        )

    lines += [f"{name}_at = {name}.data_ptr()" for name in inputs]
    tests = [
        _symbolic_mismatch(name, type, sizes) if type.is_symbolic else _mismatch(name, type, seen)
        for (name, type), seen in zip(inputs.items(), examples, strict=True)
    ]
    if aligned:
        tests.append(f"({' | '.join(f'{name}_at' for name in aligned)}) % {_ALIGNMENT}")
    if tests:
        lines.append(f"if ({' or '.join(tests)}) and not is_conformed:")
        lines.append(f"    return conformed({arguments})")
    for name, type in tensors.items():
        if name not in inputs:
            layout = f"{sizes.python(type.shape)}, {sizes.python(type.strides)}"
            lines.append(f"{name} = empty({layout}, {type.dtype})")
            lines.append(f"{name}_at = {name}.data_ptr()")
    for number, (source, compiled) in enumerate(kernels):
        names = [name for name, _ in source.signature]
        values = [size.value for size in source.sizes]
        if compiled is None:
            scope[f"kernel{number}"] = functools.partial(_interpret, source)
            given = f"[{', '.join(names)}], [{', '.join(values)}]"
            lines.append(f"kernel{number}({source.programs}, {given})")
            continue
        scope[f"kernel{number}"], scope[f"metadata{number}"] = (
            compiled.run,
            compiled.packed_metadata,
        )
        scope[f"owner{number}"] = compiled  # of the loaded code
        settings = f"{source.programs}, 1, 1, stream, {compiled.function}, metadata{number}"
        given = ", ".join([*(f"{name}_at" for name in names), *values])
        lines.append(f"kernel{number}({settings}, None, None, None, {given})")
    lines.append(f"return {''.join(f'{name}, ' for name in tensors if name.startswith('out'))}")

    text = "\n    ".join([f"def launch({arguments}is_conformed=False):", *lines])
    exec(compile(text, "<thunderlab triton launcher>", "exec"), scope)
    launch: Callable[..., Tensors] = scope["launch"]
    return launch
