"""Replays partitions of a trace as CUDA graphs, for programs that wait on their launches."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable

import torch

from thunderlab.capture.guards.backend_flags import gpu_flag_getters
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.cudagraphs.by_size import GraphsBySize, symbols_read_by
from thunderlab.executors.cudagraphs.partitions import (
    GraphPartition,
    device_of,
    find_partitions,
    parts_of,
    refusal,
)
from thunderlab.executors.cudagraphs.recording import GraphRecorder
from thunderlab.executors.cudagraphs.replay import GraphedRegion, Recordable
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.kernel.reference import Run, result_types
from thunderlab.executors.kernel.validation import summary
from thunderlab.executors.updates.replacing import only_writes
from thunderlab.ir import Decision, Kernel, Kind, Node, Rewriter, Trace, Value, emit, map_values
from thunderlab.ops.state import WRITE
from thunderlab.passes.free_values import free_values


def _seen_by_the_user(trace: Trace, context: Context) -> set[Value | None]:
    """The trace's visible outputs, and whatever they may be views of."""
    seen = {
        x for position, x in enumerate(trace.outputs) if position not in context.scratch_outputs
    }
    for node in reversed(trace.nodes):
        may_alias = node.op.kind in (Kind.VIEW, Kind.CHECK, Kind.OPAQUE, Kind.WRITE)
        if may_alias and not seen.isdisjoint(node.outputs):
            seen.update(node.inputs)
    return seen


def _recordable(region: Trace, lent: frozenset[int]) -> Recordable:
    parts = [part for node in region.nodes for part in parts_of(node)]
    targets = {part.args[0] for part in parts if part.op is WRITE}
    pure = dataclasses.replace(region, nodes=tuple(n for n in region.nodes if not only_writes(n)))
    run = free_values(region).to_callable()
    return Recordable(
        run,
        free_values(pure).to_callable() if targets else run,
        device_of(region.nodes[0]),
        lent,
        written=tuple(at for at, value in enumerate(region.inputs) if value in targets),
        is_random=any(part.op.random for part in parts),
        # The guards have checked these before the forward pass, but a backward pass runs later.
        settings=[is_deterministic, *gpu_flag_getters(part.op.name for part in parts)],
    )


def _with_host_writes_last(trace: Trace, device_type: str) -> Trace:
    """Else the write of a count on the CPU would part a step's other writes from its graph."""

    def is_host_write(node: Node) -> bool:
        return only_writes(node) and device_of(node).type != device_type

    last = list(itertools.takewhile(only_writes, reversed(trace.nodes)))[::-1]
    earlier = trace.nodes[: len(trace.nodes) - len(last)]
    return dataclasses.replace(trace, nodes=(*earlier, *sorted(last, key=is_host_write)))


class CudaGraphsExecutor(Executor):
    name = "cudagraphs"
    description = "Replays runs of GPU kernels as CUDA graphs, with one launch for each"

    def __init__(
        self,
        device_type: str = "cuda",
        recorder: Callable[[torch.device], GraphRecorder] = GraphRecorder,
    ) -> None:
        self._device_type, self._recorder = device_type, recorder

    def unavailable_reason(self) -> str | None:
        is_missing = self._device_type == "cuda" and not torch.cuda.is_available()
        return "there is no CUDA device" if is_missing else None

    def claim(self, trace: Trace, context: Context) -> Trace:
        trace = _with_host_writes_last(trace, self._device_type)
        declined = {n: why for n in trace.nodes if (why := refusal(n, self._device_type))}
        declined.update(
            (n, "it was taken out of fusion") for n in trace.nodes if n.id in context.unfused
        )
        found = list(find_partitions(trace, declined))
        ending = {
            run[-1]: (number, run, partition) for number, (run, partition) in enumerate(found)
        }
        seen = _seen_by_the_user(trace, context)
        suffix = "_backward" if trace.name == "backward" else ""
        with Rewriter(trace, self.name) as rewriter:
            for node in trace.nodes:
                if node in declined:
                    rewriter.keep(node)
                    rewriter.decisions.append(
                        Decision(self.name, node.id, "declined", declined[node])
                    )
                elif node in ending:
                    number, run, partition = ending[node]
                    kernel = self._kernel(f"{self.name}_graph_{number}{suffix}", partition, seen)
                    self._replace(rewriter, run, partition, kernel)
            return rewriter.finish()

    def _kernel(self, name: str, partition: GraphPartition, seen: set[Value | None]) -> Kernel:
        region = Trace(name, partition.inputs, partition.nodes, partition.outputs)

        def on_failure(error: Exception) -> None:
            kernel.fault = f"it could not be recorded ({summary(error)}); it runs without a graph"
            warnings.warn(
                f"thunderlab dropped {name}: {kernel.fault}", RuntimeWarning, stacklevel=2
            )

        lent = frozenset(position for position, x in enumerate(partition.outputs) if x not in seen)
        how = _recordable(region, lent)
        types = result_types(region)
        run: Run
        if names := symbols_read_by(partition.nodes):
            run = GraphsBySize(names, how, types, self._recorder, on_failure)
        else:
            run = GraphedRegion(how, types(), self._recorder, on_failure)
        kernel = Kernel(name, run, executor=self.name, region=region)
        return kernel

    def _replace(
        self, rewriter: Rewriter, run: list[Node], partition: GraphPartition, kernel: Kernel
    ) -> None:
        with rewriter.replacing(run, "recorded as a graph"):
            inputs = [rewriter.lookup(value) for value in partition.inputs]
            results = emit(kernel, inputs, [value.type for value in partition.outputs])
            for old, new in zip(partition.outputs, results, strict=True):
                rewriter.bind(old, new)
            for view in partition.views:
                # Under a new id, since the graph may hold this view too.
                args, kwargs = map_values(rewriter.lookup, (view.args, view.kwargs))
                outputs = [Value(value.type, value.name) for value in view.outputs]
                again = Node(
                    view.op, args, kwargs, outputs, unpacks=view.unpacks, origins=view.origins
                )
                rewriter.adopt(view, again)
        reason = f"recorded in {kernel.name}"
        rewriter.decisions += [Decision(self.name, node.id, "claimed", reason) for node in run]


EXECUTOR = CudaGraphsExecutor()
