"""The order of the passes. What does not depend on the executors is done once and shared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from thunderlab.autodiff.callers_tensors import needing_copies, readable_slots
from thunderlab.autodiff.joint_graph import add_gradients
from thunderlab.autodiff.output_hooks import without_output_hooks
from thunderlab.autodiff.partitioner import Split, partition
from thunderlab.autodiff.prepare_gradients import prepare_gradients
from thunderlab.autodiff.prune_backward import Pattern, Patterns, prune_backward
from thunderlab.autodiff.segments import Segment, find_segments
from thunderlab.capture import Differentiation
from thunderlab.distributed.passes.early_gradients import cut_into_buckets
from thunderlab.distributed.passes.overlap_collectives import overlap_collectives
from thunderlab.executors.base import Context, Executor
from thunderlab.ir import Node, Rewriter, Trace, Value, validate
from thunderlab.passes.aliasing import written_inputs
from thunderlab.passes.cse import common_subexpressions
from thunderlab.passes.decompose import decompose
from thunderlab.passes.exact_centring import centre_exactly
from thunderlab.passes.fold_constants import fold_constants
from thunderlab.passes.functionalization.functionalize import Overlaps, functionalize
from thunderlab.passes.functionalization.join_slice_writes import join_slice_writes
from thunderlab.passes.functionalization.markers import as_autograd_sees
from thunderlab.passes.narrow_masks import narrow_masks
from thunderlab.passes.pad_matmuls import pad_matmuls
from thunderlab.passes.separate_outputs import separate_gradients, separate_outputs
from thunderlab.passes.simplify import simplify
from thunderlab.transforms.recompute import rematerialization_policy
from thunderlab.transforms.registry import name_of

Transform = Callable[[Trace], Trace]


@dataclass
class Lowered:
    """The stages up to the executors, for one choice of what to decompose."""

    forward: list[Trace]
    split: Split | None
    pruned: dict[Patterns, list[Trace]] = field(default_factory=dict)


class SharedStages:
    def __init__(
        self,
        captured: Trace,
        differentiation: Differentiation,
        overlaps: Overlaps,
        transforms: Sequence[Transform],
    ) -> None:
        self.captured, self.overlaps, self.transforms = captured, overlaps, tuple(transforms)
        self.differentiation = differentiation
        self.declared = [None if value is None else value.type for value in captured.outputs]
        training = any(differentiation.outputs)
        in_place = not training and all(getattr(t, "keeps_order", False) for t in transforms)
        self.early = [
            captured,
            functionalize(captured, overlaps, training=training, in_place=in_place),
        ]
        if (joined := join_slice_writes(self.early[-1])) is not self.early[-1]:
            self.early.append(joined)
        for transform in transforms:
            self.early.append(_transformed(self.early[-1], transform))
        if (aligned := pad_matmuls(self.early[-1])) is not self.early[-1]:
            self.early.append(aligned)
        pure = self.early[-1]
        self.is_random = any(node.op.random for node in pure.nodes)
        self.written = written_inputs(pure)
        changed = set(self.written)
        for group in overlaps:
            if not changed.isdisjoint(position for position, _ in group):
                changed.update(position for position, _ in group)
        # The written inputs, and those that share memory with them.
        self.overwritten = tuple(sorted(changed))

        self.prepared = pure
        self.segments: list[Segment] = []
        # The values that take the outputs' gradients, and those outputs' positions.
        self.results: dict[Value, int] = {}
        self.output_hooks: list[tuple[int, int]] = []
        self._readable: list[frozenset[int]] = []
        self._visible_gradients: dict[int, Value] = {}
        inputs = [position for position, flag in enumerate(differentiation.inputs) if flag]
        self.differentiable_outputs = [p for p, flag in enumerate(differentiation.outputs) if flag]
        if inputs and self.differentiable_outputs:
            self._differentiate(inputs)
        # For each segment, the cotangents that its last backward pass was given.
        self.patterns_seen: list[Pattern | None] = [None] * len(self.segments)
        self._lowered: dict[tuple[str, ...], Lowered] = {}

    def _differentiate(self, inputs: Sequence[int]) -> None:
        prepared = prepare_gradients(self.prepared, inputs, self.differentiable_outputs)
        outputs = set(prepared.outputs)
        sources = [prepared.inputs[position] for position in inputs]
        for position in self.differentiable_outputs:
            if (value := prepared.outputs[position]) is not None:
                earlier = as_autograd_sees(value)
                is_taken = earlier in self.results or earlier in outputs
                self.results[value if is_taken else earlier] = position
        self.segments = find_segments(prepared, sources, list(self.results), cut_into_buckets)
        if not self.segments:
            return
        unhooked, self.output_hooks = without_output_hooks(prepared, self.results)
        if unhooked is not prepared:
            self.early.append(prepared)
            prepared = unhooked
        grad_dtypes = {prepared.inputs[at]: dtype for at, dtype in self.differentiation.grad_dtypes}
        joint = add_gradients(prepared, self.segments, grad_dtypes)
        self.prepared = prepared
        self.early += (prepared, joint)
        self._readable = readable_slots(prepared, joint, self.segments, self.differentiation.saved)
        visible = {*prepared.inputs, *self.results}
        entries = [value for segment in self.segments for value in segment.entries]
        for position, gradient in enumerate(joint.outputs[len(prepared.outputs) :]):
            if gradient is not None and entries[position] in visible:
                self._visible_gradients[position] = gradient

    def lowered(self, executors: Sequence[Executor]) -> Lowered:
        fusing = [e for e in executors if type(e).wants_parts is not Executor.wants_parts]
        key = tuple(sorted(executor.name for executor in fusing))
        if key not in self._lowered:
            self._lowered[key] = self._lower(lambda n: any(e.wants_parts(n) for e in fusing))
        return self._lowered[key]

    def _lower(self, fusible: Callable[[Node], bool]) -> Lowered:
        stages = list(self.early)
        if (centred := centre_exactly(stages[-1], fusible)) is not stages[-1]:
            stages.append(centred)
        stages.append(decompose(stages[-1], fusible))
        for step in (simplify, fold_constants, common_subexpressions):
            stages.append(step(stages[-1]))
        inputs = self.prepared.inputs
        overwritten = {inputs[position] for position in self.overwritten}
        halves = None
        readable: dict[int, frozenset[int]] = {}
        if self.segments:
            if (narrowed := narrow_masks(stages[-1], fusible)) is not stages[-1]:
                stages.append(narrowed)
            copied = needing_copies(stages[-1], len(inputs), len(self.declared), self._readable)
            choose = rematerialization_policy(self.transforms)
            halves = partition(stages[-1], self.segments, copied | overwritten, fusible, choose)
            stages.append(halves.forward)
            for part, slots in zip(halves.parts, self._readable, strict=True):
                readable.update({at: readable.get(at, slots) & slots for at in part.saved})
            readable.update(dict.fromkeys(halves.snapshots, frozenset()))
        stages.append(separate_outputs(stages[-1], self.declared, overwritten, readable))
        return Lowered(stages, halves)

    def pruned(self, lowered: Lowered, patterns: Patterns) -> list[Trace]:
        """The backward stages up to the executors."""
        halves = lowered.split
        assert halves is not None
        if patterns not in lowered.pruned:
            cotangents = [value for part in halves.parts for value in part.cotangents]
            trace = prune_backward(halves, patterns)
            separated = separate_gradients(trace, cotangents, self._visible_gradients)
            lowered.pruned[patterns] = [halves.backward, trace, separated]
        return lowered.pruned[patterns]


def claimed_stages(
    trace: Trace,
    executors: Sequence[Executor],
    unfused: frozenset[int],
    scratch: frozenset[int] = frozenset(),
) -> list[Trace]:
    """One stage for each executor."""
    stages = []
    for position, executor in enumerate(executors, 1):
        claimed = executor.claim(trace, Context(unfused, scratch, tuple(executors[position:])))
        if claimed is not trace:
            stages.append(trace := claimed)
    if (overlapped := overlap_collectives(trace)) is not trace:
        stages.append(overlapped)
    return stages


def _transformed(trace: Trace, transform: Transform) -> Trace:
    name = name_of(transform)
    result = transform(trace)
    if not isinstance(result, Trace):
        raise TypeError(f"the transform {name} returned {type(result).__name__}, not a trace")
    if result is trace:
        with Rewriter(trace, name) as rewriter:
            rewriter.nodes += trace.nodes
            return rewriter.finish()
    if (len(result.inputs), len(result.outputs)) != (len(trace.inputs), len(trace.outputs)):
        raise ValueError(f"the transform {name} changed the number of inputs or outputs")
    validate(result)
    return result
