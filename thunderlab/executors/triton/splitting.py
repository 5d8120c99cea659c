"""A reduction that programs share takes two kernels: one for the parts, one to combine them.

Atomic additions would save the second launch, but give other bits on every run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from thunderlab.executors.fusion.loops import Axis, Index, Load, LoopNest, Reduce, Step, Store
from thunderlab.executors.triton.bucketing import ShapeBucket
from thunderlab.executors.triton.expressions import held_as
from thunderlab.executors.triton.size_arguments import HostSizes
from thunderlab.executors.triton.tiling import (
    ONE_BLOCK_EACH,
    BlockRange,
    Tiling,
    Workload,
    tilings,
    work_of,
)
from thunderlab.ir import TensorType, dense_strides, is_symbolic


@dataclass
class LaunchSequence:
    """Kernels in the order of launch, and the type of each tensor that they name."""

    tensors: dict[str, TensorType]
    kernels: list[tuple[Workload, Tiling]]


class _Scheduler:
    def __init__(self, tensors: dict[str, TensorType], processors: int, sizes: HostSizes) -> None:
        self.schedule = LaunchSequence(dict(tensors), [])
        self.processors, self.sizes = processors, sizes

    def add(self, work: Workload, tiling: Tiling | None = None) -> None:
        tiling = tiling or tilings(work, self.processors)[0]
        if tiling.columns.programs > 1 and work.reductions():
            self.share_rows(work, tiling)
        elif tiling.rows.programs > 1 and any(store.total for store in work.stores):
            self.share_totals(work, tiling)
        else:
            self.schedule.kernels.append((work, tiling))

    def add_finish(self, work: Workload, shared: BlockRange) -> None:
        has_limit = is_symbolic(shared.size) and shared.programs != ONE_BLOCK_EACH
        self.add(replace(work, most_columns=shared.programs) if has_limit else work)

    def scratch(self, axes: Sequence[Axis], dtype: torch.dtype) -> tuple[str, Index]:
        tensors = self.schedule.tensors
        name = f"parts{sum(name.startswith('parts') for name in tensors)}"
        shape = [axis.size for axis in axes]
        tensors[name] = TensorType.dense(shape, held_as(dtype), tensors["out0"].device)
        return name, Index(tuple(zip(axes, dense_strides(shape), strict=True)))

    def share_rows(self, work: Workload, tiling: Tiling) -> None:
        part = Axis(torch.int64, self.sizes.programs(tiling.columns))
        stores = [store for store in work.stores if not store.per_row]
        names: list[str] = []
        partial_results: dict[Step, Step] = {}
        for reduction in work.reductions():
            name, index = self.scratch((part, *work.outer), reduction.dtype)
            stores.append(Store(len(work.outputs) + len(names), index, reduction, per_row=True))
            number = len(work.inputs) + len(names)
            partial_results[reduction] = Load(held_as(reduction.dtype), index, number, None)
            names.append(name)
        first = replace(work, outputs=(*work.outputs, *names), stores=tuple(stores), part=part)
        self.schedule.kernels.append((first, tiling))
        last_stores = tuple(store for store in work.stores if store.per_row)
        inputs = (*work.inputs, *names)
        last = Workload(inputs, work.outputs, work.outer, (part,), last_stores, (), partial_results)
        self.add_finish(last, tiling.columns)

    def share_totals(self, work: Workload, tiling: Tiling) -> None:
        part = Axis(torch.int64, self.sizes.programs(tiling.rows))
        stores = [store for store in work.stores if not store.total]
        names: list[str] = []
        last_stores: dict[tuple[Axis, ...], list[Store]] = {}
        partial_results: dict[Step, Step] = {}
        for store in work.stores:
            if not store.total:
                continue
            kept, dtype = () if store.per_row else work.inner, held_as(store.value.dtype)
            name, index = self.scratch((part, *kept), dtype)
            stores.append(replace(store, output=len(work.outputs) + len(names), index=index))
            total = Reduce(dtype, store.total, Load(dtype, index, len(names), None), (part,))
            partial_results[total] = total.operand
            last_stores.setdefault(kept, []).append(Store(store.output, store.index, total, True))
            names.append(name)
        first = replace(work, outputs=(*work.outputs, *names), stores=tuple(stores), part=part)
        self.schedule.kernels.append((first, tiling))
        for kept, group in last_stores.items():
            inputs = tuple(names)
            last = Workload(inputs, work.outputs, kept, (part,), tuple(group), (), partial_results)
            self.add_finish(last, tiling.rows)


def schedules(
    nest: LoopNest, processors: int, sizes: HostSizes, bucket: ShapeBucket
) -> list[LaunchSequence]:
    """The candidate launch sequences for `nest`, the likeliest first."""
    work = work_of(nest, bucket.most_columns, bucket.splits_rows)
    tensors = dict(zip(work.inputs + work.outputs, nest.inputs + nest.outputs, strict=True))
    found = []
    for tiling in tilings(work, processors):
        scheduler = _Scheduler(tensors, processors, sizes)
        scheduler.add(work, tiling)
        found.append(scheduler.schedule)
    return found
