"""A stage of a report as a Graphviz graph, with each kernel's region as a cluster."""

from __future__ import annotations

import shutil

import graphviz

from thunderlab.ir import as_comment
from thunderlab.report import schema
from thunderlab.report.document import wording

_REGION_COLOURS = ("#dbeafe", "#dcfce7", "#fef3c7", "#fce7f3", "#ede9fe", "#cffafe")


def stage_at(report: schema.Report, phase: str, stage: int | str = -1) -> schema.Stage:
    """The stage of that name or position in its phase. An idle one gives the one that it equals."""
    if phase not in ("forward", "backward"):
        raise ValueError(f'phase must be "forward" or "backward", not {phase!r}')
    stages = [each for each in report["stages"] if each["phase"] == phase]
    names = [each["name"] for each in stages]
    if not stages:
        raise ValueError(f"{report['name']} has no {phase} trace")
    if stage not in (*names, *range(-len(stages), len(stages))):
        raise ValueError(f"there is no stage {stage!r}; the {phase} stages are {', '.join(names)}")
    position = names.index(stage) if isinstance(stage, str) else stage % len(stages)
    for candidate in reversed(stages[: position + 1]):
        if "graph" in candidate:
            return candidate
        if candidate.get("omitted"):
            break
    raise ValueError(f"stage {names[position]!r} was left out of this report to keep it small")


def _label(*lines: str) -> str:
    """Graphviz reads backslashes, entities and outer angle brackets in a label as markup."""
    literal = (as_comment(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return graphviz.nohtml("\\n".join(filter(None, literal)))  # type: ignore[no-any-return]


def stage_graph(report: schema.Report, phase: str, stage: int | str) -> graphviz.Digraph:
    graph = stage_at(report, phase, stage)["graph"]
    drawing = _Drawing(report)
    for position, tensor in enumerate(graph["inputs"]):
        label = _label(tensor["name"], tensor["type"])
        drawing.root.node(f"input{position}", label, shape="plain", style="")
    drawing.add(drawing.root, graph)
    drawing.root.node("result", "return", shape="plain", style="")
    drawing.connect(graph)
    return drawing.root


class _Drawing:
    def __init__(self, report: schema.Report) -> None:
        self.report = report
        self.nodes = {node["id"]: node for node in report["nodes"]}
        self.kernels = {kernel["node"]: kernel for kernel in report["kernels"]}
        self.seconds = {
            each["node"]: each["seconds"]
            for each in (report["timings"]["nodes"] if report["timings"] else ())
        }
        executors = sorted(executor["name"] for executor in report["executors"])
        self.colours = dict(zip(executors, _REGION_COLOURS * len(executors), strict=False))
        font = {"fontname": "Helvetica", "fontsize": "10"}
        self.root = graphviz.Digraph(
            "trace",
            graph_attr={"compound": "true", "ranksep": "0.3", "labeljust": "l", **font},
            node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": "white", **font},
            edge_attr={"color": "#64748b", "arrowsize": "0.6"},
        )

    def _time(self, node: int) -> str:
        return wording.duration(self.seconds[node]) if node in self.seconds else ""

    def _module(self, node: schema.Node) -> str:
        """One kernel may hold the same operator for several modules."""
        module = self.report["origins"][node["origins"][0]]["module"] if node["origins"] else None
        return "" if module is None else self.report["modules"][module]["path"]

    def _tooltip(self, node: schema.Node) -> str:
        stack = self.report["origins"][node["origins"][0]]["stack"] if node["origins"] else []
        return _label(wording.line_place(self.report, stack[-1]) if stack else node["op"])

    def add(self, parent: graphviz.Digraph, graph: schema.Graph) -> None:
        for node_id in graph["nodes"]:
            node = self.nodes[node_id]
            if not self._is_cluster(node_id):
                label = _label(node["op"], self._module(node), node["type"], self._time(node_id))
                parent.node(f"n{node_id}", label, tooltip=self._tooltip(node))
                continue
            kernel = self.kernels[node_id]
            with parent.subgraph(name=f"cluster_{node_id}") as cluster:
                cluster.attr(
                    label=_label(kernel["name"], self._time(node_id)),
                    style="rounded,filled",
                    color="#94a3b8",
                    fillcolor=self.colours.get(kernel["executor"], _REGION_COLOURS[0]),
                )
                self.add(cluster, kernel["region"])

    def _is_cluster(self, node: int) -> bool:
        return node in self.kernels and bool(self.kernels[node]["region"]["nodes"])

    def connect(self, graph: schema.Graph) -> None:
        """Edges between kernels run from cluster to cluster."""
        for reader, reads in (
            *zip(graph["nodes"], graph["reads"], strict=True),
            (None, graph["returns"]),
        ):
            for read in dict.fromkeys(reads):
                self._edge(read, reader)
        self._connect_regions(graph)

    def _connect_regions(self, graph: schema.Graph) -> None:
        for node in filter(self._is_cluster, graph["nodes"]):
            region = self.kernels[node]["region"]
            for reader, reads in zip(region["nodes"], region["reads"], strict=True):
                for read in dict.fromkeys(reads):
                    if read >= 0:
                        self._edge(read, reader)
            self._connect_regions(region)

    def _edge(self, read: int, reader: int | None) -> None:
        tail = f"input{-1 - read}" if read < 0 else f"n{self._end_of(read, -1)}"
        head = "result" if reader is None else f"n{self._end_of(reader, 0)}"
        ends = (("ltail", read), ("lhead", reader))
        clips = {side: f"cluster_{n}" for side, n in ends if n is not None and self._is_cluster(n)}
        self.root.edge(tail, head, **clips)

    def _end_of(self, node: int, end: int) -> int:
        while self._is_cluster(node):
            node = self.kernels[node]["region"]["nodes"][end]
        return node


def as_svg(graph: graphviz.Digraph) -> bytes:
    if shutil.which("dot"):
        return graph.pipe(format="svg")  # type: ignore[no-any-return]
    try:
        import pygraphviz
    except ImportError:
        raise RuntimeError(
            "SVG needs Graphviz to lay the graph out: `pip install 'pygraphviz>=2'` brings it. "
            "Or save as .html, whose viewer exports SVG by itself, or as .dot."
        ) from None
    drawing: bytes = pygraphviz.AGraph(string=graph.source).draw(format="svg", prog="dot")
    return drawing
