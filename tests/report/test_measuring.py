import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.gpu.test_cudagraphs import PretendRecorder
from tests.report.programs import Stack, explored, facts, node_of, randn, text_of
from thunderlab.executors import cudagraphs
from thunderlab.report.document import verdict
from thunderlab.report.document.findings import findings
from thunderlab.report.document.verdict import speed_against
from thunderlab.report.profile import timing
from thunderlab.report.profile.attribution import ProfilerEvent
from thunderlab.report.profile.numerics import CANCELS


def total(shares):
    return sum(share["forward"] + share["backward"] for share in shares)


def test_the_parts_add_up():
    report = explored(Stack(), randn(8, 16)).report
    timings = report["timings"]
    nodes = sum(node["seconds"] for node in timings["nodes"])
    whole = nodes + sum(each["seconds"] for each in timings["remainder"])
    assert whole == pytest.approx(max(timings["compiled"]["median"], nodes))
    assert total(timings["lines"]) == pytest.approx(nodes)
    assert total(timings["modules"]) == pytest.approx(nodes)
    assert {node["phase"] for node in timings["nodes"]} == {"forward", "backward"}
    by_path = {report["modules"][s["index"]]["path"]: s for s in timings["modules"]}
    assert all(by_path["layers.2.linear"][key] > 0 for key in ("forward", "backward", "eager"))
    assert "Eager is your own function" in timings["note"]
    assert min(timings["roofline"].values()) > 0


def test_a_slow_line_is_found(monkeypatch):
    """The clock is ours: it moves by a microsecond a look, and by a second in the slow operator."""
    now = [0.0]

    def clock():
        now[0] += 1e-6
        return now[0]

    def slow(x):
        now[0] += 1.0
        return x.clone()

    library = torch.library.Library("report_tests", "FRAGMENT")
    library.define("slow(Tensor x) -> Tensor")
    library.impl("slow", slow, "CPU")

    slow_operator = torch.ops.report_tests.slow

    def program(x):
        x = x.sin() + 1
        x = slow_operator(x)
        return x.cos() * 2

    view = explored(program, randn(64))
    monkeypatch.setattr(time, "perf_counter", clock)
    report = view.report
    costliest = report["timings"]["lines"][0]
    assert "slow_operator(x)" in text_of(report, costliest["index"])
    assert (costliest["forward"], costliest["eager"]) == pytest.approx((1.0, 1.0), abs=1e-3)
    assert facts(report)["Time"]["value"] == "same as eager"
    targets = [finding["target"] for finding in report["findings"]]
    assert {"line": costliest["index"]} in targets
    assert "slow" in node_of(report, targets[0]["node"])["op"]
    assert "slow_operator(x)" in str(view).split("Costliest\n")[1].split("\n")[0]


def test_the_peak_counts_aliases_once_and_names_its_line():
    def program(x):
        big = x.expand(1000, 250).cumsum(0)
        views = big.t(), big[1:], big.reshape(-1)
        return sum(view.median() for view in views)

    report = explored(program, randn(250)).report
    memory = report["memory"]
    assert 1_001_000 <= memory["peak"] < 1_001_100
    assert 1_001_000 <= memory["eager_peak"] < 1_001_100
    assert memory["steps"][memory["peak_step"]]["bytes"] == memory["peak"]
    assert sum(each["bytes"] for each in memory["at_peak"]) == memory["peak"]
    assert memory["at_peak"][0]["bytes"] == 1_000_000
    assert text_of(report, memory["at_peak"][0]["line"]).startswith("big =")
    assert memory["steps"][-1]["bytes"] < 2000


def test_weights_stay_alive_beside_their_gradients():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(3)))
    memory = explored(lambda x: model(x).sum(), randn(1, 100)).report["memory"]
    assert memory["peak"] == pytest.approx(6 * 40_000, abs=3000)
    assert memory["eager_peak"] == pytest.approx(6 * 40_000, abs=3000)


def test_eagers_peak_takes_checkpointing_into_account():
    def layer(x):
        return x.sin().sin().sin().sin()

    def program(x, call):
        for _ in range(4):
            x = call(layer, x)
        return x.sum()

    calls = [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)]
    views = [explored(program, randn(10_000, grad=True), call) for call in calls]
    plain, checkpointed = (view.report["memory"]["eager_peak"] for view in views)
    assert checkpointed < 0.7 * plain


def test_saved_tensors_are_listed_with_those_that_torch_keeps():
    def program(x, weight):
        product = x @ weight
        running = (x * 2).cumprod(0)
        return (product @ weight.t()).sum() + running.sum()

    report = explored(program, randn(10, 20, grad=True), randn(20, 100, grad=True)).report
    saved = report["memory"]["saved"]
    lines = [(text_of(report, s["line"]), s["bytes"]) for s in saved if s["line"] is not None]
    assert ("product = x @ weight", 4000) in lines
    assert sum(size for text, size in lines if text.startswith("running")) == 2 * 800


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("cache", torch.zeros(4, 8))
        self.calls, self.seen = 0, []

    def forward(self, x, generator):
        self.calls += 1
        hidden = nn.functional.dropout(self.norm(self.linear(x)), 0.5)
        hidden.register_hook(self.seen.append)
        self.cache[1:].add_(hidden.detach()[:3])
        return (hidden * torch.rand(8, generator=generator)).square().sum()


def test_looking_changes_nothing_of_the_users():
    model, x, generator = Stateful(), randn(6, 8, grad=True), torch.Generator().manual_seed(3)
    model.linear.weight.register_hook(model.seen.append)
    fast = thunderlab.jit(model, executors=["c"], fallback=False)
    fast(x, generator).backward()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x, x.grad]
        contents = [(tensor.tolist(), tensor._version) for tensor in tensors]
        random = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return contents, random, model.calls, len(model.seen), thunderlab.cache_hits(fast)

    before = state()
    view = thunderlab.explore(fast)
    report = view.report
    assert view.diagnose()["problem"] == "none"
    view.set_executors(["torch"])
    view.measure()
    assert state() == before
    assert all(each["matches"] for each in report["numerics"])
    assert any(each["name"].startswith("new value of") for each in report["numerics"])
    assert "captured operations replayed in torch" in report["timings"]["note"]


def test_hooks_on_parameters_do_not_fire_through_the_users_own_function():
    model, seen = Stack(depth=1), []
    weight = model.layers[0].linear.weight
    weight.register_hook(seen.append)
    weight.register_post_accumulate_grad_hook(seen.append)
    assert explored(model, randn(8, 16)).report["timings"]
    assert not seen and weight.grad is None


def test_a_users_backward_is_not_called():
    calls = []

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            calls.append(grad)
            return grad * 2

    view = explored(lambda x: Counted.apply(x.sin()).sum(), randn(4, grad=True))
    assert "Only the forward pass" in view.report["timings"]["note"]
    assert "backward pass was not checked" in view.diagnose()["message"]
    assert not calls


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_matter(mode):
    view = explored(Stack(depth=1), randn(8, 16))
    expected = copy.deepcopy(view.report["numerics"])
    with mode():
        view.measure()
    assert view.report["numerics"] == expected
    assert sum(each["name"].startswith("gradient") for each in expected) == 3


def test_a_cancelled_measurement_leaves_the_explorer_usable():
    view, seen = explored(lambda x: nn.functional.dropout(x).sin(), randn(64)), []
    random_state = torch.get_rng_state()

    def cancel(label, fraction):
        seen.append(fraction)
        if label == "Timing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        view.measure(cancel)
    assert len(seen) > 2 and seen == sorted(seen)
    assert torch.equal(torch.get_rng_state(), random_state) and torch.is_grad_enabled()
    assert view.current()["timings"] is None
    assert facts(view.report)["Results"]["value"] == "match eager"


def test_freed_inputs_are_the_stated_reason_for_no_measurement():
    view = explored(lambda x: x.sin(), randn(100))
    assert view.current()["replay_bytes"] == 400
    view.free_replay()
    assert view.report["replay_bytes"] is None
    assert "are gone" in facts(view.report)["Time"]["detail"]
    with pytest.raises(ValueError, match="are gone"):
        view.measure()


def test_a_replay_that_leaves_the_captured_path_says_so():
    model = nn.Linear(2, 2)
    nn.init.ones_(model.bias)
    view = explored(lambda x: model(x) if model.bias.sum() > 0 else x, randn(2))
    nn.init.constant_(model.bias, -1)
    assert "no longer takes the captured path" in facts(view.report)["Time"]["detail"]


def test_overlapping_times_show_no_difference():
    def spread(low, median, high):
        return {"low": low, "median": median, "high": high, "runs": 9}

    assert speed_against(spread(1, 2, 3), spread(2.5, 3, 4))[0] == "no detectable difference"
    assert speed_against(spread(1, 1, 1), spread(2, 2, 2)) == ("2.0\xd7 faster", "good")
    assert speed_against(spread(3, 3, 3), spread(2, 2, 2)) == ("1.5\xd7 slower", "warning")


def test_a_profile_becomes_device_times_and_lanes():
    fast = thunderlab.jit(lambda x: x.cumsum(0), fallback=False)
    fast(randn(4))
    (node,) = thunderlab.last_traces(fast)[0].nodes
    spans = [
        ProfilerEvent("ours", "range", "host", 0.0, 9e-6, "ours"),
        ProfilerEvent("scan_kernel", "kernel", "GPU 0 stream 7", 2e-5, 3e-6, "ours"),
        ProfilerEvent("stray", "copy", "GPU 0 stream 7", 3e-5, 1e-6, None),
    ]
    parts = timing.device_parts(spans, {"ours": (node, "forward")})
    assert (parts.nodes[node]["seconds"], parts.nodes[node]["host_seconds"]) == (3e-6, 9e-6)
    assert parts.remainder == [{"label": "unattributed", "seconds": 1e-6}]
    host, stream = parts.lanes
    assert (host["kind"], host["spans"][0]["name"]) == ("host", "aten_cumsum")
    assert (stream["kind"], stream["spans"][0]["node"]) == ("stream", node.id)


def test_the_kernels_inside_a_cuda_graph_are_measured_one_by_one(monkeypatch):
    monkeypatch.setattr(cudagraphs.EXECUTOR, "_device_type", "cpu")
    monkeypatch.setattr(cudagraphs.EXECUTOR, "_recorder", PretendRecorder)
    view = explored(Stack(), randn(8, 16), executors=["c", "cudagraphs"])
    report = view.report
    executors = {kernel["node"]: kernel["executor"] for kernel in report["kernels"]}
    assert set(executors.values()) == {"c", "cudagraphs"}
    assert {executors.get(each["node"]) for each in report["timings"]["nodes"]} == {"c", None}
    stepped = [step["node"] for step in report["memory"]["steps"]]
    assert stepped == [each["node"] for each in report["timings"]["nodes"]]
    assert view.diagnose()["problem"] == "none"
    assert view.graph().source.count("subgraph cluster_") > 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="real device timings need a CUDA GPU")
@pytest.mark.parametrize("executors", [None, ["triton", "cudagraphs"]])
def test_device_time_goes_to_the_line_that_launched_it(executors):
    def program(x, weight):
        product = x @ weight
        return (product[:8].sin() * 2).sum()

    x, weight = (torch.randn(4096, 4096, device="cuda", requires_grad=True) for _ in range(2))
    view = explored(program, x, weight, executors=executors)
    report = view.report
    timings = report["timings"]
    costliest = timings["lines"][0]
    assert text_of(report, costliest["index"]) == "product = x @ weight"
    assert costliest["backward"] > costliest["forward"]
    # Launching a product takes microseconds, and running it milliseconds.
    slowest = max(timings["nodes"], key=lambda node: node["seconds"])
    assert slowest["seconds"] > 2 * slowest["host_seconds"]
    assert total(timings["lines"]) == pytest.approx(timings["compiled"]["median"], rel=0.5)
    assert {lane["kind"] for lane in timings["lanes"]} == {"host", "stream"}
    assert "launch gaps" in [each["label"] for each in timings["remainder"]]
    assert report["memory"]["peak"] >= 4 * x.nbytes
    assert facts(report)["Results"]["value"] == "match eager"
    assert view.diagnose()["problem"] == "none"


def test_what_is_saved_for_backward_is_no_gradient():
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))
    view = explored(model, randn(2, 128))
    assert not [each for each in view.report["memory"]["saved"] if "grad" in each["name"]]
    assert 0 < view.weigh("recompute")["off"]["saved"] <= 2 * (2 * 128 * 4)


def difference(name, relative, note=""):
    return {"name": name, "matches": True, "absolute": 1.0, "relative": relative, "note": note}


def test_errors_that_rounding_explains_are_still_stated():
    loss, gradient = difference("output 0", 1e-7), difference("gradient of w", 3e-4, CANCELS)
    assert verdict.worst_error([gradient]) == 3e-4
    detail = verdict._match_fact([loss, gradient], None)["detail"]
    assert detail == f"2 tensors, relative error 1.0e-07, but for 1 where {CANCELS}"


def test_times_from_tritons_interpreter_are_called_so():
    report = copy.deepcopy(explored(lambda x: x.sin() * 2, randn(8, 8)).report)
    report["kernels"][0]["executor"] = "triton"
    assert "in Triton's interpreter" in verdict.facts(report, None, 0, "")[0]["detail"]
    assert ["interpreter" in each["message"] for each in findings(report, ())] == [True]


def test_a_switch_names_only_the_executors_that_had_work():
    fast = thunderlab.jit(lambda x: x.sin() * 2, fallback=False)
    fast(randn(8, 8))
    view = thunderlab.explore(fast)
    view.current()
    thunderlab.set_executors(fast, ["torch"])
    assert view.current()["comparison"]["action"] == "switched c off"
