"""Updates a large input block by block, so that its new contents never exist beside the old.

This takes what the kernel of `claiming.py` cannot: broadcast operands, as in a normalisation,
windows and symbolic sizes. It makes the same promise: it runs last, and nothing in it can fail.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence

import torch

from thunderlab import ops
from thunderlab.executors.base import Context
from thunderlab.executors.fusion.size_symbols import is_one, same
from thunderlab.ir import (
    Builder,
    Decision,
    Kernel,
    Kind,
    Node,
    Rewriter,
    Trace,
    Value,
    emit,
    hint,
    map_values,
    merge_origins,
)
from thunderlab.ops.layout import with_size
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import Owners
from thunderlab.passes.free_values import free_values
from thunderlab.passes.liveness import bytes_of

_LARGE = 16 << 20
_BLOCKS_IN_LARGE = 4  # A block stays in the cache until it is copied, and is worth the threads.
_MAX_NODES = 320
_FUSED = (Kind.POINTWISE, Kind.REDUCTION, Kind.VIEW)


@dataclasses.dataclass(frozen=True)
class BlockUpdate:
    """`nodes` compute the source of `write` from `operands`, the first of which is its target.

    It `is_shared` if other nodes read some of their results, and so compute them too.
    It `is_needed_elsewhere` if one of those belongs to no update, unlike those of an optimizer.
    """

    write: Node
    nodes: tuple[Node, ...]
    operands: tuple[Value, ...]
    overwritten: tuple[Value, ...]  # The other operands that some write changes.
    is_shared: bool
    is_needed_elsewhere: bool


def find_block_updates(
    trace: Trace, context: Context, declines: Callable[[Node], str | None]
) -> list[BlockUpdate]:
    def accepts(node: Node) -> bool:
        return node.id not in context.unfused and declines(node) is None

    writes = [node for node in trace.nodes if node.op is WRITE]
    large = [node for node in writes if bytes_of(node.args[0]) >= _LARGE and not node.args[2]]
    if not large or context.inputs_overlap:
        return []
    owners, users = Owners(trace.nodes), trace.users()
    position = {node: at for at, node in enumerate(trace.nodes)}
    stored = {owners[value] for value in trace.outputs if value is not None}
    written: set[Value] = set()
    for node in trace.nodes:
        inner = node.op.region.nodes if isinstance(node.op, Kernel) else ()
        targets = {each.args[0] for each in inner if each.op is WRITE}
        pairs = zip(node.op.region.inputs, node.inputs, strict=True) if targets else ()  # type: ignore[attr-defined]
        written.update(owners[value] for inside, value in pairs if inside in targets)
        if node.op is WRITE:
            written.add(owners[node.args[0]])
        elif node.op.kind not in _FUSED or not accepts(node):
            stored.update(owners[value] for value in node.inputs)

    cones = {write: _cone(write, stored, accepts) for write in filter(accepts, large)}
    updating = set(cones).union(*(cone for cone, _ in cones.values()))
    found = []
    for write, (cone, operands) in cones.items():
        target = write.args[0]
        overwritten = tuple(x for x in operands[1:] if owners[x] in written)
        if 0 < len(cone) <= _MAX_NODES and sum(map(bytes_of, overwritten)) < bytes_of(target) / 8:
            readers = {user for node in cone for user in users[node.output]}
            nodes = tuple(sorted(cone, key=position.__getitem__))
            is_shared, elsewhere = not readers <= {write, *cone}, not readers <= updating
            found.append(BlockUpdate(write, nodes, operands, overwritten, is_shared, elsewhere))
    return found


def _cone(
    write: Node, stored: Container[Value], accepts: Callable[[Node], bool]
) -> tuple[set[Node], tuple[Value, ...]]:
    """The pointwise nodes of the target's size behind a write, and what they read."""
    target, source = write.args[:2]
    cone: set[Node] = set()
    operands, pending = {target: None}, [source]
    while pending:
        node = (value := pending.pop()).producer
        if node in cone:
            continue
        if (
            node is not None
            and node.op.kind is Kind.POINTWISE
            and not (node.op.may_raise or value in stored)
            and value.ndim == target.ndim
            and all(map(same, value.shape, target.shape))
            and accepts(node)
        ):
            cone.add(node)
            pending += node.inputs
        else:
            operands[value] = None
    return cone, tuple(operands)


def claim_block_updates(
    trace: Trace, updates: Sequence[BlockUpdate], fuse: Callable[[Trace], Trace]
) -> Trace:
    """`trace` itself if there are none."""
    if not updates:
        return trace
    claimed = {update.write for update in updates}
    origins = {x: each.write.origins for each in updates for x in each.overwritten}
    copies: dict[Value, Value] = {}
    with Rewriter(trace, "c") as rewriter:

        def copy_early(values: Sequence[Value]) -> None:
            for value in filter(origins.__contains__, values):
                with rewriter.replacing([], "read before it is overwritten", origins[value]):
                    copies[value] = ops.clone(value)

        copy_early(trace.inputs)
        for node in trace.nodes:
            if node.op is not WRITE:
                rewriter.nodes.append(node)
                copy_early(node.outputs)
        for number, update in enumerate(updates):
            kernel = _kernel(f"c_block_update_{number}", update, fuse)
            target, *others = update.operands
            nodes = kernel.region.nodes
            removed = (update.write,) if update.is_shared else nodes
            with rewriter.replacing(removed, "fused", merge_origins(n.origins for n in nodes)):
                emit(kernel, [target, *(copies.get(x, x) for x in others)], None)
            reason = f"fused into {kernel.name}, which writes in place"
            rewriter.decisions += [Decision("c", node.id, "claimed", reason) for node in removed]
        rewriter.nodes += [node for node in trace.nodes if node.op is WRITE and node not in claimed]
        return rewriter.finish()


def _kernel(name: str, update: BlockUpdate, fuse: Callable[[Trace], Trace]) -> Kernel:
    target = update.operands[0]
    axis, length = _blocks_of(target)
    # Counted from the end, as broadcasting does. None for an operand that every block reads whole.
    axes = [
        axis if x.ndim >= -axis and not is_one(x.shape[axis]) else None for x in update.operands
    ]
    block = _block_trace(update, axes, length)
    fused = fuse(block)
    in_c, in_torch = (free_values(each).to_callable() for each in (fused, block))

    def run(*tensors: torch.Tensor) -> tuple[()]:
        total = tensors[0].shape[axis]
        for start in range(0, total, length):
            count = min(length, total - start)
            parts = [
                tensor if dim is None else tensor.detach().narrow(dim, start, count)
                for tensor, dim in zip(tensors, axes, strict=True)
            ]
            parts[0].copy_(*(in_c if count == length else in_torch)(*parts))
        return ()

    region = Trace(name, update.operands, (*update.nodes, update.write), ())
    sources = [node.op.sources for node in fused.nodes if isinstance(node.op, Kernel)]
    return Kernel(name, run, executor="c", region=region, sources=sources[-1] if sources else None)


def _blocks_of(target: Value) -> tuple[int, int]:
    """The axis to cut, counted from the end, and a block's length along it."""
    wanted = bytes_of(target) * _BLOCKS_IN_LARGE // _LARGE
    sizes = {axis: hint(target.shape[axis]) for axis in range(-target.ndim, 0)}
    # The slowest in memory that is long enough, or else the longest.
    axis = max(sizes, key=lambda at: (min(sizes[at], wanted, 32), hint(target.strides[at])))
    return axis, max(sizes[axis] // wanted, 1)


def _block_trace(update: BlockUpdate, axes: Sequence[int | None], length: int) -> Trace:
    values: dict[Value, Value] = {}
    for x, axis in zip(update.operands, axes, strict=True):
        shape = x.shape if axis is None else with_size(x.shape, axis % x.ndim, length)
        values[x] = Value(dataclasses.replace(x.tensor_type, shape=shape), x.name)
    inputs = tuple(values.values())
    with Builder() as builder:
        for node in update.nodes:
            builder.origins, args = node.origins, map_values(values.__getitem__, node.args)
            if node.op is ops.clone and args[0].producer is not None:
                values[node.output] = args[0]
            else:  # A copy or a cast may name strides, which are the whole tensor's.
                count = {ops.clone: 1, ops.cast: 2}.get(node.op)  # type: ignore[call-overload]
                values[node.output] = node.op(*args[:count])  # type: ignore[operator]
    return Trace("block", inputs, tuple(builder.nodes), (values[update.write.args[1]],))
