"""The pipeline: `PASSES` lists every pass, in order. To add one, add a line there.

What does not depend on the executors is run once, and kept in `SharedStages`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from thunderlab.autodiff.callers_tensors import needing_copies, readable_slots
from thunderlab.autodiff.inline_gradients import inline_gradients
from thunderlab.autodiff.joint_graph import add_gradients
from thunderlab.autodiff.output_hooks import without_output_hooks
from thunderlab.autodiff.partitioner import Split, partition
from thunderlab.autodiff.prepare_gradients import prepare_gradients
from thunderlab.autodiff.prune_backward import Pattern, Patterns, prune_backward
from thunderlab.autodiff.recompute_in_step import recompute_in_step
from thunderlab.autodiff.segments import Segment, find_segments
from thunderlab.autodiff.step_parts import StepParts
from thunderlab.capture import Differentiation
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.updates.early import update_early
from thunderlab.ir import Node, Rewriter, TensorType, Trace, Value, validate
from thunderlab.ops.differentiation import takes_gradients
from thunderlab.passes.aliasing import written_inputs
from thunderlab.passes.batch_host_numbers import batch_host_numbers
from thunderlab.passes.channels_last import channels_last
from thunderlab.passes.chunk_logits import chunk_logits, join_loss
from thunderlab.passes.cse import common_subexpressions
from thunderlab.passes.decompose import decompose
from thunderlab.passes.exact_centring import centre_exactly
from thunderlab.passes.fold_constants import fold_constants
from thunderlab.passes.free_values import free_values
from thunderlab.passes.functionalization.functionalize import Overlaps, functionalize
from thunderlab.passes.functionalization.in_place_products import add_products_in_place
from thunderlab.passes.functionalization.join_slice_writes import join_slice_writes
from thunderlab.passes.functionalization.markers import as_autograd_sees
from thunderlab.passes.functionalization.reinplace import reinplace
from thunderlab.passes.gather_checks import gather_checks
from thunderlab.passes.group_heads import group_heads
from thunderlab.passes.lay_out_gradients import lay_out_gradients
from thunderlab.passes.lay_out_outputs import lay_out_outputs
from thunderlab.passes.narrow_masks import narrow_masks
from thunderlab.passes.pad_matmuls import pad_matmuls
from thunderlab.passes.separate_outputs import separate_gradients, separate_outputs
from thunderlab.passes.simplify import simplify
from thunderlab.runtime.annotation import with_profiler_ranges
from thunderlab.runtime.autograd.step_marks import with_step_marks
from thunderlab.transforms.recompute import Recompute, rematerialization_policy
from thunderlab.transforms.registry import name_of
from thunderlab.util import progress

Transform: TypeAlias = Callable[[Trace], Trace]
PassGroup: TypeAlias = Literal[
    "functional", "joint", "lowering", "forward", "backward", "claiming", "final", "running"
]
# Each trace that a pass returns is a stage, unless it is the one that the pass was given.
Pass: TypeAlias = Callable[[Trace, "PassContext"], Trace | Sequence[Trace]]

PASSES: list[tuple[PassGroup, Pass]] = [
    # Once for a capture and its transforms.
    ("functional", lambda t, c: c.shared.functionalize(t)),
    ("functional", lambda t, c: join_slice_writes(t)),
    ("functional", lambda t, c: _transformed_stages(t, c.shared.transforms)),
    ("functional", lambda t, c: pad_matmuls(t)),
    ("functional", lambda t, c: group_heads(t, trains=c.shared.has_gradients)),
    ("functional", lambda t, c: join_loss(t, trains=c.shared.has_gradients)),
    ("functional", lambda t, c: c.shared.inline_gradients(t)),
    ("joint", lambda t, c: c.shared.differentiate(t)),
    # Once for each set of executors that fuse. In training, on the joint trace.
    ("lowering", lambda t, c: centre_exactly(t, c.fusible)),
    ("lowering", lambda t, c: decompose(t, c.fusible)),
    ("lowering", lambda t, c: simplify(t)),
    ("lowering", lambda t, c: fold_constants(t)),
    ("lowering", lambda t, c: common_subexpressions(t, is_joint=c.shared.trains)),
    ("lowering", lambda t, c: channels_last(t, c.wants_channels_last)),
    ("lowering", lambda t, c: narrow_masks(t, c.fusible) if c.shared.trains else t),
    ("lowering", lambda t, c: _partitioned(t, c) if c.shared.trains else t),
    ("lowering", lambda t, c: _with_separate_outputs(t, c)),
    # From here the two halves go apart. The backward waits for its first call.
    ("forward", lambda t, c: batch_host_numbers(t)),
    ("forward", lambda t, c: gather_checks(t)),
    ("forward", lambda t, c: reinplace(t, c.shared.overlaps)),
    ("forward", lambda t, c: add_products_in_place(t, c.shared.overlaps)),
    ("backward", lambda t, c: prune_backward(c.halves, c.patterns)),
    ("backward", lambda t, c: _with_separate_gradients(t, c)),
    # On each half.
    ("claiming", lambda t, c: chunk_logits(t)),
    ("claiming", lambda t, c: _claimed_stages(t, c)),
    ("final", lambda t, c: t if c.is_backward else lay_out_outputs(t, c.shared.declared)),
    ("final", lambda t, c: lay_out_gradients(t, set(c.cotangents)) if c.is_backward else t),
    ("final", lambda t, c: _with_early_updates(t, c)),
    ("final", lambda t, c: free_values(t, inputs=c.is_backward)),
    # On the trace that runs. These only observe it, and are not shown as stages.
    ("running", lambda t, c: with_profiler_ranges(t)),
    ("running", lambda t, c: _with_step_marks(t, c)),
]


def register_pass(group: PassGroup, function: Transform) -> None:
    """A plug-in's pass. It runs after those that `group` has so far."""
    last = max((at for at, entry in enumerate(PASSES) if entry[0] == group), default=None)
    if last is None:
        groups = ", ".join(dict.fromkeys(name for name, _ in PASSES))
        raise ValueError(f"unknown group {group!r}; the valid ones are {groups}")
    PASSES.insert(last + 1, (group, lambda trace, _: function(trace)))


@dataclass
class PassContext:
    """What a pass may need beside the trace. A field is set from the group that first reads it."""

    shared: SharedStages
    fusible: Callable[[Node], bool] = lambda node: False
    wants_channels_last: Callable[[Node], bool] = lambda node: False
    split: Split | None = None  # The partitioner sets it.
    patterns: Patterns = ()  # The cotangents that the backward pass is given.
    executors: Sequence[Executor] = ()
    unfused: frozenset[int] = frozenset()  # The ids of nodes that the user keeps out of kernels.
    saved: frozenset[int] = frozenset()  # The positions of outputs that only the backward reads.
    is_backward: bool = False

    @property
    def halves(self) -> Split:
        assert self.split is not None
        return self.split

    @property
    def cotangents(self) -> list[Value]:
        return [value for part in self.halves.parts for value in part.cotangents]

    def run(self, trace: Trace, *groups: PassGroup) -> list[Trace]:
        """The stages that the passes of `groups` make of `trace`."""
        stages = [trace]
        progress.report(f"passes over {len(trace.nodes):,} operations")
        for group, function in PASSES:
            if group in groups and (made := function(stages[-1], self)) is not stages[-1]:
                stages += [made] if isinstance(made, Trace) else made
        return stages[1:]

    def runnable(self, trace: Trace) -> Trace:
        """The trace to run in place of a final stage."""
        return [trace, *self.run(trace, "running")][-1]


@dataclass
class Lowered:
    """The stages up to the executors, for one choice of what to decompose."""

    forward: list[Trace]
    split: Split | None
    pruned: dict[Patterns, list[Trace]] = field(default_factory=dict)


class SharedStages:
    """The stages before any executor claims a node, and what they found out about the program.

    Programs that differ only in their executors share one.
    """

    def __init__(
        self,
        captured: Trace,
        differentiation: Differentiation,
        overlaps: Overlaps,
        transforms: Sequence[Transform],
        is_deterministic: bool,
    ) -> None:
        self.captured, self.is_deterministic = captured, is_deterministic
        self.overlaps: Overlaps = overlaps
        self.transforms: tuple[Transform, ...] = tuple(transforms)
        self.differentiation = differentiation
        self.takes_gradients = takes_gradients(captured)  # It holds a backward pass of its own.
        self.declared: list[TensorType | None] = [
            None if value is None else value.type for value in captured.outputs
        ]
        context = PassContext(self)
        self.early = [captured, *context.run(captured, "functional")]
        pure, self.step_parts = self.early[-1], StepParts(self.early[1])
        self.is_random = any(node.op.random for node in pure.nodes)
        self.written = written_inputs(pure)
        changed = set(self.written)
        for overlap in overlaps:
            if not changed.isdisjoint(position for position, _ in overlap):
                changed.update(position for position, _ in overlap)
        # The written inputs, and those that share memory with them.
        self.overwritten = tuple(sorted(changed))

        self.prepared = pure
        self.segments: list[Segment] = []
        # The values that take the outputs' gradients, and those outputs' positions.
        self.results: dict[Value, int] = {}
        self.output_hooks: list[tuple[int, int]] = []
        self.readable: list[frozenset[int]] = []
        self.visible_gradients: dict[int, Value] = {}
        self.differentiable_outputs = [p for p, flag in enumerate(differentiation.outputs) if flag]
        self.early += context.run(pure, "joint")
        # For each segment, the cotangents that its last backward pass was given.
        self.patterns_seen: list[Pattern | None] = [None] * len(self.segments)
        self._lowered: dict[tuple[str, ...], Lowered] = {}

    @property
    def trains(self) -> bool:
        return self.takes_gradients or bool(self.segments)

    @property
    def has_gradients(self) -> bool:
        """What `trains` will mostly say, before the segments are known."""
        return self.takes_gradients or any(self.differentiation.outputs)

    def functionalize(self, trace: Trace) -> Trace:
        training = self.has_gradients
        in_place = not training and all(getattr(t, "keeps_order", False) for t in self.transforms)
        return functionalize(trace, self.overlaps, training=training, in_place=in_place)

    def inline_gradients(self, trace: Trace) -> Trace:
        inputs = [position for position, flag in enumerate(self.differentiation.inputs) if flag]
        return inline_gradients(trace, inputs, has_outer_graph=any(self.differentiation.outputs))

    def differentiate(self, trace: Trace) -> list[Trace]:
        """The stages up to the joint trace. There are none if nothing needs a gradient."""
        inputs = [position for position, flag in enumerate(self.differentiation.inputs) if flag]
        if not (inputs and self.differentiable_outputs):
            return []
        prepared = prepare_gradients(trace, inputs, self.differentiable_outputs)
        outputs = set(prepared.outputs)
        sources = [prepared.inputs[position] for position in inputs]
        for position in self.differentiable_outputs:
            if (value := prepared.outputs[position]) is not None:
                earlier = as_autograd_sees(value)
                is_taken = earlier in self.results or earlier in outputs
                self.results[value if is_taken else earlier] = position
        self.segments = find_segments(prepared, sources, list(self.results))
        if not self.segments:
            return []
        unhooked, self.output_hooks = without_output_hooks(prepared, self.results)
        stages = [] if unhooked is prepared else [prepared]
        prepared = unhooked
        grad_dtypes = {prepared.inputs[at]: dtype for at, dtype in self.differentiation.grad_dtypes}
        joint = add_gradients(prepared, self.segments, grad_dtypes)
        self.prepared = prepared
        saved = self.differentiation.saved
        is_rounded = any(getattr(each, "rounds", False) for each in self.transforms)
        self.readable = readable_slots(prepared, joint, self.segments, saved, is_rounded)
        if any(isinstance(each, Recompute) for each in self.transforms):
            # A loss may recompute the logits, and must not take a copy of their weight for that.
            self.readable = [frozenset[int]().union(*self.readable)] * len(self.readable)
        visible = {*prepared.inputs, *self.results}
        entries = [value for segment in self.segments for value in segment.entries]
        for position, gradient in enumerate(joint.outputs[len(prepared.outputs) :]):
            if gradient is not None and entries[position] in visible:
                self.visible_gradients[position] = gradient
        return [*stages, prepared, joint]

    def lowered(self, executors: Sequence[Executor]) -> Lowered:
        fusing = [e for e in executors if e.fuses]
        # The kernels that want channels last are autotuned, which deterministic algorithms forbid.
        nodes = () if self.is_deterministic else self.early[-1].nodes
        convolving = [e for e in executors if any(map(e.wants_channels_last, nodes))]
        key = tuple(sorted(executor.name for executor in {*fusing, *convolving}))
        if key not in self._lowered:
            context = PassContext(
                self,
                lambda node: any(e.wants_parts(node) for e in fusing),
                lambda node: any(e.wants_channels_last(node) for e in convolving),
            )
            stages = context.run(self.early[-1], "lowering")
            self._lowered[key] = Lowered([*self.early, *stages], context.split)
        return self._lowered[key]

    def pruned(self, lowered: Lowered, patterns: Patterns) -> list[Trace]:
        """The backward stages up to the executors."""
        if patterns not in lowered.pruned:
            context = PassContext(self, split=lowered.split, patterns=patterns, is_backward=True)
            backward = context.halves.backward
            lowered.pruned[patterns] = [backward, *context.run(backward, "backward")]
        return lowered.pruned[patterns]

    def overwritten_values(self) -> set[Value]:
        return {self.prepared.inputs[position] for position in self.overwritten}


def _partitioned(joint: Trace, context: PassContext) -> Trace:
    """The forward half. Both are left in `context.split`. A whole step stays in one piece."""
    shared, choose = context.shared, rematerialization_policy(context.shared.transforms)
    if not shared.segments:
        return recompute_in_step(joint, context.fusible, choose)
    counts = len(shared.prepared.inputs), len(shared.declared)
    copied = needing_copies(joint, *counts, shared.readable) | shared.overwritten_values()
    context.split = partition(joint, shared.segments, copied, context.fusible, choose)
    return context.split.forward


def _with_early_updates(trace: Trace, context: PassContext) -> Trace:
    shared = context.shared
    is_whole_step = shared.takes_gradients and not shared.segments
    if not is_whole_step or shared.overlaps:
        return trace
    return update_early(trace, context.executors)


def _with_step_marks(trace: Trace, context: PassContext) -> Trace:
    shared = context.shared
    if context.is_backward or not shared.takes_gradients:
        return trace
    return with_step_marks(trace, shared.step_parts, shared.overwritten)


def _with_separate_outputs(trace: Trace, context: PassContext) -> Trace:
    shared, halves = context.shared, context.split
    readable: dict[int, frozenset[int]] = {}
    if halves is not None:
        for part, slots in zip(halves.parts, shared.readable, strict=True):
            readable.update({at: readable.get(at, slots) & slots for at in part.saved})
        readable.update(dict.fromkeys(halves.snapshots, frozenset()))
    return separate_outputs(trace, shared.declared, shared.overwritten_values(), readable)


def _with_separate_gradients(trace: Trace, context: PassContext) -> Trace:
    return separate_gradients(trace, context.cotangents, context.shared.visible_gradients)


def _claimed_stages(trace: Trace, context: PassContext) -> list[Trace]:
    """One stage for each executor that takes something."""
    stages, shared = [], context.shared
    for position, executor in enumerate(context.executors, 1):
        later = tuple(context.executors[position:])
        known = Context(
            context.unfused, context.saved, later, bool(shared.overlaps), shared.is_deterministic
        )
        claimed = executor.claim(trace, known)
        if claimed is not trace:
            stages.append(trace := claimed)
    return stages


def _transformed_stages(trace: Trace, transforms: Sequence[Transform]) -> list[Trace]:
    return list(itertools.accumulate(transforms, _transformed, initial=trace))[1:]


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
