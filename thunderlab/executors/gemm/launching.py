"""Builds the C kernels, and calls them on tensors."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any, TypeAlias

import torch

from thunderlab.executors import native
from thunderlab.executors.kernel.c_calls import Address, CCall, described
from thunderlab.executors.kernel.launcher import Launcher, SizeExpressions
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Value, is_symbolic

Plan: TypeAlias = Sequence[int | float]  # a C structure of 64-bit integers and doubles

# Multiply-adds that repay waking one more thread.
_WORK_PER_WORKER = 1 << 16
_HEADERS = ("vectors.h", "team.h", "lookahead.h", "epilogue.h")
# Each library's own files, and what is defined before the headers.
_LIBRARIES = {
    "matmul": (["tiles.h", "matmul.c", "embedding.c"], ""),
    "matmul_bf16": (["tiles.h", "matmul.c"], "#define IN_BF16\n"),
    "int8": (["tiles.h", "int8.c"], ""),
    "attention": (["tiles.h", "attention.c", "decoding.c"], ""),
    "convolution": (["geometry.h", "convolution.c"], ""),
    "bernoulli": (["bernoulli.c"], ""),
    "pooling": (["pooling.c"], ""),
    "chain": (["geometry.h", "chain.c"], ""),
    "depthwise": (["geometry.h", "depthwise.c", "planes.c"], ""),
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


class _PackedPlan(bytes):
    """It is packed again when it is unpickled, as it may hold a `FunctionAddress`."""

    plan: Plan

    def __new__(cls, plan: Plan) -> _PackedPlan:
        packed = super().__new__(cls, _packer(plan)(*plan))
        packed.plan = plan
        return packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedPlan, (self.plan,)


def _packer(plan: Plan) -> Callable[..., bytes]:
    return struct.Struct("".join("d" if type(n) is float else "q" for n in plan)).pack


def _packed(plan: Plan, launch: Launcher) -> str:
    """An expression for the bytes of `plan`."""
    if not any(map(is_symbolic, plan)):
        launch.bound["plan"] = _PackedPlan(plan)
        return "plan"
    unwritten = float, native.FunctionAddress
    names = {at: f"field{at}" for at, number in enumerate(plan) if type(number) in unwritten}
    fields = [names.get(at) or launch.sizes.python(number) for at, number in enumerate(plan)]
    launch.bound |= {"pack": _packer(plan)} | {name: plan[at] for at, name in names.items()}
    return f"pack({', '.join(fields)})"


def allocator_of(value: Value) -> Callable[[], torch.Tensor]:
    launch = Launcher([], SizeExpressions(value))
    launch.allocate("y", value.tensor_type)
    return launch.function("return y")


def launcher(
    entry: Any,
    plan: Plan,
    tensors: Sequence[Value | None],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> Run:
    """A function from `inputs` to `outputs`, which gives `entry` the addresses of `tensors`."""
    parameters = [f"x{at}" for at in range(len(inputs))]
    results = [f"y{at}" for at in range(len(outputs))]
    names = dict(zip([*inputs, *outputs], parameters + results, strict=True))
    launch = Launcher(
        parameters,
        SizeExpressions([*plan, *outputs]),
        entry=entry,
        pack_addresses=struct.Struct(f"{len(tensors)}P").pack,
        count_threads=torch.get_num_threads,
    )
    for name, value in zip(results, outputs, strict=True):
        launch.allocate(name, value.tensor_type)
    addresses = ["0" if each is None else f"{names[each]}.data_ptr()" for each in tensors]
    arguments = f"{_packed(plan, launch)}, pack_addresses({', '.join(addresses)}), count_threads()"
    run = launch.function(
        f"if entry({arguments}):",
        "    raise MemoryError('a gemm kernel could not allocate its scratch memory')",
        f"return [{', '.join(results)}]",
    )
    if "plan" not in launch.bound:  # It has symbols.
        return run
    places = {value: Address(at) for at, value in enumerate([*inputs, *outputs])}
    table: list[Address | int] = [0 if each is None else places[each] for each in tensors]
    types = [value.tensor_type for value in outputs]
    return described(run, CCall(entry, [launch.bound["plan"], table], types))
