"""The collectives that take a local tensor from one set of placements to another, as a trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from thunderlab import ops
from thunderlab._torch import DTensorSpec, gen_transform_infos
from thunderlab.capture.fallback import GraphBreak
from thunderlab.distributed import collectives
from thunderlab.distributed.collectives import Collective, Group
from thunderlab.ir import Builder, Shape, TensorType, Trace, Value, dense_strides
from thunderlab.ops.layout import with_size

Placements = tuple[Placement, ...]


def require_linear(placements: Sequence[Placement]) -> None:
    """Local gradients are right only where the whole is a sum of what the ranks hold."""
    for each in placements:
        if isinstance(each, Partial) and (
            type(each) is not Partial or each.reduce_op not in ("sum", "avg")
        ):
            raise GraphBreak(f"the program uses a DTensor that is placed as {each!r}")


def gradient_placements(placements: Sequence[Placement]) -> Placements:
    """How the gradient of a local tensor is placed, unless its reader says otherwise."""
    return tuple(Replicate() if each.is_partial() else each for each in placements)


def share(mesh: Any, placements: Sequence[Placement]) -> float:
    """The weight of a local tensor in the whole: less than one if the ranks are averaged."""
    averaged = (at for at, each in enumerate(placements) if each == Partial("avg"))
    return 1 / math.prod(map(mesh.size, averaged))  # type: ignore[no-any-return]


def placed(spec: DTensorSpec, placements: Sequence[Placement]) -> DTensorSpec:
    if tuple(placements) == spec.placements:
        return spec
    return DTensorSpec(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)


def redistribution(
    local: TensorType,
    source: DTensorSpec,
    target: DTensorSpec,
    group_of: Callable[[int], Group],
    scale: float = 1.0,
) -> Trace:
    """It takes the steps that torch plans, and then multiplies by `scale`."""
    x = given = Value(local, "local")
    with Builder() as builder:
        for step in gen_transform_infos(source, target):
            old, new = step.src_dst_placements
            if source.mesh.size(step.mesh_dim) > 1 and old != new:  # Torch 2.10 plans idle steps.
                x = _step(x, old, new, step.logical_shape, group_of(step.mesh_dim))
        if scale != 1:
            x = x * scale
    return Trace("redistribute", (given,), tuple(builder.nodes), (x,))


def _step(x: Value, old: Any, new: Any, whole: Sequence[Any], group: Group) -> Value:
    kinds = type(old), type(new)
    if kinds == (Partial, Replicate):
        return _averaged(_exchange(collectives.all_reduce, x, x.shape, group, op="sum"), old, group)
    if kinds == (Partial, Shard):
        return _averaged(_reduce_scatter(x, new.dim, group), old, group)
    if kinds == (Shard, Replicate):
        return _all_gather(x, old.dim, whole[old.dim], group)
    if kinds == (Shard, Shard):
        return _own_part(_all_gather(x, old.dim, whole[old.dim], group), new.dim, group)
    if kinds == (Replicate, Shard):
        return _own_part(x, new.dim, group)
    if kinds == (Replicate, Partial) and x.dtype.is_floating_point:
        return x / group.size if new.reduce_op == "sum" else x
    raise GraphBreak(f"the program redistributes a DTensor from {old!r} to {new!r}")


def _averaged(total: Value, placement: Partial, group: Group) -> Value:
    return total if placement.reduce_op == "sum" else total / group.size


def _exchange(op: Collective, x: Value, shape: Shape, group: Group, /, **options: Any) -> Value:
    received = [TensorType.dense(shape, x.dtype, x.device)]
    return collectives.wait(collectives.start(op, [x], received, group, **options))[0]


def chunk_size(length: int, count: int) -> int:
    """As `torch.chunk` divides: all ranks but the last hold this many."""
    size = -(-length // count)
    if size * (count - 1) >= length:
        raise GraphBreak("the program shards a DTensor so that a rank's part is empty")
    return size


def _dense(x: Value) -> Value:
    strides = dense_strides(x.shape)
    return x if x.strides == strides else ops.clone(x, strides)  # type: ignore[no-any-return]


def _padded(x: Value, dim: int, length: int) -> Value:
    if x.shape[dim] == length:
        return x
    padding = tuple((0, length - size if at == dim else 0) for at, size in enumerate(x.shape))
    return ops.pad(x, padding, 0.0 if x.dtype.is_floating_point else 0)  # type: ignore[no-any-return]


def _cropped(x: Value, dim: int, length: int) -> Value:
    return x if x.shape[dim] <= length else _dense(ops.slice(x, dim, 0, length))


def _own_part(x: Value, dim: int, group: Group) -> Value:
    size = chunk_size(x.shape[dim], group.size)
    part = ops.slice(x, dim, group.rank * size, min((group.rank + 1) * size, x.shape[dim]))
    return ops.clone(part, dense_strides(part.shape))  # type: ignore[no-any-return]


def _all_gather(x: Value, dim: int, length: int, group: Group) -> Value:
    size = chunk_size(length, group.size)
    x = _dense(_padded(x, dim, size))
    joined = with_size(x.shape, 0, group.size * x.shape[0])
    parts = _exchange(collectives.all_gather_single, x, joined, group)
    if dim:
        order = (*range(1, dim + 1), 0, *range(dim + 1, x.ndim + 1))
        parts = _dense(ops.permute(ops.reshape(parts, (group.size, *x.shape)), order))
        parts = ops.reshape(parts, with_size(x.shape, dim, size * group.size))
    return _cropped(parts, dim, length)


def _reduce_scatter(x: Value, dim: int, group: Group) -> Value:
    length = x.shape[dim]
    size = chunk_size(length, group.size)
    shape, x = with_size(x.shape, dim, size), _padded(x, dim, size * group.size)
    if dim:
        parts = ops.reshape(x, (*shape[:dim], group.size, *shape[dim:]))
        parts = _dense(ops.permute(parts, (dim, *range(dim), *range(dim + 1, x.ndim + 1))))
        x = ops.reshape(parts, with_size(shape, 0, group.size * shape[0]))
    own = _exchange(collectives.reduce_scatter_single, _dense(x), shape, group, op="sum")
    return _cropped(own, dim, length - group.rank * size)
