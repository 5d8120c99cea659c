"""Generates the Python that checks a kernel's inputs, allocates its outputs and calls it."""

from __future__ import annotations

import ctypes

import torch

from thunderlab.executors.fusion.loops import LoopNest
from thunderlab.executors.kernel.c_calls import Address, CCall, described
from thunderlab.executors.kernel.launcher import Launcher
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import TensorType, is_symbolic


def make_launcher(library: ctypes.CDLL, nest: LoopNest, scratch_bytes: int, reference: Run) -> Run:
    """`reference` takes the calls that the kernel cannot. It raises eager's own errors."""
    inputs = {f"x{number}": type for number, type in enumerate(nest.inputs)}
    outputs = {f"y{number}": type for number, type in enumerate(nest.outputs)}
    allocated, sizes, kernel = dict(outputs), nest.sizes, library["kernel"]
    if scratch_bytes:
        allocated["scratch"] = TensorType.dense((scratch_bytes,), torch.uint8, torch.device("cpu"))
    pointers = [f"{name}.data_ptr()" for name in (*inputs, *allocated)]
    counts: list[type] = [ctypes.c_long] * (len(sizes.names) + len(nest.starts))
    counts += [ctypes.c_double if type(x) is float else ctypes.c_long for x in nest.numbers]
    kernel.argtypes = [*[ctypes.c_void_p] * len(pointers), *counts, ctypes.c_int]

    launcher = Launcher(
        list(inputs), sizes, reference=reference, kernel=kernel, threads=torch.get_num_threads
    )
    if unmet := sizes.unmet():
        launcher.fall_back_if(unmet)
    launcher.conform_inputs(inputs, check_types=True)
    for name, form in allocated.items():
        launcher.allocate(name, form)
    numbers = list(sizes.names.values())
    for number, start in nest.starts.items():
        if is_symbolic(start):
            numbers.append(sizes.python(start))
        else:  # Bound, so that the steps of a loop share their Python too.
            numbers.append(f"start{number}")
            launcher.bound[numbers[-1]] = start
    for at, given in enumerate(nest.numbers):
        numbers.append(f"number{at}")
        launcher.bound[numbers[-1]] = given
    launcher.fall_back_if(f"kernel({', '.join([*pointers, *numbers])}, threads())")
    launch = launcher.function(f"return {', '.join(outputs)},")
    arguments = [*map(Address, range(len(pointers))), *nest.starts.values(), *nest.numbers]
    call = CCall(kernel, arguments, list(allocated.values()))
    return launch if sizes.names else described(launch, call)
