"""From regions to compiled kernels: write each tiling, compile them side by side, tune."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton

from thunderlab.executors.fusion import Region, lower
from thunderlab.executors.probation import Candidate, Run, Tensors, summary
from thunderlab.executors.triton import compiling, tuning
from thunderlab.executors.triton.launching import launcher
from thunderlab.executors.triton.splitting import schedules
from thunderlab.executors.triton.writer import HEADER, KernelSource, write_kernel
from thunderlab.ir import Kind, TensorType

# A kernel that moves less takes about as long as its launch, however it is tiled.
_TUNED_FROM_BYTES = 4 << 20
# The interpreter pretends to be a small device, so that modest sizes reach every kind of tiling.
_INTERPRETED_PROCESSORS = 4


@dataclass(frozen=True)
class Variant:
    """One way to run a region: its kernels in the order of launch."""

    tensors: Mapping[str, TensorType]
    kernels: tuple[KernelSource, ...]

    @property
    def text(self) -> str:
        return "\n\n".join([HEADER, *(kernel.text for kernel in self.kernels)])


def variants(region: Region, processors: int) -> list[Variant]:
    """The likeliest first. Kernels are named after their operations, which Nsight then shows."""
    work = [node.op.name for node in region.trace.nodes if node.op.kind is not Kind.VIEW]
    stem = "_".join(["triton", *(name for name, _ in collections.Counter(work).most_common(4))])
    return [
        Variant(
            schedule.tensors,
            tuple(
                write_kernel(stem + "_finish" * position, *kernel, schedule.tensors)
                for position, kernel in enumerate(schedule.kernels)
            ),
        )
        for schedule in schedules(lower(region), processors)
    ]


class _Kernel(Candidate):
    def __init__(self, region: Region) -> None:
        super().__init__(region.trace)
        values = [x for x in (*region.trace.inputs, *region.trace.outputs) if x is not None]
        self.device = values[-1].device
        self.compiled: dict[KernelSource, Any] = {}
        self.record: str | None = None
        if self.device.type != "cuda":
            self.variants = variants(region, _INTERPRETED_PROCESSORS)[:1]
        else:
            processors = torch.cuda.get_device_properties(self.device).multi_processor_count
            self.variants = variants(region, processors)
            if sum(value.tensor_type.nbytes for value in values) < _TUNED_FROM_BYTES:
                del self.variants[1:]
        if len(self.variants) > 1:
            self.record = tuning.record_name([v.text for v in self.variants], self.device)
            if (choice := tuning.recall(self.record)) is not None:
                self.variants = [self.variants[choice]]
        self.sources["triton"] = self.variants[0].text

    def prepare(self, inputs: Tensors) -> Run:
        runs = {}
        for position, variant in enumerate(self.variants):
            kernels = [(source, self.compiled.get(source)) for source in variant.kernels]
            if not any(isinstance(compiled, Exception) for _, compiled in kernels):
                runs[position] = launcher(variant.tensors, kernels, inputs, self.reference)
        choice = min(runs)
        if self.record is not None and len(runs) > 1:
            choice = list(runs)[tuning.fastest(list(runs.values()), inputs, self.device)]
            tuning.remember(self.record, choice)
        chosen = self.variants[choice]
        self.sources["triton"] = chosen.text
        if self.compiled:
            self.sources["ptx"] = "\n".join(self.compiled[k].asm["ptx"] for k in chosen.kernels)
        self.variants, self.compiled = [chosen], {k: self.compiled.get(k) for k in chosen.kernels}
        return runs[choice]

    def build_failure(self) -> str | None:
        """Why not even one variant can run."""
        errors = [
            [found for k in v.kernels if isinstance(found := self.compiled.get(k), Exception)]
            for v in self.variants
        ]
        return (
            f"Triton failed to build its region ({summary(errors[0][0])})" if all(errors) else None
        )


def _compile_and_load(source: KernelSource, device: torch.device) -> Any:
    """The compiled kernel, or the exception that stopped it."""
    try:
        with torch.cuda.device(device):
            compiled = compiling.compile_for(
                source, triton.runtime.driver.active.get_current_target()
            )
            compiled._init_handles()
    except Exception as error:
        return error
    return compiled


def _written(region: Region) -> _Kernel | str:
    try:
        return _Kernel(region)
    except Exception as error:
        return f"no Triton code could be written for its region ({summary(error)})"


def build(regions: Sequence[Region]) -> list[Candidate | str]:
    kernels = [_written(region) for region in regions]
    wanted = [
        (kernel, source)
        for kernel in kernels
        if not isinstance(kernel, str) and kernel.device.type == "cuda"
        for variant in kernel.variants
        for source in variant.kernels
    ]
    jobs = list(dict.fromkeys((source, kernel.device) for kernel, source in wanted))
    # The first is built alone, since it also sets up Triton's driver.
    results = [_compile_and_load(*job) for job in jobs[:1]]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        results += pool.map(lambda job: _compile_and_load(*job), jobs[1:])
    compiled = dict(zip(jobs, results, strict=True))
    for kernel, source in wanted:
        kernel.compiled[source] = compiled[source, kernel.device]
    return [k if isinstance(k, str) else k.build_failure() or k for k in kernels]
