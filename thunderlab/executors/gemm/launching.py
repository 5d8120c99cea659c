"""Builds the C kernels, and calls them on tensors."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any, TypeAlias

import torch

from thunderlab.executors import native
from thunderlab.executors.fusion.launching import conform
from thunderlab.ir import Trace, Value

Run: TypeAlias = Callable[..., Sequence[torch.Tensor]]

# Multiply-adds that repay waking one more thread.
_WORK_PER_WORKER = 1 << 16
_DONE, _NOT_FINITE = 0, 2  # as in team.h
_FLAGS = ("-O2", "-ffp-contract=fast", "-pthread")
_HEADERS = ("vectors.h", "team.h")
# Each library's own files, and what is defined before the headers.
_LIBRARIES = {
    "matmul": (["tiles.h", "matmul.c", "embedding.c"], ""),
    "matmul_bf16": (["tiles.h", "matmul.c"], "#define IN_BF16\n"),
    "attention": (["tiles.h", "attention.c"], ""),
    "convolution": (
        ["tiles.h", "geometry.h", "convolution.c", "winograd.c", "winograd_gradient.c"],
        "",
    ),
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
    return dict(zip(names, native.build_all(list(map(source_of, names)), _FLAGS), strict=True))


def workers_for(work: int) -> int:
    return max(1, work // _WORK_PER_WORKER)


def packed(*numbers: int | float) -> bytes:
    """A C structure of 64-bit integers and doubles."""
    return struct.pack("".join("d" if type(n) is float else "q" for n in numbers), *numbers)


def allocator_of(value: Value) -> Callable[[], torch.Tensor]:
    return native.buffers.allocator(value.shape, value.strides, value.dtype)


def launcher(
    entry: Any,
    plan: bytes,
    tensors: Sequence[Value | None],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    if_not_finite: Run | None = None,
) -> Run:
    """A function from `inputs` to `outputs`, which gives `entry` the addresses of `tensors`."""
    allocators = [allocator_of(value) for value in outputs]
    select = operator.itemgetter(*map([None, *inputs, *outputs].index, tensors))
    pack_addresses = struct.Struct(f"{len(tensors)}P").pack
    address_of, count_threads = torch.Tensor.data_ptr, torch.get_num_threads

    def run(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        results = [allocate() for allocate in allocators]
        addresses = (0, *map(address_of, arguments), *map(address_of, results))
        status = entry(plan, pack_addresses(*select(addresses)), count_threads())
        if status == _DONE:
            return results
        if status == _NOT_FINITE and if_not_finite is not None:
            return if_not_finite(*arguments)
        raise MemoryError("a gemm kernel could not allocate its scratch memory")

    return run


def checking_layouts(run: Run, region: Trace) -> Run:
    """`run` for inputs in any layout."""
    types = [value.tensor_type for value in region.inputs]
    expected = [each.strides for each in types]
    strides_of, is_negated = torch.Tensor.stride, torch.Tensor.is_neg

    def checked(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        if list(map(strides_of, arguments)) == expected and not any(map(is_negated, arguments)):
            return run(*arguments)
        copies = list(map(conform, arguments, types))
        if any(copy is None for copy in copies):
            return region.to_callable()(*arguments)
        return run(*copies)

    return checked
