"""Adds matmuls to a large input in place, as `addmm_` does, so that no product exists beside it.

They run after all else but the other writes, so a failed check or an error has changed nothing.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Rewriter, Trace, Value, emit, surely_equal
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import Owners
from thunderlab.passes.functionalization.functionalize import Overlaps
from thunderlab.passes.liveness import bytes_of

_LARGE = 16 << 20  # Below it, a faster matmul and a fused sum are worth the product's memory.
_DTYPES = (torch.float32, torch.float64, torch.bfloat16)  # A float16 product may overflow.


def _add_product(
    target: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float, alpha: float
) -> None:
    add = torch.Tensor.addmm_ if target.ndim == 2 else torch.Tensor.baddbmm_
    add(target.detach(), a, b, beta=beta, alpha=alpha)


_ADD_PRODUCT = Operator("add_product", Kind.WRITE, _add_product)


class _Sum(NamedTuple):
    """`beta` times the target, plus matmuls with their factors. `nodes` compute it."""

    beta: float
    products: list[tuple[Node, float]]
    nodes: list[Node]


def add_products_in_place(trace: Trace, overlaps: Overlaps) -> Trace:
    """Returns `trace` itself if it has no such write."""
    writes = [node for node in trace.nodes if node.op is WRITE]
    shared = {trace.inputs[position] for group in overlaps for position, _ in group}
    whole = set(trace.inputs) - shared
    large = [node for node in writes if node.args[0] in whole and bytes_of(node.args[0]) >= _LARGE]
    if not large:
        return trace
    uses = Counter([*trace.outputs, *(x for node in trace.nodes for x in node.inputs)])
    owners = Owners(trace.nodes)
    sums = {node: found for node in large if (found := _as_sum(node, uses, owners))}
    while sums:
        read = _read_at_the_end(trace, [node for node in writes if node not in sums], owners)
        read.update(owners[x] for s in sums.values() for node, _ in s.products for x in node.inputs)
        if read.isdisjoint(node.args[0] for node in sums):
            break
        sums = {node: found for node, found in sums.items() if node.args[0] not in read}
    if not sums:
        return trace
    with Rewriter(trace, "add products in place") as rewriter:
        rewriter.nodes += [node for node in trace.nodes if node.op is not WRITE]
        for write, (beta, products, nodes) in sums.items():
            with rewriter.replacing([*nodes, write], "the old contents are dead"):
                for product, alpha in products:
                    emit(_ADD_PRODUCT, (write.args[0], *product.args, beta, alpha), None)
                    beta = 1.0
        rewriter.nodes += [node for node in writes if node not in sums]
        return rewriter.finish()


def _read_at_the_end(trace: Trace, writes: list[Node], owners: Owners) -> set[Value]:
    """An executor may put off the elementwise work behind a write until then."""
    put_off = {node.args[1] for node in writes}
    for node in reversed(trace.nodes):
        if node.op.kind in (Kind.POINTWISE, Kind.VIEW) and node.outputs[0] in put_off:
            put_off.update(node.inputs)
    return {owners[x] for x in (*put_off, *trace.outputs) if x is not None}


def _as_sum(write: Node, uses: Counter[Value | None], owners: Owners) -> _Sum | None:
    target, source, tracked = write.args
    if tracked or target.ndim not in (2, 3) or target.dtype not in _DTYPES:
        return None
    beta, products, nodes = None, [], []
    pending = [(source, 1.0)]
    while pending:
        value, factor = pending.pop()
        node = value.producer
        if not (factor and math.isfinite(factor)):  # BLAS takes zero times NaN for zero.
            return None
        is_target = value is target or (node and node.op is ops.detach and node.args[0] is target)
        if is_target and beta is None:
            beta = factor
            continue
        if node is None or uses[value] > 1 or not _is_like(value, target):
            return None
        nodes.append(node)
        if node.op is ops.matmul and all(_is_factor(x, target) for x in node.args):
            products.append((node, factor))
        elif (terms := _terms(node)) is not None:
            pending += [(x, factor * each) for x, each in reversed(terms)]
        else:
            return None
    # A gradient's operands would outlive its layer, and so would all that a long loop has made.
    kept = {owners[x] for node, _ in products for x in node.inputs if owners[x].producer}
    is_gradient = any(origin.forward_node for node, _ in products for origin in node.origins)
    if not products or is_gradient or sum(map(bytes_of, kept)) >= bytes_of(target):
        return None
    return _Sum(beta or 0.0, products, nodes)


def _terms(node: Node) -> list[tuple[Value, float]] | None:
    """A node's operands with their factors, if it is the sum of those."""
    tensors = [x for x in node.args if type(x) is Value]
    if node.op in (ops.add, ops.sub) and len(tensors) == 2:
        return [(tensors[0], 1.0), (tensors[1], 1.0 if node.op is ops.add else -1.0)]
    numbers = [x for x in node.args if type(x) in (int, float)]
    if node.op is ops.mul and len(numbers) == 1:
        return [(tensors[0], numbers[0])]
    return [(tensors[0], 1.0)] if node.op in (ops.clone, ops.detach) else None


def _is_like(value: Value, target: Value) -> bool:
    is_alike = (value.dtype, value.device, value.ndim) == (target.dtype, target.device, target.ndim)
    return is_alike and all(map(surely_equal, value.shape, target.shape))


def _is_factor(value: Value, target: Value) -> bool:
    """`baddbmm_` broadcasts no batch."""
    batches = value.shape[:-2], target.shape[:-2]
    return value.ndim == target.ndim and all(map(surely_equal, *batches))
