"""The report's dataflow is the model's own, as eager's dispatcher and autograd's graph show it."""

import bisect
import json
import re
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thunderlab
from tests.models.families import NAMES, loss_of, trained
from tests.report.programs import Stack, explored, node_of, randn
from thunderlab.util.trees import tensors_in

# Eager runs these where a trace has a view or nothing, so an edge may pass through them.
COPIES = re.compile(r"clone|_to_copy|lift_fresh")
VIEW_GRADIENTS = re.compile(
    r"(\w*View|Permute|Transpose|T|Expand|Select|Slice|Split\w*|\w*queeze|Alias|Clone|ToCopy)"
    r"Backward"
)


class Eager(TorchDispatchMode):
    """Which module wrote each storage, and which modules' results it read for that."""

    def __init__(self, model):
        super().__init__()
        self.paths, self.turns = [], [(0, None)]
        self.writers, self.ancestors = defaultdict(set), defaultdict(set)
        self.edges, self.alive = set(), []
        self.names = {module: path for path, module in model.named_modules()}

    def run(self, model, batch):
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self.enter),
            hooks.register_module_forward_hook(self.leave),
            self,
        ):
            return loss_of(model(**batch))

    def enter(self, module, args):
        self.paths.append(self.names.get(module, self.here))
        self.turns.append((torch.autograd._get_sequence_nr(), self.paths[-1]))

    def leave(self, module, args, result):
        self.paths.pop()
        self.turns.append((torch.autograd._get_sequence_nr(), self.here))

    @property
    def here(self):
        return self.paths[-1] if self.paths else None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive.append((args, result))
        read = {t.untyped_storage().data_ptr() for t in tensors_in((args, kwargs))}
        made = {t.untyped_storage().data_ptr() for t in tensors_in(result)}
        if made <= read and made and not func._schema.is_mutable:
            return result
        sources = {writer for storage in read for writer in self.writers[storage]}
        self.edges.update((source, self.here) for source in sources)
        is_copy = COPIES.match(func.__name__)
        for storage in made:
            self.writers[storage] |= {self.here, *(sources if is_copy else ())}
            self.ancestors[storage] |= {path for each in read for path in self.ancestors[each]}
            if not is_copy:
                self.ancestors[storage].add(self.here)
        return result

    def gradient_edges(self, loss):
        """From the module that made a value to the one that read it, and those that get any."""

        def module_of(function):
            at = bisect.bisect_right(self.turns, function._sequence_nr(), key=lambda turn: turn[0])
            return self.turns[at - 1][1]

        def sources(function):
            for earlier, _ in function.next_functions:
                if earlier is not None and not hasattr(earlier, "variable"):
                    yield earlier
                    if VIEW_GRADIENTS.match(earlier.name()):
                        yield from sources(earlier)

        functions, edges = [loss.grad_fn], set()
        for function in functions:
            for earlier in sources(function):
                edges.add((module_of(earlier), module_of(function)))
                if earlier not in functions:
                    functions.append(earlier)
        return edges, {module_of(f) for f in functions if not VIEW_GRADIENTS.match(f.name())}


def flow_of(report, phase):
    return next(flow for flow in report["dataflow"] if flow["phase"] == phase)


def module_path(report, node):
    """A module that no other lists as its own counts as its caller."""
    module = report["origins"][node["origins"][0]]["module"]
    path = "" if module is None else report["modules"][module]["path"]
    return re.sub(r"\.\w+\['\w+'\]$", "", path)


def module_edges(report, phase):
    """Between the modules of operations that are no views, and all modules with an operation."""
    graph, nodes = flow_of(report, phase)["graph"], {n["id"]: n for n in report["nodes"]}
    makers, edges = {}, set()
    for node, reads in zip(graph["nodes"], graph["reads"], strict=True):
        path = module_path(report, nodes[node])
        sources = {source for read in reads if read >= 0 for source in makers[read]}
        is_view = nodes[node]["kind"] == "view"
        makers[node] = sources if is_view else {path}
        edges.update((source, path) for source in sources if source != path and not is_view)
    return edges, {module_path(report, nodes[node]) for node in graph["nodes"]}


@pytest.mark.parametrize("name", NAMES)
def test_each_edge_is_one_of_eagers_and_no_module_is_missing(name):
    model, batch, report = trained(name)
    eager = Eager(model)
    loss = eager.run(model, batch)
    computing = eager.ancestors[loss.untyped_storage().data_ptr()]
    truth = {"forward": (eager.edges, computing), "backward": eager.gradient_edges(loss)}
    for phase, (true_edges, true_modules) in truth.items():
        edges, modules = module_edges(report, phase)
        assert len(edges) > 8
        assert edges - true_edges == set(), phase
        assert true_modules - modules <= {None}, phase


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.norm = nn.BatchNorm1d(8)
        self.side = nn.Linear(8, 8)

    def forward(self, x):
        x = self.norm(x)
        return (self.q(x) * self.k(x).detach() + self.v(x)).sum(), self.side(x)


@pytest.fixture(scope="module")
def projections():
    fast = thunderlab.jit(Projections(), executors=["torch"], fallback=False)
    fast(randn(4, 8))[0].backward()
    return thunderlab.explore(fast).current()


def test_summing_gradients_joins_no_siblings_and_only_what_gets_one_is_drawn(projections):
    edges, modules = module_edges(projections, "backward")
    assert edges == {("norm", "q"), ("norm", "v"), ("q", ""), ("v", "")}
    assert modules == {"", "norm", "q", "v"}


def test_parameters_and_buffers_are_weights_and_the_data_is_not(projections):
    graph = flow_of(projections, "forward")["graph"]
    data = [each for at, each in enumerate(graph["inputs"]) if at not in graph["weights"]]
    assert data == [{"name": "x", "type": "f32[4, 8]", "bytes": 128}]
    assert "norm.running_var" in [each["name"] for each in graph["inputs"]]


def test_a_write_through_a_view_is_a_dependency():
    def patched(x):
        y = x.cos()
        y[0].mul_(x[1].sin())
        return y.exp()

    report = explored(patched, randn(2, 4), executors=["torch"]).current()
    graph = flow_of(report, "forward")["graph"]
    behind = list(graph["returns"])
    for node in behind:
        behind += [read for read in graph["reads"][graph["nodes"].index(node)] if read >= 0]
    assert {"exp", "mul", "sin", "cos"} <= {node_of(report, node)["op"] for node in behind}


def test_all_that_runs_is_the_work_of_an_operation_in_its_module():
    report = explored(Stack(depth=2), randn(8, 16)).current()
    regions = {kernel["node"]: kernel["region"]["nodes"] for kernel in report["kernels"]}
    assert regions
    for phase in ("forward", "backward"):
        final = [s for s in report["stages"] if s["phase"] == phase and "graph" in s][-1]
        running = {part for node in final["graph"]["nodes"] for part in regions.get(node, [node])}
        flow = flow_of(report, phase)
        assert {part for work in flow["work"] for part in work} == running
        for node, work in zip(flow["graph"]["nodes"], flow["work"], strict=True):
            (origin,) = node_of(report, node)["origins"]
            for part in work:
                assert origin in node_of(report, part)["origins"]


def test_a_read_says_which_output_it_is():
    def second(x):
        return x.max(0).indices + 1

    report = explored(second, randn(3, 5), executors=["torch"]).current()
    graph = flow_of(report, "forward")["graph"]
    (maker,), (slot,) = graph["reads"][-1], graph["slots"][-2]
    assert node_of(report, maker)["bytes"][slot] == 5 * 8


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda flow: flow["work"][0].append(-7), r"dataflow\[0\]\.work refers to node -7"),
        (lambda flow: flow["graph"]["slots"].pop(), r"dataflow\[0\]\.graph\.slots has not one"),
    ],
)
def test_damage_to_the_dataflow_is_named(projections, damage, message, tmp_path):
    report = json.loads(json.dumps(projections))
    damage(report["dataflow"][0])
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(ValueError, match=message):
        thunderlab.load(tmp_path / "report.json")
