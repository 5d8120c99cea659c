"""Runs `int8_linear` on a quantised copy of its weight, with any number of rows."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Container, Sequence

import torch

from thunderlab.executors import native
from thunderlab.executors.gemm.int8_copies import Copies
from thunderlab.executors.gemm.launching import workers_for
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Shape, Trace, Value, dense_strides
from thunderlab.ops.quantised import int8_linear

_MAX_IN_ONE_CALL = 4


def is_int8_matmul(node: Node) -> bool:
    return node.op is int8_linear and node.output.device.type == "cpu"


def sharing_an_input(trace: Trace, nodes: Container[Node]) -> list[list[Node]]:
    """Runs of the `nodes` that one call can compute where the first one stands."""
    groups: list[list[Node]] = []
    is_open = False
    for node in trace.nodes:
        is_open &= not node.op.effect
        if node in nodes:
            x, *others = node.inputs
            is_ready = all(value.producer is None for value in others)
            if not (is_open and is_ready and x is groups[-1][0].args[0]):
                groups.append([])
            groups[-1].append(node)
            is_open = len(groups[-1]) < _MAX_IN_ONE_CALL
    return groups


def int8_kernel(nodes: Sequence[Node], library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
    """`nodes` share their first argument."""
    entry, pack_addresses = library.int8_matmuls, struct.Struct(f"{5 * len(nodes)}P").pack
    x_at, empty = inputs.index(nodes[0].args[0]), native.buffers.empty
    matmuls = [
        (Copies(library, _name_of(weight)), inputs.index(weight), [*inputs, None].index(bias))
        for _, weight, bias in (node.args for node in nodes)
    ]

    def run(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
        x, given = _plain(arguments[x_at]), len(arguments)
        plan, layouts = _plan(x.shape, *[arguments[at].shape for _, at, _ in matmuls])
        results = [empty(shape, strides, torch.float32) for shape, strides in layouts]
        addresses: list[int] = []
        held = []
        for (copies, weight_at, bias_at), result in zip(matmuls, results, strict=True):
            packed = copies.of(arguments[weight_at])
            bias = _plain(arguments[bias_at]) if bias_at < given else None
            held.append((packed, bias))
            addresses += x.data_ptr(), packed.levels.data_ptr(), packed.scales.data_ptr()
            addresses += 0 if bias is None else bias.data_ptr(), result.data_ptr()
        if entry(plan, pack_addresses(*addresses), torch.get_num_threads()):
            raise MemoryError("the int8 kernel could not allocate its scratch memory")
        dtype = arguments[x_at].dtype
        return results if dtype is torch.float32 else [result.to(dtype) for result in results]

    return run


def _name_of(weight: Value) -> str:
    while weight.producer is not None:
        weight = weight.producer.inputs[0]
    return weight.name


@functools.lru_cache(maxsize=256)
def _plan(x: torch.Size, *weights: torch.Size) -> tuple[bytes, list[tuple[Shape, Shape]]]:
    """The `Plan` of int8.c, and the shape and strides of each result."""
    rows, widths = math.prod(x[:-1]), [width for width, _ in weights]
    fields = workers_for(rows * sum(widths) * x[-1]), rows, x[-1], len(widths), *widths
    shapes = [(*x[:-1], width) for width in widths]
    return struct.pack(f"{len(fields)}q", *fields), [(s, dense_strides(s)) for s in shapes]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float32 and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)
