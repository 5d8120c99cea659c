"""From regions to compiled kernels: write each tiling, compile them side by side, tune."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.executors.fusion import Region, lower
from thunderlab.executors.fusion.loops import LoopNest
from thunderlab.executors.kernel.autotune import AutotuneRecord, is_deterministic
from thunderlab.executors.kernel.buckets import BucketedCandidate
from thunderlab.executors.kernel.reference import Run, Tensors
from thunderlab.executors.kernel.validation import Candidate, Specialized, summary
from thunderlab.executors.triton import compiling, indices, tuning
from thunderlab.executors.triton.bucketing import Bucketing, ShapeBucket
from thunderlab.executors.triton.launching import launcher
from thunderlab.executors.triton.size_arguments import HostSizes
from thunderlab.executors.triton.splitting import schedules
from thunderlab.executors.triton.writer import HEADER, KernelSource, write_kernel
from thunderlab.ir import Kind, TensorType, Trace

# A kernel that moves less takes about as long as its launch, however it is tiled.
_TUNED_FROM_BYTES = 4 << 20
# The interpreter pretends to be a small device, so that modest sizes reach every kind of tiling.
_INTERPRETED_PROCESSORS = 4


@dataclass(frozen=True)
class KernelConfig:
    """One autotuning candidate for a region: its kernels in the order of launch."""

    tensors: Mapping[str, TensorType]
    kernels: tuple[KernelSource, ...]
    sizes: HostSizes

    @property
    def text(self) -> str:
        return "\n\n".join([HEADER, *(kernel.text for kernel in self.kernels)])


def configs(region: Region, processors: int) -> list[KernelConfig]:
    """For a region without symbols. The likeliest first."""
    return configs_of(region.trace, lower(region), processors, None)


def configs_of(
    region: Trace, nest: LoopNest, processors: int, bucket: ShapeBucket | None
) -> list[KernelConfig]:
    """Kernels are named after their operations, which Nsight then shows."""
    work = [node.op.name for node in region.nodes if node.op.kind is not Kind.VIEW]
    stem = "_".join(["triton", *(name for name, _ in collections.Counter(work).most_common(4))])
    sizes, found = HostSizes(nest.sizes), []
    # A symbolic region is not tuned: one call's sizes say little about the next's.
    options = schedules(nest, processors, sizes, bucket or ShapeBucket())
    for schedule in options[:1] if bucket else options:
        kernels = []
        for position, kernel in enumerate(schedule.kernels):
            name = stem + "_finish" * position
            is_wide = bucket.is_wide if bucket else indices.needs_64_bits(*kernel)
            kernels.append(write_kernel(name, *kernel, schedule.tensors, sizes, is_wide))
        found.append(KernelConfig(schedule.tensors, tuple(kernels), sizes))
    return found


def _device(region: Trace) -> torch.device:
    return [value for value in region.outputs if value is not None][-1].device


def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _worth_timing(region: Region) -> list[KernelConfig]:
    device = _device(region.trace)
    found = configs(region, _processors(device))
    values = [x for x in (*region.trace.inputs, *region.trace.outputs) if x is not None]
    is_large = sum(value.tensor_type.nbytes for value in values) >= _TUNED_FROM_BYTES
    return found if is_large and device.type == "cuda" else found[:1]


class _TritonCandidate(Candidate):
    samples_when_large = True

    def __init__(self, region: Trace, choices: list[KernelConfig]) -> None:
        super().__init__(region)
        self.device, self.configs = _device(region), choices
        self.compiled: dict[KernelSource, Any] = {}
        self.record: AutotuneRecord | None = None
        if len(self.configs) > 1:
            self.record = tuning.record_for([v.text for v in self.configs], self.device)
            if (choice := self.record.recall()) is not None:
                self.configs = [self.configs[int(choice)]]
        self.sources["triton"] = self.configs[0].text

    def prepare(self, inputs: Tensors) -> Run:
        if not self.compiled:
            _compile_all([self])
        runs = {}
        for position, config in enumerate(self.configs):
            kernels = [(source, self.compiled.get(source)) for source in config.kernels]
            if not any(isinstance(compiled, Exception) for _, compiled in kernels):
                runs[position] = launcher(
                    config.tensors, kernels, inputs, self.reference, config.sizes
                )
        if not runs:
            raise next(error for error in self.compiled.values() if isinstance(error, Exception))
        choice = min(runs)
        if self.record is not None and len(runs) > 1:
            choice = list(runs)[tuning.fastest(list(runs.values()), inputs, self.device)]
            self.record.remember(str(choice))
        chosen = self.configs[choice]
        self.sources["triton"] = chosen.text
        if self.compiled:
            self.sources |= compiling.assembly([self.compiled[k] for k in chosen.kernels])
        self.configs, self.compiled = [chosen], {k: self.compiled.get(k) for k in chosen.kernels}
        return runs[choice]

    def build_failure(self) -> str | None:
        """Why not even one config can run."""
        errors = [
            [found for k in v.kernels if isinstance(found := self.compiled.get(k), Exception)]
            for v in self.configs
        ]
        return (
            f"Triton failed to build its region ({summary(errors[0][0])})" if all(errors) else None
        )


class _Autotuned(Specialized):
    """The tiling that times fastest, or the first while deterministic algorithms are asked for.

    `expected` is compiled with the other regions' kernels, and the other one when it is needed.
    """

    def __init__(self, region: Trace, choices: list[KernelConfig]) -> None:
        super().__init__(region)
        self._tuned = _TritonCandidate(region, choices)
        self._untuned = _TritonCandidate(region, choices[:1])
        self.expected = self.select()
        self.sources = self._tuned.sources = self._untuned.sources = self.expected.sources

    def select(self, *inputs: Any) -> _TritonCandidate:
        return self._untuned if is_deterministic() else self._tuned


class _BucketedTriton(BucketedCandidate):
    """`expected` is the specialization for the sizes at capture, compiled with the others."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._nest, self._processors = lower(region), _processors(_device(region.trace))
        self._bucketing = Bucketing(self._nest, self._processors)
        self._assumptions = self._nest.sizes.version
        self._by_source: dict[tuple[KernelSource, ...], _TritonCandidate] = {}
        self.expected = self.make(self.bucket([s.hint for s in self.symbols]) or ShapeBucket())
        self.sources |= self.expected.sources

    def bucket(self, values: Sequence[int]) -> Hashable | None:
        return self._bucketing.of(values)

    def make(self, bucket: Any) -> _TritonCandidate:
        (config,) = configs_of(self.region, self._nest, self._processors, bucket)
        if self._nest.sizes.version != self._assumptions:
            raise RuntimeError("the kernel assumes more of its sizes than a launch checks")
        return self._by_source.setdefault(config.kernels, _TritonCandidate(self.region, [config]))


def _compile_and_load(source: KernelSource, device: torch.device) -> Any:
    """The compiled kernel, or the exception that stopped it."""
    try:
        return compiling.loaded(source, device)
    except Exception as error:
        return error


def _written(region: Region) -> _TritonCandidate | _Autotuned | _BucketedTriton | str:
    try:
        if region.symbols:
            return _BucketedTriton(region)
        choices = _worth_timing(region)
        return (_Autotuned if len(choices) > 1 else _TritonCandidate)(region.trace, choices)
    except Exception as error:
        return f"no Triton code could be written for its region ({summary(error)})"


def _compile_all(kernels: Sequence[_TritonCandidate]) -> None:
    wanted = [
        (kernel, source)
        for kernel in kernels
        if kernel.device.type == "cuda"
        for config in kernel.configs
        for source in config.kernels
    ]
    jobs = list(dict.fromkeys((source, kernel.device) for kernel, source in wanted))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        results = list(pool.map(lambda job: _compile_and_load(*job), jobs))
    compiled = dict(zip(jobs, results, strict=True))
    for kernel, source in wanted:
        kernel.compiled[source] = compiled[source, kernel.device]


def build(regions: Sequence[Region]) -> list[Candidate | str]:
    written = [_written(region) for region in regions]
    first = {
        each: each if isinstance(each, _TritonCandidate) else each.expected
        for each in written
        if not isinstance(each, str)
    }
    _compile_all(list(first.values()))
    return [
        each if isinstance(each, str) else first[each].build_failure() or each for each in written
    ]
