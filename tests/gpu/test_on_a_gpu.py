"""What only a real device can show."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.gpu.programs import BF16, layer_norm, normal, rms_norm, rope, whole
from tests.gpu.support import (
    assert_matches,
    assert_ran_on,
    check_model,
    check_program,
    kernels_of,
    needs_gpu,
)
from thunderlab.executors import nvfuser, triton

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(triton.is_interpreted(), reason="Triton is interpreting"),
]

FUSER = "triton" if nvfuser.EXECUTOR.unavailable_reason() else "nvfuser"
FULL_SIZE = {
    "rms_norm": (rms_norm, normal(4096, 4096, dtype=BF16), normal(4096, dtype=BF16)),
    "layer_norm": (layer_norm, normal(8191, 768), normal(768), normal(768)),
    "rope": (rope, normal(2, 1024, 32, 128), normal(1024, 128), normal(1024, 128)),
    "cross_entropy": (F.cross_entropy, normal(1024, 32000), whole(1024, low=0, high=32000)),
    "totals": (lambda x: (x.sum(0), x.square().sum(), x.amax(1)), normal(5000, 3000)),
    "group_norm": (lambda x: F.group_norm(x, 8), normal(4, 64, 96, 96)),
}


def jit(function):
    return thunderlab.jit(function, executors=["triton"], fallback=False)


def swish(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_cuda_model_needs_no_setting(family, dtype):
    assert_ran_on(check_model(family, "cuda", None, dtype), FUSER)


@pytest.mark.parametrize("name", FULL_SIZE)
@pytest.mark.parametrize("executor", dict.fromkeys(["triton", FUSER]))
def test_tuned_kernels_at_full_size(name, executor):
    assert_ran_on(check_program(FULL_SIZE[name], "cuda", [executor]), executor)


def test_the_tuned_choice_is_read_back_from_disk(monkeypatch, tmp_path):
    from thunderlab.executors.triton import tuning

    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("thunderlab.executors.kernel.autotune._choices", {})
    timed = []
    monkeypatch.setattr(tuning, "fastest", lambda runs, *_: timed.append(runs) or len(runs) - 1)
    sources = []
    for _ in range(2):
        monkeypatch.setattr(triton.EXECUTOR, "_candidates", type(triton.EXECUTOR._candidates)())
        fast = jit(swish)
        fast(torch.randn(2048, 2048, device="cuda"))
        sources += [kernel.sources for kernel in kernels_of(fast, "triton")]
    assert len(timed) == 1 and sources[0] == sources[1] and ".entry" in sources[0]["ptx"]


def test_a_kernel_that_does_not_compile_is_left_to_torch(monkeypatch):
    from thunderlab.executors.triton import expressions

    monkeypatch.setattr(triton.EXECUTOR, "_candidates", type(triton.EXECUTOR._candidates)())
    monkeypatch.setitem(expressions._GENERAL, "sigmoid", "no_such_function({0})")
    fast, x = jit(swish), torch.randn(100, device="cuda")
    assert_matches(fast(x), swish(x))
    reasons = [d.reason for stage in thunderlab.last_traces(fast) for d in stage.decisions]
    assert not kernels_of(fast, "triton") and any("no_such_function" in each for each in reasons)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randint(100, (2**15 + 1, 2**16), dtype=torch.int8, device="cuda")
    fast = jit(lambda x: (x + 1, x.amin(1)))
    added, lowest = fast(x)
    assert_ran_on(fast, "triton")
    assert torch.equal(added, x + 1) and torch.equal(lowest, x.amin(1))


def test_kernels_run_on_the_current_stream_of_any_thread():
    fast, results = jit(swish), []
    fast(x := torch.randn(1 << 20, device="cuda"))
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            results.append(fast(x * 2).cpu())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_matches(results, [swish(x * 2).cpu()])


def test_a_compiled_function_can_be_part_of_the_users_own_graph():
    fast, x, graph = jit(swish), torch.randn(999, device="cuda"), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    assert_matches(result, swish(x))


def test_an_index_out_of_range_is_a_device_side_assert_as_in_eager():
    script = """
import torch, thunderlab
fast = thunderlab.jit(lambda x, i: x.index_select(0, i) * 2, executors=["triton"])
for last in (4, 5):
    fast(torch.ones(5, 3, device="cuda"), torch.tensor([0, last], device="cuda")).cpu()
    print("passed", last)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "passed 4" in finished.stdout and "passed 5" not in finished.stdout
    assert "index out of range" in finished.stdout + finished.stderr


def test_a_small_first_call_and_then_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GB of free memory")
    fast = thunderlab.jit(
        lambda x: (x + 1).amax(1), executors=["triton"], dynamic=True, fallback=False
    )
    for rows, columns in ((3, 5), (2**15 + 1, 2**16 + 3)):
        x = torch.zeros(rows, columns, dtype=torch.int8, device="cuda")
        x[-1, -1] = 7
        assert fast(x).tolist() == [1] * (rows - 1) + [8]
    assert_ran_on(fast, "triton")
