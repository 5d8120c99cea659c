"""Calls of the user's own function and of its compiled form, to time one against the other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from thunderlab.ops.state import Box
from thunderlab.report.profile.profiling_run import ProfilingRun, Results
from thunderlab.runtime.example_inputs import ExampleInputs
from thunderlab.util.closeness import compare

Call = Callable[[], object]


def _differentiable_tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result] if result.requires_grad else []
    items = result.values() if isinstance(result, Mapping) else result
    if isinstance(result, Mapping | tuple | list):
        return [tensor for item in items for tensor in _differentiable_tensors(item)]
    return []


def whole_calls(
    example_inputs: ExampleInputs, profiling_run: ProfilingRun, outputs: Results
) -> tuple[Call, Call] | None:
    """The compiled and the native call, each with its backward pass.

    None if they would run a hook of the user's, or if their result hides a seeded output.
    """
    compiled, native = example_inputs.compiled_call(), example_inputs.native_call()
    inputs = profiling_run.originals
    if (
        compiled is None
        or native is None
        or any(isinstance(i, Box | torch.Generator) for i in inputs)
    ):
        return None
    if not profiling_run.cotangents:
        return compiled, native
    sources = [inputs[position] for position in profiling_run.sources]
    if any(
        source._backward_hooks or source.retains_grad or not source.requires_grad
        for source in sources
    ):
        return None
    profiling_run.reset()
    returned = _differentiable_tensors(native())
    places, cotangents = [], []
    for position, cotangent in profiling_run.cotangents.items():
        output = outputs[f"output {position}"]
        same = (
            place
            for place, tensor in enumerate(returned)
            if tensor.numel() == output.numel() and compare(tensor.reshape(output.shape), output)
        )
        if (place := next(same, None)) is None:
            return None
        places.append(place)
        cotangents.append(cotangent.reshape(returned[place].shape))

    def with_backward(call: Call) -> Call:
        def step() -> object:
            tensors = _differentiable_tensors(call())
            roots = [tensors[place] for place in places]
            return torch.autograd.grad(roots, sources, cotangents, allow_unused=True)

        return step

    return with_backward(compiled), with_backward(native)
