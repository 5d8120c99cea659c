import itertools
import shutil
import subprocess
import sys

import pytest
import torch

from tests.executors.gemm.support import assert_near, claimed, force, kernels_of, traced
from thunderlab import ops
from thunderlab.executors.base import Context
from thunderlab.executors.gemm import EXECUTOR, launching, tuning
from thunderlab.executors.gemm.tuning import Provider
from thunderlab.executors.kernel import autotune
from thunderlab.executors.native import BuildError
from thunderlab.util.timer import Timing


@pytest.fixture
def races(monkeypatch, tmp_path):
    """An empty store of verdicts, and a clock by which `races.seconds` decides each race."""

    class Races:
        count = 0
        seconds = dict.fromkeys(Provider, 1.0)

    def time_calls(calls, **options):
        Races.count += 1
        Races.is_cold = options["reset"] is not None
        for call in calls.values():
            if Races.is_cold:
                options["reset"]()
            call()
        return {way: Timing((Races.seconds[way],)) for way in calls}

    launching.build(["matmul", "matmul_bf16", "attention", "convolution", "depthwise"])
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_choices", {})
    monkeypatch.setattr(tuning, "time_calls", time_calls)
    monkeypatch.setattr(tuning, "_preemptions", lambda: 0)
    monkeypatch.setattr(tuning.threads, "are_paused", lambda: False)
    return Races


def decision_on_linear(m=64, n=64, k=64, dtype=torch.float32):
    operands = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype)
    (decision,) = claimed(ops.linear, *operands).decisions
    return decision


@pytest.mark.parametrize(
    "winner, verdict, words",
    [
        (Provider.OWN, "claimed", "C kernel"),
        (Provider.ONEDNN, "claimed", "oneDNN"),
        (Provider.TORCH, "declined", "no faster than torch"),
    ],
)
def test_the_fastest_is_chosen_and_remembered_on_disk(races, winner, verdict, words):
    if winner is Provider.ONEDNN and not torch.backends.mkldnn.is_available():
        pytest.skip("torch lacks oneDNN")
    races.seconds[winner] = 0.5
    first = decision_on_linear()
    assert first.verdict == verdict and words in first.reason
    autotune._choices.clear()
    races.count, races.seconds[winner] = 0, 9.0
    assert decision_on_linear().reason == first.reason
    assert races.count == 0


@pytest.mark.parametrize("winner", [Provider.OWN, Provider.TORCH])
def test_every_bf16_matmul_goes_to_torch_where_that_is_faster_as_with_amx(races, winner):
    def step(x, weight, grad):
        hidden = ops.linear(x, ops.cast(weight, torch.bfloat16))
        of_weight = ops.matmul(ops.permute(grad, (1, 0)), x)
        batched = ops.matmul(ops.reshape(x, (4, 256, 64)), ops.reshape(x, (4, 64, 256)))
        return ops.maximum(hidden, 0), ops.cast(of_weight, torch.float32), batched

    races.seconds[winner] = 0.5
    x, grad = (torch.empty(1024, size, dtype=torch.bfloat16) for size in (64, 256))
    trace = claimed(step, x, torch.empty(256, 64), grad)
    left = [node for node in trace.nodes if node.op in (ops.linear, ops.matmul)]
    assert races.count >= 3 and len(left) == (3 if winner is Provider.TORCH else 0)


def test_a_tiny_attention_is_taken_only_beside_large_weights(races):
    def layer(x, weight):
        heads = ops.reshape(ops.linear(x, weight), (1, weight.shape[0] // 16, 1, 16))
        return ops.attention(heads, heads, heads, None, False, 0.25)

    for width, kernels in [(32, 0), (256, 2)]:
        trace = claimed(layer, torch.empty(1, width), torch.empty(width, width))
        assert len(kernels_of(trace)) == kernels


def test_a_defeat_on_a_busy_machine_is_neither_believed_nor_stored(races, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_preemptions", itertools.count(step=100).__next__)
    races.seconds[Provider.TORCH] = 0.5
    assert decision_on_linear().verdict == "claimed"
    assert not (tmp_path / "autotune").exists()


def test_a_damaged_verdict_is_measured_again(races, tmp_path):
    decision_on_linear()
    (stored,) = (tmp_path / "autotune").iterdir()
    stored.write_bytes(b"\xff" * 50)
    autotune._choices.clear()
    assert decision_on_linear().verdict == "claimed"
    assert races.count == 2


def test_large_shapes_share_one_race_and_decoding_has_its_own(races):
    for sizes in [(1024, 3072, 768), (2000, 50257, 1100), (4096, 512, 4096)]:
        decision_on_linear(*sizes)
    assert races.count == 1
    decision_on_linear(1, 3072, 768)
    assert races.count == 2


def test_only_a_large_weight_is_timed_out_of_the_cache(races):
    decision_on_linear(64, 64, 64)
    assert not races.is_cold
    decision_on_linear(8, 1024, 1024)
    assert races.is_cold


@pytest.mark.parametrize("size, groups", [(6, 4), (8, 512), (1, 1)])
def test_a_grouped_convolution_is_timed_with_its_own_library(races, size, groups):
    x, weight = torch.empty(8, size * groups, 64, 64), torch.empty(size * groups, size, 7, 7)
    settings = ((1, 1), (0, 0), (1, 1), False, (0, 0), groups)
    trace = claimed(lambda x, w: ops.convolution(x, w, None, *settings), x, weight)
    assert races.count == len(kernels_of(trace)) == 1


@pytest.mark.parametrize("channels, verdict", [(16, "claimed"), (512, "declined")])
def test_a_shallow_convolution_gives_up_its_epilogue_less_readily(races, channels, verdict):
    races.seconds[Provider.TORCH] = 0.6
    x, weight = torch.empty(1, channels, 16, 16), torch.empty(64, channels, 1, 1)
    x = x.contiguous(memory_format=torch.channels_last)
    settings = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    trace = claimed(lambda x, w: ops.convolution(x, w, None, *settings), x, weight)
    assert trace.decisions[0].verdict == verdict


def test_measuring_leaves_the_random_numbers_alone(races):
    def step(x, weight):
        settings = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
        y = ops.convolution(x, weight, None, *settings)
        result, totals = ops.attention_forward(y, y, y, None, True, 0.5)
        grads = ops.attention_backward(y, y, y, y, result, totals, None, True, 0.5)
        return (
            ops.matmul(y, y),
            grads,
            ops.convolution_backward(y, x, weight, settings, (True, True)),
        )

    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        trace = claimed(step, torch.empty(2, 8, 32, 32), torch.empty(8, 8, 3, 3))
    assert len(kernels_of(trace)) == races.count == 5
    assert torch.equal(torch.get_rng_state(), before)


def test_refusals_give_their_reason_and_measure_nothing(races):
    assert "too small" in decision_on_linear(2, 16, 16).reason
    assert "float64" in decision_on_linear(dtype=torch.float64).reason
    trace = traced(ops.linear, torch.empty(64, 64), torch.empty(64, 64))
    (decision,) = EXECUTOR.claim(trace, Context(unfused=frozenset([trace.nodes[0].id]))).decisions
    assert decision.verdict == "declined" and "out of fusion" in decision.reason
    assert races.count == 0


def test_without_a_compiler_or_onednn_torch_runs_it(races, monkeypatch):
    monkeypatch.setattr(launching, "build", lambda names: dict.fromkeys(names, BuildError("no cc")))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    decision = decision_on_linear()
    assert decision.verdict == "declined" and "no cc" in decision.reason


def test_a_real_race_gives_a_right_result():
    x, weight = torch.randn(50, 70), torch.randn(90, 70)
    trace = claimed(ops.linear, x, weight)
    assert "measured" in trace.decisions[0].reason
    assert_near(trace.to_callable()(x, weight)[0], x.double() @ weight.double().T)


def test_a_kernels_region_is_its_reference(monkeypatch):
    force(monkeypatch)
    a, b = torch.randn(5, 7), torch.randn(5, 9)
    (kernel,) = kernels_of(claimed(lambda a, b: ops.matmul(ops.permute(a, (1, 0)), b), a, b))
    assert [node.op for node in kernel.region.nodes] == [ops.permute, ops.matmul]
    assert_near(kernel.run(a, b)[0], kernel.region.to_callable()(a.double(), b.double())[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", ["clang", "gcc -march=haswell", "clang -march=haswell", "gcc -march=x86-64"]
)
def test_other_compilers_and_vector_widths(compiler, monkeypatch, request):
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not shutil.which(compiler.split()[0]) or ("-march" in compiler and not has_avx2):
        pytest.skip(f"{compiler} cannot be used here")
    monkeypatch.setenv("CC", compiler)
    names = ["matmul", "attention", "decoding", "dropout", "epilogues"]
    names += ["convolution", "convolution_neighbours"]
    files = [request.path.with_name(f"test_{name}.py") for name in names]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-x", *files], check=True)
