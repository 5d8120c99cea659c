"""The host's side of a kernel, as generated Python: check layouts, allocate, launch.

It calls the compiled launcher with addresses. `kernel[grid](...)` would look the kernel up by its
arguments on every call, which takes longer than many kernels run.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thunderlab import _torch
from thunderlab.executors.fusion.size_symbols import is_one
from thunderlab.executors.kernel.launcher import Launcher
from thunderlab.executors.kernel.reference import Run, Tensors
from thunderlab.executors.triton.compiling import load
from thunderlab.executors.triton.size_arguments import HostSizes
from thunderlab.executors.triton.writer import KernelSource
from thunderlab.ir import TensorType
from thunderlab.util.extents import element_span

_ALIGNMENT = 16


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    extent = element_span(shape, strides)
    return tensor.detach().as_strided((extent,), (1,)).clone().as_strided(shape, strides)


def _as_torch_has_it(expected: TensorType, example: torch.Tensor) -> TensorType:
    """The stride of a dimension of size 1 means nothing, and torch's may be another."""
    layout = zip(expected.shape, expected.strides, example.stride(), strict=True)
    strides = tuple(seen if is_one(size) else stride for size, stride, seen in layout)
    return dataclasses.replace(expected, strides=strides)


def _interpret(source: KernelSource, programs: int, tensors: Tensors, sizes: list[int]) -> None:
    from thunderlab.executors.triton.interpreted import integer

    numbers = map(integer, sizes, (size.type for size in source.sizes))
    with np.errstate(all="ignore"):
        load(source)[(programs,)](*(tensor.detach() for tensor in tensors), *numbers)


def _on_device(index: int, run: Run, *inputs: torch.Tensor) -> Tensors:
    with torch.cuda.device(index):
        return run(*inputs)


class _Code(str):
    """Python source that stands for an argument."""


def launch_statement(
    name: str, compiled: Any, programs: str, arguments: Sequence[str], bound: dict[str, Any]
) -> str:
    """Calls Triton's C launcher on the variable `stream`. What it needs is added to `bound`.

    Triton's Python around that launcher takes longer than it does, and its parameters change with
    each release. So the Python is run once, on source text, to see what it passes on.
    """
    wrapper, passed = copy.copy(compiled.run), list[Any]()
    bound[name], wrapper.launch = wrapper.launch, lambda *given: passed.extend(given)
    settings = _Code("stream"), compiled.function, compiled.packed_metadata, None, None, None
    wrapper(_Code(programs), 1, 1, *settings, *map(_Code, arguments))

    def spelled(item: Any) -> str:
        if type(item) is tuple and _Code in map(type, item):
            return f"({''.join(f'{spelled(each)}, ' for each in item)})"
        if item is None or type(item) in (_Code, bool):
            return str(item)
        bound[variable := f"{name}_{len(bound)}"] = item
        return variable

    return f"{name}({', '.join(map(spelled, passed))})"


def launcher(
    tensors: Mapping[str, TensorType],
    kernels: Sequence[tuple[KernelSource, Any]],
    examples: Tensors,
    in_torch: Run,
    sizes: HostSizes,
) -> Run:
    """`kernels` pairs each source with its compiled form, which is None in the interpreter."""
    names = [name for name in tensors if name.startswith("in")]
    inputs = {n: _as_torch_has_it(tensors[n], x) for n, x in zip(names, examples, strict=True)}
    aligned = [name for name in inputs if any(name in source.aligned for source, _ in kernels)]
    device = tensors["out0"].device
    launch = Launcher(names, sizes, reference=in_torch, aligned=_aligned)
    lines, bound = launch.lines, launch.bound
    if device.type == "cuda":
        if torch.cuda.device_count() > 1:
            bound["current_device"] = _torch.cuda_getDevice
            bound["on_device"] = functools.partial(_on_device, device.index)
            lines.append(f"if current_device() != {device.index}:")
            lines.append(f"    return on_device(launch, {launch.parameters})")
        bound["current_stream"] = _torch.cuda_getCurrentRawStream
        lines.append(f"stream = current_stream({device.index})")

    launch.conform_inputs(inputs, check_types=any(each.is_symbolic for each in inputs.values()))
    lines += [f"{name}_at = {name}.data_ptr()" for name in inputs]
    if aligned:
        lines.append(f"if ({' | '.join(f'{name}_at' for name in aligned)}) % {_ALIGNMENT}:")
        for name in aligned:
            lines += [f"    {name} = aligned({name})", f"    {name}_at = {name}.data_ptr()"]
    for name, type in tensors.items():
        if name not in inputs:
            launch.allocate(name, type)
            lines.append(f"{name}_at = {name}.data_ptr()")
    for number, (source, compiled) in enumerate(kernels):
        taken = [name for name, _ in source.signature]
        values = [size.value for size in source.sizes]
        if compiled is None:
            bound[f"kernel{number}"] = functools.partial(_interpret, source)
            given = f"[{', '.join(taken)}], [{', '.join(values)}]"
            lines.append(f"kernel{number}({source.programs}, {given})")
            continue
        given = [*(f"{name}_at" for name in taken), *values]
        lines.append(launch_statement(f"kernel{number}", compiled, source.programs, given, bound))
    results = "".join(f"{name}, " for name in tensors if name.startswith("out"))
    return launch.function(f"return {results}")
