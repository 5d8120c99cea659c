"""Triton's real compiler and launcher, under whole compiled calls."""

import functools
from unittest import mock

import pytest
import torch
import triton

import thunderlab
from tests.gpu.pretend.device import work_of
from tests.gpu.support import assert_ran_on, kernels_of, python_instructions
from thunderlab.executors import triton as executor
from thunderlab.executors.kernel import validation


def test_a_call_is_one_launch_and_waits_for_nothing():
    fast = thunderlab.jit(lambda x: (x * 2).softmax(-1), executors=["triton"], fallback=False)
    fast(x := torch.ones(8, 64, device="cuda"))
    assert work_of(fast, x) == (1, 0, 0, 0)
    assert_ran_on(fast, "triton")


def test_without_a_c_compiler_it_says_so_and_decomposes_nothing(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", no_compiler)
    unasked = functools.cache(executor._driver_failure.__wrapped__)
    monkeypatch.setattr(executor, "_driver_failure", unasked)
    fast = thunderlab.jit(lambda x: x.softmax(-1), executors=["triton"], fallback=False)
    with pytest.warns(UserWarning, match="no Triton kernels.*Python.h.*Failed to find C") as warned:
        fast(x := torch.ones(8, 64, device="cuda"))
    assert len(warned) == 1 and not kernels_of(fast, "triton")
    assert work_of(fast, x).launches == 1


def test_a_first_run_needs_little_more_memory_than_its_result():
    x = torch.ones(8192, 8192, device="cuda", dtype=torch.bfloat16)
    fast = thunderlab.jit(lambda x: (x * 2).softmax(-1), executors=["triton"], fallback=False)
    monitored, trial = [], validation.Candidate.trial

    def monitoring(*args):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), trial(*args)
        monitored.append(torch.cuda.max_memory_allocated() - before)
        return result

    with mock.patch.object(validation.Candidate, "trial", monitoring):
        fast(x)
    assert_ran_on(fast, "triton")
    assert x.nbytes <= max(monitored) < 1.25 * x.nbytes


def test_a_launch_and_a_training_call_run_little_python():
    """The limits leave a fifth to spare. They count what the Python of `.ci/nvfuser` runs."""
    gate, up = (torch.ones(8, 64, device="cuda", requires_grad=True) for _ in range(2))

    def gated(gate, up):
        return gate.sigmoid() * up

    def step(function):
        return lambda: torch.autograd.grad(function(gate, up), (gate, up), gate)

    fast = thunderlab.jit(gated, executors=["triton"], fallback=False)
    step(fast)(), step(fast)()
    forward, _ = kernels_of(fast, "triton")
    inputs = gate.detach(), up.detach()
    forward.run(*inputs)
    assert python_instructions(lambda: forward.run(*inputs)) <= 90
    assert python_instructions(step(fast)) - python_instructions(step(gated)) <= 1200


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("executors", [["c", "triton"], None], ids=["triton", "default"])
def test_an_optimizers_step_is_a_few_launches_and_waits_for_nothing(options, executors):
    weights = [torch.ones(size, device="cuda", requires_grad=True) for size in range(2, 9)]
    for each in weights:
        each.grad = torch.ones_like(each)
    optimizer = torch.optim.AdamW(weights, **options)
    fast = thunderlab.jit(optimizer.step, executors=executors, fallback=False)
    optimizer.step()
    for step in range(1, 5):
        optimizer.param_groups[0]["lr"] = 0.1 / step
        work = work_of(fast)
    # The rest are the learning rate, and the counts or what Adam makes of them.
    assert work.launches <= 5 and not work.synchronizations
    assert thunderlab.cache_misses(fast) <= 2
    assert_ran_on(fast, "triton")
    (kernel,) = kernels_of(fast, "triton")
    assert kernel.name == "triton_update" and "ld.global.v4" in kernel.sources["ptx"]


def test_a_step_in_native_code_is_compiled_too():
    layer = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)

    @thunderlab.jit
    def step():
        layer.weight.data_ptr()  # No capture gets past this.
        optimizer.step()

    layer.weight.grad, layer.bias.grad = map(torch.ones_like, layer.parameters())
    ours = [work_of(step) for _ in range(4)][-1]
    assert ours.launches == 2 < work_of(optimizer.step).launches  # One sets the learning rate.


def test_fp8_takes_cublas_and_waits_for_nothing():
    layer = torch.nn.Linear(64, 128, device="cuda", dtype=torch.bfloat16)
    fast = thunderlab.jit(layer, executors=["triton"], transforms=["fp8"], fallback=False)
    x = torch.ones(21, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    works = [work_of(lambda: fast(x).sum().backward()) for _ in range(2)]
    traces = thunderlab.last_traces(fast)[-1], thunderlab.last_backward_traces(fast)[-1]
    assert [str(each).count("fp8_linear(") for each in traces] == [1, 2]
    assert works[-1].launches and not works[-1].synchronizations


def test_fp8_leaves_an_older_gpu_alone_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    fast = thunderlab.jit(torch.nn.Linear(64, 64).cuda(), executors=["torch"], transforms=["fp8"])
    with pytest.warns(RuntimeWarning, match="fp8 does nothing on cuda:0.*8.9"):
        fast(torch.ones(16, 64, device="cuda"))
    assert "fp8_linear" not in str(thunderlab.last_traces(fast)[-1])


def test_one_compilation_launches_at_every_size():
    fast = thunderlab.jit(torch.softmax, executors=["triton"], dynamic=True, fallback=False)
    for shape in ((3, 5), (7, 30), (4, 300)):
        fast(x := torch.ones(shape, device="cuda"), -1)
        # A call may also keep a copy of its input, for the viewer.
        assert min(work_of(fast, x, -1) for _ in range(3)) == (1, 0, 0, 0)
    assert_ran_on(fast, "triton")
    assert thunderlab.cache_misses(fast) == 1
