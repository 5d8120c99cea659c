"""Replays partitions of a trace as CUDA graphs, for programs that wait on their launches."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import torch

from thunderlab.capture.guards.backend_flags import gpu_flag_getters
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.cudagraphs.by_size import GraphsBySize, symbols_read_by
from thunderlab.executors.cudagraphs.partitions import GraphPartition, find_partitions, refusal
from thunderlab.executors.cudagraphs.recording import GraphRecorder
from thunderlab.executors.cudagraphs.replay import GraphedRegion
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.kernel.reference import Run, result_types
from thunderlab.executors.kernel.validation import summary
from thunderlab.ir import Decision, Kernel, Kind, Node, Rewriter, Trace, Value, emit, map_values
from thunderlab.passes.free_values import free_values


def _seen_by_the_user(trace: Trace, context: Context) -> set[Value | None]:
    """The trace's visible outputs, and whatever they may be views of."""
    seen = {
        x for position, x in enumerate(trace.outputs) if position not in context.scratch_outputs
    }
    for node in reversed(trace.nodes):
        may_alias = node.op.kind in (Kind.VIEW, Kind.CHECK, Kind.OPAQUE)
        if may_alias and not seen.isdisjoint(node.outputs):
            seen.update(node.inputs)
    return seen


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
        device = partition.nodes[0].outputs[0].device

        def on_failure(error: Exception) -> None:
            kernel.fault = f"it could not be recorded ({summary(error)}); it runs without a graph"
            warnings.warn(
                f"thunderlab dropped {name}: {kernel.fault}", RuntimeWarning, stacklevel=2
            )

        plain, types = free_values(region).to_callable(), result_types(region)
        lent = frozenset(position for position, x in enumerate(partition.outputs) if x not in seen)
        # The guards have checked these before the forward pass, but a backward pass runs later.
        flags = gpu_flag_getters(node.op.name for node in partition.nodes)
        make_graph = functools.partial(
            GraphedRegion,
            plain,
            lent=lent,
            make_recorder=functools.partial(self._recorder, device),
            settings=[is_deterministic, *flags],
        )
        run: Run
        if names := symbols_read_by(partition.nodes):
            run = GraphsBySize(names, plain, types, make_graph, on_failure)
        else:
            run = make_graph(types(), on_failure=on_failure)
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
