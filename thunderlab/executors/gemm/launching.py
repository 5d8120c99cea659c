"""Builds the C kernels, and calls them on tensors."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any, TypeAlias

import torch

from thunderlab.executors import native
from thunderlab.executors.fusion.launching import conform
from thunderlab.executors.gemm.sizing import Expressions, evaluator, generated
from thunderlab.ir import TensorType, Trace, Value, is_symbolic, symbols_in
from thunderlab.ops.layout import is_contiguous

Run: TypeAlias = Callable[..., Sequence[torch.Tensor]]
Plan: TypeAlias = Sequence[int | float]  # a C structure of 64-bit integers and doubles

# Multiply-adds that repay waking one more thread.
_WORK_PER_WORKER = 1 << 16
_HEADERS = ("vectors.h", "team.h")
# Each library's own files, and what is defined before the headers.
_LIBRARIES = {
    "matmul": (["tiles.h", "matmul.c", "embedding.c"], ""),
    "matmul_bf16": (["tiles.h", "matmul.c"], "#define IN_BF16\n"),
    "int8": (["tiles.h", "int8.c"], ""),
    "attention": (["tiles.h", "attention.c"], ""),
    "convolution": (["tiles.h", "geometry.h", "convolution.c"], ""),
    "pooling": (["pooling.c"], ""),
    "depthwise": (["geometry.h", "depthwise.c"], ""),
}


@functools.cache
def source_of(library: str) -> str:
    names, definitions = _LIBRARIES[library]
    folder = resources.files("thunderlab.executors.gemm") / "kernels"
    texts = [(folder / each).read_text(encoding="utf-8") for each in (*_HEADERS, *names)]
    return "\n".join([definitions, native.PARALLEL_FOR, *texts])


def build(libraries: Iterable[str]) -> dict[str, ctypes.CDLL | native.BuildError]:
    names = sorted(set(libraries))
    return dict(zip(names, native.build_all(list(map(source_of, names))), strict=True))


def workers_for(work: int) -> int:
    """The kernels take 0 for 1."""
    return work // _WORK_PER_WORKER


def _packing(plan: Plan, text: Expressions) -> tuple[str, dict[str, Any]]:
    """An expression for the bytes of `plan`, and what it refers to."""
    pack = struct.Struct("".join("d" if type(n) is float else "q" for n in plan)).pack
    if not any(map(is_symbolic, plan)):
        return "plan", {"plan": pack(*plan)}
    doubles = {at: f"double{at}" for at, number in enumerate(plan) if type(number) is float}
    fields = [doubles.get(at) or text(number) for at, number in enumerate(plan)]
    bound = {name: plan[at] for at, name in doubles.items()}
    return f"pack({', '.join(fields)})", {"pack": pack, **bound}


def _allocation(value: Value, name: str, text: Expressions) -> tuple[str, dict[str, Any]]:
    if not value.tensor_type.is_symbolic:
        allocate = native.buffers.allocator(value.shape, value.strides, value.dtype)
        return f"new_{name}()", {f"new_{name}": allocate}
    call = f"empty({text(value.shape)}, {text(value.strides)}, {name}_dtype)"
    return call, {"empty": native.buffers.empty, f"{name}_dtype": value.dtype}


def allocator_of(value: Value) -> Callable[[], torch.Tensor]:
    text = Expressions(value)
    call, bound = _allocation(value, "y", text)
    return generated([], [*text.reading, f"return {call}"], **bound)


def _out_of_memory() -> None:
    raise MemoryError("a gemm kernel could not allocate its scratch memory")


def launcher(
    entry: Any,
    plan: Plan,
    tensors: Sequence[Value | None],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> Run:
    """A function from `inputs` to `outputs`, which gives `entry` the addresses of `tensors`."""
    text = Expressions([*plan, *outputs])
    parameters = [f"x{at}" for at in range(len(inputs))]
    results = [f"y{at}" for at in range(len(outputs))]
    names = dict(zip([*inputs, *outputs], parameters + results, strict=True))
    packed, bound = _packing(plan, text)
    body = list(text.reading)
    for name, value in zip(results, outputs, strict=True):
        call, needed = _allocation(value, name, text)
        body.append(f"{name} = {call}")
        bound |= needed
    addresses = ["0" if each is None else f"{names[each]}.data_ptr()" for each in tensors]
    body += [
        f"if entry({packed}, pack_addresses({', '.join(addresses)}), count_threads()):",
        "    out_of_memory()",
        f"return [{', '.join(results)}]",
    ]
    return generated(
        parameters,
        body,
        entry=entry,
        pack_addresses=struct.Struct(f"{len(tensors)}P").pack,
        count_threads=torch.get_num_threads,
        out_of_memory=_out_of_memory,
        **bound,
    )


def _types_in_call(values: Sequence[Value]) -> Callable[[], list[TensorType]]:
    types = [value.tensor_type for value in values]
    if not symbols_in(types):
        return lambda: types
    layouts = evaluator([(each.shape, each.strides) for each in types])
    return lambda: [
        replace(each, shape=shape, strides=strides)
        for each, (shape, strides) in zip(types, layouts(), strict=True)
    ]


def in_torch(region: Trace) -> Run:
    """`region` run by torch, with its results laid out as a kernel's."""

    @functools.cache
    def prepared() -> tuple[Run, Callable[[], list[TensorType]]]:
        return region.to_callable(), _types_in_call([v for v in region.outputs if v is not None])

    def run(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        reference, types = prepared()
        results = reference(*arguments)
        copies = map(conform, results, types())
        return [own if copy is None else copy for own, copy in zip(results, copies, strict=True)]

    return run


def checking_layouts(run: Run, region: Trace) -> Run:
    """`run` for inputs in any layout."""
    types, reference = _types_in_call(region.inputs), in_torch(region)

    def run_on_copies(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        copies = list(map(conform, arguments, types()))
        return reference(*arguments) if any(each is None for each in copies) else run(*copies)

    names = [f"x{at}" for at in range(len(region.inputs))]
    unusual = {
        name: value.strides
        for name, value in zip(names, region.inputs, strict=True)
        if not is_contiguous(value.shape, value.strides)
    }
    text = Expressions(unusual)
    tests = [
        f"{name}.stride() == {text(unusual[name])}"
        if name in unusual
        else f"{name}.is_contiguous()"
        for name in names
    ]
    tests += [f"not {name}.is_neg()" for name in names]
    call = f"(run if {' and '.join(tests)} else run_on_copies)({', '.join(names)})"
    return generated(names, [*text.reading, f"return {call}"], run=run, run_on_copies=run_on_copies)
