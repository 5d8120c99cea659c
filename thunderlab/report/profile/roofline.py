"""The work that a node does, and the most that this machine was seen to do in a second."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from thunderlab.ir import Kernel, Kind, Node, Sizes, TensorType, Trace, Value, concrete, hinted
from thunderlab.report import schema
from thunderlab.util.timer import time_calls

_PROBE_BYTES = {"cpu": 32 * 2**20, "cuda": 256 * 2**20}
_PROBE_SIDE = {"cpu": 512, "cuda": 4096}
_COPYING = (Kind.VIEW, Kind.MOVEMENT, Kind.FACTORY, Kind.CHECK, Kind.WRITE, Kind.FREE)


def sized(value: Value, sizes: Sizes | None) -> TensorType:
    """Its type in plain numbers: at `sizes`, or else at those of the capture."""
    return hinted(value.tensor_type) if sizes is None else concrete(value.tensor_type, sizes)


def _distinct_bytes(tensor: TensorType) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return math.prod(sizes) * tensor.dtype.itemsize


def bytes_read(
    inputs: Sequence[Value], nodes: Sequence[Node], sizes: Sizes | None
) -> dict[Value, int]:
    """Of each input of `nodes`, read once. A lookup reads only what it returns."""
    read = {value: _distinct_bytes(sized(value, sizes)) for value in inputs if value.type}
    for part in nodes:
        if part.op.name in ("take", "gather", "embedding", "slice") and part.inputs:
            table = max(part.inputs, key=lambda value: sized(value, sizes).numel)
            if table in read and sum(table in other.inputs for other in nodes) == 1:
                read[table] = min(read[table], sized(part.output, sizes).nbytes)
        elif part.op.name == "int8_linear" and part.args[1] in read:
            read[part.args[1]] = sized(part.args[1], sizes).numel
    return read


def bytes_moved(node: Node, sizes: Sizes | None = None) -> int:
    """Each input read once and each output written once."""
    if node.op.kind is Kind.VIEW:
        return 0
    inner = node.op.region.nodes if isinstance(node.op, Kernel) else (node,)
    inputs = node.op.region.inputs if isinstance(node.op, Kernel) else node.inputs
    written = sum(sized(value, sizes).nbytes for value in node.outputs if value.type)
    return sum(bytes_read(inputs, inner, sizes).values()) + written


def flops(node: Node, sizes: Sizes | None = None) -> int:
    """Two for each multiply-add of a product, and one for each element of other arithmetic."""
    if isinstance(node.op, Kernel):
        region = node.op.region
        if node.op.executor == "gemm" and (merged := _merged_tap_flops(region, sizes)):
            return merged + sum(
                flops(part, sizes) for part in region.nodes if part.op.name != "convolution"
            )
        return sum(flops(part, sizes) for part in region.nodes)
    tensors = [sized(value, sizes) for value in node.inputs if value.type]
    results = [sized(value, sizes) for value in node.outputs if value.type]
    if node.op.kind in _COPYING or not results:
        return 0
    if node.op.kind is Kind.LIBRARY:
        name = node.op.name
        if name in ("linear", "matmul", "int8_linear", "fp8_linear"):
            return 2 * results[0].numel * tensors[0].shape[-1]
        if name == "convolution":
            image = tensors[0] if node.args[6] else results[0]  # by whether it is transposed
            return 2 * image.numel * math.prod(tensors[1].shape[1:])
        if name == "convolution_backward":
            image = tensors[1] if node.args[3][3] else tensors[0]
            return 2 * len(results) * image.numel * math.prod(tensors[2].shape[1:])
        if name in ("attention", "attention_forward"):
            query, key, value = tensors[:3]
            return 2 * _scores(query, key, node.args[4]) * (key.shape[-1] + value.shape[-1])
        if name == "attention_backward":  # It computes the scores again.
            _, query, key, value = tensors[:4]
            return 2 * _scores(query, key, node.args[7]) * (3 * key.shape[-1] + 2 * value.shape[-1])
    return max(value.numel for value in (*tensors, *results))


def _scores(query: TensorType, key: TensorType, causal: bool) -> int:
    """Without those that causal attention skips."""
    queries, keys = query.shape[-2], key.shape[-2]
    seen = min(queries, keys)
    in_head = queries * seen - seen * (seen - 1) // 2 if causal else queries * keys
    return math.prod(query.shape[:-2]) * in_head


def _merged_tap_flops(region: Trace, sizes: Sizes | None) -> int:
    """Those of a convolution that has taken in an upsampling, and so does fewer. Else 0."""
    parts = {part.op.name: part for part in region.nodes}
    if not {"convolution", "clone"} <= parts.keys():
        return 0
    convolution, small = parts["convolution"], parts["convolution"].args[0]
    while small.producer in region.nodes:
        small = small.producer.args[0]
    shapes = (sized(value, sizes).shape[2:] for value in (small, *convolution.args[:2]))
    share = math.prod(
        (taps + new // old - 1) / (new // old * taps)
        for old, new, taps in zip(*shapes, strict=True)
    )
    return round(flops(convolution, sizes) * share)


@functools.cache
def _probe(device: torch.device, dtype: torch.dtype, threads: int) -> tuple[float, float]:
    count = _PROBE_BYTES.get(device.type, _PROBE_BYTES["cpu"])
    # Half precision can be a hundred times slower on a CPU without instructions for it.
    side = 256 if device.type == "cpu" and dtype.itemsize < 4 else _PROBE_SIDE.get(device.type, 512)
    source, target = torch.ones(2, count // 4, dtype=torch.float32, device=device)
    left, right, product = torch.ones(3, side, side, dtype=dtype, device=device)
    calls = {
        "copy": lambda: target.copy_(source),
        "product": lambda: torch.mm(left, right, out=product),
    }
    timings = time_calls(calls, device=device, budget=0.05)
    return 2 * count / timings["copy"].best, 2 * side**3 / timings["product"].best


def measure_limits(
    device: torch.device, dtype: torch.dtype, fastest_product: float
) -> schema.Roofline | None:
    """The speed of a large copy, and of torch's matmul or the run's own `fastest_product`."""
    try:
        bandwidth, arithmetic = _probe(device, dtype, torch.get_num_threads())
    except torch.OutOfMemoryError:
        return None
    return {"bytes_per_second": bandwidth, "flops_per_second": max(arithmetic, fastest_product)}
