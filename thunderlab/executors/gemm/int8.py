"""Runs `int8_linear` on a quantised copy of its weight, with any number of rows."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch

from thunderlab.executors import native
from thunderlab.executors.gemm.int8_copies import PAGE_CHANGED, PROBE_CHANGED, Copies
from thunderlab.executors.gemm.launching import Run, workers_for
from thunderlab.ir import Node, dense_strides
from thunderlab.ops.quantised import int8_linear

_pack_plan, _pack_addresses = struct.Struct("4q").pack, struct.Struct("7P").pack


def is_int8_product(node: Node) -> bool:
    return node.op is int8_linear and node.output.device.type == "cpu"


def int8_kernel(node: Node, library: ctypes.CDLL) -> Run:
    """It takes the node's inputs."""
    named = node.args[1]
    while named.producer is not None:
        named = named.producer.inputs[0]
    copies, product = Copies(library, named.name), library.int8_product

    def run(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        packed, (width, depth) = copies.of(weight), weight.shape
        wide, result = _plain(x), native.buffers.empty(*_layout(x.shape, width), torch.float32)
        bias = None if bias is None else _plain(bias)
        rows = x.numel() // depth
        plan = _pack_plan(workers_for(rows * width * depth), rows, width, depth)
        for _ in range(2):  # The kernel may find that the weight has changed.
            addresses = _pack_addresses(
                wide.data_ptr(),
                packed.levels,
                packed.scales,
                0 if bias is None else bias.data_ptr(),
                result.data_ptr(),
                packed.fingerprint,
                weight.data_ptr(),
            )
            status = product(plan, addresses, torch.get_num_threads())
            if not status:
                break
            if status & ~(PROBE_CHANGED | PAGE_CHANGED):
                raise MemoryError("the int8 kernel could not allocate its scratch memory")
            packed = copies.of(weight, status)
        return [result if x.dtype is torch.float32 else result.to(x.dtype)]

    return run


@functools.lru_cache(maxsize=256)
def _layout(given: torch.Size, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = (*given[:-1], width)
    return shape, dense_strides(shape)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float32 and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)
