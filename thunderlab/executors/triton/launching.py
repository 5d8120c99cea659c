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


def _launch_statement(
    name: str, compiled: Any, programs: str, arguments: Sequence[str], bound: dict[str, Any]
) -> str:
    """Calls Triton's C launcher on the variable `stream`. What it needs is added to `bound`.

    Triton's Python around that launcher takes longer than it does, and its parameters change with
    each release. So the Python is run once, on source text, to see what it passes on.
    """
    wrapper, passed = copy.copy(compiled.run), list[Any]()
    bound[name] = wrapper.launch
    wrapper.launch = lambda *given: passed.extend(given)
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


def enter_device(launch: Launcher, device: torch.device) -> None:
    """The lines that make `device` the current one, and find its `stream`."""
    if device.type != "cuda":
        return
    if torch.cuda.device_count() > 1:
        launch.bound["current_device"] = _torch.cuda_getDevice
        launch.bound["on_device"] = functools.partial(_on_device, device.index)
        launch.lines.append(f"if current_device() != {device.index}:")
        launch.lines.append(f"    return on_device(launch, {launch.parameters})")
    launch.bound["current_stream"] = _torch.cuda_getCurrentRawStream
    launch.lines.append(f"stream = current_stream({device.index})")


def add_launch(
    launch: Launcher,
    source: KernelSource,
    compiled: Any,
    programs: str,
    tensors: Sequence[str],
    numbers: Sequence[str],
) -> None:
    """Each of `tensors` is a variable, with its address in another that ends in `_at`."""
    name = f"kernel{len(launch.bound)}"
    if compiled is None:
        launch.bound[name] = functools.partial(_interpret, source)
        line = f"{name}({programs}, [{', '.join(tensors)}], [{', '.join(numbers)}])"
    else:
        arguments = [*(f"{tensor}_at" for tensor in tensors), *numbers]
        line = _launch_statement(name, compiled, programs, arguments, launch.bound)
    launch.lines.append(line)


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
    lines = launch.lines
    enter_device(launch, device)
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
    for source, compiled in kernels:
        taken, values = [name for name, _ in source.signature], [s.value for s in source.sizes]
        add_launch(launch, source, compiled, source.programs, taken, values)
    results = "".join(f"{name}, " for name in tensors if name.startswith("out"))
    return launch.function(f"return {results}")
