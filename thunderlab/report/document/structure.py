"""What the compiler recorded about a program, in the report's form. Nothing here runs it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from thunderlab import ir
from thunderlab.executors.registry import all_executors, skip_of
from thunderlab.report import schema
from thunderlab.report.document.catalog import Catalog, without_local_paths
from thunderlab.report.document.coverage import operations
from thunderlab.report.profile import roofline


@dataclass(frozen=True)
class _Printed:
    text: str
    graph: schema.Graph
    node_lines: list[int]
    names: dict[ir.Value, str]


def _working(trace: ir.Trace) -> list[ir.Node]:
    return [node for node in trace.nodes if node.op.kind is not ir.Kind.FREE]


def kernel_nodes(trace: ir.Trace) -> Iterator[tuple[ir.Node, ir.Kernel]]:
    for node in trace.nodes:
        if isinstance(node.op, ir.Kernel):
            yield node, node.op
            yield from kernel_nodes(node.op.region)


class Describer:
    """Serves all programs of a cache entry, so a toggle reprints only the stages it changed."""

    def __init__(self, sizes: ir.Sizes) -> None:
        """Bytes are counted at `sizes`."""
        self.catalog, self.sizes = Catalog(), sizes
        self._printed: weakref.WeakKeyDictionary[ir.Trace, _Printed] = weakref.WeakKeyDictionary()

    def _bytes(self, value: ir.Value) -> int:
        return 0 if value.type is None else roofline.sized(value, self.sizes).nbytes

    def _tensor(self, value: ir.Value, name: str) -> schema.Tensor:
        return {"name": name, "type": str(value.type or "object"), "bytes": self._bytes(value)}

    def names(self, trace: ir.Trace) -> dict[ir.Value, str]:
        return self._print(trace).names

    def _print(self, trace: ir.Trace) -> _Printed:
        if trace not in self._printed:
            listing = trace.listing()
            names = listing.value_names
            graph = self._graph(trace, [names[value] for value in trace.inputs])
            text = without_local_paths(listing.text)
            node_lines = [listing.node_lines[node] for node in graph["nodes"]]
            self._printed[trace] = _Printed(text, graph, node_lines, names)
        return self._printed[trace]

    def _node(self, node: ir.Node) -> int:
        entry = self.catalog.nodes[self.catalog.node(node)]
        if "bytes" not in entry:
            entry["bytes"] = [self._bytes(value) for value in node.outputs]
        return node.id

    def _graph(self, trace: ir.Trace, input_names: Sequence[str]) -> schema.Graph:
        nodes = _working(trace)
        return self._described(trace.inputs, input_names, nodes, lambda n: n.inputs, trace.outputs)

    def subgraph(
        self,
        trace: ir.Trace,
        nodes: Sequence[ir.Node],
        reads: Callable[[ir.Node], Iterable[ir.Value]],
        returns: Iterable[ir.Value | None],
    ) -> schema.Graph:
        """Some nodes and edges of `trace`. Its inputs go by the names that the user knows."""
        names = [without_local_paths(value.name) or "input" for value in trace.inputs]
        return self._described(trace.inputs, names, nodes, reads, returns)

    def _described(
        self,
        inputs: Sequence[ir.Value],
        names: Sequence[str],
        nodes: Sequence[ir.Node],
        reads: Callable[[ir.Node], Iterable[ir.Value]],
        returns: Iterable[ir.Value | None],
    ) -> schema.Graph:
        """A kernel reads its region's inputs, in their order. Others read each value once."""
        makers: dict[ir.Value | None, tuple[int, int]] = {
            value: (-1 - position, 0) for position, value in enumerate(inputs)
        }
        for node in nodes:
            makers.update((value, (node.id, slot)) for slot, value in enumerate(node.outputs))
        read = (n.inputs if isinstance(n.op, ir.Kernel) else dict.fromkeys(reads(n)) for n in nodes)
        rows = [[makers[v] for v in values if v in makers] for values in (*read, returns)]
        sources = [[maker for maker, _ in row] for row in rows]
        graph: schema.Graph = {
            "inputs": [self._tensor(*pair) for pair in zip(inputs, names, strict=True)],
            "nodes": [self._node(node) for node in nodes],
            "reads": sources[:-1],
            "returns": sources[-1],
            "slots": [[slot for _, slot in row] for row in rows],
        }
        owners = {module["path"] for module in self.catalog.modules} - {""}
        graph["weights"] = [
            position
            for position, value in enumerate(inputs)
            if value.is_parameter or value.name.rpartition(".")[0] in owners
        ]
        return graph

    def stages(self, phase: schema.Phase, traces: Sequence[ir.Trace]) -> list[schema.Stage]:
        stages, previous = [], None
        for trace in traces:
            stage: schema.Stage = {
                "phase": phase,
                "name": trace.stage,
                "seconds": trace.seconds,
                "edits": [],
            }
            content = trace.inputs, trace.nodes, trace.outputs
            if content != previous:
                printed = self._print(trace)
                stage["text"], stage["graph"] = printed.text, printed.graph
                stage["node_lines"] = printed.node_lines
                stage["edits"] = list(self._edits(trace))
            stages.append(stage)
            previous = content
        return stages

    def _edits(self, trace: ir.Trace) -> Iterator[schema.Edit]:
        is_listed = self.catalog.nodes.__contains__
        for edit in trace.edits:
            removed, added = (list(filter(is_listed, ids)) for ids in (edit.removed, edit.added))
            if removed or added:
                yield {"removed": removed, "added": added, "reason": edit.reason}

    def kernels(self, final: ir.Trace) -> Iterator[schema.Kernel]:
        names = dict(self.names(final))
        for node, kernel in kernel_nodes(final):
            region = kernel.region
            arguments = [names.get(value) or value.name for value in node.inputs]
            names.update(zip(region.inputs, arguments, strict=True))
            entry: schema.Kernel = {
                "node": self._node(node),
                "name": kernel.name,
                "executor": kernel.executor,
                "region": self._graph(region, arguments),
                "outputs": [self._tensor(v, names.get(v) or v.name) for v in node.outputs],
                "bytes": roofline.bytes_moved(node, self.sizes),
                "sources": {key: without_local_paths(text) for key, text in kernel.sources.items()},
            }
            if kernel.fault:
                entry["fault"] = without_local_paths(kernel.fault)
            yield entry


def decisions(traces: Sequence[ir.Trace]) -> list[schema.Decision]:
    found = []
    for decision in (decision for trace in traces for decision in trace.decisions):
        entry: schema.Decision = {
            "executor": decision.executor,
            "node": decision.node,
            "verdict": decision.verdict,
            "reason": without_local_paths(decision.reason),
        }
        if decision.other is not None:
            entry["other"] = decision.other
        found.append(entry)
    return found


def executors(
    enabled: Sequence[str], named: Container[str], finals: Sequence[ir.Trace]
) -> list[schema.Executor]:
    claimed = Counter(
        getattr(kernel and kernel.op, "executor", "torch")
        for trace in finals
        for _, kernel in operations(trace)
    )
    claimed["cudagraphs"] = sum(
        len(_working(kernel.region))
        for trace in finals
        for _, kernel in kernel_nodes(trace)
        if kernel.executor == "cudagraphs"
    )
    known = all_executors()
    return [
        {
            "name": name,
            "description": known[name].description,
            "enabled": name in enabled,
            "unavailable": without_local_paths(known[name].unavailable_reason() or "") or None,
            "claimed": claimed[name],
            "requested": name in named,
            "skips": [each for each in enabled if skip_of(each) == name],
        }
        for name in dict.fromkeys([*enabled, *known])
        if not skip_of(name)
    ]
