"""The model's own dataflow, and for each of its operations what does the work in the end.

The final trace is no picture of the model: kernels merge operations of different modules, and
gradients are summed wherever that is convenient. So the viewer draws the functionalized trace, and
for the backward pass those of its edges along which gradients flow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from thunderlab.autodiff.segments import gradient_sources, spread_differentiability
from thunderlab.autodiff.step_parts import is_gradient
from thunderlab.ir import Kind, Node, Origin, Trace, Value
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.passes.functionalization.markers import (
    OVERWRITING,
    WITH_GRADIENT_OF,
    carries_gradient,
)
from thunderlab.report import schema
from thunderlab.report.document.coverage import operations
from thunderlab.report.document.structure import Describer
from thunderlab.runtime.pipeline import Program

# Functionalization's notes to autodiff. They compute nothing, so edges pass through them.
_MARKERS = (OVERWRITING, WITH_GRADIENT_OF)

_Reads = Callable[[Node], Sequence[Value]]


def _unmarked(values: Iterable[Value | None], reads: _Reads) -> Iterator[Value]:
    for value in values:
        while value is not None and value.producer and value.producer.op in _MARKERS:
            value = next(iter(reads(value.producer)), None)
        if value is not None:
            yield value


class _Lineage:
    """Follows a node of any stage back to the model's operations that it came from."""

    def __init__(self, model: Sequence[Node], later: Iterable[Trace]) -> None:
        roots: dict[int, tuple[int, ...]] = {node.id: (node.id,) for node in model}
        for edit in (edit for stage in later for edit in stage.edits):
            inherited = dict.fromkeys(root for old in edit.removed for root in roots.get(old, ()))
            for new in edit.added:
                roots.setdefault(new, tuple(inherited))
        self._roots = roots
        self._by_origin: dict[Origin, int] = {}
        for node in sorted(model, key=lambda node: node.op.kind is not Kind.VIEW):
            self._by_origin.update(dict.fromkeys(node.origins, node.id))

    def roots(self, node: Node, kernel: Node | None) -> Iterable[int]:
        """A node that a pass added beside the others goes with the operation of its line."""
        ancestors = [origin.forward_node or node.id for origin in node.origins] or [node.id]
        found = [root for each in ancestors for root in self._roots.get(each, ())]
        if not found:
            places = (origin._replace(forward_node=None) for origin in node.origins)
            found = [self._by_origin[place] for place in places if place in self._by_origin]
        if not found and kernel is not None:
            found = list(self._roots.get(kernel.id, ()))
        return dict.fromkeys(found)


def _seeded_outputs(program: Program, model: Trace, backward: Trace) -> list[Value]:
    """The results whose gradients this backward pass reads."""
    assert program.backward is not None
    shared, read = program.shared, set(backward.outputs)
    read.update(v for node in backward.nodes if node.op.kind is not Kind.FREE for v in node.inputs)
    seeded = (
        model.outputs[shared.results[value]]
        for segment, part in zip(shared.segments, program.backward.split.parts, strict=True)
        for value, cotangent in zip(segment.exits, part.cotangents, strict=True)
        if value in shared.results and cotangent in read
    )
    return [value for value in seeded if value is not None]


def _with_gradients(
    nodes: Sequence[Node], sources: Iterable[Value], seeds: Iterable[Value]
) -> set[Value]:
    """The values that lie between `sources` and `seeds`, and so get a gradient."""
    differentiable = set(sources)
    for node in nodes:
        spread_differentiability(node, differentiable)
    reached = differentiable.intersection(seeds)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(differentiable.intersection(gradient_sources(node)))
    return reached


def dataflow(
    describer: Describer, program: Program, forward: Sequence[Trace], backward: Sequence[Trace]
) -> list[schema.Dataflow]:
    """`forward` and `backward` are the program's stages."""
    model = forward[1]  # The captured trace has writes, which hide dependencies.
    parts, is_whole_step = program.shared.step_parts, program.shared.takes_gradients
    update = [node for node in model.nodes if parts.of_node(node) == {"optimizer"}]
    early = [node for node in model.nodes if parts.of_node(node) <= {"forward"}]
    if is_whole_step:  # A loss may be made of gradients, as a physics-informed one is.
        kept, read = set(early), {value for node in early for value in node.inputs}
        calls = (node for node in model.nodes if node.op is GRADIENTS)
        kept.update(node for node in calls if not read.isdisjoint(node.outputs))
        early = [node for node in model.nodes if node in kept]
    own = [node for node in (*early, *update) if node.op not in _MARKERS]
    lineage = _Lineage(own, [*forward[2:], *backward])

    work: dict[tuple[bool, int], dict[int, None]] = defaultdict(dict)
    for final in (forward[-1], *backward[-1:]):
        for node, kernel in operations(final):
            is_backward = final is not forward[-1] or (is_whole_step and is_gradient(node))
            for root in lineage.roots(node, kernel):
                work[is_backward, root][node.id] = None

    def flow(
        phase: schema.FlowPhase, nodes: list[Node], reads: _Reads, returns: Iterable[Value | None]
    ) -> schema.Dataflow:
        nodes = [node for node in nodes if node.op not in _MARKERS]
        graph = describer.subgraph(
            model, nodes, lambda node: _unmarked(reads(node), reads), _unmarked(returns, reads)
        )
        done = [list(work.get((phase == "backward", node.id), ())) for node in nodes]
        return {"phase": phase, "graph": graph, "work": done}

    flows = [flow("forward", early, lambda node: node.inputs, model.outputs)]

    working = [node for node in early if (True, node.id) in work]
    if backward:
        wanted = zip(model.inputs, program.differentiation.inputs, strict=True)
        sources = [value for value, needs_gradient in wanted if needs_gradient]
        seeds = _seeded_outputs(program, model, backward[-1])
    else:
        seeds = [value for node in working for value in filter(carries_gradient, node.outputs)]
        sources = seeds
    reached = _with_gradients(early, sources, seeds)

    def passes_gradient(node: Node) -> list[Value]:
        gets_one = not reached.isdisjoint(node.outputs)
        return [value for value in gradient_sources(node) if gets_one and value in reached]

    # An operation without a gradient may still be recomputed for another's.
    again = {node for node in working if node.op.kind is not Kind.VIEW}
    shown = [node for node in early if node in again or not reached.isdisjoint(node.outputs)]
    if shown:
        flows.append(flow("backward", shown, passes_gradient, seeds if backward else ()))
    if update:
        flows.append(flow("optimizer", update, lambda node: node.inputs, ()))
    return flows
