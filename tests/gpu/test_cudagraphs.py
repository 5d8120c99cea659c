"""Partitioning and buffers, against a pretend graph on the CPU and against a real one on a GPU."""

import pytest
import torch

import thunderlab
from tests.gpu.support import (
    assert_matches,
    assert_ran_on,
    check_model,
    check_model_sizes,
    kernels_of,
    needs_gpu,
)
from thunderlab.executors.cudagraphs import EXECUTOR, by_size
from thunderlab.executors.cudagraphs.replay import GraphedRegion, Recordable
from thunderlab.ir import Kind, TensorType


class PretendRecorder:
    """Like a graph, it reads the tensors it was recorded with, and reuses its outputs."""

    def __init__(self, device=None):
        self.recordings = 0

    def is_usable(self):
        return True

    def record(self, run, warm_up):
        self.recordings += 1
        outputs = warm_up()
        for output in outputs:
            output.fill_(1)  # recording computes nothing

        def replay():
            for output, result in zip(outputs, run(), strict=True):
                output.data.copy_(result)

        return replay, outputs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(EXECUTOR, "_device_type", "cpu")
        monkeypatch.setattr(EXECUTOR, "_recorder", PretendRecorder)
    return request.param


def jit(function, dynamic=None, fusers=()):
    executors = [*fusers, "cudagraphs"]
    return thunderlab.jit(function, executors=executors, dynamic=dynamic, fallback=False)


def replays(fast):
    return [kernel.run.replays for kernel in kernels_of(fast, "cudagraphs")]


def chain(x):
    return ((x.sin() + 1).exp() * x).tanh()


def network(device):
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16), torch.nn.GELU()
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 4)).to(device)


def test_results_stay_valid_after_later_calls(device):
    fast, inputs = jit(chain), [torch.randn(5, 3, device=device) for _ in range(6)]
    results = [fast(x) for x in inputs]
    assert_matches(results, [chain(x) for x in inputs])
    assert replays(fast) == [4]


def test_asking_for_deterministic_algorithms_drops_the_recording(device):
    fast, x = jit(chain), torch.randn(5, 3, device=device)
    for _ in range(4):
        fast(x)
    torch.use_deterministic_algorithms(True)
    try:
        assert_matches(fast(x), chain(x))
    finally:
        torch.use_deterministic_algorithms(False)
    (kernel,) = kernels_of(fast, "cudagraphs")
    assert kernel.run._recording is None


def test_training_sees_each_update_of_the_weights(device):
    model = network(device)
    fast, parameters = jit(model), list(model.parameters())
    batches = [torch.randn(3, 8, device=device) for _ in range(12)]
    for x in batches:
        gradients = torch.autograd.grad(fast(x).square().sum(), parameters)
        assert_matches(gradients, torch.autograd.grad(model(x).square().sum(), parameters))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data.sub_(gradient, alpha=0.05)
    assert len(replays(fast)) == 2 and min(replays(fast)) >= 4


def test_a_second_forward_leaves_what_the_first_saved(device):
    model = network(device)
    fast, parameters = jit(model), list(model.parameters())
    for _ in range(5):
        batches = [torch.randn(3, 8, device=device) for _ in range(3)]
        ours, eager = (sum(f(x).square().sum() for x in batches) for f in (fast, model))
        assert_matches(
            torch.autograd.grad(ours, parameters), torch.autograd.grad(eager, parameters)
        )
    assert replays(fast)[0] > 0


def test_a_weight_that_moves_is_read_where_it_now_is(device):
    model, x = network(device).requires_grad_(False), torch.randn(3, 8, device=device)
    fast, old = jit(model), []
    for call in range(16):
        if call % 4 == 3:
            old.append(model[0].weight.data)
            model[0].weight.data = torch.randn_like(old[-1])
        assert_matches(fast(x), model(x))
    assert replays(fast)[0] >= 8


def test_a_check_stays_outside_and_random_numbers_and_writes_are_eagers(device):
    def function(x, state):
        y = chain(x)
        y = chain(y) if y.abs().sum() > 0 else y
        state.add_(1)
        return chain(y + torch.rand_like(y))

    fast, x = jit(function), torch.randn(4, device=device)
    ours, eager = torch.zeros(2, device=device), torch.zeros(2, device=device)
    for seed in range(6):
        torch.manual_seed(seed)
        result = fast(x, ours)
        torch.manual_seed(seed)
        assert_matches((result, ours), (function(x, eager), eager))
    graphs = kernels_of(fast, "cudagraphs")
    assert len(graphs) == 2 and all(replays(fast))
    assert graphs[1].random and graphs[1].region.nodes[-1].op.kind is Kind.WRITE
    assert ours._version >= 6


def test_a_written_input_that_moves_is_written_where_it_is(device):
    def function(x, total):
        total.add_(chain(x))

    fast, x = jit(function), torch.randn(4, device=device)
    totals = [torch.zeros(4, device=device) for _ in range(4)]
    for total in [*totals, *(each for each in totals for _ in range(4))]:
        fast(x, total)
    assert_matches(totals, [chain(x) * 5] * 4)
    assert replays(fast)[0] >= 8


def test_writes_in_inference_mode(device):
    fast = jit(lambda x, total: total.add_(chain(x)))
    with torch.inference_mode():
        x, total = torch.randn(4, device=device), torch.zeros(4, device=device)
        for _ in range(5):
            fast(x, total)
        assert_matches(total, chain(x) * 5)
    assert replays(fast) == [3]


def test_a_short_run_gets_no_graph_and_says_why(device):
    fast = jit(lambda x: x.sin() + 1)
    fast(torch.ones(3, device=device))
    decisions = [d for stage in thunderlab.last_traces(fast) for d in stage.decisions]
    assert {d.reason for d in decisions if d.executor == "cudagraphs"} == {
        "a graph of fewer than 4 launches would save nothing"
    }


def test_views_that_leave_a_graph_are_made_outside_it(device):
    def function(x):
        y = chain(x).T
        return (y * 2).sum() + y.sort().values + y

    fast = jit(function)
    for _ in range(5):
        x = torch.randn(3, 4, device=device)
        assert_matches(fast(x), function(x))
    region = kernels_of(fast, "cudagraphs")[0].region
    assert any(node.op.kind is Kind.VIEW for node in region.nodes)
    assert not any(value.producer.op.kind is Kind.VIEW for value in region.outputs)


def test_calls_in_and_out_of_inference_mode(device):
    fast = jit(chain)
    with torch.no_grad():
        fast(torch.randn(4, device=device))
    (graph,) = kernels_of(fast, "cudagraphs")
    for call, x in enumerate([torch.randn(4, device=device) for _ in range(6)]):
        with torch.inference_mode(call < 3):
            assert_matches(graph.run(x)[0], chain(x))
    assert graph.run.replays == 5


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models(family, device):
    executors = ["cudagraphs", "triton"]
    fast = check_model(family, device, executors, calls=8)
    assert_ran_on(fast, "cudagraphs")
    assert sum(replays(fast)) >= 8


def graphs_after(fast, lengths, device):
    inputs = [torch.randn(length, device=device) for length in lengths]
    assert_matches([fast(x) for x in inputs], [chain(x) for x in inputs])
    assert thunderlab.cache_misses(fast) == 1
    (kernel,) = kernels_of(fast, "cudagraphs")
    return {length: graph.replays for length, graph in kernel.run.graphs.items()}


def test_sizes_that_recur_get_a_graph_each_and_others_none(device):
    fast = jit(chain, dynamic=True)
    assert graphs_after(fast, range(10, 300), device) == {}
    assert graphs_after(fast, [3, 5, 5] * 5, device) == {3: 2, 5: 7}


def test_graphs_are_bounded_and_an_idle_one_gives_way(device, monkeypatch):
    monkeypatch.setattr(by_size, "MAX_GRAPHS", 2)
    monkeypatch.setattr(by_size, "_IDLE_CALLS", 10)
    fast = jit(chain, dynamic=True)
    assert graphs_after(fast, [3, 4, 5] * 8, device) == {3: 5, 4: 5}
    assert set(graphs_after(fast, [4, 5] * 8, device)) == {4, 5}


def test_a_number_inside_a_fused_kernel_is_not_baked_into_a_graph(device):
    weight = torch.nn.Linear(4, 4).to(device).requires_grad_(False)

    def function(x):
        return weight(
            weight(weight(weight.weight) * torch.arange(len(x), device=device).sum()).sin()
        )

    fast = jit(function, dynamic=True, fusers=["c", "triton"])
    for x in (torch.ones(3, device=device), torch.ones(17, device=device)) * 6:
        assert_matches(fast(x), function(x))
    (kernel,) = kernels_of(fast, "cudagraphs")
    assert set(kernel.run.graphs) == {3, 17} and kernel.run.replays == 6


def test_a_size_that_depends_on_data_picks_the_graph(device):
    def function(x):
        return chain(x[x > 0])

    fast = jit(function, dynamic=True)
    for positives in (3, 5, 0, 1) * 5:
        x = (torch.rand(6, device=device) + 1) * (
            2 * (torch.arange(6, device=device) < positives) - 1
        )
        assert_matches(fast(x), function(x))
    assert sum(replays(fast)) > 0


def test_training_on_batches_of_two_shapes(device):
    fast = check_model_sizes("llama", device, ["cudagraphs", "triton"], [(3, 7), (2, 9)] * 6)
    assert_ran_on(fast, "cudagraphs")
    assert sum(replays(fast)) >= 8 and thunderlab.cache_misses(fast) == 1


def region(run, recorder, lent=(), on_failure=None):
    types = [TensorType.of(torch.ones(3))]
    how = Recordable(run, run, torch.device("cpu"), frozenset(lent))
    return GraphedRegion(how, types, lambda _: recorder, on_failure)


def test_an_input_that_keeps_moving_is_copied_and_not_recorded_again():
    recorder, tensors = PretendRecorder(), [torch.randn(3) for _ in range(10)]
    graphed = region(lambda x: (x * 2,), recorder)
    for x in [x for x in tensors for _ in range(3)]:
        assert_matches(graphed(x), [x * 2])
    assert recorder.recordings == 3


def test_a_result_that_is_an_input_is_returned_as_a_copy():
    graphed, x = region(lambda x: (x,), PretendRecorder(), lent=[0]), torch.randn(3)
    assert all(graphed(x)[0].data_ptr() != x.data_ptr() for _ in range(5))
    assert graphed.replays == 3


def test_a_recording_that_fails_is_reported_once():
    class Failing(PretendRecorder):
        def record(self, run, warm_up):
            raise RuntimeError("not capturable")

    errors, x = [], torch.randn(3)
    graphed = region(lambda x: (x * 2,), Failing(), on_failure=errors.append)
    for _ in range(6):
        assert_matches(graphed(x), [x * 2])
    assert list(map(str, errors)) == ["not capturable"]
