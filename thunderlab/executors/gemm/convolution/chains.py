"""Neighbouring convolutions that one kernel runs a band of rows at a time.

A depthwise convolution and the 1x1 ones around it do so little for each element that they wait for
memory. In a chain, the images between them are never whole.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from thunderlab.executors import native
from thunderlab.executors.gemm.convolution.job import ConvolutionJob, is_last, is_planar
from thunderlab.executors.gemm.jobs import Job
from thunderlab.executors.gemm.launching import launcher, workers_for
from thunderlab.executors.gemm.operands import Operand, effects_up_to
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Trace, Value, hint

_MAX_STAGES = 4  # as in chain.c
# In elements, at the sizes of the captured call.
MIN_IMAGES = 1 << 18  # Smaller ones stay in the cache anyway.
_MAX_ROW = 1 << 14  # A band has to be several rows high, or most are computed twice.
_MAX_WEIGHT = 1 << 15  # It is packed again for each band.


class ChainJob(Job):
    """It runs the C kernels at every size. `libraries` are those of its stages."""

    library = "chain"

    def __init__(
        self, stages: Sequence[ConvolutionJob], libraries: Mapping[str, ctypes.CDLL]
    ) -> None:
        self.stages, self.libraries = stages, libraries
        self.between = {stage.x for stage in stages[1:]}
        self.node, self.dimensions = stages[-1].node, stages[-1].dimensions
        self.work = sum(stage.work for stage in stages)
        self.limits = tuple(limit for stage in stages for limit in stage.limits)

    @property
    def nodes(self) -> list[Node]:
        pads = [view for stage in self.stages[1:] for view in stage.all_operands[0].views]
        return [*pads, *(node for stage in self.stages for node in stage.nodes)]

    @property
    def outputs(self) -> Sequence[Value]:
        return self.stages[-1].outputs

    @property
    def all_operands(self) -> list[Operand]:
        operands = (each for stage in self.stages for each in stage.all_operands)
        return [each for each in operands if each.source not in self.between]

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        plan: list[int | float] = [workers_for(self.work), len(self.stages)]
        tensors: list[Value | None] = []
        for stage in self.stages:
            own = [stage.x, *stage.node.args[1:3], *stage.result_tensors]
            plan += [native.FunctionAddress(self.libraries[stage.library][stage.library]), len(own)]
            plan += stage.geometry.plan(is_last(stage.x), True, stage.epilogue)
            tensors += [None if each in self.between else each for each in own]
        return launcher(library.chain, plan, tensors, inputs, self.outputs)


def find_chains(trace: Trace, jobs: Sequence[Job]) -> list[list[ConvolutionJob]]:
    """`jobs` are in the trace's order, and have their epilogues."""
    stages = [job for job in jobs if isinstance(job, ConvolutionJob) and _can_be_stage(job)]
    if not any(stage.geometry.is_depthwise for stage in stages):
        return []
    users, returned = trace.users(), set(trace.outputs)
    effects = effects_up_to(trace)

    def feeds_only(first: ConvolutionJob, second: ConvolutionJob) -> bool:
        readers = [*second.all_operands[0].views, second.node]
        values = [second.x, *(pad.output for pad in readers[:-1])]
        return (
            len(first.outputs) == 1
            and returned.isdisjoint(values)
            and all(users[v] == [reader] for v, reader in zip(values, readers, strict=True))
            and second.x not in second.node.args[1:3]
            and effects[first.node] == effects[second.nodes[-1]]
        )

    chains: dict[Value, list[ConvolutionJob]] = {}
    for stage in stages:
        chain = chains.get(stage.x, [])
        if 0 < len(chain) < _MAX_STAGES and _gains(chain, stage) and feeds_only(chain[-1], stage):
            chains[stage.outputs[0]] = [*chains.pop(stage.x), stage]
        else:
            chains[stage.outputs[0]] = [stage]
    return [chain for chain in chains.values() if len(chain) > 1]


def _can_be_stage(job: ConvolutionJob) -> bool:
    if job.is_backward or job.geometry.is_transposed or job.upsampling or job.x.ndim != 4:
        return False
    bias = job.node.args[2]
    return (
        job.reads_in_place(job.x, job.geometry)
        and is_last(job.node.output)
        and (is_last(job.weight) or is_planar(job.weight))
        and (bias is None or is_planar(bias))
        and hint(job.weight.numel) <= _MAX_WEIGHT
    )


def _gains(chain: Sequence[ConvolutionJob], stage: ConvolutionJob) -> bool:
    """A second window would widen the rows that the first has to compute twice."""
    _, channels, _, width = stage.x.shape
    has_window = any(hint(each.geometry.down.taps) > 1 for each in chain[1:])
    return (
        (chain[-1].geometry.is_depthwise or stage.geometry.is_depthwise)
        and not (has_window and hint(stage.geometry.down.taps) > 1)
        and hint(stage.x.numel) >= MIN_IMAGES
        and hint(channels * width) <= _MAX_ROW
    )
